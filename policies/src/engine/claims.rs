//! Judges an attempt that has ended, and an interface that has ended a turn: its scope first, and then its claim.

use super::Engine;
use super::ladder::{Failure, Phase};
use crate::settings::escalation::Autonomy;
use loopwarden_model::text::excerpt;
use loopwarden_model::{
    Action, Activity, AttemptReview, Cause, CauseKind, Confidence, Ending, IncidentKind, Mode, Outcome, Verdict,
    Verification,
};
use std::collections::BTreeSet;

const BREACHES_NAMED: usize = 5;

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct Claims {
    /// The files have changed since they were last verified.
    pub is_dirty: bool,
    /// A turn has ended, and the look that shows whether it changed anything is on its way.
    pub is_turn_over: bool,
    /// Changes that the next look finds are verification's own.
    pub is_absorbing: bool,
    /// The wrapped command is an interface that a person could type into.
    pub is_interactive: bool,
    /// An interface's last verdict, with the cause if it failed.
    last: Option<Result<(), Cause>>,
    /// A failure from outside that waits for the attempt's end.
    reported: Option<String>,
    breaches: BTreeSet<String>,
    approved: BTreeSet<String>,
    /// Those that the agent has been told of, and has until the attempt's end to undo.
    tolerated: BTreeSet<String>,
}

impl Claims {
    pub fn has_report(&self) -> bool {
        self.reported.is_some()
    }

    pub fn excuse_breaches(&mut self, is_approved: bool) {
        if is_approved { &mut self.approved } else { &mut self.tolerated }.extend(self.breaches.iter().cloned());
    }

    fn breach(&self) -> Option<Cause> {
        let open: Vec<_> = self
            .breaches
            .iter()
            .filter(|one| !self.approved.contains(*one) && !self.tolerated.contains(*one))
            .cloned()
            .collect();
        let more =
            open.len().checked_sub(BREACHES_NAMED).filter(|more| *more > 0).map(|more| format!("; and {more} more"));
        (!open.is_empty()).then(|| {
            Cause::new(CauseKind::Scope, open[..open.len().min(BREACHES_NAMED)].join("; ") + &more.unwrap_or_default())
        })
    }
}

fn digest_of(text: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(text.as_bytes())
}

impl Engine {
    /// `is_whole`: these are all the paths that are out of bounds now, and earlier ones have been undone.
    pub(super) fn judge_scope(&mut self, breaches: &[String], is_whole: bool) {
        self.claims.breaches.retain(|known| !is_whole || known.starts_with('`'));
        self.claims.breaches.extend(breaches.iter().cloned());
        let is_known = self.ladder.failure.as_ref().is_some_and(|failure| failure.kind == IncidentKind::Scope);
        let Some(cause) = self.claims.breach().filter(|_| !is_known && self.circumstances.is_running()) else { return };
        self.refer(IncidentKind::Scope, cause.clone());
        if self.claims.is_interactive && self.mode == Mode::Enforce {
            self.actions.push(Action::Freeze { reason: cause.summary });
            self.hand_over();
        } else {
            self.enforce(Action::StopRun { cause });
        }
    }

    /// All that the attempt wrote has been read, so it can be told whether the run is over.
    pub(super) fn settle_attempt(&mut self, aftermath: &AttemptReview) {
        self.judge_metering();
        self.claims.tolerated.clear();
        self.claims.is_dirty |= self.ladder.phase == Phase::Verifying;
        let (is_final, was_handed_over) =
            (self.circumstances.is_final(self.clock.now()), matches!(self.ladder.phase, Phase::HandedOver { .. }));
        let Some(verdict) = self.circumstances.reopen() else { return };
        self.ladder.between = Some(verdict.clone());
        self.ladder.can_tell = aftermath.is_resumable || self.policy.restart.any_command;
        self.agents.clear();
        self.enter(Phase::Working);
        let was_closed = self.claims.is_interactive
            && matches!(verdict.cause.kind, CauseKind::Exited | CauseKind::Signalled | CauseKind::Requested)
            && (is_final || matches!(verdict.exit, Ending::Code(_)));
        let stands =
            self.claims.last.clone().filter(|last| was_closed && (last.is_err() && is_final || !self.claims.is_dirty));
        let is_referred = self.ladder.failure.as_ref().is_some_and(|failure| failure.kind == IncidentKind::Scope);
        if let Some(cause) =
            self.claims.breach().or((verdict.cause.kind == CauseKind::Scope).then(|| verdict.cause.clone()))
        {
            (!is_referred).then(|| self.refer(IncidentKind::Scope, cause));
            match self.mode {
                Mode::Enforce if is_final => self.conclude(Some(self.handed_over())),
                Mode::Enforce => self.hand_over(),
                Mode::Child | Mode::WatchOnly => self.conclude(None),
            }
        } else if let Some(last) = stands {
            match last {
                Ok(()) => self.accept(Outcome::Verified, !is_final),
                Err(_) if was_handed_over => self.conclude(Some(self.handed_over())),
                Err(cause) => {
                    self.conclude(Some(Verdict { outcome: Outcome::Failed, cause, exit: Ending::HANDED_OVER }));
                }
            }
        } else if is_final || self.mode != Mode::Enforce {
            self.tell_of_an_outside_end(&verdict);
            self.conclude(None);
        } else if let Some(limit) = self.usage_limit().filter(|_| self.ladder.can_tell && !was_closed) {
            self.park(limit);
        } else if let Some(log) = self.claims.reported.take() {
            self.take_report(&log);
        } else if verdict.outcome.is_success() {
            self.check_claim();
        } else if was_closed {
            self.conclude(None);
        } else {
            self.fail(self.failure_of(&verdict, aftermath));
        }
    }

    /// A launcher's timeout is a death that somebody should hear of, and Ctrl-C is not.
    fn tell_of_an_outside_end(&mut self, verdict: &Verdict) {
        if self.circumstances.was_terminated() && self.has_notifier {
            self.open_incident(IncidentKind::Failure, verdict.cause.summary.clone());
        }
    }

    fn failure_of(&self, verdict: &Verdict, aftermath: &AttemptReview) -> Failure {
        let (cause, trouble) = (verdict.cause.clone(), self.parking.trouble.map(|trouble| trouble.kind));
        let kind = match cause.kind {
            CauseKind::Stall => IncidentKind::Stall,
            CauseKind::Health => IncidentKind::Health,
            CauseKind::Limit => IncidentKind::Limit,
            _ => IncidentKind::Failure,
        };
        let is_the_fleets =
            trouble.is_some_and(|kind| !kind.is_passing()) && self.policy.breaker.provider_errors.0.is_some();
        let is_barred = self.findings.first().is_some_and(|finding| finding.confidence == Confidence::High);
        let words = Some(&aftermath.last_words)
            .filter(|words| !words.is_empty() && kind == IncidentKind::Failure && !aftermath.is_resumable);
        let sameness = if kind == IncidentKind::Failure {
            format!("{} {}", verdict.exit, aftermath.digest)
        } else {
            kind.to_string()
        };
        Failure {
            kind,
            cause,
            evidence: words.map(|words| format!("Its output ended with:\n{words}")).unwrap_or_default(),
            digest: (!trouble.is_some_and(loopwarden_model::ProviderErrorKind::is_passing))
                .then(|| digest_of(&sameness)),
            is_mendable: !is_barred && !is_the_fleets,
        }
    }

    pub(super) fn check_claim(&mut self) {
        if self.policy.verify.is_empty() {
            return self.accept(Outcome::Done, true);
        }
        self.claims.is_absorbing = true;
        self.enter(Phase::Verifying);
        self.actions.push(Action::Verify);
    }

    fn accept(&mut self, outcome: Outcome, may_wait: bool) {
        self.close_case();
        let Some(claim) = &mut self.ladder.between else { return self.enter(Phase::Working) };
        claim.outcome = outcome;
        if self.policy.scope.autonomy != Autonomy::Draft {
            return self.conclude(None);
        }
        self.refer(
            IncidentKind::Approval,
            Cause::new(CauseKind::Approval, format!("the draft is {outcome}, and waits for approval")),
        );
        if may_wait { self.hand_over() } else { self.conclude(Some(self.handed_over())) }
    }

    pub(super) fn take_verification(&mut self, results: &[Verification]) {
        if self.ladder.phase != Phase::Verifying || !self.circumstances.is_running() {
            return;
        }
        self.claims.is_absorbing = true;
        self.actions.push(Action::Look);
        let Some(failed) = results.iter().find(|result| !result.passed) else {
            self.claims.last = Some(Ok(()));
            return self.accept(Outcome::Verified, true);
        };
        let cause = Cause::new(
            CauseKind::Verification,
            format!("verification failed: `{}` {}", excerpt(&failed.command, 100), failed.ending),
        );
        self.fail_claim(cause, format!("Its output ended with:\n{}", failed.output), failed.digest);
    }

    fn fail_claim(&mut self, cause: Cause, evidence: String, digest: u64) {
        self.claims.last = Some(Err(cause.clone()));
        match &mut self.ladder.between {
            Some(claim) => {
                *claim = Verdict { outcome: Outcome::Failed, cause: cause.clone(), exit: Ending::HANDED_OVER }
            }
            None => self.ladder.can_tell = true,
        }
        self.fail(Failure {
            kind: IncidentKind::Verification,
            cause,
            evidence,
            digest: Some(digest),
            is_mendable: true,
        });
    }

    /// A failure from outside, such as CI's. An agent that is at work hears of it when it is done.
    pub(super) fn take_report(&mut self, log: &str) {
        let is_at_rest =
            self.claims.is_interactive && self.agents.values().all(|agent| agent.activity == Activity::Idle);
        if self.ladder.is_agent_live() && !is_at_rest {
            self.claims.reported = Some(log.to_owned());
        } else {
            let (cause, evidence) = super::feedback::outside_failure(log);
            self.fail_claim(cause, evidence, digest_of(log));
        }
    }

    /// An interface claims to be done by ending a turn with changes that nothing has verified.
    pub(super) fn end_turn(&mut self) {
        let is_free = matches!(self.ladder.phase, Phase::Working | Phase::HandedOver { until: None })
            && self.clock.paused_because().is_none();
        if !is_free
            || !std::mem::take(&mut self.claims.is_turn_over)
            || !self.circumstances.is_running()
            || self.mode != Mode::Enforce
        {
            return;
        }
        // One that was given a failure and changed nothing has answered it all the same.
        let is_answer = self.ladder.phase == Phase::Working && self.ladder.is_climbing();
        if let Some(log) = self.claims.reported.take() {
            self.take_report(&log);
        } else if (self.claims.is_dirty || is_answer) && !self.policy.verify.is_empty() {
            self.claims.is_dirty = false;
            self.check_claim();
        } else if is_answer {
            self.close_case();
        }
    }
}
