//! The value of every series at one moment.

use super::catalog::{self, Kind, Metric};
use super::{Group, Groups};
use jiff::Timestamp;
use loopwarden_model::{Delivery, IncidentKind, RunId, RunReport, State};
use loopwarden_policies::Objective;
use loopwarden_policies::error_budget::BURN_ALERTS;
use std::collections::{BTreeMap, BTreeSet};

/// How many runs, and how many incidents, get a series of their own.
const MOST_LISTED: usize = 500;

/// Where the runs are, for the series that lead a person to them.
pub struct Origin {
    pub host: String,
    /// The page's address, ending in a slash.
    pub page: Option<String>,
}

/// An incident that waits for a person.
pub struct Waiting {
    pub id: String,
    pub kind: IncidentKind,
    /// With its task. `None` for an incident of the whole fleet.
    pub run: Option<(RunId, String)>,
    pub group: Group,
}

pub struct Series {
    pub labels: Vec<(&'static str, String)>,
    /// As in [`Metric::zero`].
    pub cells: Vec<f64>,
}

impl Series {
    /// It is stored, so it must not change between releases.
    pub(crate) fn key(&self, metric: &Metric) -> u64 {
        xxhash_rust::xxh3::xxh3_64(format!("{}{:?}", metric.name, self.labels).as_bytes())
    }
}

#[derive(Default)]
pub struct Snapshot(pub(crate) BTreeMap<&'static str, (Metric, Vec<Series>)>);

impl Snapshot {
    pub fn new(mut groups: Groups, live: &[RunReport], waiting: &[Waiting], origin: &Origin) -> Self {
        let mut live: Vec<_> = live.iter().filter(|run| run.is_live() && !run.is_job).collect();
        for run in &live {
            measure(&mut groups, run);
        }
        for Waiting { group: (agent, label), .. } in waiting {
            groups.of(*agent, label).add(&catalog::WAITING, &[], 1.0);
        }
        let mut snapshot = Self::default();
        live.sort_by_key(|run| !matches!(run.status.state, State::Stalled | State::NeedsHuman));
        snapshot.list(&live, waiting, origin);
        for ((agent, label), mut totals) in groups.0 {
            for metric in &catalog::BY_GROUP {
                // A series that first appears above zero has lost its first increase.
                for value in metric.values {
                    totals.cells(metric, &[value]);
                }
                // An unknown context is not an empty one.
                if metric.labels.is_empty() && metric.name != catalog::CONTEXT.name {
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

    fn list(&mut self, live: &[&RunReport], waiting: &[Waiting], Origin { host, page }: &Origin) {
        let url = |kind: &str, id: &str| page.as_ref().map(|page| format!("{page}#/{kind}/{id}")).unwrap_or_default();
        for run in live.iter().take(MOST_LISTED) {
            let (id, agent, state) = (run.id.as_str(), run.agent.to_string(), run.status.state.to_string());
            let trace = run.trace_id.as_deref().unwrap_or_default();
            self.set(
                &catalog::RUN_INFO,
                &[host, id, &run.task, &agent, &run.label, &state, &url("runs", id), trace],
                1.0,
            );
        }
        for Waiting { id, kind, run, group: (agent, label) } in waiting.iter().take(MOST_LISTED) {
            let agent = agent.to_string();
            let [run, task, agent, label] =
                run.as_ref().map_or([""; 4], |(run, task)| [run.as_str(), task, &agent, label]);
            self.set(
                &catalog::INCIDENT_INFO,
                &[host, id, &kind.to_string(), run, task, agent, label, &url("incidents", id)],
                1.0,
            );
        }
    }

    /// Shows as zero each counter and histogram that is not in `known`, and adds them to it. Returns whether that hid anything.
    pub fn zero_new_series(&mut self, known: &mut BTreeSet<u64>) -> bool {
        let mut has_hidden = false;
        for (metric, all) in self.0.values_mut().filter(|(metric, _)| metric.kind != Kind::Gauge) {
            for series in all.iter_mut().filter(|series| known.insert(series.key(metric))) {
                has_hidden |= std::mem::replace(&mut series.cells, metric.zero()) != series.cells;
            }
        }
        has_hidden
    }

    /// The keys that `zero_new_series` takes.
    pub fn counter_keys(&self) -> BTreeSet<u64> {
        let counters = self.0.values().filter(|(metric, _)| metric.kind != Kind::Gauge);
        counters.flat_map(|(metric, all)| all.iter().map(|series| series.key(metric))).collect()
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
    if run.status.state == State::Queued {
        let longest = &mut totals.cells(&catalog::QUEUE_WAIT, &[])[0];
        *longest = longest.max(Timestamp::now().duration_since(run.status.state_since).as_secs_f64());
    }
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
    let live = run.agents.iter().filter(|agent| agent.status.state != State::Ended);
    for share in live.filter_map(|agent| agent.context.share_used()) {
        let fullest = &mut totals.cells(&catalog::CONTEXT, &[])[0];
        *fullest = fullest.max(share);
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
