//! What a run tells people: its status, and why it refuses a command.

use super::Engine;
use super::clock::Halt;
use super::phase::{AfterSettling, Attempt, FollowUp, Phase, Settling};
use loopwarden_model::{Action, Activity, Answer, Observation, State, Status};

impl Engine {
    /// Why the run cannot take this command now. The keeper tells the person, and does not record the command.
    pub fn refusal(&self, command: &Observation) -> Option<&'static str> {
        if let Observation::RequestAnswered { request, .. } = command {
            return self.refusal_of_answer(*request);
        }
        let is_answer = matches!(command, Observation::Answered { .. });
        let is_reply = matches!(command, Observation::Answered { answer: Answer::Reply(_), .. });
        let has_dialog = self.agents.values().any(|agent| matches!(agent.activity, Activity::Dialog { .. }));
        match self.phase {
            _ if matches!(command, Observation::StopRequested { .. }) => None,
            Phase::Queued(_) => Some("the run is queued, and has not started"),
            Phase::Starting | Phase::Settling(Settling { next: AfterSettling::Judge, .. }) => {
                is_answer.then_some("an attempt is starting or ending just now; try again in a moment")
            }
            Phase::Running | Phase::FollowUp(Attempt::Live, _) if is_reply && !self.verification.is_interactive => {
                Some("its agent is at work and has no prompt; `stop` the run, and then reply")
            }
            Phase::Running | Phase::FollowUp(Attempt::Live, _) => {
                (is_reply && has_dialog).then_some("a dialog is open, and must be answered first")
            }
            Phase::FollowUp(Attempt::Ended(_), _) => None,
            Phase::Settling(_) | Phase::Closed(_) => Some("the run is ending"),
        }
    }

    pub(super) fn announce_statuses(&mut self) {
        for (name, agent) in &mut self.agents {
            let status = agent.assess(self.clock.watched()).0;
            if std::mem::replace(&mut agent.status, status.clone()) != status {
                self.actions.push(Action::SetStatus { agent: Some(name.clone()), status });
            }
        }
        if let Some(status) = self.run_status().filter(|status| *status != self.status) {
            self.status = status.clone();
            self.actions.push(Action::SetStatus { agent: None, status });
        }
    }

    /// `None` in the short phases, which keep the status that the run had before.
    fn run_status(&self) -> Option<Status> {
        let paused = self.pause_request.as_ref().map(|reason| Status::new(State::Paused, reason));
        let queued = self.queue_reason.as_ref().map(|reason| Status::new(State::Queued, reason));
        let of_phase = match &self.phase {
            Phase::Starting | Phase::Settling(_) | Phase::Closed(_) => return None,
            Phase::Queued(_) => None,
            Phase::Running => Some(self.running_status()),
            Phase::FollowUp(_, follow_up) => Some(self.follow_up_status(follow_up)),
        };
        paused.or(queued).or(of_phase)
    }

    fn follow_up_status(&self, follow_up: &FollowUp) -> Status {
        let why = self.escalation.cause().summary;
        match follow_up {
            FollowUp::Verifying => Status::new(State::Verifying, "the agent claims to be done"),
            FollowUp::Backoff(_) => Status::new(State::Queued, format!("it will be tried again: {why}")),
            FollowUp::Parked(reason) | FollowUp::Frozen(reason) => Status::new(State::Parked, reason),
            FollowUp::Mediating => Status::new(State::Queued, format!("the mediator is asked: {why}")),
            FollowUp::HandedOver(_) => Status::new(State::NeedsHuman, format!("handed over: {why}")),
        }
    }

    /// The status of the agent that most needs attention.
    fn running_status(&self) -> Status {
        match (&self.clock.halt, &self.calls_held) {
            (Some(Halt::Paused(reason)), _) => return Status::new(State::Paused, reason),
            (Some(Halt::Stuck(reason)), _) => return Status::new(State::Stalled, reason),
            (None, Some(reason)) => return Status::new(State::Throttled, reason),
            (None, None) => {}
        }
        if let Some(summary) = self.calls.first_held() {
            return Status::new(State::NeedsHuman, summary);
        }
        let looping =
            self.agents.iter().filter(|(_, agent)| agent.looping.is_some()).map(|(name, agent)| (Some(name), agent));
        let statuses = self.judged().chain(looping).map(|(name, agent)| (name, agent.assess(self.clock.watched()).0));
        match statuses.min_by_key(|(_, status)| status.state) {
            Some((Some(name), status)) if self.agents.len() > 1 => {
                Status::new(status.state, format!("{}: {}", name.in_words(), status.reason))
            }
            other => other.map(|(_, status)| status).unwrap_or_default(),
        }
    }
}
