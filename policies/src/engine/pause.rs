//! A person's `pause` and `resume`, and an agent that job control has stopped.

use super::Engine;
use super::clock::Halt;
use super::incidents::Topic;
use super::phase::{FollowUp, Phase};
use loopwarden_model::{Action, IncidentKind, Signal};

impl Engine {
    /// The pause outlasts any change of phase: nothing is started or typed until `resume`.
    pub(super) fn on_pause_requested(&mut self, reason: String) {
        if self.phase.is_agent_live() {
            self.actions.push(Action::Freeze { reason: reason.clone() });
        }
        self.pause_request = Some(reason);
    }

    /// Also ends a backoff or a wait for a usage limit early.
    pub(super) fn on_resume_requested(&mut self) {
        if let (Some(_), Phase::FollowUp(_, FollowUp::HandedOver(Some(until)))) =
            (self.pause_request.take(), &mut self.phase)
        {
            *until = self.clock.now() + self.policy.escalate.wait.0.unwrap_or_default();
        }
        self.actions.push(Action::Thaw);
        self.actions.extend(self.started.held.take());
        self.on_admitted();
    }

    /// Only Ctrl-Z or a STOP at a terminal is surely a person's wish. Any other stop could go unnoticed all night.
    pub(super) fn on_agent_suspended(&mut self, signal: &Signal, is_attended: bool) {
        let reason = format!("the agent was stopped by {signal}");
        if !is_attended || ![Signal::TSTP, Signal::STOP].contains(signal) {
            let command = if is_attended { "fg".to_owned() } else { format!("loopwarden resume {}", self.id) };
            let summary = format!("{reason}, and does nothing until `{command}` continues it");
            self.open_lasting(Topic::Suspended, IncidentKind::NeedsHuman, summary);
        }
        self.clock.halt = Some(if is_attended { Halt::Paused(reason) } else { Halt::Stuck(reason) });
    }

    /// The run's processes go on, whether by `resume`, by `fg` or by a signal that the agent must answer.
    pub(super) fn on_resumed(&mut self) {
        self.clock.halt = None;
        self.resumed_at = self.clock.active();
        self.resolve(&Topic::Suspended);
        if self.phase.is_agent_live() && self.pause_request.take().is_some() {
            self.actions.extend(self.started.held.take());
            // With no wait left, the run was admitted during the pause.
            if self.started.work.is_none() {
                self.on_admitted();
            }
        }
        if matches!(self.phase, Phase::FollowUp(_, FollowUp::Frozen(_))) {
            self.enter(Phase::Running);
        }
    }
}
