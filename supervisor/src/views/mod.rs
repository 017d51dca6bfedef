//! Views for people: the live overview for `top` and the page, the summary for `report`, and one run for `show`.

pub mod document;
pub mod overview;
pub mod period_report;
pub mod plain;
pub mod run;

use loopwarden_model::{Cost, RunReport};

/// One sum for each currency. Callers leave out inner runs, whose calls are in their parents' usage.
fn costs<'a>(runs: impl IntoIterator<Item = &'a RunReport>) -> Vec<Cost> {
    let mut sums = Vec::new();
    runs.into_iter().for_each(|run| add_cost(&mut sums, run));
    sums
}

fn add_cost(sums: &mut Vec<Cost>, run: &RunReport) {
    let Some(cost) = run.usage.as_ref().and_then(|usage| usage.cost.as_ref()) else { return };
    match sums.iter_mut().find(|sum| sum.currency == cost.currency) {
        Some(sum) => {
            sum.amount += cost.amount;
            sum.notional |= cost.notional;
        }
        None => sums.push(cost.clone()),
    }
}

/// `None` if no run was metered.
fn tokens<'a>(runs: impl IntoIterator<Item = &'a RunReport>) -> Option<u64> {
    runs.into_iter().filter_map(|run| Some(run.usage.as_ref()?.tokens.spent())).reduce(u64::saturating_add)
}

/// With no price, a cost is unknown and not zero.
pub fn money(costs: &[Cost]) -> String {
    if costs.is_empty() { "-".to_owned() } else { costs.iter().map(Cost::to_string).collect::<Vec<_>>().join(" + ") }
}
