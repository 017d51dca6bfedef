//! `[require]`, and what else the policy of `serve` means for the runs on its host.

use super::escalation::ForbiddenPaths;
use super::layers::{Loaded, PolicyError, Setting, policy_error};
use super::objective::WhenSpent;
use super::units::{Globs, Limit, Money, OrOff};
use schemars::JsonSchema;
use serde::Deserialize;
use std::num::NonZeroU64;
use toml::Value;

const SOURCE: &str = "required of every run";

/// The keys and sections that `serve` itself acts on.
const USED_BY_SERVE: &str = "serve. require. slo notify loop otlp. retention. cluster. evolution. budget.task. budget.fleet. \
    admission.launches admission.runs admission.per_ breaker.failures breaker.provider_errors quota.warn_at quota.hold_at \
    quota.window provider.requests provider.tokens provider.concurrent_calls escalate.fallback_after escalate.heartbeat \
    cost.currency";

/// Limits that a run's own policy cannot loosen. In the policy of `serve`, they bind every run.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "the types check the values, which are then copied as they were written")]
pub struct RequireSettings {
    run: RequiredRun,
    budget: RequiredBudget,
    risk: RequiredRisk,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "as above")]
struct RequiredRun {
    /// The longest `run.deadline`.
    deadline: Limit,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "as above")]
struct RequiredBudget {
    /// The largest `budget.tokens`.
    tokens: OrOff<NonZeroU64>,
    /// The largest `budget.cost`.
    cost: OrOff<Money>,
    /// The largest `budget.calls`.
    calls: OrOff<NonZeroU64>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[expect(dead_code, reason = "as above")]
struct RequiredRisk {
    /// Added to `risk.paths`.
    paths: ForbiddenPaths,
    /// Added to `risk.commands`.
    commands: Globs,
    /// Added to `risk.ask`.
    ask: Globs,
    /// With true, `risk.deleted_tests` is on.
    deleted_tests: bool,
    /// With true, `risk.destructive_commands` is on.
    destructive_commands: bool,
}

fn is_unset(value: &Value) -> bool {
    super::units::is_off(value) || value.as_bool() == Some(false) || value.as_array().is_some_and(Vec::is_empty)
}

fn stricter(key: &str, own: &Value, required: &Value) -> Value {
    let size = |value: &Value| {
        let time = || Some(Limit::try_from(value.clone()).ok()?.0?.as_secs_f64());
        if key == "run.deadline" { time() } else { f64::deserialize(value.clone()).ok() }.unwrap_or(f64::INFINITY)
    };
    match (own, required) {
        (Value::Array(own), Value::Array(more)) => {
            own.iter().chain(more.iter().filter(|item| !own.contains(item))).cloned().collect::<Vec<_>>().into()
        }
        (_, Value::Boolean(_)) => required.clone(),
        _ => if size(required) < size(own) { required } else { own }.clone(),
    }
}

impl Loaded {
    /// The part of the policy of `serve` that each run reads as it starts.
    pub fn published(&self) -> serde_json::Value {
        let mut all = self.to_json();
        serde_json::json!({ "require": all["require"].take(), "slo": all["slo"].take(), "cost": { "currency": all["cost"]["currency"] } })
    }

    fn requirements(&self) -> impl Iterator<Item = (&str, &Value)> {
        let set = self.settings.iter().filter(|setting| !is_unset(&setting.value));
        set.filter_map(|setting| Some((setting.key.strip_prefix("require.")?, &setting.value)))
    }

    pub fn requires_anything(&self) -> bool {
        self.requirements().next().is_some()
    }

    fn change(&mut self, key: &str, value: Value) -> Result<(), PolicyError> {
        if self.value(key) == Some(&value) {
            return Ok(());
        }
        self.apply(&Setting { key: key.to_owned(), value, source: SOURCE.to_owned() })
    }

    /// Applies the other policy's `[require]`, wherever it is stricter.
    pub fn tighten(&mut self, other: &Self) -> Result<(), PolicyError> {
        let currency = &other.policy.cost.currency.0;
        for (key, required) in other.requirements() {
            if key == "budget.cost" && *currency != self.policy.cost.currency.0 {
                return Err(policy_error(
                    "the policy of `serve`",
                    format!("it requires a budget in {currency}, so cost.currency must be that"),
                ));
            } else if key.starts_with("risk.") {
                self.change("hooks.enabled", true.into())?;
            }
            self.change(key, self.value(key).map_or_else(|| required.clone(), |own| stricter(key, own, required)))?;
        }
        Ok(())
    }

    /// Takes in the SLOs of `serve` that hold launches. Each replaces an SLO of its name.
    pub fn add_binding_slos(&mut self, of_serve: &Self) -> Result<(), PolicyError> {
        let blocks = |loaded: &Self| {
            let written = loaded.value("slo").and_then(Value::as_array).cloned().unwrap_or_default();
            loaded.policy.slo.0.clone().into_iter().zip(written).collect::<Vec<_>>()
        };
        let (mut own, mut binding) = (blocks(self), blocks(of_serve));
        binding.retain(|(objective, _)| objective.when_spent != WhenSpent::Warn);
        own.retain(|(own, _)| binding.iter().all(|(other, _)| other.name != own.name));
        self.change("slo", own.into_iter().chain(binding).map(|(_, block)| block).collect::<Vec<_>>().into())
    }

    /// The settings whose value is another in `other`.
    pub fn differences_from<'own>(&'own self, other: &Self) -> impl Iterator<Item = &'own Setting> {
        self.settings.iter().filter(|setting| other.value(&setting.key) != Some(&setting.value))
    }

    /// The keys of this policy of `serve` that mean nothing to a run whose policy is `plain`.
    pub fn keys_that_bind_nothing(&self, plain: &Self) -> Vec<&str> {
        let is_used = |key: &str| USED_BY_SERVE.split_whitespace().any(|used| key.starts_with(used));
        self.differences_from(plain).map(|setting| setting.key.as_str()).filter(|key| !is_used(key)).collect()
    }
}
