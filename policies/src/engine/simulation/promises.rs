//! The promises that the simulation asserts. They are judged by the model's own record, and never by the engine's.

use super::inputs::SECRET;
use super::keeper::{Pending, World};
use crate::{Autonomy, DoubtAction};
use loopwarden_model::{Action, Answer, Ending, Entry, Mode, Observation, Outcome, RequestId, Signal};
use std::time::Duration;

/// With nobody answering, a run starts no more than its retries, its mediator's rounds and one start already granted.
const MOST_UNATTENDED_RETRIES: u32 = 2 + 2 + 1;

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct Truth {
    pub attempts: u32,
    /// Counts the agent's changes to the files.
    pub version: u32,
    /// The version that the last verification passed.
    pub verified_version: Option<u32>,
    pub has_stray_file: bool,
    pub has_doubts: bool,
    pub is_closed: bool,
    /// The calls that wait for a decision, and the last that a person approved.
    pub open_calls: Vec<RequestId>,
    approved_call: Option<RequestId>,
    has_unapproved_breach: bool,
    has_approval: bool,
    /// Something has ended the run for good.
    must_end: bool,
    was_sent_term: bool,
    was_signalled: bool,
    is_paused: bool,
    tokens: u64,
    retries: u32,
}

impl World {
    #[track_caller]
    pub fn require(&self, holds: bool, broken_promise: &str) {
        let history =
            || self.journal.iter().map(|record| format!("{:?} {:?}", record.elapsed, record.entry)).collect::<Vec<_>>();
        assert!(holds, "{}\nseed {}: {broken_promise}", history().join("\n"), self.seed);
    }

    pub fn note_observation(&mut self, observation: &Observation) {
        let is_settling = self.has_pending(|pending| *pending == Pending::Settle);
        let (truth, is_enforcing) = (&mut self.truth, self.mode == Mode::Enforce);
        if let Observation::SignalReceived { signal, .. } = observation {
            truth.was_signalled = true;
            truth.was_sent_term |= *signal == Signal::TERM;
            truth.must_end |= signal.asks_to_end() && !self.is_agent_live;
        } else if let Observation::TokensUsed { call, .. } = observation {
            truth.tokens += call.tokens.spent();
            truth.must_end |= is_enforcing && self.engine.policy.budget.of_run().is_set() && truth.tokens >= 5000;
        } else if let Observation::CallProposed(call) = observation {
            truth.open_calls.push(call.id);
        } else if let Observation::RequestAnswered { request, .. } = observation {
            truth.approved_call = Some(*request);
        } else if let Observation::Answered { answer, .. } = observation {
            truth.must_end |= *answer == Answer::Reject;
            truth.has_approval |= *answer == Answer::Approve;
            truth.has_unapproved_breach &= *answer != Answer::Approve;
        }
        truth.attempts += u32::from(matches!(observation, Observation::AttemptStarted { .. }));
        truth.has_unapproved_breach |= matches!(observation, Observation::FilesChanged { .. }) && !truth.is_closed;
        truth.must_end |= matches!(observation, Observation::StopRequested { .. } | Observation::SupervisorDied { .. })
            || is_enforcing && matches!(observation, Observation::BudgetReached { .. })
            || truth.was_sent_term && !self.is_agent_live;
        truth.is_paused |= matches!(observation, Observation::PauseRequested { .. });
        // The sweep thaws an agent only to end it, and the person's pause still holds.
        let is_continued = *observation == Observation::RunResumed && self.is_agent_live && !is_settling;
        truth.is_paused &= *observation != Observation::ResumeRequested && !is_continued;
    }

    fn has_pending(&self, is_wanted: impl Fn(&Pending) -> bool) -> bool {
        self.pending.iter().any(|(_, pending)| is_wanted(pending))
    }

    pub fn check_action(&mut self, action: &Action) {
        let starts_agent = matches!(action, Action::StartFirstAttempt | Action::StartAttempt { .. });
        let gives_work = starts_agent || matches!(action, Action::Send { .. });
        let starts_helper = matches!(action, Action::Verify | Action::AskMediator { .. });
        if gives_work || starts_helper {
            self.require(!self.truth.must_end && !self.truth.is_closed, "something starts after a stop or a signal");
            self.require(!self.truth.is_paused, "something starts during a pause");
        }
        if gives_work || starts_helper || *action == Action::Close {
            let has_helper =
                self.has_pending(|pending| matches!(pending, Pending::Verification(_) | Pending::Mediation));
            self.require(!has_helper, "a verification or a mediator outlives its phase");
        }
        if starts_agent || *action == Action::Close {
            let has_agent = self.is_agent_live || self.has_pending(|pending| *pending == Pending::Start);
            self.require(!has_agent, "an agent is left running");
        }
        if let Action::StartAttempt { message: text, .. } | Action::Send { text, .. } = action {
            self.require(!text.original().contains("[redacted]"), "the agent is given redacted text");
        }
        if let Action::AllowCall { call, .. } | Action::RefuseCall { call, .. } = action {
            let is_refused = matches!(action, Action::RefuseCall { .. });
            self.require(is_refused || self.truth.approved_call == Some(*call), "a call runs unapproved");
            self.require(self.truth.open_calls.contains(call), "a call is decided twice");
            self.truth.open_calls.retain(|open| open != call);
        }
        let is_sweep = matches!(action, Action::Settle { .. } | Action::Close);
        self.require(
            !is_sweep || self.truth.open_calls.is_empty(),
            "a held call is left to a hook that is being ended",
        );
        self.truth.retries += u32::from(matches!(action, Action::StartAttempt { is_retry: true, .. }));
        if *action == Action::Close {
            self.truth.is_closed = true;
            self.check_verdict();
        }
    }

    fn check_verdict(&self) {
        let (verdict, policy, truth) = (self.engine.verdict(), &self.engine.policy, &self.truth);
        self.require(verdict.outcome != Outcome::Lost, "a run that was closed counts as lost");
        if self.mode != Mode::Enforce {
            return;
        }
        if !policy.verify.is_empty() && (verdict.outcome.is_success() || verdict.exit == Ending::Code(0)) {
            let is_verified = verdict.outcome == Outcome::Verified && truth.verified_version == Some(truth.version);
            self.require(is_verified, "a good outcome or status without a verification of the final files");
        }
        if verdict.outcome.is_success() || verdict.exit == Ending::Code(0) {
            self.require(!policy.limits_paths() || !truth.has_unapproved_breach, "a good outcome in spite of a breach");
            self.require(policy.scope.autonomy != Autonomy::Draft || truth.has_approval, "a draft passes unapproved");
            let must_escalate =
                policy.doubts.action == DoubtAction::Escalate && !self.is_interactive && !truth.must_end;
            self.require(
                !must_escalate || !truth.has_doubts || truth.has_approval || truth.was_signalled,
                "a doubt passes unapproved",
            );
        }
    }

    fn run_without_input(&mut self) {
        let until = self.now + Duration::from_hours(48);
        while self.take_next_event(until) {}
    }

    /// Ends the run from whatever phase it is in: by `stop`, by TERM, or by nobody answering and every attempt failing.
    pub fn bring_to_an_end(&mut self) {
        let way = self.random.u8(..3);
        if self.has_exited || self.truth.must_end {
            // Nothing more may be needed.
        } else if way == 0 {
            self.command(Observation::StopRequested { by: None, person: None });
        } else if way == 1 {
            self.signal(&Signal::TERM);
            self.exit(Ending::Code(0));
        } else {
            self.truth.retries = 0;
            for _ in 0..20 {
                if self.truth.is_paused {
                    self.command(Observation::ResumeRequested);
                }
                self.exit(Ending::Code(1));
                self.run_without_input();
            }
            self.require(self.truth.retries <= MOST_UNATTENDED_RETRIES, "retries go on without end");
        }
        self.run_without_input();
        self.require(self.has_exited, "the run does not end");
    }

    pub fn check_replay(&self) {
        let decision = |record: &loopwarden_model::Record| {
            if let Entry::Decided(action) = &record.entry { Some((record.elapsed, action.clone())) } else { None }
        };
        let (engine, replayed) = self.replayed();
        let live: Vec<_> = self.journal.iter().filter_map(decision).collect();
        let difference = replayed.iter().zip(&live).find(|(replayed, live)| replayed != live);
        self.require(
            replayed == live && engine.verdict() == self.engine.verdict(),
            &format!("the replay differs from the live run, first in {difference:?}"),
        );
        self.require(!serde_json::to_string(&self.journal).unwrap().contains(SECRET), "the journal holds a secret");
    }
}
