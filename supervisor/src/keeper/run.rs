//! What a run carries from its launch to its close, whichever process holds it.

use super::detach;
use crate::bundle::Bundle;
use crate::export::otlp_sender::OtlpSender;
use crate::ipc::control;
use crate::ipc::daemon_client::DaemonClient;
use crate::notify::run_notifier::RunNotifier;
use crate::store::home::Folder;
use crate::store::recorder::Recorder;
use crate::store::task_lock::TaskLock;
use crate::{gateway, os};
use anyhow::Context;
use loopwarden_model::{Ending, Export, Mode, Observation, Opening, Repository, Slowdown};
use loopwarden_policies::Policy;
use loopwarden_probes::commits;
use loopwarden_telemetry::otlp::Target;
use std::ffi::OsString;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// One run, from its opening to its close.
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
    /// It is another run's verification or mediator.
    pub is_helper: bool,
    /// The conversation that the next attempt goes on with.
    pub conversation: Option<String>,
    /// What the first attempt is told, if this run follows another.
    pub briefing: Option<String>,
    pub otlp: Option<Target>,
    pub connections: Connections,
}

/// What a run gains on its way to the start.
#[derive(Default)]
pub struct Connections {
    /// Where `--detach` waits to hear whether the agent started.
    pub(super) launcher: Option<UnixStream>,
    pub(super) listener: Option<UnixListener>,
    pub(super) daemon_client: Option<Arc<DaemonClient>>,
    pub(super) gateway: Option<gateway::Plan>,
    /// The variables that lead to the gateway.
    pub(super) routing: Vec<(String, String)>,
    pub(super) slowdowns: Vec<Slowdown>,
    /// How far the worktree's reflog has been read.
    pub(super) reflog: u64,
    pub(super) otlp_sender: Option<OtlpSender>,
    pub(super) post: Option<RunNotifier>,
}

impl Run {
    /// `None` if it has no record.
    pub(super) fn folder(&self) -> Option<PathBuf> {
        Some(self.recorder.home()?.path(Folder::Runs, &self.opening.id))
    }

    /// The worktree that the agent has moved to, if it has left the one that it began in.
    pub(super) fn moved_to(&self) -> Option<&Path> {
        let worktree = &*self.opening.repository.as_ref()?.worktree;
        (!self.opening.directory.starts_with(worktree)).then_some(worktree)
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
        let pages =
            self.opening.delivers_itself && self.opening.mode != Mode::Child && !self.policy.notify.0.is_empty();
        if let Some(home) = self.recorder.home().filter(|_| pages && self.connections.post.is_none()) {
            self.connections.post = Some(RunNotifier::start(home.clone(), self.opening.id.clone(), &self.policy));
        }
    }

    /// Commits from here on are the run's.
    pub(super) fn mark_reflog(&mut self) {
        self.connections.reflog = self.opening.repository.as_ref().map_or(0, commits::mark);
        self.read_branch();
    }

    pub(super) fn read_branch(&mut self) {
        let Some(repository) = &self.opening.repository else { return };
        let (branch, mut commits) =
            (commits::branch(repository), commits::made_since(repository, &mut self.connections.reflog));
        // A guard that takes over reads from the run's start.
        let told = self
            .recorder
            .report
            .committed
            .last()
            .and_then(|last| commits.iter().rposition(|commit| commit.id == last.id));
        commits.drain(..told.map_or(0, |place| place + 1));
        if !commits.is_empty() || branch.is_some() && branch != self.recorder.report.branch {
            self.recorder.observe(Observation::BranchRead { branch, commits });
        }
    }

    /// A gateway that cannot be opened costs the metering, and not the run.
    pub(super) fn route(&mut self) {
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

    /// Tells whoever waits why the agent was never started, and closes the run.
    pub(super) fn close_unstarted(&mut self) -> Ending {
        let verdict = self.recorder.verdict();
        let refusal = detach::Start::Err((verdict.cause.summary, verdict.exit));
        let ending = self.close();
        self.connections.launcher.take().map(|launcher| control::send(&launcher, &refusal));
        ending
    }

    /// Frees the task, writes the last record, leaves the artifacts and delivers the telemetry.
    pub(super) fn close(&mut self) -> Ending {
        self.task_lock.as_ref().inspect(|lock| lock.release());
        // Still there only if nothing used it.
        self.private_tmux.as_ref().map(std::fs::remove_dir);
        self.recorder.close();
        if let Some(folder) = &self.artifacts {
            let home = self.recorder.home().context("the run has no record");
            if let Err(error) = home.and_then(|home| Bundle::gather(home, &self.opening.id)?.write_artifacts(folder)) {
                self.recorder.stderr.print(format!("the artifacts are not complete: {error:#}"));
            }
        }
        self.start_senders();
        let post = self.connections.post.take().map(|post| (post.hurry(), post));
        let problems = [
            self.connections.otlp_sender.take().and_then(OtlpSender::finish),
            post.and_then(|(since, post)| post.finish(since)),
        ];
        problems.into_iter().flatten().for_each(|problem| self.recorder.stderr.print(problem));
        self.recorder.verdict().exit
    }
}
