//! Model prices: the user's `[[price]]` blocks, with the built-in table as fallback.

use super::schema::Policy;
use super::units::{Globs, Label, Money, OrOff};
use loopwarden_model::{Cost, ModelCall};
use schemars::JsonSchema;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::LazyLock;

static BUILT_IN: LazyLock<BTreeMap<String, Rates>> =
    LazyLock::new(|| toml::from_str(include_str!("../../presets/prices.toml")).expect("the price table is valid"));

/// For a million tokens: uncached input, cached input, input written to the cache, output.
type Rates = [f64; 4];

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
        let RawPrice { model: Some(model), input: Some(input), output: Some(output), cached, cache_write } = raw else {
            return Err("a price needs `model`, `input` and `output`".to_owned());
        };
        let rates = [input, cached.unwrap_or(input), cache_write.unwrap_or(input), output].map(|rate| rate.0);
        Ok(Self { model: Globs::new([model]).map_err(|error| error.to_string())?, rates })
    }
}

/// Only a provider's prefix and a date are ignored: a name that merely resembles a known one may cost ten times as much.
fn built_in(model: &str) -> Option<Rates> {
    let name = model.rsplit('/').next()?;
    let is_date =
        |rest: &str| rest.starts_with("20") && rest.replace('-', "").parse::<u32>().is_ok_and(|day| day > 20_000_000);
    let undated = name.match_indices('-').find(|(at, _)| is_date(&name[at + 1..])).map_or(name, |(at, _)| &name[..at]);
    BUILT_IN.get(name).or_else(|| BUILT_IN.get(undated)).copied()
}

impl Policy {
    /// `None` for a model with no price.
    #[expect(clippy::cast_precision_loss, reason = "no call has 2^52 tokens")]
    pub fn cost_of(&self, call: &ModelCall) -> Option<Cost> {
        let model = call.model.as_deref().unwrap_or_default();
        let currency = self.cost.currency.0.clone();
        let converted = || {
            let per_dollar =
                self.cost.per_dollar.0.map(|rate| rate.0).or(currency.eq_ignore_ascii_case("USD").then_some(1.0))?;
            Some(built_in(model)?.map(|rate| rate * per_dollar))
        };
        let own = self.price.iter().find(|price| price.model.matches(model.as_ref()));
        let rates = own.map(|price| price.rates).or_else(converted)?;
        let (tokens, written) = (call.tokens, call.cache_write_tokens.min(call.tokens.uncached()));
        let counts = [tokens.uncached() - written, tokens.cached_tokens, written, tokens.output_tokens];
        let amount = counts.into_iter().zip(rates).map(|(count, rate)| count as f64 * rate).sum::<f64>() / 1e6;
        Some(Cost { amount, currency, notional: call.is_subscription })
    }
}
