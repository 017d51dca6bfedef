//! Views for people: the live overview for `top` and the page, the summary for `report`, and one run for `show`.

pub mod changes;
pub mod decisions;
pub mod document;
mod doubted;
pub mod failures;
pub mod output;
pub mod overview;
pub mod period_report;
pub mod plain;
pub mod row;
pub mod run;
mod signals;

use loopwarden_model::{Cost, RunReport};

/// One sum for each currency. Callers leave out inner runs, whose calls are in their parents' usage.
#[derive(Clone, Default, serde::Serialize)]
#[serde(transparent)]
pub struct Costs {
    pub sums: Vec<Cost>,
    /// A run that called a model has no cost at all.
    #[serde(skip)]
    is_partial: bool,
}

impl Costs {
    fn add(&mut self, run: &RunReport) {
        if let Some(cost) = run.usage.as_ref().and_then(|usage| usage.cost.as_ref()) {
            match self.sums.iter_mut().find(|sum| sum.currency == cost.currency) {
                Some(sum) => *sum += cost,
                None => self.sums.push(cost.clone()),
            }
        } else {
            self.is_partial |=
                run.usage.is_some() || run.unmetered_calls > 0 || run.agents.iter().any(|agent| agent.steps > 0);
        }
        self.sums.iter_mut().for_each(|sum| sum.partial |= self.is_partial);
    }
}

/// `None` until a run has been metered.
fn add_tokens(sum: Option<u64>, run: &RunReport) -> Option<u64> {
    sum.into_iter().chain(run.usage.as_ref().map(|usage| usage.tokens.spent())).reduce(u64::saturating_add)
}

/// With no price, a cost is unknown and not zero.
pub fn money(costs: &[Cost]) -> String {
    if costs.is_empty() { "-".to_owned() } else { costs.iter().map(Cost::to_string).collect::<Vec<_>>().join(" + ") }
}

pub const NO_STEPS: &str = "this command shows no steps, so neither its loops nor its cost can be seen. \
    If it is an agent, `--set gateway.enabled=true` reads them from its model calls.";
