//! Decides on a tool call before it runs: allows it, refuses it, or holds it for a person.
//!
//! The engine hears only of the calls that hit a rule, since a record for every hook would double the journal. Commands
//! are matched before they get here: the journal keeps only a redacted excerpt, so a match here would not replay.

use super::incidents::Topic;
use super::scope::Breach;
use super::{Engine, feedback};
use loopwarden_model::text::rounded;
use loopwarden_model::{Action, AgentRequest, Answer, ProposedCall, RequestId, SensitiveText};
use std::collections::BTreeMap;
use std::time::Duration;

/// The run is handed over at this many refused edits outside its scope.
const MOST_TRIES: u32 = 3;
/// After a refusal, the agent has this long to record it and to hear why, before the run is handed over.
const HEARD_WITHIN: Duration = Duration::from_secs(5);
const STOP_HERE: &str = "The run goes to a person now. Do not try another way: end your turn.";
const GO_ON_WITHOUT: &str = "Do not run it another way. Go on with what you can do without it.";

#[derive(Default)]
pub struct Calls {
    held: BTreeMap<RequestId, HeldCall>,
    /// Refused edits outside the scope, since the last hand-over.
    tries: u32,
    /// When a refusal hands the run over. Until then, every call is refused.
    pub hand_over_at: Option<Duration>,
}

pub struct HeldCall {
    summary: String,
    until: Duration,
    discards_work: bool,
}

impl Calls {
    pub fn next_deadline(&self) -> Option<Duration> {
        self.held.values().map(|held| held.until).chain(self.hand_over_at).min()
    }

    /// The summary of the call that has waited longest.
    pub fn first_held(&self) -> Option<&str> {
        self.held.values().next().map(|held| &*held.summary)
    }
}

fn refusal_message(reason: &str, advice: &str) -> String {
    format!("loopwarden, which supervises this run, refused this call: {reason}. {advice}")
}

impl Engine {
    /// Whether the call needs a decision. Any other call runs unrecorded.
    pub fn is_concerned_by(&self, call: &ProposedCall) -> bool {
        call.needs_approval.is_some()
            || call.discards_work
            || self.calls.hand_over_at.is_some()
            || !self.breaches_of(call).is_empty()
    }

    /// Whether this request is a call that we hold. Any other request is a dialog.
    pub fn holds_call(&self, request: RequestId) -> bool {
        self.calls.held.contains_key(&request)
    }

    pub(super) fn refusal_of_answer(&self, request: RequestId) -> Option<&'static str> {
        let is_dialog = self.agents.values().any(|agent| agent.dialog.as_ref().is_some_and(|open| open.id == request));
        if !self.phase.is_agent_live() || !is_dialog && !self.holds_call(request) {
            Some("that request no longer waits for an answer")
        } else {
            self.clock.halt.is_some().then_some("the run is paused; `resume` it, and then answer")
        }
    }

    pub(super) fn on_call_proposed(&mut self, call: &ProposedCall) {
        let breaches = self.breaches_of(call);
        if !breaches.is_empty() {
            self.refuse_breaches(call.id, breaches);
        } else if self.calls.hand_over_at.is_some() {
            self.refuse(call.id, "an earlier call was refused", STOP_HERE);
        } else if let Some(request) = &call.needs_approval {
            self.hold(request, call.discards_work);
        } else {
            self.actions.push(Action::AllowCall { call: call.id, needs_checkpoint: call.discards_work });
        }
    }

    fn refuse(&mut self, call: RequestId, reason: &str, advice: &str) {
        let message = refusal_message(reason, advice).into();
        self.actions.push(Action::RefuseCall { call, reason: reason.to_owned(), message });
    }

    fn refuse_breaches(&mut self, call: RequestId, breaches: Vec<Breach>) {
        let reason = breaches.iter().map(|breach| &*breach.rule).collect::<Vec<_>>().join("; ");
        self.calls.tries += 1;
        if breaches.iter().all(|breach| !breach.is_risk) && self.calls.tries < MOST_TRIES {
            let allowed = self.policy.scope.allow.patterns.join(", ");
            let advice = if self.policy.scope.autonomy == crate::Autonomy::Advise {
                "Change no file, and give your advice in words.".to_owned()
            } else {
                format!("Only these paths may change: {allowed}. Do not make the change another way.")
            };
            return self.refuse(call, &reason, &advice);
        }
        self.refuse(call, &reason, STOP_HERE);
        self.scope.note_refused(breaches);
        self.calls.tries = 0;
        self.calls.hand_over_at.get_or_insert(self.clock.now() + HEARD_WITHIN);
    }

    pub(super) fn hand_over_for_refusal(&mut self) {
        self.calls.hand_over_at = None;
        self.judge_scope();
    }

    fn no_answer(&self) -> String {
        format!("it is in risk.ask, and nobody approved it within {}", rounded(self.policy.risk.ask_timeout.0))
    }

    fn hold(&mut self, request: &AgentRequest, discards_work: bool) {
        let call = request.id;
        if !self.phase.is_agent_live() {
            return self.refuse(call, "it is in risk.ask, and the attempt has ended", GO_ON_WITHOUT);
        }
        let timeout = self.policy.risk.ask_timeout.0;
        let summary = format!("a command in risk.ask waits {} for approval: {}", rounded(timeout), request.summary());
        let held = HeldCall { summary: summary.clone(), until: self.clock.now() + timeout, discards_work };
        self.calls.held.insert(call, held);
        self.actions.push(Action::HoldCall { call, otherwise: refusal_message(&self.no_answer(), GO_ON_WITHOUT) });
        self.open_request(Topic::HeldCall(call), summary, "a command in risk.ask waits for approval", request.clone());
    }

    pub(super) fn release_call(&mut self, call: RequestId) -> Option<HeldCall> {
        let held = self.calls.held.remove(&call)?;
        self.resolve(&Topic::HeldCall(call));
        let now = self.clock.watched();
        for agent in self.agents.values_mut().chain([&mut self.command]).filter(|agent| !agent.waits_for_a_person()) {
            agent.sign_of_life(now, "the end of a wait for approval");
        }
        Some(held)
    }

    /// An answer to a dialog needs nothing more, since it is observed only once the dialog has taken it.
    pub(super) fn on_request_answered(&mut self, call: RequestId, answer: &Answer<SensitiveText>) {
        const REJECTED: &str = "it is in risk.ask, and a person rejected it";
        let Some(held) = self.release_call(call) else { return };
        match answer {
            Answer::Approve => self.actions.push(Action::AllowCall { call, needs_checkpoint: held.discards_work }),
            Answer::Reject => self.refuse(call, REJECTED, GO_ON_WITHOUT),
            Answer::Reply(words) => {
                let message = words.map(|words| refusal_message(REJECTED, &feedback::from_a_person(words)));
                self.actions.push(Action::RefuseCall { call, reason: REJECTED.to_owned(), message });
            }
        }
    }

    /// A hook that the sweep ends would let its call through, so the call is refused first.
    pub(super) fn refuse_held_calls(&mut self) {
        while let Some(call) = self.calls.held.keys().next().copied() {
            self.release_call(call);
            self.refuse(call, "it is in risk.ask, and the turn ended with no answer", GO_ON_WITHOUT);
        }
    }

    pub(super) fn check_call_deadlines(&mut self) {
        let now = self.clock.now();
        let overdue = self.calls.held.iter().filter(|(_, held)| held.until <= now).map(|(call, _)| *call);
        for call in overdue.collect::<Vec<_>>() {
            self.release_call(call);
            self.refuse(call, &self.no_answer(), GO_ON_WITHOUT);
        }
        if self.calls.hand_over_at.is_some_and(|due| due <= now) {
            self.hand_over_for_refusal();
        }
    }
}
