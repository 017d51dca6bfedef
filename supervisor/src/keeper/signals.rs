//! The event loop's handling of signals to the run, and of the agent's stops, continuations and exit.

use super::event_loop::EventLoop;
use super::events::Work;
use super::process::guard_channel::GuardMessage;
use super::process::pause::Pause;
use crate::checkpoint::SaveTrigger;
use crate::os::signals::{self, ReceivedSignal};
use loopwarden_model::Observation;
use loopwarden_probes::processes::Entry;
use nix::libc::{SIGCONT, SIGHUP, SIGINT, SIGTERM, SIGTSTP};
use rustix::process::WaitStatus;
use std::time::{Duration, Instant};

/// The longest that TERM and HUP wait for a checkpoint, and that an exit waits for the guard.
const LONGEST_DELAY: Duration = Duration::from_secs(2);

impl EventLoop {
    pub fn take_signal(&mut self, signal: ReceivedSignal) {
        if let Some(observation) = signal.observation() {
            self.observe(observation);
        }
        if signal.asks_to_end() {
            (self.trigger, self.is_hurried) = (SaveTrigger::Teardown, true);
        }
        let may_precede_teardown = matches!(signal.number, SIGTERM | SIGHUP);
        if may_precede_teardown && self.held_signals.is_none() && self.workers.checkpoint(SaveTrigger::Teardown) {
            self.held_signals = Some((Vec::new(), Instant::now() + LONGEST_DELAY));
        }
        match &mut self.held_signals {
            Some((held, _)) => held.push(signal),
            None => self.pass_on(&signal),
        }
    }

    pub fn release_signals_if_due(&mut self) {
        let is_saved = !self.workers.is_busy_with(Work::Checkpoint);
        if let Some((held, _)) = self.held_signals.take_if(|(_, until)| is_saved || *until <= Instant::now()) {
            for signal in &held {
                self.pass_on(signal);
            }
        }
    }

    pub fn pass_on(&mut self, signal: &ReceivedSignal) {
        if let Some(agent) = &mut self.agent {
            agent.pass_on(signal, &self.origin);
        }
        // A frozen agent could not answer the signal.
        if matches!(signal.number, SIGTERM | SIGHUP | SIGINT | SIGCONT) {
            self.thaw();
        }
    }

    pub fn take_agent_status(&mut self, status: WaitStatus) {
        let Some(agent) = &mut self.agent else { return };
        let is_live = self.run.recorder.engine.is_agent_live();
        if let Some(ending) = signals::ending(status) {
            agent.ended(&ending, &self.origin);
            self.agent = None;
            // A signal to the launcher's whole group may have ended the agent before the guard could report it.
            if let Some(guard) = self.guard.as_ref().filter(|_| is_live) {
                guard.send(&GuardMessage::CatchUp);
                self.workers.expect(Work::GuardCatchUp);
            }
            self.unreported_exit = Some((ending, Instant::now() + LONGEST_DELAY));
        } else if let Some(signal) = status.stopping_signal() {
            let guard = self.guard.as_ref().filter(|_| !self.run.opening.detached);
            // A stop that our own pause caused may be reported after that pause has ended.
            let is_stopped = Entry::find(agent.id).is_some_and(|agent| agent.is_stopped);
            if self.pause.is_none()
                && is_live
                && is_stopped
                && guard.is_none_or(|guard| agent.stopped(signal, &self.origin, guard))
            {
                self.pause = Some(Pause::default());
                let has_shell = !self.run.opening.detached && (self.origin.has_terminal || signal == SIGTSTP);
                let is_attended = has_shell || self.workers.has_viewer();
                self.observe(Observation::AgentSuspended { signal: signals::name(signal), is_attended });
            }
        } else {
            agent.continued(&self.origin);
            self.thaw();
        }
    }

    pub fn report_exit_if_due(&mut self) {
        let has_caught_up = !self.workers.is_busy_with(Work::GuardCatchUp);
        if let Some((ending, _)) = self.unreported_exit.take_if(|(_, until)| has_caught_up || *until <= Instant::now())
        {
            self.observe(Observation::AttemptEnded { ending });
        }
    }

    pub fn freeze(&mut self, reason: String) {
        if self.pause.is_none() {
            self.pause = Some(Pause::begin(self.sparing.clone()));
            self.workers.checkpoint(SaveTrigger::Routine);
            self.observe(Observation::RunPaused { reason });
        }
    }

    pub fn thaw(&mut self) {
        if let Some(pause) = self.pause.take() {
            self.run.end_idle_time();
            if self.agent.is_none() {
                self.run.begin_idle_time();
            }
            pause.end();
            self.observe(Observation::RunResumed);
            self.workers.restart_health_checks();
        }
    }
}
