//! Model prices: the user's `[[price]]` blocks, with the built-in table as fallback.

use super::budget::BudgetLimits;
use super::price_table::{self, Rates};
use super::schema::Policy;
use super::units::{Globs, Label, Money, OrOff};
use loopwarden_model::{Cost, ModelCall, Observation};
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CostSettings {
    /// The currency of `[[price]]` blocks, budgets and reports.
    pub currency: Label,
    /// The value of one US dollar in that currency. Without it, the built-in prices apply only to USD.
    pub per_dollar: OrOff<Money>,
}

/// What a million tokens of a model cost.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RawPrice {
    /// The model's name, or a glob. The first block that matches is used.
    model: Option<String>,
    /// Uncached input.
    input: Option<Money>,
    /// Input read from the cache. The default is `input`.
    cached: Option<Money>,
    /// Input written to the cache. The default is `input`.
    cache_write: Option<Money>,
    /// Input written to the cache for an hour. The default is `cache_write`.
    cache_write_1h: Option<Money>,
    /// Output, reasoning included.
    output: Option<Money>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "RawPrice")]
#[schemars(with = "RawPrice", inline)]
pub struct Price {
    model: Globs,
    rates: Rates,
}

impl TryFrom<RawPrice> for Price {
    type Error = String;

    fn try_from(raw: RawPrice) -> Result<Self, String> {
        let RawPrice {
            model: Some(model),
            input: Some(input),
            output: Some(output),
            cached,
            cache_write,
            cache_write_1h,
        } = raw
        else {
            return Err("a price needs `model`, `input` and `output`".to_owned());
        };
        let written = cache_write.unwrap_or(input);
        let rates =
            [input, cached.unwrap_or(input), written, cache_write_1h.unwrap_or(written), output].map(|rate| rate.0);
        Ok(Self { model: Globs::new([model]).map_err(|error| error.to_string())?, rates })
    }
}

impl Policy {
    /// `None` for a model with no price, unless a money budget needs one to be assumed.
    #[expect(clippy::cast_precision_loss, reason = "no call has 2^52 tokens")]
    pub fn cost_of(&self, call: &ModelCall) -> Option<Cost> {
        let model = call.model.as_deref().unwrap_or_default();
        let currency = self.cost.currency.0.clone();
        let own = self.price.iter().find(|price| price.model.matches(model.as_ref()));
        let (rates, assumed) = if let Some(own) = own {
            (own.rates, false)
        } else {
            let per_dollar =
                self.cost.per_dollar.0.map(|rate| rate.0).or(currency.eq_ignore_ascii_case("USD").then_some(1.0))?;
            let listed = price_table::find(model).map(|listed| listed.rates_for(call));
            let cautious = self.budget.all().iter().any(BudgetLimits::counts_money).then_some(price_table::CAUTIOUS);
            (listed.or(cautious)?.map(|rate| rate * per_dollar), listed.is_none())
        };
        let tokens = call.tokens;
        let written = call.cache_write_tokens.min(tokens.uncached());
        let for_an_hour = call.hour_cache_write_tokens.min(written);
        let counts = [
            tokens.uncached() - written,
            tokens.cached_tokens,
            written - for_an_hour,
            for_an_hour,
            tokens.output_tokens,
        ];
        let amount = counts.into_iter().zip(rates).map(|(count, rate)| count as f64 * rate).sum::<f64>() / 1e6;
        Some(Cost { amount, currency, notional: call.is_subscription, assumed, partial: false })
    }

    /// Adds what the probes cannot know: a call's cost, and the size of a model's context window.
    pub fn add_model_facts(&self, observation: &mut Observation) {
        if let Observation::TokensUsed { call, .. } = observation {
            call.cost = self.cost_of(call);
        } else if let Observation::ContextMeasured { model: Some(model), used, limit: limit @ None, .. } = observation {
            // A conversation that is longer than the listed window has been given a larger one.
            *limit = price_table::find(model).and_then(|listed| listed.window).filter(|window| window >= used);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use loopwarden_model::Tokens;

    fn call(model: &str, input_tokens: u64) -> ModelCall {
        let tokens = Tokens { input_tokens, cached_tokens: 0, output_tokens: 1000 };
        ModelCall { tokens, model: Some(model.to_owned()), ..ModelCall::default() }
    }

    fn cost(sets: &[&str], call: &ModelCall) -> Option<String> {
        let sets: Vec<_> = sets.iter().map(ToString::to_string).collect();
        let policy = crate::load(&crate::Request { sets: &sets, ..Default::default() }).unwrap().policy;
        policy.cost_of(call).map(|cost| cost.to_string())
    }

    #[test]
    fn long_contexts_hour_long_cache_writes_and_fast_mode_cost_more() {
        let sonnet = |input| call("claude-sonnet-4-5", input);
        let written = ModelCall { cache_write_tokens: 100_000, ..sonnet(100_000) };
        for (call, expected) in [
            (sonnet(200_000), "0.6150 USD"),
            (sonnet(200_001), "1.22 USD"),
            (ModelCall { growth_of_input: Some(200_001), ..sonnet(0) }, "0.0225 USD"),
            (written.clone(), "0.3900 USD"),
            (ModelCall { hour_cache_write_tokens: 100_000, ..written }, "0.6150 USD"),
            (ModelCall { is_fast: true, ..call("claude-opus-5-6", 0) }, "0.0400 USD"),
        ] {
            assert_eq!(cost(&[], &call).unwrap(), expected, "{call:?}");
        }
    }

    #[test]
    fn an_unknown_model_has_a_cautious_price_only_under_a_money_budget() {
        let unknown = call("house-model", 1_000_000);
        assert_eq!(cost(&["budget.tokens=5"], &unknown), None);
        for budget in ["budget.cost=20", "budget.fleet.cost=20"] {
            assert_eq!(cost(&[budget], &unknown).unwrap(), "15.07 USD (with an assumed price)");
        }
    }
}
