//! A run from its start to the closing routine, which is the same however it ends and whoever is left to do it.

use super::admission::membership;
use super::detach::Start;
use super::event_loop::{End, EventLoop, Work};
use super::process::job_control::AgentProcess;
use super::process::spawn::{SpawnError, Started};
use super::process::sweep::Sweep;
use super::restart::Descriptors;
use super::workers::probe_setup::{self, ProbeSetup};
use super::workers::probes::Request;
use crate::checkpoint::Occasion;
use crate::gateway::{Callbacks, Gateway};
use crate::ipc::control;
use crate::store::home::create_private_folder;
use loopwarden_model::{
    AttemptReview, Checkpoint, Confidence, Ending, Finding, Mode, Observation, Outcome, RunMessage, Verdict,
};
use loopwarden_probes::changes::Changes;
use loopwarden_probes::processes::{Tree, is_portable, own_pid};
use loopwarden_probes::worktree;
use std::time::{Duration, Instant};

/// Helpers such as `tee` end by themselves once the agent has, and may have bytes left to write.
const SETTLE: Duration = Duration::from_millis(200);
/// The longest wait for a thread or process of ours that normally answers at once.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

const LAST_LOOK_WITHIN: Duration = Duration::from_secs(10);

impl EventLoop {
    pub fn begin(
        &mut self,
        started: Result<Started, SpawnError>,
        probe_setup: ProbeSetup,
        scope: Option<(Changes, Option<Checkpoint>)>,
    ) {
        let start: Start = match started {
            Ok(Started { agent_process, streams, pty, kept, at, untraced }) => {
                let (relayed, terminal) =
                    self.workers.start_serving(&mut self.run, streams, pty).unwrap_or_else(|error| {
                        self.run
                            .recorder
                            .stderr
                            .print(format!("the agent's output or the run's socket is cut off: {error}"));
                        Default::default()
                    });
                let (process, (changes, saved)) = (agent_process.agent, scope.unzip());
                self.streams = kept;
                self.attempt_started(agent_process);
                self.start_gateway();
                let counted = self.gateway.as_ref().map(|gateway| gateway.relayed.clone());
                self.workers.start_watching(
                    probe_setup.watch(&self.run, process, at, relayed, terminal, counted),
                    probe_setup::examiner(&self.run),
                );
                if let Some(errno) = untraced {
                    let why = if is_portable() { "the portable back end".to_owned() } else { errno.to_string() };
                    let reason = format!("the start could not be traced ({why}), so findings are only inferred");
                    self.observe(Observation::ReadingMissed { agent: None, reason });
                }
                self.run.start_senders();
                self.workers.start_checkpoints(&self.run, saved.flatten());
                if let Some(changes) = changes {
                    self.workers.start_scope(&self.run, changes);
                }
                Ok(())
            }
            Err(SpawnError { reason, exit, finding }) => {
                self.run.recorder.stderr.print(reason.clone());
                if let Some(finding) = finding {
                    self.observe(Observation::FindingMade(*finding));
                }
                self.observe(Observation::StartFailed { reason: reason.clone(), exit: exit.clone() });
                self.end = Some(End::NeverStarted);
                Err((reason, exit))
            }
        };
        if let Some(launcher) = self.run.connections.launcher.take() {
            let _ = control::send(&launcher, &start);
        }
    }

    pub fn attempt_started(&mut self, agent_process: AgentProcess) {
        let (process, guard) = (agent_process.agent, self.origin.guard.as_raw());
        (self.sparing.agent, self.agent_process) = (Some(process), Some(agent_process));
        self.observe(Observation::AttemptStarted { process, guard, keeper: own_pid() });
        self.workers.start_checks(&self.run);
    }

    fn start_gateway(&mut self) {
        let Some((member, plan)) = self
            .run
            .connections
            .gateway
            .is_some()
            .then(|| membership::member(&self.run))
            .zip(self.run.connections.gateway.take())
        else {
            return;
        };
        let (events, watcher, is_enforcing) =
            (self.workers.events.clone(), self.workers.watching.clone(), self.run.opening.mode == Mode::Enforce);
        let callbacks = Callbacks {
            observe: Box::new(move |observation| events.report([observation])),
            metered: Box::new(move |exchange| drop(watcher.send(Request::Metered(Box::new(exchange))))),
        };
        let started = Gateway::start(
            plan,
            self.run.policy.clone(),
            member,
            is_enforcing,
            self.run.connections.daemon_client.clone(),
            callbacks,
        );
        self.gateway = started
            .inspect_err(|error| self.run.recorder.stderr.print(format!("the gateway cannot serve: {error:#}")))
            .ok();
    }

    /// Returns how the launcher should see the run end.
    pub fn conduct(mut self) -> Ending {
        loop {
            self.work_while(None, |run| run.end.is_none());
            self.settle_attempt();
            self.work_while(None, |run| run.next_message.is_none() && run.run.recorder.engine.is_running());
            // What a look finds after verification is not the agent's work, so the next attempt waits for it.
            self.work_while(Some(LAST_LOOK_WITHIN), |run| {
                run.next_message.is_some()
                    && run.workers.is_busy_with(Work::Look)
                    && run.workers.is_busy_with(Work::Watcher)
            });
            match self.next_message.take().filter(|_| self.run.recorder.engine.is_running()) {
                Some(message) => self.start_again(&message),
                None => return self.close(),
            }
        }
    }

    /// Leaves nothing of the attempt running, unsaved or unread, and has the engine say what follows.
    fn settle_attempt(&mut self) {
        if let Some(End::AgentEnded(ending)) = self.end.clone() {
            self.wait_for(Work::GuardsAnswer, Some(ANSWER_WITHIN));
            self.observe(Observation::AttemptEnded { ending });
        }
        self.turn = None;
        self.workers.stop_checks();
        self.end_helper();
        self.resume();
        self.sweep_and_save();
        self.origin.reclaim_terminal();
        if matches!(self.end, Some(End::Stopped | End::SupervisorDied)) {
            self.origin.reset_terminal();
        }
        self.workers.conclude_scope();
        self.streams.is_none().then(|| self.finish_relaying());
        let (is_read, began) = (
            |run: &Self| {
                run.streams.as_ref().is_none_or(Descriptors::are_drained)
                    && run.gateway.as_ref().is_none_or(|gateway| gateway.is_settled())
            },
            Instant::now(),
        );
        while !is_read(self) && began.elapsed() < ANSWER_WITHIN {
            self.work_while(Some(SETTLE / 40), |_| true);
        }
        let needs_files = self.streams.is_some() || !self.run.policy.verify.is_empty();
        // An earlier attempt's review may have come too late for it.
        self.aftermath = None;
        self.workers.ask_watcher(Request::Review(self.run.recorder.verdict(), needs_files));
        self.wait_for(Work::Check, Some(ANSWER_WITHIN));
        self.work_while(Some(LAST_LOOK_WITHIN), |run| {
            run.aftermath.is_none() && run.workers.is_busy_with(Work::Watcher)
        });
        self.wait_for(Work::Scope, Some(self.run.policy.checkpoint.timeout.0 * 2));
        if matches!(self.end, Some(End::AgentEnded(_) | End::Stopped)) {
            let aftermath =
                AttemptReview { is_resumable: self.review_conversation(), ..self.aftermath.take().unwrap_or_default() };
            self.observe(Observation::AttemptSettled(aftermath));
        }
    }

    fn end_helper(&mut self) {
        self.cancel_helper();
        self.wait_for(Work::HelperRun, Some(self.run.policy.run.grace.0 + ANSWER_WITHIN));
    }

    fn wait_for(&mut self, work: Work, limit: Option<Duration>) {
        self.work_while(limit, |run| run.workers.is_busy_with(work));
    }

    fn sweep_and_save(&mut self) {
        let occasion = if self.asked_to_end.is_some() { Occasion::Teardown } else { Occasion::Routine };
        if let Some(new) =
            self.run.opening.repository.is_none().then(|| worktree::discover(&self.run.opening.directory)).flatten()
        {
            self.observe(Observation::WorktreeEntered(new));
        }
        let was_stopped = self.end == Some(End::Stopped);
        if self.run.opening.mode == Mode::WatchOnly && !was_stopped {
            let left = Sweep::spare_all(self.sparing.clone(), "the run only watches");
            for process in left {
                self.observe(process);
            }
        } else {
            let processes = Tree::supervised().lines();
            if !processes.is_empty() {
                self.observe(Observation::TreeRecorded { processes });
                // The sweep may take its whole grace period, and the worktree may not last that long.
                self.workers.checkpoint(occasion);
            }
            let settle = if matches!(self.end, Some(End::AgentEnded(_))) { SETTLE } else { Duration::ZERO };
            self.sweeps = vec![Sweep::new(self.sparing.clone(), None, settle, self.run.policy.run.grace.0)];
            self.work_while(None, |run| !run.sweeps.is_empty());
            self.work_while(Some(ANSWER_WITHIN), |run| run.agent_process.is_some());
            self.run
                .private_tmux
                .as_ref()
                .map(|folder| std::fs::remove_dir_all(folder).and_then(|()| create_private_folder(folder)));
        }
        self.streams.is_none().then(|| self.workers.stop_relaying());
        let limit = Some(self.run.policy.checkpoint.timeout.0 * 2 + ANSWER_WITHIN);
        // Earlier ones first, so that this is never dropped as one too many.
        self.wait_for(Work::Checkpoint, limit);
        self.workers.checkpoint(occasion);
        self.wait_for(Work::Checkpoint, limit);
    }

    fn finish_relaying(&mut self) {
        self.streams = None;
        self.workers.stop_relaying();
        // A slow reader gets every byte, unless someone wants the run over.
        let is_unhurried = |run: &Self| run.asked_to_end.is_none() && run.end != Some(End::Stopped);
        self.work_while(None, |run| run.workers.is_busy_with(Work::Relay) && is_unhurried(run));
        self.wait_for(Work::Relay, Some(ANSWER_WITHIN));
        self.workers.stop_logging();
    }

    fn close(mut self) -> Ending {
        self.end_helper();
        self.streams.is_some().then(|| self.finish_relaying());
        self.workers.ask_watcher(Request::Finish);
        self.wait_for(Work::Watcher, Some(ANSWER_WITHIN));
        self.wait_for(Work::Log, Some(ANSWER_WITHIN));
        if let Some((daemon_client, finish)) =
            self.run.connections.daemon_client.as_ref().zip(membership::finish(&self.run, self.has_progressed))
        {
            daemon_client.send(RunMessage::Finished(finish));
        }
        let ending = self.run.close();
        let recorder = &mut self.run.recorder;
        // One of high confidence was said when it opened its incident.
        let best = recorder
            .best_finding()
            .filter(|best| best.confidence == Confidence::Medium && recorder.verdict().outcome == Outcome::Failed);
        best.map(Finding::with_fix).into_iter().for_each(|finding| recorder.stderr.print(finding));
        let disposition = match recorder.verdict() {
            Verdict { outcome: Outcome::HandedOver, .. } => Some("handed over"),
            Verdict { exit, .. } => (self.end == Some(End::Stopped) && exit == Ending::STOPPED).then_some("stopped"),
        };
        if let Some(disposition) = disposition {
            let id = &self.run.opening.id;
            let more =
                if recorder.home().is_some() { format!("; `loopwarden show {id}` tells why") } else { String::new() };
            recorder.stderr.print(format!("the run was {disposition}{more}"));
        }
        recorder.stderr.release();
        ending
    }
}
