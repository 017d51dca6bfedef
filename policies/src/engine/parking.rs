//! Waits for a usage limit to reset, and checks that the agent then goes on.

use super::Engine;
use super::agent_state::AgentState;
use super::incidents::Topic;
use super::phase::{Attempt, FollowUp, Phase};
use jiff::Timestamp;
use loopwarden_model::text::{moment, rounded};
use loopwarden_model::{
    Action, Activity, AgentId, AttemptReview, CauseKind, IncidentKind, Mode, Outcome, ProviderError, ProviderErrorKind,
    Quota, Verdict,
};
use std::time::Duration;

#[derive(Default)]
pub struct Parking {
    /// The provider's last refusal, until a call succeeds.
    pub provider_error: Option<ProviderError>,
    /// The reset that the run was last frozen for. A run that a person resumed is not frozen again before then.
    frozen_until: Option<Timestamp>,
    /// The watched time by which the agent must have gone back to work.
    pub confirm_by: Option<Duration>,
}

impl Engine {
    pub(super) fn on_provider_error(&mut self, agent: &AgentId, error: ProviderError) {
        // An adapter may report the same refusal as the gateway did, without its reset time.
        let known = self.parking.provider_error.filter(|known| known.kind == error.kind).and_then(|known| known.until);
        self.parking.provider_error = Some(ProviderError { until: error.until.or(known), ..error });
        let has_fleet_incident = self.is_fleet_incident(error.kind);
        self.update(Some(agent), |agent| agent.is_error_handled = has_fleet_incident);
    }

    /// Whether the provider's breaker opens one incident for all runs that meet this error.
    pub(super) fn is_fleet_incident(&self, error: ProviderErrorKind) -> bool {
        !error.is_transient() && self.policy.breaker.provider_errors.0.is_some()
    }

    /// The usage limit that this run should wait for.
    pub(super) fn usage_limit(&self) -> Option<ProviderError> {
        let may_park = self.policy.quota.park && self.mode == Mode::Enforce;
        self.parking.provider_error.filter(|error| may_park && error.kind == ProviderErrorKind::QuotaSpent)
    }

    /// A script's exit status says nothing of the limit that its agent met.
    pub(super) fn name_usage_limit(&self, Verdict { outcome, cause, .. }: &mut Verdict, review: &AttemptReview) {
        let limit = self.parking.provider_error.filter(|error| error.kind == ProviderErrorKind::QuotaSpent);
        let Some(limit) = limit.filter(|_| *outcome == Outcome::Failed && cause.kind == CauseKind::Exited) else {
            return;
        };
        let reset = limit.until.map(|reset| format!(", which resets at {}", moment(reset))).unwrap_or_default();
        let cannot_park = self.usage_limit().is_some() && !review.is_resumable && !self.policy.restart.any_command;
        let cure =
            if cannot_park { "; with `restart.any_command = true` the command would wait, and run again" } else { "" };
        cause.summary = format!("the agent met its usage limit{reset}{cure} ({})", cause.summary);
    }

    pub(super) fn park(&mut self, limit: ProviderError) {
        let (margin, retry) = (self.policy.quota.margin.0, self.policy.quota.retry.0);
        let (wait, reason) = match limit.until {
            Some(reset) => (margin, format!("its usage limit resets at {}", moment(reset))),
            None => (retry, format!("it is at its usage limit, and tries again in {}", rounded(retry))),
        };
        self.parking = Parking { frozen_until: self.parking.frozen_until, ..Parking::default() };
        self.follow_up(FollowUp::Parked(reason));
        self.await_admission(limit.until, wait);
    }

    /// Parks an interface that is idle at its usage limit, and unparks one that has gone on by itself.
    pub(super) fn update_parked_interface(&mut self) {
        let has_stopped = |agent: &AgentState| matches!(agent.activity, Activity::IdleAfterError { .. });
        let is_parked = |phase: &Phase| matches!(phase, Phase::FollowUp(Attempt::Live, FollowUp::Parked(_)));
        let has_any_stopped = self.agents.values().any(has_stopped);
        // A parked interface that a person prompts meets the limit again, and its reset may have moved.
        let may_park = has_any_stopped && (matches!(self.phase, Phase::Running) || is_parked(&self.phase));
        let is_news = |limit: &ProviderError| limit.until.is_some() || !is_parked(&self.phase);
        if let Some(limit) = self.usage_limit().filter(|limit| may_park && is_news(limit)) {
            self.park(limit);
        } else if is_parked(&self.phase) && !has_any_stopped {
            self.enter(Phase::Running);
        }
        for agent in self.agents.values_mut() {
            agent.is_parked = is_parked(&self.phase) && has_stopped(agent);
        }
    }

    pub(super) fn on_quota_read(&mut self, quota: &Quota) {
        let settings = &self.policy.quota;
        let is_new = quota.resets_at > self.parking.frozen_until && matches!(self.phase, Phase::Running);
        let Some(reason) = settings.reached(settings.park_at, quota).filter(|_| is_new) else { return };
        self.parking.frozen_until = quota.resets_at;
        if self.mode == Mode::Enforce {
            self.follow_up(FollowUp::Frozen(reason.clone()));
            self.freeze(reason);
            self.await_admission(quota.resets_at, self.policy.quota.margin.0);
        } else {
            self.enforce(Action::Freeze { reason });
        }
    }

    pub(super) fn expect_work(&mut self) {
        self.parking.confirm_by = Some(self.clock.watched() + self.policy.quota.confirm.0);
    }

    pub(super) fn note_work(&mut self) {
        self.parking.confirm_by = None;
        self.resolve(&Topic::Restart);
    }

    pub(super) fn check_work_restarted(&mut self) {
        if self.parking.confirm_by.take_if(|due| *due <= self.clock.watched()).is_some() && self.spending.has_meter {
            let waited = rounded(self.policy.quota.confirm.0);
            let summary = format!("the agent was told to go on, and has done nothing for {waited}");
            self.open_lasting(Topic::Restart, IncidentKind::NeedsHuman, summary);
        }
    }
}
