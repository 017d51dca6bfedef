//! What a run carries from its launch to its close, whichever process holds it.

use super::detach;
use crate::bundle::Bundle;
use crate::checkpoint::Checkpointer;
use crate::checkpoint::revert::InventoryWriter;
use crate::export::otlp_sender::OtlpSender;
use crate::ipc::daemon_client::DaemonClient;
use crate::ipc::framing;
use crate::notify::run_notifier::{self, RunNotifier};
use crate::store::home::Folder;
use crate::store::recorder::Recorder;
use crate::store::task_lock::TaskLock;
use crate::{gateway, os};
use anyhow::Context;
use jiff::Timestamp;
use loopwarden_model::{
    Action, Ending, Export, Incident, IncidentKind, Mode, Observation, Opening, Repository, Slowdown, State,
};
use loopwarden_policies::Policy;
use loopwarden_probes::commits::{self, ReflogEntry};
use loopwarden_probes::forensics::GoodStart;
use loopwarden_telemetry::otlp::Target;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// The event loop waits for this listing, so it is kept short.
const IDLE_CHANGES_WITHIN: Duration = Duration::from_secs(2);

/// One run, from its opening to its close.
#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct Run {
    pub opening: Opening,
    pub policy: Policy,
    pub recorder: Recorder,
    pub arguments: Vec<OsString>,
    pub inherited: os::InheritedSignals,
    pub task_lock: Option<TaskLock>,
    /// The folder for the sockets of the run's own tmux.
    pub private_tmux: Option<PathBuf>,
    pub wants_pty: bool,
    pub artifacts: Option<PathBuf>,
    /// The user named the task.
    pub is_named: bool,
    /// `watch` observes a process that we did not start.
    pub is_watched: bool,
    /// This run is another run's verification or mediator.
    pub is_helper: bool,
    pub conversation: super::Conversation,
    /// What the first attempt is told, if this run follows another.
    pub briefing: Option<String>,
    pub otlp: Option<Target>,
    pub connections: Connections,
}

/// The sockets, senders and cursors that a run opens on its way to the start.
#[derive(Default)]
pub struct Connections {
    /// Where `--detach` waits to hear whether the agent started.
    pub(super) launcher: Option<UnixStream>,
    /// The file that a detached run's agent reads in place of its terminal.
    pub(super) input: Option<std::fs::File>,
    pub(super) listener: Option<UnixListener>,
    pub(super) daemon_client: Option<Arc<DaemonClient>>,
    pub(super) gateway: Option<gateway::Plan>,
    /// The variables that lead to the gateway and the hooks.
    pub(super) routing: Vec<(String, String)>,
    pub(super) request_ids: loopwarden_probes::agents::dialogs::RequestIds,
    /// The relay fills it, and the probes read it.
    pub(super) acp: loopwarden_probes::agents::acp::Tap,
    pub(super) slowdowns: Vec<Slowdown>,
    /// The first attempt was not traced, because its program had started well before.
    pub(super) has_skipped_trace: bool,
    /// How far the worktree's reflog has been read.
    pub(super) reflog: u64,
    /// Has saved the work that was there at the start, and waits for its thread.
    pub(super) checkpointer: Option<Checkpointer>,
    pub(super) reviewed_states: Option<Arc<std::sync::Mutex<super::workers::work_review::States>>>,
    /// When the agent was paused, or its last attempt was settled.
    pub(super) idle_since: Option<Timestamp>,
    pub(super) otlp_sender: Option<OtlpSender>,
    pub(super) notifier: Option<RunNotifier>,
    pub(super) disk_page: Option<RunNotifier>,
}

impl Run {
    /// `None` if the run has no record.
    pub(super) fn folder(&self) -> Option<PathBuf> {
        Some(self.recorder.home()?.path(Folder::Runs, &self.opening.id))
    }

    /// `None` if the start is not ours, or the program is no agent CLI.
    pub(super) fn good_start(&self) -> Option<GoodStart> {
        GoodStart::of(&self.arguments[0], &self.recorder.home().filter(|_| !self.is_watched)?.tasks())
    }

    /// The worktree that the agent has moved to, if it has left its first worktree.
    pub(super) fn moved_to(&self) -> Option<&Path> {
        let worktree = &*self.opening.repository.as_ref()?.worktree;
        (!self.opening.directory.starts_with(worktree)).then_some(worktree)
    }

    /// The engine's next action. An action that a person should know of is printed on the way.
    pub(super) fn next_action(&mut self) -> Option<Action> {
        let action = self.recorder.actions.pop_front()?;
        if let Action::OpenIncident(Incident { id, summary, request: Some(_), .. }) = &action
            && !self.recorder.engine.has_interface()
        {
            self.recorder.stderr.print(format!("{summary}; answer with `loopwarden approve {id}` or `reject`"));
        } else if let Action::OpenIncident(Incident { kind, summary, .. })
        | Action::MoveIncident { kind, summary, tier: 1, .. } = &action
        {
            // A person at the terminal already sees what waits for them there.
            let is_interfaces_doubt = *kind == IncidentKind::Doubt && self.recorder.engine.is_agent_live();
            let is_on_screen = (matches!(kind, IncidentKind::NeedsHuman | IncidentKind::Silence)
                || is_interfaces_doubt)
                && std::io::stderr().is_terminal();
            if !is_on_screen && self.opening.mode != Mode::Child {
                self.recorder.stderr.print(summary.clone());
            }
        } else if let Action::SetStatus { agent: None, status } = &action
            && status.state == State::Parked
        {
            self.recorder.stderr.print(format!("the run is parked: {}", status.reason));
        }
        Some(action)
    }

    /// Lets the `run --detach` command return, if it is still waiting.
    pub(super) fn answer_launcher(&mut self, start: &detach::Start) {
        if let Some(launcher) = self.connections.launcher.take() {
            let _ = framing::send(&launcher, start);
        }
    }

    pub(super) fn enter_worktree(&mut self, repository: &Repository) {
        self.read_branch();
        self.opening.repository = Some(repository.clone());
        self.mark_reflog();
    }

    pub(super) fn start_senders(&mut self) {
        if let Some(home) = self.recorder.home().filter(|_| self.opening.export == Some(Export::ByItself))
            && let Some(target) = self.otlp.take()
        {
            self.connections.otlp_sender =
                Some(OtlpSender::start(home.clone(), self.opening.id.clone(), target, self.policy.slo.0.clone()));
        }
        let notifies =
            self.opening.delivers_itself && self.opening.mode != Mode::Child && !self.policy.notify.0.is_empty();
        if let Some(home) = self.recorder.home().filter(|_| notifies && self.connections.notifier.is_none()) {
            self.connections.notifier = Some(RunNotifier::start(home.clone(), self.opening.id.clone(), &self.policy));
        }
        let has_notifiers = self.opening.mode != Mode::Child && !self.is_helper && !self.policy.notify.0.is_empty();
        let is_on_its_own = self.connections.daemon_client.is_none() && self.connections.disk_page.is_none();
        if has_notifiers && is_on_its_own && self.recorder.has_failed() {
            self.connections.disk_page = run_notifier::page_if_disk_is_full(&self.policy);
        }
    }

    /// Marks the point after which commits are the run's.
    pub(super) fn mark_reflog(&mut self) {
        self.connections.reflog = self.opening.repository.as_ref().map_or(0, commits::reflog_offset);
        self.read_branch();
    }

    pub(super) fn read_branch(&mut self) {
        let Some(repository) = &self.opening.repository else { return };
        let entries = commits::logged_since(repository, &mut self.connections.reflog);
        let branch = commits::branch(repository);
        let mut commits: Vec<_> = entries.iter().filter_map(ReflogEntry::commit).collect();
        let moves: Vec<_> = entries.into_iter().map(|entry| entry.head_move).collect();
        // A guard that takes over reads from the run's start.
        let known = self
            .recorder
            .report
            .committed
            .last()
            .and_then(|last| commits.iter().rposition(|commit| commit.id == last.id));
        commits.drain(..known.map_or(0, |place| place + 1));
        if !moves.is_empty() || branch.is_some() && branch != self.recorder.report.branch {
            self.recorder.observe(Observation::BranchRead { branch, commits, moves });
        }
    }

    /// `None` if the run has no baseline, since it then cannot be reverted.
    pub(super) fn inventory(&self) -> Option<InventoryWriter> {
        self.recorder.report.baseline.as_ref()?;
        Some(InventoryWriter::new(&self.folder()?, self.opening.repository.clone()?))
    }

    /// From now on the agent cannot run, so any change to the worktree is someone else's.
    pub(super) fn begin_idle_time(&mut self) {
        self.connections.idle_since.get_or_insert_with(Timestamp::now);
    }

    /// Records other people's changes, before the agent runs again and its own get mixed with them.
    pub(super) fn end_idle_time(&mut self) {
        let Some(since) = self.connections.idle_since.take() else { return };
        self.read_branch();
        if let Some(inventory) = self.inventory() {
            inventory.record_idle_changes(since, IDLE_CHANGES_WITHIN);
        }
    }

    /// If the gateway cannot be opened, the run goes on unmetered.
    pub(super) fn route_through_gateway(&mut self) {
        match gateway::Plan::new(&self.arguments, &self.policy, self.opening.detached, self.folder()) {
            Ok(plan) => {
                for gap in &plan.gaps {
                    self.recorder.stderr.print(gap.clone());
                    self.recorder.observe(Observation::ReadingMissed { agent: None, reason: gap.clone() });
                }
                (self.arguments, self.connections.routing) = (plan.arguments.clone(), plan.variables.clone());
                self.connections.gateway = Some(plan);
            }
            Err(error) => self.recorder.stderr.print(format!("{error:#}; the run goes on without the gateway")),
        }
    }

    /// Closes the run, and tells a waiting launcher why the agent was never started.
    pub(super) fn close_unstarted(&mut self) -> Ending {
        let verdict = self.recorder.engine.verdict();
        let refusal = detach::Start::Err((verdict.cause.summary, verdict.exit));
        let ending = self.close();
        self.answer_launcher(&refusal);
        ending
    }

    /// Frees the task, writes the last record, writes the artifacts and delivers the telemetry.
    pub(super) fn close(&mut self) -> Ending {
        if let Some(lock) = &self.task_lock {
            lock.release();
        }
        if let Some(folder) = &self.private_tmux {
            let _ = std::fs::remove_dir(folder);
        }
        self.remove_hook_folder();
        self.recorder.close();
        if let Some(folder) = &self.artifacts {
            let home = self.recorder.home().context("the run has no record");
            if let Err(error) = home.and_then(|home| Bundle::gather(home, &self.opening.id)?.write_artifacts(folder)) {
                self.recorder.stderr.print(format!("the artifacts are not complete: {error:#}"));
            }
        }
        self.start_senders();
        let notifier = self.connections.notifier.take().map(|notifier| (notifier.hurry(), notifier));
        let disk_page = self.connections.disk_page.take().map(|page| (page.hurry(), page));
        let problems = [
            self.connections.otlp_sender.take().and_then(OtlpSender::finish),
            notifier.and_then(|(since, notifier)| notifier.finish(since)),
            disk_page.and_then(|(since, page)| page.finish(since)),
        ];
        for problem in problems.into_iter().flatten() {
            self.recorder.stderr.print(problem);
        }
        self.recorder.engine.verdict().exit
    }
}
