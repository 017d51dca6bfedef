//! The built-in table of model prices and context windows, and how a model's name is found in it.

use loopwarden_model::ModelCall;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::LazyLock;

/// For a million tokens: uncached input, cached input, written to the cache, written for an hour, output.
pub type Rates = [f64; 5];

/// What a money budget charges for an unknown model, in US dollars. Few models are listed as dearer.
pub const CAUTIOUS: Rates = [15.0, 1.5, 18.75, 30.0, 75.0];

/// A tier's rates apply to the whole of a call that has more input tokens than the tier's number.
type Tiers = Vec<(u64, Rates)>;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListedModel {
    tiers: Tiers,
    fast: Option<Tiers>,
    pub window: Option<u64>,
    #[serde(default)]
    aliases: Vec<String>,
}

static BY_NAME: LazyLock<BTreeMap<String, ListedModel>> = LazyLock::new(|| {
    let mut table: BTreeMap<String, ListedModel> =
        toml::from_str(include_str!("../../presets/prices.toml")).expect("the price table is valid");
    let mut aliased = Vec::new();
    for model in table.values_mut() {
        aliased.extend(std::mem::take(&mut model.aliases).into_iter().map(|alias| (alias, model.clone())));
    }
    table.extend(aliased);
    table
});

impl ListedModel {
    pub fn rates_for(&self, call: &ModelCall) -> Rates {
        let tiers = self.fast.as_ref().filter(|_| call.is_fast).unwrap_or(&self.tiers);
        let input = call.growth_of_input.unwrap_or(call.tokens.input_tokens);
        tiers.iter().rfind(|(above, _)| input > *above).unwrap_or(&tiers[0]).1
    }
}

/// Only what hosts add to a name is ignored: a name that merely resembles a known one may cost ten times as much.
pub fn find(model: &str) -> Option<&'static ListedModel> {
    let lower = model.to_lowercase();
    // Such as `openai/gpt-5`, Bedrock's `us.anthropic.claude-…-v1:0`, Vertex's `claude-…@20250929` and `claude-…[1m]`.
    let name = lower.rsplit('/').next()?.rsplit("anthropic.").next()?.split(['@', '[']).next()?;
    let name = name.trim_end_matches(":0").trim_end_matches("-v1");
    let is_date =
        |rest: &str| rest.starts_with("20") && rest.replace('-', "").parse::<u32>().is_ok_and(|day| day > 20_000_000);
    let undated = name.match_indices('-').find(|(at, _)| is_date(&name[at + 1..])).map_or(name, |(at, _)| &name[..at]);
    [&lower, name, undated].into_iter().find_map(|name| BY_NAME.get(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_found_under_each_hosts_name_and_under_no_other() {
        let rates = |name| find(name).map(|model| model.rates_for(&ModelCall::default()));
        for name in [
            "claude-haiku-4-5-20251001",
            "anthropic/Claude-Haiku-4.5",
            "us.anthropic.claude-haiku-4-5-20251001-v1:0",
            "claude-haiku-4-5@20251001",
            "claude-haiku-4-5[1m]",
        ] {
            assert_eq!(rates(name), Some([1.0, 0.1, 1.25, 2.0, 5.0]), "{name}");
        }
        assert_eq!([rates("claude-haiku-4-5-pro"), rates("")], [None; 2]);
    }
}
