//! The keys for what runs share: slots, providers and money. Where live runs disagree, the strictest wins.

use super::notify::Address;
use super::telemetry::Url;
use super::units::{Label, Limit, MaxCount, OrOff, Period, Rate, Share};
use loopwarden_model::{Quota, QuotaWindow};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Value;

/// Limits on starting runs. A run that would exceed a limit waits, as `queued`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AdmissionSettings {
    /// The rate of agent starts, such as "10/min".
    pub launches: OrOff<Rate>,
    /// Runs at once.
    pub runs: MaxCount,
    /// Runs at once of one kind of agent.
    pub per_agent: MaxCount,
    /// Runs at once on one account.
    pub per_account: MaxCount,
    /// Runs at once with one label.
    pub per_label: MaxCount,
    /// The gap between the starts of queued runs.
    pub release_every: Period,
    /// Refuse a run that has waited this long.
    pub max_wait: Limit,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BreakerSettings {
    /// Hold launches after this many failed runs of a task in a row, or tasks in a row whose command failed to start.
    pub failures: MaxCount,
    /// Hold launches after this many throttled or overloaded calls in a row, or one spent quota or lost login.
    pub provider_errors: MaxCount,
    /// The wait before one run is let through as a probe. It doubles each time, up to 32 times this value.
    pub cooldown: Period,
    /// A probe that has lived this long without failing closes the breaker.
    pub trial: Period,
    /// A failure is forgotten after this long.
    pub window: Period,
}

/// Shared by every run on the same upstream and account. The limits need the gateway.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProviderSettings {
    /// A name for the account. By default it is derived from the upstream and the credentials' source.
    pub account: OrOff<Label>,
    /// The rate of model calls, such as "50/min".
    pub requests: OrOff<Rate>,
    /// Uncached input plus output, such as "400000/min".
    pub tokens: OrOff<Rate>,
    /// Calls in flight at once.
    pub concurrent_calls: MaxCount,
}

impl ProviderSettings {
    pub fn has_limits(&self) -> bool {
        self.requests.0.is_some() || self.tokens.0.is_some() || self.concurrent_calls.0.is_some()
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GatewaySettings {
    /// Send the agent's model calls through the keeper.
    pub enabled: bool,
    /// The provider's URL. By default, the one that the agent would have used.
    pub upstream: OrOff<Url>,
    /// The longest that a call is held before it is answered 429. Clients give up at five minutes.
    pub hold: Period,
    /// Fail a stream that sends no byte for this long, so that the agent tries again.
    pub silence: Limit,
    /// Fail a call that has brought no headers, or only keep-alives, for this long.
    pub patience: Limit,
}

/// What happens at a plan's usage limit, and at a share of it.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuotaSettings {
    /// At the limit, wait for the reset and then go on with the same conversation.
    pub park: bool,
    /// Open an incident at this used share.
    pub warn_at: OrOff<Share>,
    /// Hold launches at this used share.
    pub hold_at: OrOff<Share>,
    /// Freeze the run at this used share, until the reset.
    pub park_at: OrOff<Share>,
    /// The plan limit that these shares refer to: "session", "week" or "any".
    pub window: PlanWindow,
    /// An extra wait after the reset, in case clocks differ.
    pub margin: Period,
    /// The wait when the provider gives no reset time.
    pub retry: Period,
    /// Open an incident if work has not restarted this long after a wait or a message.
    pub confirm: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PlanWindow {
    Any,
    Session,
    Week,
}

impl QuotaSettings {
    /// A summary, if the quota reading has reached `share`.
    pub fn reached(&self, share: OrOff<Share>, quota: &Quota) -> Option<String> {
        let counts =
            self.window == PlanWindow::Any || (self.window == PlanWindow::Week) == (quota.window == QuotaWindow::Week);
        share.0.filter(|share| counts && quota.used >= share.0)?;
        let reset =
            quota.resets_at.map(|at| format!(", until {}", loopwarden_model::text::moment(at))).unwrap_or_default();
        Some(format!("{:.0}% of the plan's {} is used{reset}", quota.used * 100.0, quota.window))
    }
}

/// Checks that compare runs with each other. Each opens an incident, and stops nothing.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SiblingSettings {
    /// Live runs that share an issue or nearly the same prompt, or change the same lines.
    pub duplicates: bool,
    /// Open an incident when this share of a label's runs dies within ten minutes.
    pub lost: OrOff<Share>,
    /// Agent Orchestrator sessions with no agent, or with an agent that bypassed the shim.
    pub sessions: bool,
}

/// Shares limits, breakers, budgets and tasks with other hosts.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterSettings {
    /// A Valkey's URL, or a secret that holds one.
    pub url: OrOff<ValkeyAddress>,
    /// Hosts with the same name form one cluster.
    pub name: Label,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "serde_json::Value", inline)]
pub struct ValkeyAddress(pub Address);

impl TryFrom<Value> for ValkeyAddress {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let Some(url) = value.as_str().map(str::trim) else { return Address::try_from(value).map(Self) };
        match url.split_once("://") {
            // The policy is stored with every run, so it must hold no password.
            _ if url.contains('@') || url.contains("pass=") => {
                Err("a URL with a password belongs in a secret, such as { env = \"VALKEY_URL\" }")
            }
            Some(("valkey" | "valkeys" | "redis" | "rediss" | "unix", rest)) if !rest.is_empty() => {
                Ok(Self(Address::Plain(url.to_owned())))
            }
            _ => Err("expected a URL that starts with valkey://, valkeys://, redis://, rediss:// or unix://"),
        }
    }
}
