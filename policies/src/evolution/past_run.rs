//! An ended run, prepared for learning: how each attempt ended, and what a person replied.

use crate::replay::PolicyReplay;
use crate::{Engine, Loaded, Policy};
use loopwarden_model::{Action, Answer, CauseKind, Entry, IncidentKind, Mode, Observation, Record, RunId, RunReport};
use serde::Serialize;
use std::time::Duration;

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RunClass {
    HardFailure,
    FalseAlarm,
    LateStop,
    Rework,
    ManualRecovery,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum AttemptResult {
    /// The attempt succeeded, or a person approved it. Stopping it would be a false stop.
    Healthy,
    /// Stopped for a stall, so what the agent would have done next is unknown.
    StoppedForStall,
    /// Ended by a person, a deadline or a budget.
    Interrupted,
    #[default]
    Failed,
}

#[derive(Default)]
pub(super) struct Attempt {
    pub end: AttemptResult,
    /// The attempt's observations, timed from its start.
    records: Vec<Record>,
    had_stall: bool,
}

/// The last thing that a person told the run.
pub(super) struct Reply {
    pub about: IncidentKind,
    /// Digests of the failure's narrow cause and its broad cause.
    pub causes: [String; 2],
    pub text: String,
}

pub struct PastRun {
    pub report: RunReport,
    pub(super) attempts: Vec<Attempt>,
    pub(super) reply: Option<Reply>,
    /// What the agent was told at tier 1.
    feedback: Vec<String>,
}

/// The point where a policy first finds a stall in an attempt, or else the attempt's end.
#[derive(Clone, Copy, Default)]
pub(super) struct StallPoint {
    pub is_flagged: bool,
    /// No evidence followed the stall.
    pub is_final: bool,
    pub since_evidence: Duration,
    pub steps: u64,
    pub tokens: u64,
}

fn opens_stall(action: &Action) -> bool {
    matches!(action, Action::OpenIncident(incident) if incident.kind == IncidentKind::Stall)
}

impl Attempt {
    fn absorb(&mut self, record: &Record, began: Duration) {
        if let Entry::Observed(observation) = &record.entry
            && !matches!(observation, Observation::ResourcesMeasured(_) | Observation::TreeRecorded { .. })
        {
            self.records.push(Record { elapsed: record.elapsed.saturating_sub(began), ..record.clone() });
        }
        let Entry::Decided(action) = &record.entry else { return };
        self.had_stall |= opens_stall(action);
        if let Action::StopRun { cause } | Action::StopProcess { cause, .. } = action
            && cause.kind == CauseKind::Stall
        {
            self.end = AttemptResult::StoppedForStall;
        } else if let Action::StopRun { cause } = action
            && matches!(cause.kind, CauseKind::Requested | CauseKind::Deadline | CauseKind::Budget)
        {
            self.end = AttemptResult::Interrupted;
        }
    }

    pub fn replay(&self, policy: &Policy) -> StallPoint {
        let mut policy_replay = PolicyReplay::new(Engine::new(RunId::default(), policy.clone(), Mode::WatchOnly));
        let mut stop = StallPoint::default();
        let mut evidence_at = Duration::ZERO;
        for record in &self.records {
            let Entry::Observed(observation) = &record.entry else { continue };
            if stop.is_flagged {
                stop.is_final &= !observation.is_evidence();
                continue;
            }
            policy_replay.take(record);
            let flagged_at = policy_replay.decided.drain(..).find(|(_, action)| opens_stall(action)).map(|(at, _)| at);
            stop.since_evidence = flagged_at.unwrap_or(record.elapsed).saturating_sub(evidence_at);
            stop.is_flagged = flagged_at.is_some();
            stop.is_final = flagged_at.is_some() && !observation.is_evidence();
            evidence_at = if observation.is_evidence() { record.elapsed } else { evidence_at };
            stop.steps += u64::from(matches!(observation, Observation::StepTaken { .. }));
            if let Observation::TokensUsed { call, .. } = observation {
                stop.tokens = stop.tokens.saturating_add(call.tokens.spent());
            }
        }
        stop
    }
}

impl PastRun {
    /// `None` for a journal that never opened or has not closed.
    pub fn read(records: Vec<Record>) -> Option<Self> {
        let Entry::Opened(opening) = &records.first()?.entry else { return None };
        let mut engine = Engine::for_run(opening, Loaded::from_json("", &opening.policy).ok()?.policy);
        let mut run = Self { report: RunReport::default(), attempts: Vec::new(), reply: None, feedback: Vec::new() };
        let mut began = None;
        for record in records {
            if let Entry::Observed(Observation::Answered { answer: Answer::Reply(text), .. }) = &record.entry {
                let text = text.redacted().to_owned();
                run.reply = engine.failure_causes().map(|(about, causes)| Reply { about, causes, text });
            }
            crate::replay::exactly(&mut engine, [record.clone()]);
            if matches!(record.entry, Entry::Observed(Observation::AttemptStarted { .. })) {
                began = Some(record.elapsed);
                run.attempts.push(Attempt::default());
            }
            if let Some((began, attempt)) = began.zip(run.attempts.last_mut()) {
                attempt.absorb(&record, began);
            }
            if matches!(record.entry, Entry::Observed(Observation::AttemptSettled(_))) {
                began = None;
            }
            if let Entry::Decided(Action::StartAttempt { message: text, .. } | Action::Send { text, .. }) =
                &record.entry
            {
                run.feedback.push(text.redacted().to_owned());
            }
            run.report.absorb(record);
        }
        let (is_approved, has_succeeded) = (run.report.review.is_some(), run.has_succeeded());
        let is_healthy = |last: &&mut Attempt| has_succeeded && (is_approved || last.end == AttemptResult::Failed);
        if let Some(last) = run.attempts.last_mut().filter(is_healthy) {
            last.end = AttemptResult::Healthy;
        }
        (!run.report.is_live()).then_some(run)
    }

    pub fn has_succeeded(&self) -> bool {
        self.report.delivery().is_some_and(|result| result.has_succeeded)
    }

    pub fn was_told(&self, advice: &str) -> bool {
        self.feedback.iter().any(|text| text.contains(advice))
    }

    /// Whether this run, or a run that its last reply started, succeeded.
    pub(super) fn was_fixed_by_reply(&self, all: &[Self]) -> bool {
        let is_follow_up =
            |other: &Self| other.report.follows.as_ref() == Some(&self.report.id) && other.reply.is_none();
        self.has_succeeded() || all.iter().any(|other| is_follow_up(other) && other.has_succeeded())
    }

    /// `None` for a run that went well, or that its user ended while it was going well.
    pub fn class(&self, all: &[Self]) -> Option<RunClass> {
        let last = self.attempts.last();
        let result = self.report.delivery();
        let has_stalled = |end| last.is_some_and(|last| last.end == end && last.had_stall);
        let had_nothing_new = || {
            let Some(last) = last.filter(|last| last.end == AttemptResult::Interrupted) else { return false };
            let is_evidence = |record: &&Record| matches!(&record.entry, Entry::Observed(seen) if seen.is_evidence());
            let evidence = last.records.iter().rfind(is_evidence);
            evidence.zip(last.records.last()).is_some_and(|(evidence, last)| evidence.elapsed * 2 < last.elapsed)
        };
        Some(match result {
            _ if self.reply.is_some() && self.was_fixed_by_reply(all) => RunClass::ManualRecovery,
            _ if has_stalled(AttemptResult::Healthy) => RunClass::FalseAlarm,
            _ if has_stalled(AttemptResult::Interrupted) || had_nothing_new() => RunClass::LateStop,
            Some(result) if !result.has_succeeded && !self.report.outcome?.is_success() => RunClass::HardFailure,
            Some(result) if !result.has_succeeded || self.report.retries > 0 => RunClass::Rework,
            _ => return None,
        })
    }
}
