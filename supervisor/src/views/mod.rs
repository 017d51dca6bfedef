//! The fleet as people read it: now, for `top` and the page, and afterwards, for `report`.

pub mod document;
pub mod night;
pub mod overview;

use loopwarden_model::{Cost, RunReport};

/// One sum for each currency. A child's calls are in its parent's usage.
fn costs<'a>(runs: impl IntoIterator<Item = &'a RunReport>) -> Vec<Cost> {
    let mut sums: Vec<Cost> = Vec::new();
    for cost in runs.into_iter().filter_map(|run| run.usage.as_ref()?.cost.as_ref()) {
        match sums.iter_mut().find(|sum| sum.currency == cost.currency) {
            Some(sum) => (sum.amount, sum.notional) = (sum.amount + cost.amount, sum.notional || cost.notional),
            None => sums.push(cost.clone()),
        }
    }
    sums
}

/// `None` if none of them was metered.
fn tokens<'a>(runs: impl IntoIterator<Item = &'a RunReport>) -> Option<u64> {
    runs.into_iter().filter_map(|run| Some(run.usage.as_ref()?.tokens.spent())).reduce(u64::saturating_add)
}

fn seconds(run: &RunReport) -> u64 {
    run.ended_at
        .unwrap_or_else(jiff::Timestamp::now)
        .duration_since(run.started_at)
        .as_secs()
        .try_into()
        .unwrap_or_default()
}

/// With no price, a cost is unknown and not zero.
pub fn money(costs: &[Cost]) -> String {
    if costs.is_empty() { "-".to_owned() } else { costs.iter().map(Cost::to_string).collect::<Vec<_>>().join(" + ") }
}
