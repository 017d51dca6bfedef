//! A run from its start to the closing routine, which is the same however it ends and whoever is left to do it.

use super::conductor::{Conductor, End, Task};
use super::detach::Start;
use super::outlook::{self, Outlook};
use super::start::{Failure, Started};
use super::sweep::Sweep;
use super::workers::Request;
use crate::checkpoint::Occasion;
use crate::link::control;
use loopwarden_model::{Confidence, Ending, Finding, Mode, Observation, Outcome};
use loopwarden_probes::processes::{Tree, own_pid};
use loopwarden_probes::worktree;
use std::time::Duration;

/// Helpers such as `tee` end by themselves once the agent has, and may have bytes left to write.
const SETTLE: Duration = Duration::from_millis(200);
/// The longest wait for a thread or process of ours that normally answers at once.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

const LAST_LOOK_WITHIN: Duration = Duration::from_secs(10);

impl Conductor {
    pub fn begin(&mut self, started: Result<Started, Failure>, outlook: Outlook) {
        let start: Start = match started {
            Ok(Started { job, streams, pty, at, untraced }) => {
                let (process, guard) = (job.agent, self.origin.guard.as_raw());
                (self.sparing.agent, self.job) = (Some(process), Some(job));
                let (relayed, terminal) =
                    self.crew.start_serving(&mut self.run, streams, pty).unwrap_or_else(|error| {
                        self.run
                            .recorder
                            .voice
                            .say(format!("the agent's output or the run's socket is cut off: {error}"));
                        Default::default()
                    });
                self.observe(Observation::AttemptStarted { process, guard, keeper: own_pid() });
                self.crew.start_watching(
                    outlook.watch(&self.run, process, at, relayed, terminal),
                    outlook::examiner(&self.run),
                );
                if let Some(errno) = untraced {
                    let reason = format!("the start could not be traced ({errno}), so findings are only inferred");
                    self.observe(Observation::ReadingMissed { agent: None, reason });
                }
                self.run.start_courier();
                self.crew.start_checks(&self.run);
                self.crew.start_checkpoints(&self.run, None);
                Ok(())
            }
            Err(Failure { reason, exit, finding }) => {
                self.run.recorder.voice.say(reason.clone());
                if let Some(finding) = finding {
                    self.observe(Observation::FindingMade(*finding));
                }
                self.observe(Observation::StartFailed { reason: reason.clone(), exit: exit.clone() });
                self.end = Some(End::NeverStarted);
                Err((reason, exit))
            }
        };
        if let Some(launcher) = self.run.launcher.take() {
            let _ = control::send(&launcher, &start);
        }
    }

    /// Returns how the launcher should see the run end.
    pub fn conduct(mut self) -> Ending {
        self.work_while(None, |run| run.end.is_none());
        if let Some(End::AgentEnded(ending)) = self.end.clone() {
            self.wait_for(Task::GuardsAnswer, Some(ANSWER_WITHIN));
            self.observe(Observation::AttemptEnded { ending });
        }
        self.crew.stop_checks();
        self.resume();
        self.sweep_and_save();
        self.finish_reading();
        self.close()
    }

    fn wait_for(&mut self, task: Task, limit: Option<Duration>) {
        self.work_while(limit, |run| run.crew.is_busy_with(task));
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
                self.crew.checkpoint(occasion);
            }
            let settle = if matches!(self.end, Some(End::AgentEnded(_))) { SETTLE } else { Duration::ZERO };
            self.sweeps = vec![Sweep::new(self.sparing.clone(), None, settle, self.run.policy.run.grace.0)];
            self.work_while(None, |run| !run.sweeps.is_empty());
            self.work_while(Some(ANSWER_WITHIN), |run| run.job.is_some());
            self.run.private_tmux.as_ref().map(std::fs::remove_dir_all);
        }
        self.crew.stop_relaying();
        let limit = Some(self.run.policy.checkpoint.timeout.0 * 2 + ANSWER_WITHIN);
        // Earlier ones first, so that this is never dropped as one too many.
        self.wait_for(Task::Checkpoint, limit);
        self.crew.checkpoint(occasion);
        self.wait_for(Task::Checkpoint, limit);
    }

    fn finish_reading(&mut self) {
        // A slow reader gets every byte, unless someone wants the run over.
        let is_unhurried = |run: &Self| run.asked_to_end.is_none() && run.end != Some(End::Stopped);
        self.work_while(None, |run| run.crew.is_busy_with(Task::Relay) && is_unhurried(run));
        self.wait_for(Task::Relay, Some(ANSWER_WITHIN));
        self.crew.stop_logging();
        self.crew.ask_watcher(Request::Conclude(self.run.recorder.verdict()));
        self.wait_for(Task::Check, Some(ANSWER_WITHIN));
        self.wait_for(Task::Watcher, Some(LAST_LOOK_WITHIN));
        self.wait_for(Task::Log, Some(ANSWER_WITHIN));
    }

    fn close(mut self) -> Ending {
        self.origin.reclaim_terminal();
        if matches!(self.end, Some(End::Stopped | End::SupervisorDied)) {
            self.origin.mend_terminal();
        }
        let ending = self.run.close();
        let recorder = &mut self.run.recorder;
        // One of high confidence was said when it opened its incident.
        let best = recorder
            .best_finding()
            .filter(|best| best.confidence == Confidence::Medium && recorder.verdict().outcome == Outcome::Failed);
        best.map(Finding::with_fix).into_iter().for_each(|finding| recorder.voice.say(finding));
        if self.end == Some(End::Stopped) {
            let id = &self.run.opening.id;
            let more =
                if recorder.home().is_some() { format!("; `loopwarden show {id}` tells why") } else { String::new() };
            recorder.voice.say(format!("the run was stopped{more}"));
        }
        recorder.voice.release();
        ending
    }
}
