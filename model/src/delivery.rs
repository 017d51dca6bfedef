//! One ended run as an objective sees it.

use crate::{AgentKind, CauseKind, DoubtKind, Ending, Outcome, Review, RunReport, Severity, Signal};
use jiff::Timestamp;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delivery {
    pub ended_at: Timestamp,
    pub agent: AgentKind,
    pub label: String,
    pub has_succeeded: bool,
    pub is_rework: bool,
    pub needed_a_person: bool,
    /// The time from launch to end, including time in the queue.
    pub took: Duration,
}

impl RunReport {
    /// `None` for runs that no SLO counts: jobs, undecided drafts, refused launches, and runs that their user stopped.
    pub fn delivery(&self) -> Option<Delivery> {
        let (ended_at, outcome, cause) = (self.ended_at?, self.outcome?, self.cause.as_ref()?.kind);
        // TERM is how a launcher's timeout ends a run. Ctrl-C is a person's wish, and so is closing an idle agent's terminal.
        let was_terminated = self.exit == Some(Ending::Signal(Signal::TERM))
            || self.signals.iter().any(|received| received.signal == Signal::TERM);
        let was_stopped_by_user = matches!(cause, CauseKind::Requested | CauseKind::Unobserved)
            || cause == CauseKind::Signalled && !was_terminated && !self.was_cut_off_by_hang_up();
        // Checks that were failing before the agent started say nothing of its work, for good or ill.
        let was_red_before =
            cause == CauseKind::Doubt && self.doubts.iter().all(|doubt| doubt.kind == DoubtKind::NotVerified);
        let is_undecided = (cause == CauseKind::Approval || was_red_before) && self.review.is_none();
        if self.is_job || is_undecided || outcome == Outcome::Stopped && (was_stopped_by_user || self.attempts == 0) {
            return None;
        }
        Some(Delivery {
            ended_at,
            agent: self.agent,
            label: self.label.clone(),
            has_succeeded: self
                .review
                .map_or(outcome.is_success() && !self.failed_outside && self.doubts.is_empty(), |review| {
                    review == Review::Approved
                }),
            is_rework: self.follows_failure || self.retries > 0 || self.review == Some(Review::Rejected),
            needed_a_person: self
                .incidents
                .iter()
                .any(|incident| incident.tier == 3 && incident.kind.severity() == Severity::Critical),
            took: ended_at.duration_since(self.started_at).try_into().unwrap_or_default(),
        })
    }
}
