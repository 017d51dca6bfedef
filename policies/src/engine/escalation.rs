//! Escalates a failure to the agent, then to a mediator, then to a person, and takes their answers.

use super::incidents::{Description, Topic};
use super::phase::{Attempt, FollowUp, Phase};
use super::{Engine, feedback};
use loopwarden_model::text::rounded;
use loopwarden_model::{
    Action, Answer, Cancellable, Cause, CauseKind, Ending, IncidentKind, Mediation, Mode, Outcome, SensitiveText,
    Verdict,
};
use std::time::Duration;

pub const AGENT_TIER: u8 = 1;
const MEDIATOR_TIER: u8 = 2;
pub const PERSON_TIER: u8 = 3;

pub struct Failure {
    pub kind: IncidentKind,
    pub cause: Cause,
    /// See [`loopwarden_model::Incident::headline`].
    pub headline: Option<String>,
    /// The cause without times. Stored advice is matched by a digest of this text, so its wording must not change.
    pub signature: String,
    /// What the agent is shown besides the cause.
    pub evidence: SensitiveText,
    /// Equal for failures that are the same. `None` for a failure that may pass by itself.
    pub digest: Option<u64>,
    pub is_retryable: bool,
}

impl Failure {
    pub fn new(kind: IncidentKind, cause: Cause) -> Self {
        let signature = cause.summary.clone();
        Self {
            kind,
            cause,
            headline: None,
            signature,
            evidence: SensitiveText::default(),
            digest: None,
            is_retryable: false,
        }
    }
}

#[derive(Default)]
pub struct Escalation {
    /// The id and tier of the incident that is being escalated.
    pub incident: Option<(String, u8)>,
    pub failure: Option<Failure>,
    /// The agent can be given a message, by typing or by another attempt.
    pub can_tell_agent: bool,
    /// The files have changed, or a note has come, since the last failure.
    pub has_new_evidence: bool,
    /// The limit of the CLI's own at which the attempt has stopped.
    pub own_limit: Option<String>,
    /// A conversation has been left for a new one, which a run does only once.
    pub has_started_afresh: bool,
    retries: u32,
    mediations: u32,
}

impl Escalation {
    /// Whether an incident is being escalated, and has not reached a person yet.
    pub fn is_below_person(&self) -> bool {
        self.incident.as_ref().is_some_and(|(_, tier)| *tier < PERSON_TIER)
    }

    pub fn cause(&self) -> Cause {
        let cause = self.failure.as_ref().map(|failure| failure.cause.clone());
        cause.unwrap_or_else(|| Cause::new(CauseKind::Exited, "the run was handed over"))
    }
}

impl Engine {
    pub(super) fn has_lower_tiers(&self) -> bool {
        self.mode == Mode::Enforce && (self.retries_allowed() > 0 || self.policy.mediator.is_set())
    }

    pub(super) fn has_failure(&self, kind: IncidentKind) -> bool {
        self.escalation.failure.as_ref().is_some_and(|failure| failure.kind == kind)
    }

    fn retries_allowed(&self) -> u32 {
        self.policy.restart.retries.max((self.policy.stall.action == crate::StallAction::Nudge).into())
    }

    /// Moves the failure's incident to this tier, and opens the incident if there is none.
    fn escalate_to(&mut self, tier: u8) {
        let Some(failure) = &self.escalation.failure else { return };
        let (kind, summary, headline) = (failure.kind, failure.cause.summary.clone(), failure.headline.clone());
        let id = match self.escalation.incident.take() {
            // An incident that has reached a person never moves back down. A new one is opened instead.
            Some((id, current)) if current < PERSON_TIER || tier == PERSON_TIER => {
                self.actions.push(Action::MoveIncident { id: id.clone(), tier, kind, summary, headline });
                id
            }
            earlier => {
                self.actions.extend(earlier.map(|(id, _)| Action::ResolveIncident { id }));
                self.open_at_tier(kind, Description { summary, headline }, tier)
            }
        };
        self.escalation.incident = Some((id, tier));
    }

    pub(super) fn end_escalation(&mut self) {
        self.actions.extend(self.escalation.incident.take().map(|(id, _)| Action::ResolveIncident { id }));
        (self.escalation.failure, self.escalation.retries, self.escalation.mediations) = (None, 0, 0);
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        let has_new_evidence = std::mem::take(&mut self.escalation.has_new_evidence);
        let is_repeat = failure.digest.is_some()
            && !has_new_evidence
            && self.escalation.failure.as_ref().is_some_and(|last| last.digest == failure.digest);
        let has_agent_tier = self.mode == Mode::Enforce && self.escalation.can_tell_agent && self.retries_allowed() > 0;
        let has_retries_left = self.escalation.retries < self.retries_allowed();
        let may_retry = has_agent_tier && has_retries_left && failure.is_retryable && !is_repeat;
        // A failure that no retry can fix already has an incident: a finding's, or the provider's.
        let has_other_incident = !failure.is_retryable && self.escalation.incident.is_none();
        let is_plain_exit = failure.kind == IncidentKind::Failure && self.escalation.incident.is_none();
        self.escalation.failure = Some(failure);
        if may_retry {
            self.escalate_to(AGENT_TIER);
            let wait = self.policy.restart.backoff.doubled(self.escalation.retries);
            self.escalation.retries += 1;
            self.retry(self.feedback(None), wait);
        } else if self.mode == Mode::Enforce && self.policy.mediator.is_set() {
            self.mediate();
        } else {
            // With no notifier, whoever reads the exit status knows of a plain exit already.
            if !has_other_incident && (has_agent_tier || !is_plain_exit || self.has_notifier) {
                self.escalate_to(PERSON_TIER);
            }
            if has_agent_tier { self.hand_over() } else { self.end_follow_up() }
        }
    }

    pub(super) fn may_send_back(&self) -> bool {
        self.escalation.can_tell_agent && self.escalation.retries < self.retries_allowed()
    }

    /// Gives the agent one more attempt or turn, with this advice.
    pub(super) fn send_back(&mut self, failure: Failure, advice: String) {
        self.escalation.failure = Some(failure);
        self.escalate_to(AGENT_TIER);
        self.escalation.retries += 1;
        self.retry(self.feedback(Some(advice.into())), Duration::ZERO);
    }

    /// Hands the run over, in the incident that is being escalated if there is one.
    pub(super) fn give_to_person(&mut self, failure: Failure) {
        self.escalation.failure = Some(failure);
        self.escalate_to_person();
    }

    /// The user set the limit, and every further attempt would get the whole of it again.
    pub(super) fn end_at_own_limit(&mut self, limit: &str, verdict: Verdict) {
        let summary = format!("the agent stopped at its own limit, {limit}");
        self.end_escalation();
        if self.has_notifier || self.has_lower_tiers() {
            self.open_incident(IncidentKind::Budget, summary.clone());
        }
        self.close(Verdict { cause: Cause::new(CauseKind::Budget, summary), ..verdict });
    }

    /// The lost attempt never heard its message, so the keeper repeats it, and this is not one of `restart.retries`.
    pub(super) fn start_afresh(&mut self) {
        self.escalation.has_started_afresh = true;
        self.retry(SensitiveText::default(), Duration::ZERO);
    }

    fn mediate(&mut self) {
        if self.escalation.mediations >= self.policy.mediator.rounds {
            return self.escalate_to_person();
        }
        self.escalation.mediations += 1;
        self.escalate_to(MEDIATOR_TIER);
        self.follow_up(FollowUp::Mediating);
        let incident = self.escalation.incident.clone().map(|(id, _)| id).unwrap_or_default();
        self.begin(Cancellable::Mediation, Action::AskMediator { incident });
    }

    fn retry(&mut self, message: SensitiveText, wait: Duration) {
        self.follow_up(FollowUp::Backoff(message));
        self.await_admission(None, wait);
    }

    fn escalate_to_person(&mut self) {
        self.escalate_to(PERSON_TIER);
        self.hand_over();
    }

    /// A message could not be typed, so the agent will not act on it.
    pub(super) fn on_message_unsent(&mut self, problem: &str) {
        self.parking.confirm_by = None;
        match self.phase {
            Phase::Running if self.escalation.is_below_person() => self.escalate_to_person(),
            Phase::Running | Phase::FollowUp(Attempt::Live, _) => {
                let summary = format!("a message could not be given to the agent: {problem}");
                self.open_lasting(Topic::Restart, IncidentKind::NeedsHuman, summary);
            }
            // The agent has ended, and the judging of its attempt decides what follows.
            Phase::Queued(_)
            | Phase::Starting
            | Phase::Settling(_)
            | Phase::FollowUp(Attempt::Ended(_), _)
            | Phase::Closed(_) => {}
        }
    }

    pub(super) fn on_mediated(&mut self, mediation: &Mediation) {
        if !self.finish(Cancellable::Mediation) {
            return;
        }
        match mediation {
            Mediation::Retry { advice } if self.escalation.can_tell_agent => {
                let advice = advice.map(|advice| format!("A mediator advises: {advice}"));
                self.retry(self.feedback(Some(advice)), Duration::ZERO);
            }
            Mediation::Stop { reason } => {
                let cause = self.escalation.cause();
                self.end_escalation();
                self.stop_run(Cause::new(cause.kind, format!("{}; the mediator stopped it: {reason}", cause.summary)));
            }
            Mediation::Retry { .. } | Mediation::Escalate { .. } => self.escalate_to_person(),
        }
    }

    /// Opens an incident for a failure that only a person may decide on.
    pub(super) fn refer_to_person(&mut self, failure: Failure) {
        self.end_escalation();
        self.escalation.failure = Some(failure);
        self.escalate_to(PERSON_TIER);
    }

    pub(super) fn handed_over(&self) -> Verdict {
        Verdict { outcome: Outcome::HandedOver, cause: self.escalation.cause(), exit: Ending::HANDED_OVER }
    }

    /// An interface stays as it is, a detached run waits for an answer, and any other run closes.
    pub(super) fn hand_over(&mut self) {
        if self.phase.is_agent_live() {
            self.follow_up(FollowUp::HandedOver(None));
        } else if self.is_detached {
            self.follow_up(FollowUp::HandedOver(self.policy.escalate.wait.0.map(|wait| self.clock.now() + wait)));
        } else {
            self.close(self.handed_over());
        }
    }

    pub(super) fn answer_deadline(&self) -> Option<Duration> {
        let Phase::FollowUp(_, FollowUp::HandedOver(until)) = self.phase else { return None };
        until.filter(|_| self.pause_request.is_none())
    }

    pub(super) fn give_up_waiting(&mut self) {
        let wait = rounded(self.policy.escalate.wait.0.unwrap_or_default());
        let mut verdict = self.handed_over();
        verdict.cause.summary = format!("{}; no answer came within {wait}", verdict.cause.summary);
        self.close(verdict);
    }

    pub(super) fn on_answer(&mut self, incident: &str, answer: &Answer<SensitiveText>) {
        match self.phase {
            Phase::Running | Phase::FollowUp(..) => {
                self.actions.push(Action::ResolveIncident { id: incident.to_owned() });
            }
            // The person was refused: see `refusal`.
            Phase::Queued(_) | Phase::Starting | Phase::Settling(_) | Phase::Closed(_) => return,
        }
        let is_awaited = self.phase.is_handed_over();
        let is_about_another =
            self.escalation.incident.as_ref().is_some_and(|(own, _)| own != incident && !incident.is_empty());
        match answer {
            Answer::Reject if is_awaited && !self.phase.is_agent_live() => self.close(self.handed_over()),
            Answer::Reject => self.stop_run(Cause::new(CauseKind::Rejected, "a person rejected the work")),
            // Approving one incident never approves another that was handed over.
            Answer::Approve if !is_awaited || is_about_another => {}
            Answer::Approve => self.approve(),
            Answer::Reply(text) => {
                self.scope.allow_current_breaches(false);
                let reply = text.map(feedback::from_a_person);
                let message = if is_awaited { self.feedback(Some(reply)) } else { reply };
                self.end_escalation();
                self.retry(message, Duration::ZERO);
            }
        }
    }

    fn approve(&mut self) {
        let refused = self.scope.refused_summary();
        self.scope.allow_current_breaches(true);
        if let Some(refused) = refused.filter(|_| self.phase.is_agent_live() || self.escalation.can_tell_agent) {
            self.end_escalation();
            let approval = format!("This was refused: {refused}. A person has now approved it. Go on with the task.");
            return self.retry(approval.into(), Duration::ZERO);
        }
        if self.has_failure(IncidentKind::Doubt) {
            self.approve_doubts();
        }
        let Some(has_claimed_success) = self.phase.last_verdict().map(|last| last.outcome.is_success()) else {
            self.end_escalation();
            return self.end_follow_up();
        };
        if self.has_failure(IncidentKind::Approval) || self.has_failure(IncidentKind::Doubt) && has_claimed_success {
            self.end_follow_up();
        } else if self.has_failure(IncidentKind::Scope) {
            self.end_escalation();
            if has_claimed_success {
                self.check_claim();
            } else if self.escalation.can_tell_agent {
                let approval = "A person has approved what you did so far. Go on with the task.";
                self.retry(self.feedback(Some(approval.into())), Duration::ZERO);
            } else {
                self.end_follow_up();
            }
        } else {
            self.close(self.handed_over());
        }
    }
}
