//! Judges the agent's claim to be done, when an attempt has ended or an interface has ended a turn.

use super::Engine;
use super::earlier_checks::AtStart;
use super::escalation::Failure;
use super::phase::{AfterSettling, Attempt, FollowUp, Phase, Settling};
use super::{feedback, verdicts};
use crate::Autonomy;
use loopwarden_model::text::excerpt;
use loopwarden_model::{
    Action, Activity, AttemptReview, Cancellable, Cause, CauseKind, Confidence, Ending, IncidentKind, Mode, Outcome,
    SensitiveText, Verdict, Verification,
};

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct VerificationState {
    pub has_unverified_changes: bool,
    /// A turn has ended, and the next look shows whether it changed any file.
    pub is_turn_over: bool,
    /// Changes that the next look finds were made by verification, and not by the agent.
    pub expects_own_changes: bool,
    /// The wrapped command is an interface that a person could type into.
    pub is_interactive: bool,
    /// The last verification's result, with the cause if it failed.
    last_result: Option<Result<(), Cause>>,
    /// A log from `loopwarden fail`, which waits until the agent stops working.
    pub reported_failure: Option<SensitiveText>,
}

fn digest_of(text: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(text.as_bytes())
}

fn output_as_evidence(output: &SensitiveText) -> SensitiveText {
    output.map(|output| format!("Its output ended with:\n{output}"))
}

impl Engine {
    /// Whether anything but the agent's own word decides that the run succeeded.
    pub(super) fn has_checks(&self) -> bool {
        let policy = &self.policy;
        self.mode == Mode::Enforce
            && (self.needs_verification() || policy.has_call_rules() || policy.scope.autonomy == Autonomy::Draft)
    }

    pub(super) fn needs_verification(&self) -> bool {
        !self.policy.verify.is_empty() || self.verification.reported_failure.is_some()
    }

    /// Decides what follows an attempt, once all that it wrote has been read. Its scope comes first, and then its claim.
    pub(super) fn judge_attempt(
        &mut self,
        Settling { verdict, next, was_handed_over }: Settling,
        review: &AttemptReview,
    ) {
        self.judge_metering();
        self.agents.clear();
        self.scope.tolerated.clear();
        let own_limit = self
            .escalation
            .own_limit
            .take()
            .filter(|_| verdict.cause.kind == CauseKind::Exited && !verdict.outcome.is_success());
        let may_start_afresh = review.has_lost_conversation && !self.escalation.has_started_afresh;
        self.end_causes.agent_stopped = None;
        self.escalation.can_tell_agent = review.is_resumable || self.policy.restart.any_command;
        let interruption =
            if let AfterSettling::JudgeAndClose(interruption) = next { Some(interruption) } else { None };
        let is_final = interruption.is_some();
        let was_closed_by_user = self.verification.is_interactive
            && !self.hang_up.has_cut_work_off()
            && matches!(verdict.cause.kind, CauseKind::Exited | CauseKind::Signalled | CauseKind::Requested)
            && (is_final || matches!(verdict.exit, Ending::Code(_)));
        let is_current = !self.verification.has_unverified_changes && self.verification.reported_failure.is_none();
        let last_result = self.verification.last_result.clone();
        let last_result = last_result.filter(|last| was_closed_by_user && (is_current || last.is_err() && is_final));
        let undone_breach = || Failure::new(IncidentKind::Scope, verdict.cause.clone());
        if let Some(breach) = self.scope.failure().or((verdict.cause.kind == CauseKind::Scope).then(undone_breach)) {
            if !self.has_failure(IncidentKind::Scope) {
                self.refer_to_person(breach);
            }
            match self.mode {
                Mode::Enforce if is_final => self.close(self.handed_over()),
                Mode::Enforce => self.hand_over(),
                Mode::Child | Mode::WatchOnly => self.close(verdict),
            }
        } else if let Some(last_result) = last_result {
            match last_result {
                Ok(()) => self.accept(Outcome::Verified, !is_final),
                Err(_) if was_handed_over => self.close(self.handed_over()),
                Err(cause) => self.close(Verdict { outcome: Outcome::Failed, cause, exit: Ending::HANDED_OVER }),
            }
        } else if self.mode != Mode::Enforce {
            self.close_interrupted(verdict);
        } else if let Some(interruption) = interruption {
            if verdict.outcome.is_success() && !self.needs_verification() {
                self.accept(Outcome::Done, false);
            } else if self.has_checks() {
                self.close_interrupted(verdicts::unchecked(verdict, interruption));
            } else {
                self.close_interrupted(verdict);
            }
        } else if let Some(limit) = own_limit {
            self.end_at_own_limit(&limit, verdict);
        } else if may_start_afresh {
            self.start_afresh();
        } else if let Some(limit) = self.usage_limit().filter(|_| self.escalation.can_tell_agent && !was_closed_by_user)
        {
            self.park(limit);
        } else if verdict.outcome.is_success() || self.verification.reported_failure.is_some() {
            self.check_claim();
        } else if was_closed_by_user {
            self.close(verdict);
        } else {
            self.fail(self.failure_of(verdict, review));
        }
    }

    fn failure_of(&self, Verdict { cause, exit, .. }: Verdict, review: &AttemptReview) -> Failure {
        let error = self.parking.provider_error.map(|error| error.kind);
        let has_fleet_incident = error.is_some_and(|kind| self.is_fleet_incident(kind));
        let is_blocked = self.findings.first().is_some_and(|finding| finding.confidence == Confidence::High);
        let stopped_for = [
            (CauseKind::Stall, IncidentKind::Stall),
            (CauseKind::Health, IncidentKind::Health),
            (CauseKind::Limit, IncidentKind::Limit),
        ];
        let kind =
            stopped_for.iter().find(|(stop, _)| *stop == cause.kind).map_or(IncidentKind::Failure, |(_, kind)| *kind);
        let mut failure = Failure { is_retryable: !is_blocked && !has_fleet_incident, ..Failure::new(kind, cause) };
        let mut identity = kind.to_string();
        if kind == IncidentKind::Stall {
            failure.signature.clone_from(&self.stall_signature);
        } else if kind == IncidentKind::Failure {
            identity = format!("{exit} {}", review.digest);
            failure.signature = verdicts::describe_exit(&exit);
            failure.headline = Some(failure.signature.clone());
            // A resumed conversation already holds the agent's output.
            if !review.is_resumable && !review.last_output.redacted().is_empty() {
                failure.evidence = output_as_evidence(&review.last_output);
            }
        }
        failure.digest =
            (!error.is_some_and(loopwarden_model::ProviderErrorKind::is_transient)).then(|| digest_of(&identity));
        failure
    }

    /// The only way to a good outcome, for a run that policy is enforced on.
    pub(super) fn check_claim(&mut self) {
        if let Some(log) = self.verification.reported_failure.take() {
            self.reject_claim_for(&log);
        } else if self.policy.verify.is_empty() {
            self.accept(Outcome::Done, true);
        } else {
            self.follow_up(FollowUp::Verifying);
            self.verification.has_unverified_changes = false;
            self.verification.expects_own_changes = true;
            self.begin(Cancellable::Verification, Action::Verify);
        }
    }

    fn accept(&mut self, outcome: Outcome, may_wait: bool) {
        if let Some(claim) = self.phase.last_verdict() {
            claim.outcome = outcome;
        }
        if may_wait && self.raise_doubts() {
            return;
        } else if !may_wait && self.has_failure(IncidentKind::Doubt) && !self.escalation.is_below_person() {
            return self.close(self.handed_over());
        }
        self.end_escalation();
        if self.phase.is_agent_live() || self.policy.scope.autonomy != Autonomy::Draft {
            return self.end_follow_up();
        }
        let cause = Cause::new(CauseKind::Approval, format!("the draft is {outcome}, and waits for approval"));
        self.refer_to_person(Failure::new(IncidentKind::Approval, cause));
        if may_wait { self.hand_over() } else { self.close(self.handed_over()) }
    }

    pub(super) fn on_verified(&mut self, results: &[Verification]) {
        if !self.finish(Cancellable::Verification) {
            return;
        }
        self.verification.expects_own_changes = true;
        self.actions.push(Action::Look);
        self.doubts.too_few_tests = self.earlier_checks.count_tests(results);
        let Some(failed) = results.iter().find(|result| !result.passed) else {
            self.verification.last_result = Some(Ok(()));
            return self.accept(Outcome::Verified, true);
        };
        let failure = format!("`{}` {}", excerpt(&failed.command, 100), failed.ending);
        let summary = match self.earlier_checks.at_start(failed) {
            AtStart::Passed => format!("verification failed: {failure}"),
            AtStart::FailedOtherwise => {
                format!(
                    "verification failed: {failure}; it was already failing before the agent started, in another way"
                )
            }
            AtStart::FailedAlike => {
                let summary =
                    format!("verification was already failing before the agent started, and still is: {failure}");
                self.fail_claim(&Cause::new(CauseKind::Verification, summary.clone()));
                return self.doubt_unverifiable(summary);
            }
        };
        self.reject_claim(
            Cause::new(CauseKind::Verification, summary),
            output_as_evidence(&failed.output),
            failed.digest,
        );
    }

    fn fail_claim(&mut self, cause: &Cause) {
        self.verification.last_result = Some(Err(cause.clone()));
        match self.phase.last_verdict() {
            Some(claim) => {
                *claim = Verdict { outcome: Outcome::Failed, cause: cause.clone(), exit: Ending::HANDED_OVER }
            }
            None => self.escalation.can_tell_agent = true,
        }
    }

    fn reject_claim(&mut self, cause: Cause, evidence: SensitiveText, digest: u64) {
        self.fail_claim(&cause);
        self.set_doubts(Vec::new());
        let failure = Failure::new(IncidentKind::Verification, cause);
        self.fail(Failure { evidence, digest: Some(digest), is_retryable: true, ..failure });
    }

    fn reject_claim_for(&mut self, log: &SensitiveText) {
        let (cause, evidence) = feedback::outside_failure(log);
        self.reject_claim(cause, evidence, digest_of(log.redacted()));
    }

    /// Takes a failure from outside, such as CI's. It waits while the agent works, or a person decides on a breach.
    pub(super) fn on_failure_reported(&mut self, log: &SensitiveText) {
        let is_ready = match self.phase {
            Phase::Running | Phase::FollowUp(Attempt::Live, _) => {
                self.verification.is_interactive && self.agents.values().all(|agent| agent.activity == Activity::Idle)
            }
            Phase::FollowUp(Attempt::Ended(_), _) => true,
            Phase::Queued(_) | Phase::Starting | Phase::Settling(_) | Phase::Closed(_) => false,
        };
        if is_ready && !self.has_failure(IncidentKind::Scope) {
            self.reject_claim_for(log);
        } else {
            self.verification.reported_failure = Some(log.clone());
        }
    }

    /// A new prompt outdates a running verification, and the agent's changes must not pass for the verification's own.
    pub(super) fn on_turn_started(&mut self) {
        self.verification.is_turn_over = false;
        self.verification.expects_own_changes = false;
        if matches!(self.phase, Phase::FollowUp(Attempt::Live, FollowUp::Verifying)) {
            self.enter(Phase::Running);
        }
    }

    /// An interface claims to be done by ending a turn with changes that nothing has verified.
    pub(super) fn judge_turn(&mut self) {
        let is_running = matches!(self.phase, Phase::Running);
        let is_handed_over = matches!(self.phase, Phase::FollowUp(Attempt::Live, FollowUp::HandedOver(_)));
        let may_judge = (is_running || is_handed_over) && self.clock.halt.is_none() && self.mode == Mode::Enforce;
        if !may_judge || !std::mem::take(&mut self.verification.is_turn_over) {
            return;
        }
        // A turn that answers a failure is a claim, even if it changed no file.
        let answers_failure = is_running && self.escalation.is_below_person();
        let has_claim = self.verification.has_unverified_changes || answers_failure;
        if self.verification.reported_failure.is_some() || has_claim && !self.policy.verify.is_empty() {
            self.check_claim();
        } else if answers_failure {
            self.end_escalation();
        }
    }
}
