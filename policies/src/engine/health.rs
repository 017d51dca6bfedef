//! Counts the results of health checks against their thresholds, as Kubernetes does.

use super::Engine;
use super::incidents::{Description, Topic};
use loopwarden_model::{Action, Cause, CauseKind, CheckKind, CheckStatus, Health, IncidentKind};

#[derive(Clone, Default)]
pub struct CheckResults {
    /// The last known result, and how often it came in a row.
    streak: Option<(Health, u32)>,
    /// The last result that reached its threshold.
    settled: Option<Health>,
    shown: Option<Health>,
}

impl Engine {
    pub(super) fn announce_checks(&mut self) {
        for index in 0..self.policy.health.len() {
            self.show_check(index, Health::Unknown, "it has not run yet");
        }
    }

    fn show_check(&mut self, index: usize, health: Health, reason: &str) {
        let (check, results) = (&self.policy.health[index], self.checks.entry(index).or_default());
        results.shown = Some(health);
        let status = CheckStatus { name: check.name.clone(), kind: check.kind, health, reason: reason.to_owned() };
        self.actions.push(Action::SetHealth { check: index, status });
    }

    pub(super) fn judge_check(&mut self, index: usize, result: Health, reason: &str) {
        let is_live = self.clock.halt.is_none() && self.phase.is_agent_live();
        let Some(check) = self.policy.health.get(index).filter(|_| is_live).cloned() else { return };
        if result == Health::Unknown {
            return self.show_check(index, result, reason);
        }
        let results = self.checks.entry(index).or_default();
        let count = 1 + results.streak.filter(|(last, _)| *last == result).map_or(0, |(_, count)| count);
        results.streak = Some((result, count));
        let threshold = if result == Health::Healthy { check.success_threshold } else { check.failure_threshold };
        if count < threshold {
            return;
        }
        let is_change = results.settled.replace(result) != Some(result);
        if results.shown != Some(result) {
            self.show_check(index, result, reason);
        }
        if result == Health::Healthy {
            self.resolve(&Topic::Check(index));
        } else if is_change {
            let headline = format!("the {} check `{}` failed {count} times in a row", check.kind, check.name);
            let summary = format!("{headline}: {reason}");
            self.open_lasting(
                Topic::Check(index),
                IncidentKind::Health,
                Description { summary: summary.clone(), headline: Some(headline) },
            );
            if check.kind != CheckKind::Readiness {
                self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Health, summary) });
            }
        }
    }
}
