//! The `[[slo]]` blocks of a policy.

use super::units::{Label, Limit, Share};
use loopwarden_model::{AgentKind, Delivery};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU32;
use std::time::Duration;

const MAX_OBJECTIVES: usize = 50;

/// An objective for the runs that end within a window.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RawObjective {
    /// The SLO's name. The default is its kind.
    name: Option<Label>,
    /// What makes a run good. The default is "success".
    kind: Option<Kind>,
    /// The share of runs that should be good.
    objective: Option<Share>,
    /// For "latency": the longest time from launch to delivery.
    within: Option<Limit>,
    /// The default is 30 days.
    window: Option<Limit>,
    /// Count only runs of this kind of agent, such as claude, codex or custom.
    #[schemars(with = "Option<String>")]
    agent: Option<AgentKind>,
    /// Count only runs with this label.
    label: Option<Label>,
    /// With fewer runs than this, the budget is never spent and no burn alert fires. The default is 5.
    min_runs: Option<NonZeroU32>,
    /// What a spent budget does to new runs. The default is "warn".
    when_spent: Option<RawWhenSpent>,
    /// For "slow": how many of the SLO's runs may be live at once. The default is 1.
    concurrency: Option<NonZeroU32>,
}

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Success,
    Rework,
    #[serde(alias = "hand_over", alias = "hand-over")]
    Handover,
    Latency,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum RawWhenSpent {
    Warn,
    Slow,
    Freeze,
}

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq)]
#[strum(serialize_all = "snake_case")]
pub enum WhenSpent {
    Warn,
    Slow(u32),
    Freeze,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "RawObjective")]
#[schemars(with = "RawObjective", inline)]
pub struct Objective {
    pub name: String,
    pub kind: Kind,
    pub target: f64,
    within: Duration,
    pub window: Duration,
    pub agent: Option<AgentKind>,
    pub label: Option<String>,
    pub min_runs: u32,
    pub when_spent: WhenSpent,
}

impl TryFrom<RawObjective> for Objective {
    type Error = &'static str;

    fn try_from(raw: RawObjective) -> Result<Self, Self::Error> {
        let kind = raw.kind.unwrap_or(Kind::Success);
        let target = raw.objective.ok_or("an SLO needs `objective`, the share of good runs, such as \"90%\"")?.0;
        if target <= 0.0 || target >= 1.0 {
            return Err("`objective` must be above 0% and below 100%");
        }
        let within = raw.within.and_then(|limit| limit.0);
        if within.is_some() != (kind == Kind::Latency) {
            return Err("`within` and kind = \"latency\" go together");
        }
        let when_spent = match (raw.when_spent, raw.concurrency) {
            (Some(RawWhenSpent::Slow), count) => WhenSpent::Slow(count.map_or(1, NonZeroU32::get)),
            (_, Some(_)) => return Err("`concurrency` needs when_spent = \"slow\""),
            (Some(RawWhenSpent::Freeze), None) => WhenSpent::Freeze,
            (Some(RawWhenSpent::Warn) | None, None) => WhenSpent::Warn,
        };
        let window = raw.window.map_or(Some(Duration::from_hours(30 * 24)), |limit| limit.0);
        Ok(Self {
            name: raw.name.map_or_else(|| kind.to_string(), |name| name.0),
            kind,
            target,
            within: within.unwrap_or_default(),
            window: window.ok_or("`window` cannot be \"off\"")?,
            agent: raw.agent,
            label: raw.label.map(|label| label.0),
            min_runs: raw.min_runs.map_or(5, NonZeroU32::get),
            when_spent,
        })
    }
}

impl Objective {
    pub fn of_success(target: f64) -> Self {
        Self::try_from(RawObjective { objective: Some(Share(target)), ..RawObjective::default() })
            .expect("the target is between 0 and 1")
    }

    pub fn covers(&self, agent: AgentKind, label: &str) -> bool {
        self.agent.is_none_or(|own| own == agent) && self.label.as_ref().is_none_or(|own| own == label)
    }

    /// `None` for a run that does not count. A run that delivered nothing has no latency.
    pub fn is_bad(&self, run: &Delivery) -> Option<bool> {
        match self.kind {
            _ if !self.covers(run.agent, &run.label) => None,
            Kind::Success => Some(!run.has_succeeded),
            Kind::Rework => Some(run.is_rework),
            Kind::Handover => Some(run.needed_a_person),
            Kind::Latency => run.has_succeeded.then_some(run.took > self.within),
        }
    }
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<Objective>")]
#[schemars(with = "Vec<Objective>", inline)]
pub struct Objectives(pub Vec<Objective>);

impl TryFrom<Vec<Objective>> for Objectives {
    type Error = String;

    fn try_from(all: Vec<Objective>) -> Result<Self, String> {
        if all.len() > MAX_OBJECTIVES {
            return Err(format!("a policy may have at most {MAX_OBJECTIVES} SLOs"));
        }
        match all.iter().find(|one| all.iter().filter(|other| other.name == one.name).count() > 1) {
            Some(duplicate) => Err(format!("two SLOs are called `{}`; give each a `name`", duplicate.name)),
            None => Ok(Self(all)),
        }
    }
}
