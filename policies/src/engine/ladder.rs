//! What follows a failure: it goes to the agent, then to a mediator, then to a person, and the answer comes back.

use super::Engine;
use loopwarden_model::text::rounded;
use loopwarden_model::{
    Action, Answer, Cause, CauseKind, Ending, IncidentKind, Mediation, Mode, Outcome, State, Status, Verdict,
};
use std::time::Duration;

#[derive(Clone, Default, PartialEq)]
pub enum Phase {
    /// The agent has the work.
    #[default]
    Working,
    Verifying,
    /// It waits for its backoff and its turn, and is then given this message.
    Retrying {
        message: String,
    },
    Parked {
        reason: String,
    },
    Frozen {
        reason: String,
    },
    Mediating,
    /// It stays until then, on the run's own clock.
    HandedOver {
        until: Option<Duration>,
    },
}

pub struct Failure {
    pub kind: IncidentKind,
    pub cause: Cause,
    /// What the agent is shown besides the cause.
    pub evidence: String,
    /// Equal for failures that are the same; `None` for one that trying again may cure by itself.
    pub digest: Option<u64>,
    pub is_mendable: bool,
}

#[derive(Default)]
pub struct Ladder {
    pub phase: Phase,
    /// How the last attempt ended, while no agent runs and the run goes on.
    pub between: Option<Verdict>,
    /// The incident that is climbing, and its tier.
    pub incident: Option<(String, u8)>,
    pub failure: Option<Failure>,
    /// The agent can be given a message: by typing, or by another attempt.
    pub can_tell: bool,
    /// The files have changed, or a note has come, since the last failure.
    pub has_news: bool,
    retries: u32,
    rounds: u32,
}

impl Ladder {
    pub fn is_agent_live(&self) -> bool {
        self.between.is_none()
    }

    /// Its incident has yet to reach a person.
    pub fn is_climbing(&self) -> bool {
        self.incident.as_ref().is_some_and(|(_, tier)| *tier < 3)
    }

    fn cause(&self) -> Cause {
        self.failure
            .as_ref()
            .map_or_else(|| Cause::new(CauseKind::Exited, "the run was handed over"), |failure| failure.cause.clone())
    }

    /// The run's status, unless that is the agent's to say.
    pub fn status(&self) -> Option<Status> {
        let why = || self.cause().summary;
        Some(match &self.phase {
            Phase::Working => return None,
            Phase::Verifying => Status::new(State::Verifying, "the agent claims to be done"),
            Phase::Retrying { .. } => Status::new(State::Queued, format!("it will be tried again: {}", why())),
            Phase::Parked { reason } | Phase::Frozen { reason } => Status::new(State::Parked, reason),
            Phase::Mediating => Status::new(State::Queued, format!("the mediator is asked: {}", why())),
            Phase::HandedOver { .. } => Status::new(State::NeedsHuman, format!("handed over: {}", why())),
        })
    }
}

impl Engine {
    pub(super) fn enter(&mut self, phase: Phase) {
        let is_waiting = matches!(phase, Phase::Parked { .. } | Phase::HandedOver { .. });
        self.clock.rest(is_waiting && !self.ladder.is_agent_live());
        self.ladder.phase = phase;
    }

    pub(super) fn has_lower_tiers(&self) -> bool {
        self.mode == Mode::Enforce && (self.retries_allowed() > 0 || self.policy.mediator.is_set())
    }

    fn retries_allowed(&self) -> u32 {
        self.policy.restart.retries.max((self.policy.stall.action == crate::StallAction::Nudge).into())
    }

    /// Moves the climbing incident to this tier, opening it if need be.
    fn climb(&mut self, tier: u8) {
        let Some((kind, summary)) =
            self.ladder.failure.as_ref().map(|failure| (failure.kind, failure.cause.summary.clone()))
        else {
            return;
        };
        match self.ladder.incident.take() {
            // One that a person has had is never taken back from them.
            Some((id, known)) if known < 3 || tier == 3 => {
                self.actions.push(Action::MoveIncident { id: id.clone(), tier, kind, summary });
                self.ladder.incident = Some((id, tier));
            }
            earlier => {
                self.actions.extend(earlier.map(|(id, _)| Action::ResolveIncident { id }));
                self.ladder.incident = Some((self.open_at_tier(kind, summary, tier), tier));
            }
        }
    }

    pub(super) fn close_case(&mut self) {
        self.actions.extend(self.ladder.incident.take().map(|(id, _)| Action::ResolveIncident { id }));
        (self.ladder.failure, self.ladder.retries, self.ladder.rounds) = (None, 0, 0);
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        let has_news = std::mem::take(&mut self.ladder.has_news);
        let is_repeat = failure.digest.is_some()
            && !has_news
            && self.ladder.failure.as_ref().is_some_and(|last| last.digest == failure.digest);
        let has_tier_one = self.mode == Mode::Enforce && self.ladder.can_tell && self.retries_allowed() > 0;
        let may_retry =
            has_tier_one && failure.is_mendable && !is_repeat && self.ladder.retries < self.retries_allowed();
        // What no retry can mend has an incident of its own: a finding's, or the provider's.
        let is_told = !failure.is_mendable && self.ladder.incident.is_none();
        let is_news = failure.kind != IncidentKind::Failure || self.ladder.incident.is_some() || self.has_notifier;
        self.ladder.failure = Some(failure);
        if may_retry {
            self.climb(1);
            let wait = self.policy.restart.backoff.doubled(self.ladder.retries);
            self.ladder.retries += 1;
            self.retry(None, wait);
        } else if self.mode == Mode::Enforce && self.policy.mediator.is_set() {
            self.mediate();
        } else if has_tier_one {
            (!is_told).then(|| self.climb(3));
            self.hand_over();
        } else {
            (is_news && !is_told).then(|| self.climb(3));
            self.conclude(None);
        }
    }

    fn mediate(&mut self) {
        if self.ladder.rounds >= self.policy.mediator.rounds {
            self.climb(3);
            return self.hand_over();
        }
        self.ladder.rounds += 1;
        self.climb(2);
        self.enter(Phase::Mediating);
        self.actions.extend(self.ladder.incident.clone().map(|(incident, _)| Action::AskMediator { incident }));
    }

    fn retry(&mut self, advice: Option<&str>, wait: Duration) {
        self.enter(Phase::Retrying { message: self.feedback(advice) });
        self.actions.push(Action::AwaitAdmission { from: None, wait });
    }

    pub(super) fn take_turn(&mut self) {
        match self.ladder.phase.clone() {
            Phase::Retrying { message } if self.ladder.is_agent_live() => {
                self.enter(Phase::Working);
                self.actions.push(Action::Send { agent: None, text: message });
                self.expect_work();
            }
            Phase::Retrying { message } => self.start_attempt(message, true),
            Phase::Parked { .. } => self.unpark(),
            Phase::Frozen { .. } => {
                self.enter(Phase::Working);
                self.actions.push(Action::Thaw);
            }
            Phase::Working | Phase::Verifying | Phase::Mediating | Phase::HandedOver { .. } => {}
        }
    }

    pub(super) fn start_attempt(&mut self, message: String, is_retry: bool) {
        self.ladder.between = None;
        self.enter(Phase::Working);
        self.actions.push(Action::StartAttempt { message, is_retry });
    }

    /// A message that could not be typed has reached nobody.
    pub(super) fn note_unsent(&mut self, problem: &str) {
        self.parking.confirm_by = None;
        if self.ladder.is_climbing() {
            self.climb(3);
            self.hand_over();
        } else {
            let summary = format!("a message could not be given to the agent: {problem}");
            self.open_lasting(super::Topic::Restart, IncidentKind::NeedsHuman, summary);
        }
    }

    pub(super) fn take_mediation(&mut self, mediation: &Mediation) {
        match mediation {
            _ if self.ladder.phase != Phase::Mediating => {}
            Mediation::Retry { advice } if self.ladder.can_tell => {
                self.retry(Some(&format!("A mediator advises: {advice}")), Duration::ZERO);
            }
            Mediation::Stop { reason } => {
                let cause = self.ladder.cause();
                self.close_case();
                self.stop_run(Cause::new(cause.kind, format!("{}; the mediator stopped it: {reason}", cause.summary)));
            }
            Mediation::Retry { .. } | Mediation::Escalate { .. } => {
                self.climb(3);
                self.hand_over();
            }
        }
    }

    /// For what goes straight to a person, with no retry.
    pub(super) fn refer(&mut self, kind: IncidentKind, cause: Cause) {
        self.close_case();
        self.ladder.failure = Some(Failure { kind, cause, evidence: String::new(), digest: None, is_mendable: false });
        self.climb(3);
    }

    pub(super) fn handed_over(&self) -> Verdict {
        Verdict { outcome: Outcome::HandedOver, cause: self.ladder.cause(), exit: Ending::HANDED_OVER }
    }

    /// An interface stays as it is, and a detached run waits for its answer.
    pub(super) fn hand_over(&mut self) {
        if self.ladder.is_agent_live() {
            self.enter(Phase::HandedOver { until: None });
        } else if self.is_detached {
            self.enter(Phase::HandedOver { until: self.policy.escalate.wait.0.map(|wait| self.clock.now() + wait) });
        } else {
            self.conclude(Some(self.handed_over()));
        }
    }

    /// Ends a run whose agent has ended, as its last attempt did unless told otherwise.
    pub(super) fn conclude(&mut self, verdict: Option<Verdict>) {
        if let Some(last) = self.ladder.between.take() {
            self.circumstances.conclude(verdict.unwrap_or(last));
        }
        self.enter(Phase::Working);
    }

    pub(super) fn gives_up_at(&self) -> Option<Duration> {
        if let Phase::HandedOver { until } = self.ladder.phase { until } else { None }
    }

    pub(super) fn give_up_waiting(&mut self) {
        let (mut verdict, wait) = (self.handed_over(), rounded(self.policy.escalate.wait.0.unwrap_or_default()));
        verdict.cause.summary = format!("{}; no answer came within {wait}", verdict.cause.summary);
        self.conclude(Some(verdict));
    }

    pub(super) fn take_answer(&mut self, incident: &str, answer: &Answer) {
        self.actions.push(Action::ResolveIncident { id: incident.to_owned() });
        let is_awaited = matches!(self.ladder.phase, Phase::HandedOver { .. });
        let kind = self.ladder.failure.as_ref().map(|failure| failure.kind);
        let is_about_another =
            self.ladder.incident.as_ref().is_some_and(|(own, _)| own != incident && !incident.is_empty());
        // What was handed over is approved by name, and never along with something else.
        if *answer == Answer::Approve && is_about_another && is_awaited {
            return;
        }
        self.claims.excuse_breaches(*answer == Answer::Approve);
        match answer {
            Answer::Reject if is_awaited && !self.ladder.is_agent_live() => self.conclude(Some(self.handed_over())),
            Answer::Reject => self.stop_run(Cause::new(CauseKind::Rejected, "a person rejected the work")),
            Answer::Approve if !is_awaited => {}
            Answer::Approve if self.ladder.is_agent_live() => {
                self.close_case();
                self.enter(Phase::Working);
                self.actions.push(Action::Thaw);
            }
            Answer::Approve if kind == Some(IncidentKind::Scope) => {
                self.close_case();
                match self.ladder.between.as_ref().is_some_and(|last| last.outcome.is_success()) {
                    true => self.check_claim(),
                    false if self.ladder.can_tell => self
                        .retry(Some("A person has approved what you did so far. Go on with the task."), Duration::ZERO),
                    false => self.conclude(None),
                }
            }
            Answer::Approve => self.conclude((kind != Some(IncidentKind::Approval)).then(|| self.handed_over())),
            Answer::Reply(text) => {
                let said = super::feedback::from_a_person(text);
                let message = if is_awaited { self.feedback(Some(&said)) } else { said };
                self.close_case();
                self.actions.extend(is_awaited.then_some(Action::Thaw));
                self.enter(Phase::Retrying { message });
                self.actions.push(Action::AwaitAdmission { from: None, wait: Duration::ZERO });
            }
        }
    }
}
