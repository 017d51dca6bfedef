//! Works out the doubts about a claim of success, and who is to hear of them.
//!
//! A doubt that is only reported opens no incident, since an incident pages and stays open until it is answered.

use super::Engine;
use super::asking::{self, Request};
use super::doubt_texts::{Tally, describe, failure_of, remedy};
use super::phase::{Attempt, FollowUp, Phase, Settling};
use crate::DoubtAction;
use loopwarden_model::text::excerpt;
use loopwarden_model::{
    Action, Activity, CauseKind, Doubt, DoubtKind, IncidentKind, Mode, Outcome, Step, Verdict, Weakening,
};
use std::time::Duration;

#[derive(Default)]
pub struct Doubts {
    /// As the report has them.
    current: Vec<Doubt>,
    turn: Turn,
    /// Whether the files differ from the run's start, if git could tell.
    has_changes: Option<bool>,
    /// What stands in for `has_changes` outside git.
    has_seen_changes: bool,
    weakened: Vec<Weakening>,
    /// What the last verification's counts of tests give reason to doubt.
    pub too_few_tests: Option<String>,
    /// The newest prompt asks for an answer or a review.
    was_asked_for_words: bool,
    was_sent_back: bool,
    approved: Vec<Doubt>,
    /// A person at the interface has gone on in spite of these, so they are only reported.
    seen: Vec<Doubt>,
}

/// What is known of a headless attempt, or of an interface's newest turn.
#[derive(Default)]
struct Turn {
    request: Option<Request>,
    mentions_a_refusal: bool,
    denied: Tally,
    has_worked_since_denial: bool,
    unfinished: Tally,
    has_changed_files: bool,
    wait: Wait,
}

/// An interface's wait for its next prompt.
#[derive(Clone, Copy, Default, PartialEq)]
enum Wait {
    #[default]
    NotBegun,
    /// On the watched clock. `None` while somebody is typing.
    Since(Option<Duration>),
    /// It has outlasted `stall.patience.person`, so nobody is at the keyboard.
    Unanswered,
}

impl Doubts {
    pub fn note_last_message(&mut self, text: &str) {
        let plain = text.to_lowercase();
        self.turn.request = asking::request_in(text).filter(|request| !request.is_offer || !self.was_asked_for_words);
        self.turn.mentions_a_refusal = ["permission", "denied", "not allowed", "approv", "blocked", "rejected"]
            .iter()
            .any(|word| plain.contains(word));
    }

    pub fn note_denial(&mut self, call: &str) {
        self.turn.denied.add(format!("`{}`", excerpt(call, 100)));
        self.turn.has_worked_since_denial = false;
    }

    pub fn note_unfinished(&mut self, work: &str) {
        self.turn.unfinished.add(excerpt(work, 100));
    }

    pub fn note_step(&mut self, step: &Step) {
        let tool = step.tool.to_lowercase();
        self.turn.has_worked_since_denial |= !step.failed;
        // A quick edit may come before the first look at the files.
        if !step.failed
            && !tool.contains("todo")
            && ["edit", "write", "patch", "replace"].iter().any(|verb| tool.contains(verb))
        {
            self.note_changes();
        }
    }

    pub fn note_changes(&mut self) {
        (self.has_seen_changes, self.turn.has_changed_files) = (true, true);
    }

    /// The turn's doubts are being dealt with, so the wait must not raise them again.
    fn stop_waiting(&mut self) {
        if self.turn.wait != Wait::Unanswered {
            self.turn.wait = Wait::NotBegun;
        }
    }

    pub fn note_activity(&mut self, now: Duration, activity: &Activity, is_in_turn: bool) {
        if is_in_turn || matches!(self.turn.wait, Wait::Since(_)) {
            self.turn.wait = Wait::Since((*activity == Activity::Idle).then_some(now));
        }
    }
}

impl Engine {
    fn find_doubts(&self) -> Vec<Doubt> {
        let Doubts { turn, weakened, too_few_tests, .. } = &self.doubts;
        let is_interactive = self.verification.is_interactive;
        // A person at the keyboard has read the question, and refused the tool themselves.
        let is_alone = !is_interactive || turn.wait == Wait::Unanswered;
        let has_changes = self.doubts.has_changes.unwrap_or(self.doubts.has_seen_changes);
        let is_open =
            |request: &&Request| !has_changes || is_interactive && !turn.has_changed_files && !request.is_offer;
        let question = turn.request.as_ref().filter(|request| is_alone && is_open(request));
        let has_result = has_changes || self.doubts.was_asked_for_words;
        let has_found_another_way = has_result && turn.has_worked_since_denial && !turn.mentions_a_refusal;
        let is_denied = is_alone && turn.denied.count > 0 && !has_found_another_way;
        let is_unverified = self.mode == Mode::WatchOnly && !self.policy.verify.is_empty();
        let found = [
            (
                DoubtKind::Question,
                question
                    .map(|request| format!("the agent changed nothing, and asks: {}", excerpt(&request.sentence, 300))),
            ),
            (DoubtKind::ToolsDenied, is_denied.then(|| format!("the agent was denied {}", turn.denied.list()))),
            (
                DoubtKind::Unfinished,
                (turn.unfinished.count > 0)
                    .then(|| format!("the agent ended with work still under way: {}", turn.unfinished.list())),
            ),
            (
                DoubtKind::TestsWeakened,
                (!weakened.is_empty()).then(|| format!("the tests were weakened: {}", describe(weakened))),
            ),
            (DoubtKind::NoTestsRan, too_few_tests.clone()),
            (
                DoubtKind::NotVerified,
                is_unverified.then(|| "the run was only watched, so its verification did not run".to_owned()),
            ),
        ];
        found.into_iter().filter_map(|(kind, summary)| Some(Doubt { kind, summary: summary? })).collect()
    }

    pub(super) fn set_doubts(&mut self, mut doubts: Vec<Doubt>) {
        doubts
            .retain(|doubt| !self.policy.doubts.ignore.contains(&doubt.kind) && !self.doubts.approved.contains(doubt));
        if doubts != self.doubts.current {
            self.doubts.current.clone_from(&doubts);
            self.actions.push(Action::SetDoubts { doubts });
        }
    }

    /// For a new attempt, whose claim will be judged afresh.
    pub(super) fn forget_doubts(&mut self) {
        (self.doubts.turn, self.doubts.has_changes, self.doubts.too_few_tests) = Default::default();
        self.set_doubts(Vec::new());
    }

    /// In an interface, a prompt answers whatever was waiting for a person.
    pub(super) fn answer_doubts_with_prompt(&mut self, prompt: &str) {
        self.doubts.was_asked_for_words = asking::asks_for_words(prompt);
        self.doubts.turn.request = None;
        if self.verification.is_interactive && self.phase.is_agent_live() {
            self.withdraw_doubts();
        }
    }

    /// An interface that goes on by itself, as when background work ends, was not waiting for a person after all.
    pub(super) fn withdraw_unanswered_doubts(&mut self) {
        if self.doubts.turn.wait == Wait::Unanswered && self.phase.is_agent_live() {
            self.withdraw_doubts();
            self.doubts.turn.wait = Wait::Since(None);
        }
    }

    fn withdraw_doubts(&mut self) {
        if self.has_failure(IncidentKind::Doubt) && !self.escalation.is_below_person() {
            let lasts = |doubt: &&Doubt| !matches!(doubt.kind, DoubtKind::Question | DoubtKind::ToolsDenied);
            self.doubts.seen = self.doubts.current.iter().filter(lasts).cloned().collect();
            self.end_escalation();
            if self.phase.is_handed_over() {
                self.enter(Phase::Running);
            }
        }
        self.forget_doubts();
    }

    /// An ended attempt keeps its doubts in the report, beside the approval.
    pub(super) fn approve_doubts(&mut self) {
        if self.phase.is_agent_live() {
            self.doubts.approved.extend(self.doubts.current.clone());
            self.set_doubts(Vec::new());
        }
    }

    /// When an interface will have sat at its prompt for too long, on the watched clock.
    pub(super) fn unanswered_at(&self) -> Option<Duration> {
        let (Wait::Since(since), Phase::Running) = (self.doubts.turn.wait, &self.phase) else { return None };
        Some(since? + self.policy.stall.patience.person.0?)
    }

    pub(super) fn check_unanswered(&mut self) {
        if self.unanswered_at().is_some_and(|due| due <= self.clock.watched()) {
            self.doubts.turn.wait = Wait::Unanswered;
            self.actions.push(Action::ReviewWork);
        }
    }

    pub(super) fn on_work_reviewed(&mut self, has_changes: Option<bool>, weakened: &[Weakening]) {
        (self.doubts.has_changes, self.doubts.weakened) = (has_changes, weakened.to_vec());
        let has_other_failure = self.escalation.failure.is_some() && !self.has_failure(IncidentKind::Doubt);
        if matches!(self.phase, Phase::Running) && self.doubts.turn.wait == Wait::Unanswered && !has_other_failure {
            self.raise_doubts();
        }
    }

    /// Reports the doubts about the agent's claim. Returns whether they went to the agent or a person.
    pub(super) fn raise_doubts(&mut self) -> bool {
        self.set_doubts(self.find_doubts());
        let open: Vec<_> =
            self.doubts.current.iter().filter(|doubt| !self.doubts.seen.contains(doubt)).cloned().collect();
        let is_live = self.phase.is_agent_live();
        let has_reached_person = self.has_failure(IncidentKind::Doubt) && !self.escalation.is_below_person();
        let was_closed_by_user = self.verification.is_interactive && !is_live;
        let may_escalate = self.mode == Mode::Enforce && self.policy.doubts.action == DoubtAction::Escalate;
        if open.is_empty() || !may_escalate || was_closed_by_user && !has_reached_person {
            return false;
        }
        let remedies: Option<Vec<_>> = open.iter().map(|doubt| remedy(doubt.kind)).collect();
        self.escalation.can_tell_agent |= is_live;
        self.doubts.stop_waiting();
        let failure = failure_of(&open);
        match remedies.filter(|_| !self.doubts.was_sent_back && !was_closed_by_user && self.may_send_back()) {
            Some(remedies) => {
                self.doubts.was_sent_back = true;
                self.send_back(failure, remedies.join(" "));
            }
            None => self.give_to_person(failure),
        }
        true
    }

    /// Hands the run over, since no work of the agent's is known to have caused the failure.
    pub(super) fn doubt_unverifiable(&mut self, summary: String) {
        let doubt = Doubt { kind: DoubtKind::NotVerified, summary };
        self.set_doubts([self.find_doubts(), vec![doubt.clone()]].concat());
        self.doubts.stop_waiting();
        if self.phase.is_agent_live() && (self.doubts.seen.contains(&doubt) || !self.doubts.current.contains(&doubt)) {
            self.end_escalation();
            return self.end_follow_up();
        }
        // Policy may ignore this kind of doubt, but a check that fails has still not passed.
        let mut doubts = self.doubts.current.clone();
        doubts.extend((!doubts.contains(&doubt)).then_some(doubt));
        self.give_to_person(failure_of(&doubts));
    }

    /// Gives the report the doubts that stand when the run closes with this verdict.
    pub(super) fn settle_doubts(&mut self, verdict: &Verdict) {
        let has_unchecked_claim = match &self.phase {
            Phase::Settling(Settling { verdict: claim, .. })
            | Phase::FollowUp(Attempt::Ended(claim), FollowUp::Verifying) => {
                claim.outcome == Outcome::Done && !self.policy.verify.is_empty() && !self.verification.is_interactive
            }
            Phase::Queued(_) | Phase::Starting | Phase::Running | Phase::FollowUp(..) | Phase::Closed(_) => false,
        };
        let was_cut_off = matches!(verdict.cause.kind, CauseKind::Deadline | CauseKind::Budget)
            || verdict.cause.kind == CauseKind::Signalled && self.end_causes.sender_of_term().is_some();
        if verdict.outcome.is_success() {
            self.set_doubts(self.find_doubts());
        } else if has_unchecked_claim && was_cut_off {
            let summary = "the agent claimed to be done, and the run was ended before its work was verified".to_owned();
            self.set_doubts([self.find_doubts(), vec![Doubt { kind: DoubtKind::NotVerified, summary }]].concat());
        }
    }
}
