//! Budget settings, and how much of a budget has been used.

use super::units::{Money, OrOff, Period, Rate, Share};
use loopwarden_model::Spend;
use loopwarden_model::text::{money, rounded};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;

/// The budget of one run. It warns first, and then stops the run with a checkpoint.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BudgetSettings {
    /// Uncached input plus output.
    pub tokens: OrOff<NonZeroU64>,
    /// In `cost.currency`, notional cost included.
    pub cost: OrOff<Money>,
    /// Model calls.
    pub calls: OrOff<NonZeroU64>,
    /// Tokens within a period, such as "200000/10m".
    pub burn: OrOff<Rate>,
    /// Warn at this share of any budget.
    pub warn_at: Share,
    /// For all the runs of one task.
    pub task: SharedBudget,
    /// For all runs.
    pub fleet: SharedBudget,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SharedBudget {
    /// Uncached input plus output.
    pub tokens: OrOff<NonZeroU64>,
    /// In `cost.currency`, notional cost included.
    pub cost: OrOff<Money>,
    /// Model calls.
    pub calls: OrOff<NonZeroU64>,
    /// Tokens within a period, such as "200000/10m".
    pub burn: OrOff<Rate>,
    /// How far back spend is counted. The window rolls, so that midnight does not double a night's budget.
    pub window: Period,
}

/// The limits of one budget.
#[derive(Clone, Copy, PartialEq)]
pub struct BudgetLimits {
    /// The budget's section in a policy, for messages.
    key: &'static str,
    tokens: Option<NonZeroU64>,
    cost: Option<Money>,
    calls: Option<NonZeroU64>,
    pub burn: Option<Rate>,
}

/// The amounts at which a budget is spent, in the form that is stored.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    pub tokens: Option<u64>,
    pub cost: Option<f64>,
    pub calls: Option<u64>,
}

impl Ceiling {
    fn shares(&self, used: Spend) -> [Option<f64>; 3] {
        let of_money = |limit: f64| if limit > 0.0 { used.cost / limit } else { 1.0 };
        [
            self.tokens.map(|limit| share(used.tokens, limit)),
            self.cost.map(of_money),
            self.calls.map(|limit| share(used.calls, limit)),
        ]
    }

    /// The largest used share of any limit. `None` if there is no limit.
    pub fn share(&self, used: Spend) -> Option<f64> {
        self.shares(used).into_iter().flatten().reduce(f64::max)
    }

    pub fn is_reached(&self, used: Spend) -> bool {
        self.share(used).is_some_and(|share| share >= 1.0)
    }
}

impl BudgetSettings {
    pub fn of_run(&self) -> BudgetLimits {
        BudgetLimits { key: "budget", tokens: self.tokens.0, cost: self.cost.0, calls: self.calls.0, burn: self.burn.0 }
    }

    pub fn of_task(&self) -> BudgetLimits {
        self.task.allowance("budget.task")
    }

    pub fn of_fleet(&self) -> BudgetLimits {
        self.fleet.allowance("budget.fleet")
    }

    pub fn all(&self) -> [BudgetLimits; 3] {
        [self.of_run(), self.of_task(), self.of_fleet()]
    }
}

impl SharedBudget {
    fn allowance(&self, key: &'static str) -> BudgetLimits {
        BudgetLimits { key, tokens: self.tokens.0, cost: self.cost.0, calls: self.calls.0, burn: self.burn.0 }
    }
}

#[expect(clippy::cast_precision_loss, reason = "a share")]
fn share(used: u64, limit: impl Into<u64>) -> f64 {
    used as f64 / limit.into() as f64
}

impl BudgetLimits {
    pub fn is_set(&self) -> bool {
        self.counts_tokens() || self.calls.is_some()
    }

    pub fn counts_tokens(&self) -> bool {
        self.tokens.is_some() || self.cost.is_some() || self.burn.is_some()
    }

    pub fn counts_money(&self) -> bool {
        self.cost.is_some()
    }

    /// Without the burn rate, which has a period of its own.
    pub fn ceiling(&self) -> Ceiling {
        Ceiling {
            tokens: self.tokens.map(NonZeroU64::get),
            cost: self.cost.map(|limit| limit.0),
            calls: self.calls.map(NonZeroU64::get),
        }
    }

    /// The largest used share of any limit, with a summary, if it is at least `from`.
    pub fn used(&self, used: Spend, from: f64, currency: &str) -> Option<(f64, String)> {
        let shares =
            self.ceiling().shares(used).into_iter().enumerate().filter_map(|(index, share)| Some((index, share?)));
        let (index, share) =
            shares.max_by(|one, other| one.1.total_cmp(&other.1)).filter(|(_, share)| *share >= from)?;
        let (name, used, limit) = match index {
            0 => ("tokens", used.tokens.to_string(), self.tokens?.to_string()),
            1 => ("cost", money(used.cost, currency), money(self.cost?.0, currency)),
            _ => ("calls", used.calls.to_string(), self.calls?.to_string()),
        };
        let state = if share < 1.0 { "nearly spent" } else { "spent" };
        Some((share, format!("{}.{name} is {state}: {used} of {limit}", self.key)))
    }

    /// Like [`Self::used`], for the tokens used within the burn rate's period.
    pub fn burned(&self, tokens: u64, from: f64) -> Option<(f64, String)> {
        let Rate { count, period } = self.burn?;
        let share = Some(share(tokens, count.get())).filter(|share| *share >= from)?;
        let state = if share < 1.0 { "nearly reached" } else { "reached" };
        Some((share, format!("{}.burn is {state}: {tokens} tokens of {count} within {}", self.key, rounded(period))))
    }

    /// Whether a call must wait until the calls in flight have ended. With none in flight it never waits.
    pub fn must_wait(&self, spent: Spend, reserved: Spend, estimate: Spend) -> bool {
        reserved.calls > 0 && self.ceiling().share(spent + reserved + estimate).is_some_and(|share| share > 1.0)
    }
}
