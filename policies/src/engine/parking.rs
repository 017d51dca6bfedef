//! Waits out a usage limit, has the same conversation go on, and checks that it did.

use super::Engine;
use super::incidents::Topic;
use super::ladder::Phase;
use jiff::Timestamp;
use loopwarden_model::text::{moment, rounded};
use loopwarden_model::{Action, Activity, AgentId, IncidentKind, Mode, ProviderError, ProviderErrorKind, Quota};
use std::time::Duration;

const GO_ON: &str = "The usage limit has been reset. Go on with the task from where you stopped.";

#[derive(Default)]
pub struct Parking {
    /// The provider's last refusal, until a call is answered.
    pub trouble: Option<ProviderError>,
    /// The reset that a share of the plan was last waited for, so that a run which was resumed by hand goes on.
    frozen_until: Option<Timestamp>,
    /// When work must have restarted, on the watched clock.
    pub confirm_by: Option<Duration>,
}

impl Engine {
    pub(super) fn note_trouble(&mut self, agent: &AgentId, trouble: ProviderError) {
        // An adapter may tell of the same refusal as the gateway did, without its time.
        let known = self.parking.trouble.filter(|known| known.kind == trouble.kind).and_then(|known| known.until);
        self.parking.trouble = Some(ProviderError { until: trouble.until.or(known), ..trouble });
        let is_the_fleets = !trouble.kind.is_passing() && self.policy.breaker.provider_errors.0.is_some();
        self.update(Some(agent), |agent| agent.is_excused = is_the_fleets);
    }

    pub(super) fn note_work(&mut self) {
        self.parking.confirm_by = None;
        self.resolve(&Topic::Restart);
    }

    /// The limit that this run should wait for.
    pub(super) fn usage_limit(&self) -> Option<ProviderError> {
        self.parking.trouble.filter(|trouble| {
            trouble.kind == ProviderErrorKind::QuotaSpent && self.policy.quota.park && self.mode == Mode::Enforce
        })
    }

    pub(super) fn park(&mut self, limit: ProviderError) {
        let settings = &self.policy.quota;
        let (wait, reason) = match limit.until {
            Some(reset) => (settings.margin.0, format!("its usage limit resets at {}", moment(reset))),
            None => (
                settings.retry.0,
                format!("it is at its usage limit, and tries again in {}", rounded(settings.retry.0)),
            ),
        };
        self.parking = Parking { frozen_until: self.parking.frozen_until, ..Parking::default() };
        self.enter(Phase::Parked { reason });
        self.actions.push(Action::AwaitAdmission { from: limit.until, wait });
    }

    /// Parks an interface that has stopped at the limit. It stays as it is, and may go on by itself.
    pub(super) fn park_if_at_rest(&mut self) {
        let has_stopped = |agent: &super::Subject| matches!(agent.activity, Activity::IdleAfterError { .. });
        let is_parked = matches!(self.ladder.phase, Phase::Parked { .. }) && self.ladder.is_agent_live();
        if let Some(limit) =
            self.usage_limit().filter(|_| self.ladder.phase == Phase::Working && self.agents.values().any(has_stopped))
        {
            self.park(limit);
        } else if is_parked && !self.agents.values().any(has_stopped) {
            self.enter(Phase::Working);
        }
        let is_parked = matches!(self.ladder.phase, Phase::Parked { .. });
        for agent in self.agents.values_mut() {
            agent.is_parked = is_parked && has_stopped(agent);
        }
    }

    pub(super) fn judge_quota(&mut self, quota: &Quota) {
        let settings = &self.policy.quota;
        let is_new = quota.resets_at.is_some()
            && quota.resets_at > self.parking.frozen_until
            && self.ladder.phase == Phase::Working;
        if let Some(reason) =
            settings.reached(settings.park_at, quota).filter(|_| is_new && self.circumstances.is_running())
        {
            let wait = settings.margin.0;
            self.parking.frozen_until = quota.resets_at;
            self.enforce(Action::Freeze { reason: reason.clone() });
            if self.mode == Mode::Enforce {
                self.enter(Phase::Frozen { reason });
                self.actions.push(Action::AwaitAdmission { from: quota.resets_at, wait });
            }
        }
    }

    pub(super) fn unpark(&mut self) {
        let parked: Vec<_> =
            self.agents.iter().filter(|(_, agent)| agent.is_parked).map(|(name, _)| name.clone()).collect();
        if self.ladder.is_agent_live() {
            self.enter(Phase::Working);
            for name in parked {
                self.update(Some(&name), |agent| agent.is_excused = true);
                self.actions.push(Action::Send { agent: Some(name), text: GO_ON.to_owned() });
            }
        } else {
            self.start_attempt(GO_ON.to_owned(), false);
        }
        self.expect_work();
    }

    pub(super) fn expect_work(&mut self) {
        self.parking.confirm_by = Some(self.clock.watched() + self.policy.quota.confirm.0);
    }

    pub(super) fn confirm_restart(&mut self) {
        if self.parking.confirm_by.take_if(|due| *due <= self.clock.watched()).is_some() && self.spending.has_meter {
            let waited = rounded(self.policy.quota.confirm.0);
            self.open_lasting(
                Topic::Restart,
                IncidentKind::NeedsHuman,
                format!("the agent was told to go on, and has done nothing for {waited}"),
            );
        }
    }
}
