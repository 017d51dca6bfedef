//! Adds what a journal records to the counters and histograms.

use super::catalog::{self, Kind, Metric};
use jiff::Timestamp;
use loopwarden_model::text::excerpt;
use loopwarden_model::{
    Action, AgentId, AgentKind, Answer, Entry, IncidentKind, ModelCall, Observation, Record, RunReport,
};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// How many pairs of agent and label get their own series. Later labels are counted as `other`.
const MAX_GROUPS: usize = 50;
/// And how many models within one of them.
const MAX_MODELS: usize = 12;

pub type Group = (AgentKind, String);

/// The numbers of one group, by metric and then by the values of the metric's own labels.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Totals(BTreeMap<String, Vec<Cells>>);

type Cells = (Vec<String>, Vec<f64>);

impl Totals {
    pub(super) fn cells(&mut self, metric: &Metric, values: &[&str]) -> &mut [f64] {
        let series = self.0.entry(metric.name.to_owned()).or_default();
        let known = series.iter().position(|(known, _)| known == values).unwrap_or_else(|| {
            series.push((values.iter().map(|&value| value.to_owned()).collect(), metric.zero()));
            series.len() - 1
        });
        &mut series[known].1
    }

    pub(super) fn take(&mut self, metric: &Metric) -> Vec<Cells> {
        self.0.remove(metric.name).unwrap_or_default()
    }

    pub fn add(&mut self, metric: &Metric, values: &[&str], amount: f64) {
        let cells = self.cells(metric, values);
        if let Kind::Histogram(bounds) = metric.kind {
            cells[bounds.partition_point(|bound| *bound < amount)] += 1.0;
        }
        cells[cells.len() - 1] += amount;
    }

    #[expect(clippy::cast_precision_loss, reason = "a metric is a float")]
    pub fn add_count(&mut self, metric: &Metric, values: &[&str], count: u64) {
        self.add(metric, values, count as f64);
    }

    fn add_call(&mut self, call: &ModelCall) {
        let tokens = call.tokens;
        self.add_count(&catalog::CALLS, &[], call.count());
        if let Some(taken) = call.duration {
            self.add(&catalog::CALL_SECONDS, &[], taken.as_secs_f64());
        }
        self.add_count(&catalog::TOKENS, &["uncached"], tokens.uncached());
        self.add_count(&catalog::TOKENS, &["cached"], tokens.cached_tokens);
        self.add_count(&catalog::TOKENS, &["output"], tokens.output_tokens);
        if let Some(cost) = &call.cost {
            let billing = if cost.notional { "notional" } else { "metered" };
            self.add(&catalog::COST, &[&cost.currency, if cost.assumed { "assumed" } else { billing }], cost.amount);
            let model = excerpt(call.model.as_deref().unwrap_or("unnamed"), 60);
            let known = self.0.get(catalog::MODEL_COST.name).map_or(&[][..], Vec::as_slice);
            let has_room = known.len() < MAX_MODELS || known.iter().any(|(values, _)| values[0] == model);
            self.add(&catalog::MODEL_COST, &[if has_room { &model } else { "other" }, &cost.currency], cost.amount);
        }
        if call.cost.as_ref().is_none_or(|cost| cost.assumed) {
            self.add_count(&catalog::UNPRICED, &[], tokens.input_tokens.saturating_add(tokens.output_tokens));
        }
    }
}

#[derive(Clone, Default)]
pub struct Groups(pub BTreeMap<Group, Totals>);

impl Groups {
    pub fn of(&mut self, agent: AgentKind, label: &str) -> &mut Totals {
        let group = (agent, label.to_owned());
        let has_room = self.0.len() < MAX_GROUPS || self.0.contains_key(&group);
        self.0.entry(if has_room { group } else { (agent, "other".to_owned()) }).or_default()
    }

    fn of_agent(&mut self, run: &RunReport, name: &AgentId) -> Option<&mut Totals> {
        Some(self.of(run.own_agent(name)?.kind, &run.label))
    }

    /// `run` is the report as it stood before the record.
    pub fn count(&mut self, run: &RunReport, record: &Record) -> Option<()> {
        let since = |start: Timestamp| record.at.duration_since(start).as_secs_f64().max(0.0);
        let ends_attempt = matches!(record.entry, Entry::Closed(_) | Entry::Observed(Observation::AttemptEnded { .. }));
        if let Some(start) = run.attempt_started_at.filter(|_| ends_attempt && !run.is_job) {
            self.of(run.agent, &run.label).add(&catalog::ATTEMPT_SECONDS, &[], since(start));
        }
        match &record.entry {
            Entry::Opened(opening) if !opening.is_job => {
                self.of(opening.agent, &opening.label).add(&catalog::RUNS_STARTED, &[], 1.0);
            }
            _ if run.is_job => {}
            Entry::Observed(Observation::StepTaken { agent, step }) => {
                let totals = self.of_agent(run, agent)?;
                totals.add(&catalog::STEPS, &[], 1.0);
                totals.add_count(&catalog::ERRORS, &["tool"], step.failed.into());
                // A duration of zero means that the step was not timed.
                if !step.duration.is_zero() {
                    totals.add(&catalog::STEP_SECONDS, &[], step.duration.as_secs_f64());
                }
            }
            Entry::Observed(Observation::StepsTallied { agent, steps, failed, .. }) => {
                let totals = self.of_agent(run, agent)?;
                totals.add_count(&catalog::STEPS, &[], *steps);
                totals.add_count(&catalog::ERRORS, &["tool"], *failed);
            }
            Entry::Observed(Observation::TokensUsed { agent, call }) => self.of_agent(run, agent)?.add_call(call),
            Entry::Observed(Observation::ApiFailed { agent, .. }) => {
                self.of_agent(run, agent)?.add(&catalog::ERRORS, &["model"], 1.0);
            }
            Entry::Observed(Observation::ContextCompacted { agent, is_counted }) => {
                let totals = self.of_agent(run, agent)?;
                totals.add(&catalog::COMPACTIONS, &[], 1.0);
                totals.add_count(&catalog::UNMETERED, &[], (!is_counted).into());
            }
            Entry::Observed(Observation::CallUnmetered { .. }) => {
                self.of(run.agent, &run.label).add(&catalog::UNMETERED, &[], 1.0);
            }
            Entry::Observed(Observation::Verified { results }) if results.iter().any(|result| !result.passed) => {
                self.of(run.agent, &run.label).add(&catalog::ERRORS, &["verification"], 1.0);
            }
            Entry::Observed(Observation::FailureReported { .. }) => {
                self.of(run.agent, &run.label).add(&catalog::ERRORS, &["verification"], 1.0);
            }
            Entry::Observed(Observation::Answered { answer: Answer::Reject, .. }) => {
                self.of(run.agent, &run.label).add(&catalog::ERRORS, &["rejection"], 1.0);
            }
            Entry::Observed(Observation::ProcessSwept(_)) => {
                self.of(run.agent, &run.label).add(&catalog::SWEPT, &[], 1.0);
            }
            Entry::Decided(Action::OpenIncident(incident)) if run.raises_incidents() => {
                let totals = self.of(run.agent, &run.label);
                totals.add(&catalog::INCIDENTS, &[&incident.kind.to_string()], 1.0);
                totals.add_count(&catalog::ERRORS, &["stall"], (incident.kind == IncidentKind::Stall).into());
            }
            Entry::Closed(verdict) => {
                let totals = self.of(run.agent, &run.label);
                totals.add(&catalog::RUNS_ENDED, &[&verdict.outcome.to_string()], 1.0);
                if verdict.outcome.is_success() && run.doubts.is_empty() {
                    totals.add(&catalog::DELIVERY_SECONDS, &[], since(run.started_at));
                }
            }
            Entry::Opened(_) | Entry::Observed(_) | Entry::Decided(_) => {}
        }
        Some(())
    }
}
