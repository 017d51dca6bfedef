//! The value of every series at one moment.

use super::catalog::{self, Metric};
use super::{Group, Groups};
use jiff::Timestamp;
use loopwarden_model::{Delivery, RunReport};
use loopwarden_policies::Objective;
use loopwarden_policies::error_budget::BURN_ALERTS;
use std::collections::BTreeMap;

pub struct Series {
    pub labels: Vec<(&'static str, String)>,
    /// As in [`Metric::zero`].
    pub cells: Vec<f64>,
}

#[derive(Default)]
pub struct Snapshot(pub(crate) BTreeMap<&'static str, (Metric, Vec<Series>)>);

impl Snapshot {
    /// `waiting` has one entry for each incident that waits for a person.
    pub fn new(mut groups: Groups, live: &[RunReport], waiting: &[Group]) -> Self {
        for run in live.iter().filter(|run| run.is_live() && !run.is_job) {
            measure(&mut groups, run);
        }
        for (agent, label) in waiting {
            groups.of(*agent, label).add(&catalog::WAITING, &[], 1.0);
        }
        let mut snapshot = Self::default();
        for ((agent, label), mut totals) in groups.0 {
            for metric in &catalog::BY_GROUP {
                // A series that first appears above zero has lost its first increase.
                for value in metric.values {
                    totals.cells(metric, &[value]);
                }
                if metric.labels.is_empty() {
                    totals.cells(metric, &[]);
                }
                for (values, cells) in totals.take(metric) {
                    let group = [("agent", agent.to_string()), ("label", label.clone())];
                    let labels = group.into_iter().chain(metric.labels.iter().copied().zip(values)).collect();
                    snapshot.push(metric, Series { labels, cells });
                }
            }
        }
        snapshot
    }

    fn push(&mut self, metric: &Metric, series: Series) {
        self.0.entry(metric.name).or_insert((*metric, Vec::new())).1.push(series);
    }

    pub fn set(&mut self, metric: &Metric, values: &[&str], value: f64) {
        let labels = metric.labels.iter().zip(values).map(|(name, value)| (*name, (*value).to_owned())).collect();
        self.push(metric, Series { labels, cells: vec![value] });
    }

    /// Adds the series from which a metrics store can work out burn rates across any number of senders.
    pub fn add_objective(&mut self, objective: &Objective, (runs, bad): (u32, u32)) {
        let name = objective.name.as_str();
        self.set(&catalog::SLO_RUNS, &[name], runs.into());
        self.set(&catalog::SLO_BAD, &[name], bad.into());
        self.set(&catalog::SLO_OBJECTIVE, &[name], objective.target);
        self.set(&catalog::SLO_MIN_RUNS, &[name], objective.min_runs.into());
        for horizon in &BURN_ALERTS {
            self.set(&catalog::SLO_THRESHOLD, &[name, horizon.name], horizon.threshold(objective));
        }
    }

    /// Adds what is left of the error budget. Only a sender that knows the whole history may call this.
    pub fn add_error_budget(&mut self, objective: &Objective, history: &[Delivery], now: Timestamp) {
        let standing = objective.status(now, history);
        if let Some(left) = standing.budget_left {
            self.set(&catalog::SLO_LEFT, &[&objective.name], left);
        }
        self.set(&catalog::SLO_SPENT, &[&objective.name], standing.spent.into());
    }
}

fn measure(groups: &mut Groups, run: &RunReport) {
    let totals = groups.of(run.agent, &run.label);
    totals.add(&catalog::RUNS_LIVE, &[&run.status.state.to_string()], 1.0);
    if run.is_inner() {
        return;
    }
    if let Some(resources) = &run.resources {
        totals.add_count(&catalog::MEMORY, &[], resources.memory);
        totals.add(&catalog::PROCESSES, &[], resources.processes.into());
    }
    if let Some(usage) = &run.usage_since_evidence {
        totals.add_count(&catalog::TOKENS_SINCE_EVIDENCE, &[], usage.tokens.spent());
    }
    if let Some(cost) = run.usage.as_ref().and_then(|usage| usage.cost.as_ref()) {
        let since_evidence = run.usage_since_evidence.as_ref().and_then(|usage| Some(usage.cost.as_ref()?.amount));
        totals.add(&catalog::COST_SINCE_EVIDENCE, &[&cost.currency], since_evidence.unwrap_or_default());
    }
    for quota in &run.quotas {
        let fullest = &mut totals.cells(&catalog::QUOTA, &[&quota.window.to_string()])[0];
        *fullest = fullest.max(quota.used);
    }
}

/// A histogram's count in each bucket, and its sum.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "they are counts")]
pub fn buckets(cells: &[f64]) -> (Vec<u64>, f64) {
    let (sum, counts) = cells.split_last().unwrap_or((&0.0, &[]));
    (counts.iter().map(|count| *count as u64).collect(), *sum)
}
