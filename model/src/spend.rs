//! What model calls consume: tokens, money and a share of a plan.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::AddAssign;
use std::time::Duration;

/// `input_tokens` includes `cached_tokens`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tokens {
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
}

impl Tokens {
    pub fn uncached(self) -> u64 {
        self.input_tokens.saturating_sub(self.cached_tokens)
    }

    /// Uncached input plus output.
    pub fn spent(self) -> u64 {
        self.uncached().saturating_add(self.output_tokens)
    }
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(more.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelCall {
    pub tokens: Tokens,
    /// The part of the uncached input that was written to the cache, which may cost more.
    pub cache_write_tokens: u64,
    /// The part of `cache_write_tokens` that is kept for an hour, which costs more again.
    #[serde(skip_serializing_if = "is_default")]
    pub hour_cache_write_tokens: u64,
    /// The call ran in a fast mode, which has prices of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub is_fast: bool,
    /// Set if these tokens are the growth of a call that is already counted. It holds that call's whole input.
    #[serde(skip_serializing_if = "is_default")]
    pub growth_of_input: Option<u64>,
    pub model: Option<String>,
    #[serde(rename = "duration_ms", with = "crate::millis::optional")]
    pub duration: Option<Duration>,
    pub is_subscription: bool,
    /// The call went through the gateway.
    pub is_relayed: bool,
    /// The cost by the run's price table. `None` is unpriced, not free.
    pub cost: Option<Cost>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl ModelCall {
    /// How many calls this stands for: none, if it only adds to an earlier one.
    pub fn count(&self) -> u64 {
        self.growth_of_input.is_none().into()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub amount: f64,
    pub currency: String,
    /// Part of the amount is what a subscription's calls would have cost if billed by the token.
    pub notional: bool,
    /// Part of the amount is the cautious price that a money budget charges for an unknown model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub assumed: bool,
    /// The amount leaves out calls that have no price or were not metered.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial: bool,
}

impl AddAssign<&Self> for Cost {
    fn add_assign(&mut self, more: &Self) {
        self.amount += more.amount;
        self.notional |= more.notional;
        self.assumed |= more.assumed;
        self.partial |= more.partial;
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if self.partial { "at least " } else { "" })?;
        formatter.write_str(&crate::text::money(self.amount, &self.currency))?;
        formatter.write_str(if self.notional { " (notional)" } else { "" })?;
        formatter.write_str(if self.assumed { " (with an assumed price)" } else { "" })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    #[serde(flatten)]
    pub tokens: Tokens,
    /// The cost of the calls that have a price.
    pub cost: Option<Cost>,
}

impl AddAssign<&ModelCall> for Usage {
    fn add_assign(&mut self, call: &ModelCall) {
        match (&mut self.cost, &call.cost) {
            (Some(cost), Some(more)) => *cost += more,
            (Some(cost), None) => cost.partial |= call.tokens != Tokens::default(),
            (None, Some(first)) => {
                self.cost = Some(Cost { partial: self.tokens != Tokens::default(), ..first.clone() });
            }
            (None, None) => {}
        }
        self.tokens += call.tokens;
    }
}

impl Usage {
    #[expect(clippy::cast_precision_loss, reason = "a ratio")]
    pub fn cache_hit_rate(&self) -> Option<f64> {
        let Tokens { input_tokens, cached_tokens, .. } = self.tokens;
        (input_tokens > 0).then(|| cached_tokens.min(input_tokens) as f64 / input_tokens as f64)
    }
}

/// How full an agent's context window is, in tokens. Unknown parts are `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    pub used: Option<u64>,
    pub limit: Option<u64>,
    pub compactions: Option<u64>,
}

impl Context {
    #[expect(clippy::cast_precision_loss, reason = "a ratio")]
    pub fn share_used(self) -> Option<f64> {
        Some(self.used? as f64 / self.limit.filter(|limit| *limit > 0)? as f64)
    }
}

/// How much of one of a plan's allowances has been used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub window: QuotaWindow,
    /// From 0 to 1.
    pub used: f64,
    pub resets_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum QuotaWindow {
    /// A day or less, usually five hours.
    Session,
    Week,
}

impl QuotaWindow {
    pub fn lasting(minutes: f64) -> Self {
        if minutes <= 24.0 * 60.0 { Self::Session } else { Self::Week }
    }
}

impl Quota {
    /// When all the allowances that are used up have been reset.
    pub fn last_reset(quotas: &[Self]) -> Option<Timestamp> {
        quotas.iter().filter(|quota| quota.used >= 1.0).filter_map(|quota| quota.resets_at).max()
    }
}

/// What budgets count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spend {
    /// Uncached input plus output.
    pub tokens: u64,
    pub cost: f64,
    pub calls: u64,
}

impl From<&ModelCall> for Spend {
    fn from(call: &ModelCall) -> Self {
        let cost = call.cost.as_ref().map_or(0.0, |cost| cost.amount);
        Self { tokens: call.tokens.spent(), cost, calls: call.count() }
    }
}

impl std::iter::Sum for Spend {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, more| Self {
            tokens: all.tokens.saturating_add(more.tokens),
            cost: all.cost + more.cost,
            calls: all.calls + more.calls,
        })
    }
}

impl std::ops::Add for Spend {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        [self, more].into_iter().sum()
    }
}
