//! What is left of an objective's error budget, and how fast it burns.

use crate::settings::objective::{Kind, Objective};
use jiff::Timestamp;
use loopwarden_model::Delivery;
use loopwarden_model::text::{counted, rounded};
use serde::Serialize;
use std::time::Duration;

/// Absorbs rounding: 1 − 0.9 is a little under 0.1, yet one bad run in ten must be exactly the whole budget.
const EPSILON: f64 = 1e-9;

/// A burn-rate alert. A second window, a twelfth as long as `long`, shows whether the burn continues.
pub struct BurnAlert {
    pub name: &'static str,
    pub severity: &'static str,
    long: Duration,
    /// The alert fires when this share of the budget is lost within the long window.
    budget_lost: f64,
    /// Caps the threshold at this fraction of the way from 1 to the highest possible rate, 1 / (1 − objective).
    toward_worst: f64,
}

pub const BURN_ALERTS: [BurnAlert; 3] = [
    BurnAlert { name: "1h", severity: "page", long: Duration::from_hours(1), budget_lost: 0.02, toward_worst: 0.75 },
    BurnAlert { name: "6h", severity: "page", long: Duration::from_hours(6), budget_lost: 0.05, toward_worst: 0.5 },
    BurnAlert { name: "3d", severity: "ticket", long: Duration::from_hours(72), budget_lost: 0.1, toward_worst: 0.25 },
];

impl BurnAlert {
    pub fn threshold(&self, objective: &Objective) -> f64 {
        let usual = self.budget_lost * objective.window.div_duration_f64(self.long);
        let worst = 1.0 / (1.0 - objective.target);
        usual.clamp(1.0, 1.0 + self.toward_worst * (worst - 1.0))
    }
}

/// Field names here are public interface.
#[derive(Debug, Serialize)]
pub struct SloStatus {
    pub name: String,
    pub kind: Kind,
    pub objective: f64,
    pub window_seconds: u64,
    pub runs: u32,
    pub bad: u32,
    /// Null with no runs.
    pub achieved: Option<f64>,
    /// 1 is the whole budget, and below 0 is overspent.
    pub budget_left: Option<f64>,
    pub spent: bool,
    pub when_spent: String,
    pub burn: Vec<Burn>,
}

#[derive(Debug, Serialize)]
pub struct Burn {
    pub window: &'static str,
    pub severity: &'static str,
    pub runs: u32,
    pub rate: Option<f64>,
    pub threshold: f64,
    pub firing: bool,
}

fn bad_share((runs, bad): (u32, u32)) -> Option<f64> {
    (runs > 0).then(|| f64::from(bad) / f64::from(runs))
}

impl Objective {
    /// How many of these runs count, and how many of those are bad.
    pub fn count<'a>(&self, runs: impl IntoIterator<Item = &'a Delivery>) -> (u32, u32) {
        let verdicts = runs.into_iter().filter_map(|run| self.is_bad(run));
        verdicts.fold((0, 0), |(all, bad), is_bad| (all + 1, bad + u32::from(is_bad)))
    }

    fn burn_rate(&self, counts: (u32, u32)) -> Option<f64> {
        Some(bad_share(counts)? / (1.0 - self.target))
    }

    fn budget_left(&self, counts: (u32, u32)) -> Option<f64> {
        self.burn_rate(counts).map(|rate| ((1.0 - rate) / EPSILON).round() * EPSILON + 0.0)
    }

    fn is_spent(&self, counts @ (runs, _): (u32, u32)) -> bool {
        runs >= self.min_runs && self.budget_left(counts).is_some_and(|left| left <= 0.0)
    }

    /// When a spent budget is no longer spent, if no further run counts.
    pub fn recovers_at(&self, now: Timestamp, history: &[Delivery]) -> Option<Timestamp> {
        let mut within: Vec<_> = history.iter().filter(|run| run.ended_at > now - self.window).collect();
        within.sort_by_key(|run| run.ended_at);
        let mut counts = self.count(within.iter().copied());
        let last_to_leave = within.into_iter().find(|oldest| {
            let (runs, bad) = self.count([*oldest]);
            counts = (counts.0 - runs, counts.1 - bad);
            !self.is_spent(counts)
        });
        Some(last_to_leave?.ended_at + self.window)
    }

    pub fn status(&self, now: Timestamp, history: &[Delivery]) -> SloStatus {
        let within = |span: Duration| {
            let since = now - span.min(self.window);
            self.count(history.iter().filter(|run| run.ended_at > since))
        };
        let rate = |counts| self.burn_rate(counts);
        let burn = |alert: &BurnAlert| {
            let long = within(alert.long);
            let threshold = alert.threshold(self);
            let is_over = |rate: f64| rate > threshold + EPSILON;
            // With few runs the short window is often empty, which is no sign of recovery.
            let continues = rate(within(alert.long / 12)).is_none_or(is_over);
            let firing = long.0 >= self.min_runs && rate(long).is_some_and(is_over) && continues;
            Burn { window: alert.name, severity: alert.severity, runs: long.0, rate: rate(long), threshold, firing }
        };
        let counts @ (runs, bad) = within(self.window);
        SloStatus {
            name: self.name.clone(),
            kind: self.kind,
            objective: self.target,
            window_seconds: self.window.as_secs(),
            runs,
            bad,
            achieved: bad_share(counts).map(|share| 1.0 - share),
            budget_left: self.budget_left(counts),
            spent: self.is_spent(counts),
            when_spent: self.when_spent.to_string(),
            burn: BURN_ALERTS.iter().map(burn).collect(),
        }
    }
}

impl SloStatus {
    pub fn why_spent(&self) -> String {
        let runs = counted(self.runs, "run");
        let window = rounded(Duration::from_secs(self.window_seconds));
        format!("the SLO `{}` has spent its error budget: {} of {runs} in {window} were bad", self.name, self.bad)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn objective(text: &str) -> Objective {
        toml::from_str(text).unwrap()
    }

    /// Each is `(minutes ago, how many, whether they succeeded)`.
    fn status(objective: &Objective, groups: &[(u64, usize, bool)]) -> SloStatus {
        let now: Timestamp = "2026-03-01T00:00:00Z".parse().unwrap();
        let group = |&(minutes, count, has_succeeded): &(u64, usize, bool)| {
            vec![Delivery { ended_at: now - Duration::from_mins(minutes), has_succeeded, ..Delivery::default() }; count]
        };
        objective.status(now, &groups.iter().flat_map(group).collect::<Vec<_>>())
    }

    fn firing(status: &SloStatus) -> Vec<&str> {
        status.burn.iter().filter(|burn| burn.firing).map(|burn| burn.window).collect()
    }

    #[test]
    fn a_high_objective_has_the_usual_thresholds_and_a_low_one_can_still_page() {
        let thresholds = |text| BURN_ALERTS.each_ref().map(|alert| format!("{:.2}", alert.threshold(&objective(text))));
        assert_eq!(thresholds("objective = '99%'"), ["14.40", "6.00", "1.00"]);
        assert_eq!(thresholds("objective = '80%'"), ["4.00", "3.00", "1.00"]);
        for target in [0.05, 0.5, 0.8, 0.93, 0.999] {
            assert_eq!(firing(&status(&objective(&format!("objective = {target}")), &[(1, 5, false)])).len(), 3);
        }
    }

    #[test]
    fn a_spent_budget_recovers_when_enough_bad_runs_have_left_the_window() {
        let objective = objective("objective = '50%'\nwindow = '1h'\nmin_runs = 1");
        let now: Timestamp = "2026-03-01T00:00:00Z".parse().unwrap();
        let run = |(minutes, has_succeeded)| Delivery {
            ended_at: now - Duration::from_mins(minutes),
            has_succeeded,
            ..Delivery::default()
        };
        let history = [(90, false), (20, false), (50, true), (40, false), (30, false), (10, true), (5, true)].map(run);
        assert_eq!(objective.recovers_at(now, &history), Some(now + Duration::from_mins(30)));
    }

    #[test]
    fn too_few_runs_spend_nothing_and_none_is_unknown() {
        let objective = objective("objective = '90%'");
        let few = status(&objective, &[(1, 4, false)]);
        assert!(!few.spent && firing(&few).is_empty());
        assert_eq!(status(&objective, &[(31 * 24 * 60, 9, false)]).budget_left, None);
    }

    #[test]
    fn a_page_ends_on_recovery_and_not_on_silence() {
        let objective = objective("objective = '80%'");
        assert!(firing(&status(&objective, &[(40, 9, false)])).contains(&"1h"));
        assert_eq!(firing(&status(&objective, &[(40, 9, false), (1, 1, true)])), ["3d"]);
    }

    #[test]
    fn the_budget_is_spent_exactly_at_the_objective() {
        for (target, good, bad) in [(0.9, 9, 1), (0.7, 7, 3), (0.8, 8, 2)] {
            let objective = objective(&format!("objective = {target}"));
            assert!(status(&objective, &[(9, good, true), (9, bad, false)]).spent);
            assert!(!status(&objective, &[(9, good + 1, true), (9, bad, false)]).spent);
        }
    }
}
