//! Picks the incidents that a person can still decide on. Field names here are public interface.

use super::doubted::DoubtedRuns;
use crate::store::ledger::incidents::{IncidentReport, IncidentState};
use crate::store::ledger::{self, Ledger};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{Finding, Outcome, RunId, RunReport, Severity, State};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct Decision {
    #[serde(flatten)]
    pub incident: IncidentReport,
    /// The likeliest cause, and how to fix it.
    pub finding: Option<String>,
    /// The output of the verification that failed.
    pub evidence: Option<String>,
    /// The runs that share the cause, the incident's own run first.
    pub affected: Vec<Affected>,
}

#[derive(Serialize)]
pub struct Affected {
    pub run: RunId,
    pub task: String,
    pub incident: Option<String>,
    /// No agent is at work in it.
    pub can_retry: bool,
}

impl Affected {
    pub fn new(run: &RunReport, incident: Option<String>) -> Self {
        let can_retry = !run.is_live() || run.attempt_started_at.is_none();
        Self { run: run.id.clone(), task: run.task.clone(), incident, can_retry }
    }
}

impl Decision {
    pub fn new(incident: IncidentReport, run: Option<&RunReport>) -> Self {
        Self {
            finding: run.and_then(|run| run.finding_behind(incident.kind)).map(Finding::with_fix),
            evidence: run
                .and_then(|run| run.verifications.iter().find(|check| !check.passed))
                .filter(|_| incident.kind == loopwarden_model::IncidentKind::Verification)
                .map(|check| check.output.redacted().to_owned()),
            affected: run.map(|run| Affected::new(run, Some(incident.id.clone()))).into_iter().collect(),
            incident: IncidentReport { runs: 1, ..incident },
        }
    }

    fn join(&mut self, other: Self) {
        self.incident.runs += 1;
        self.affected.extend(other.affected);
    }
}

/// One for each cause, most severe first.
pub fn open(ledger: &Ledger) -> Result<Vec<Decision>> {
    decide_on(ledger, ledger.incidents(false)?, |_, _| true)
}

/// Acknowledging ends the reminders, and leaves a draft or a handed-over run waiting for its answer.
pub fn acknowledged(ledger: &Ledger, mut incidents: Vec<IncidentReport>, since: Timestamp) -> Result<Vec<Decision>> {
    let live = ledger.runs(false)?;
    let is_live = |incident: &IncidentReport| live.iter().any(|run| incident.run.as_ref() == Some(&run.id));
    incidents.retain(|incident| incident.kind.needs_approval() || incident.reached_at > since || is_live(incident));
    decide_on(ledger, incidents, |incident, run| {
        let waits = |run: &RunReport| run.status.state == State::NeedsHuman || run.outcome == Some(Outcome::HandedOver);
        incident.kind.needs_approval() || incident.kind.severity() == Severity::Critical && run.is_some_and(waits)
    })
}

/// What one run waits for, acknowledged or not.
pub fn of_run(ledger: &Ledger, run: &RunReport) -> Result<Vec<Decision>> {
    let mut incidents = ledger.find_incidents(run.id.as_str()).unwrap_or_default();
    incidents.retain(|incident| incident.state != IncidentState::Resolved);
    let mut doubted = DoubtedRuns::default();
    doubted.note(run);
    Ok(doubted.add_to(decide_on(ledger, incidents, |_, _| true)?))
}

/// The incident in whatever state it is, with the unresolved incidents that share its cause.
pub fn find(ledger: &Ledger, id: &str) -> Result<Decision> {
    let mut incidents = ledger.find_incidents(id)?;
    incidents.sort_by_key(|incident| incident.id != id);
    let with_run = |incident: IncidentReport| {
        let run = incident.run.as_ref().map(|id| ledger.run(id)).transpose()?.flatten();
        anyhow::Ok(Decision::new(incident, run.as_ref()))
    };
    let mut decision = with_run(incidents.remove(0))?;
    let is_shared = |other: &IncidentReport| other.same_as.is_some() && other.state != IncidentState::Resolved;
    for other in incidents.into_iter().filter(is_shared) {
        decision.join(with_run(other)?);
    }
    Ok(decision)
}

fn decide_on(
    ledger: &Ledger,
    mut incidents: Vec<IncidentReport>,
    is_wanted: impl Fn(&IncidentReport, Option<&RunReport>) -> bool,
) -> Result<Vec<Decision>> {
    incidents.retain(|incident| incident.tier == 3);
    let mut runs = BTreeMap::new();
    for id in incidents.iter().filter_map(|incident| incident.run.as_ref()) {
        runs.extend(ledger.run(id)?.map(|run| (id.clone(), run)));
    }
    let live = ledger.runs(false)?;
    let run_of = |incident: &IncidentReport| runs.get(incident.run.as_ref()?);
    // A retry that has failed in its turn has an incident of its own, which stands for the earlier one.
    let is_followed = |run: &RunReport| runs.values().chain(&live).any(|later| later.follows.as_ref() == Some(&run.id));
    let is_tried_again = |run: &RunReport| {
        let is_same_work =
            |later: &&RunReport| later.task == run.task && ledger::project(later) == ledger::project(run);
        live.iter().filter(is_same_work).any(|later| Some(later.started_at) >= run.ended_at)
    };
    let can_be_decided = |incident: &IncidentReport| match run_of(incident) {
        None => true,
        Some(run) if run.is_live() => true,
        Some(run) if is_followed(run) => false,
        Some(_) if incident.kind.needs_approval() => true,
        Some(run) => incident.kind.severity() == Severity::Critical && !is_tried_again(run),
    };
    let mut decisions: Vec<Decision> = Vec::new();
    let cause = |incident: &IncidentReport| incident.same_as.clone().unwrap_or_else(|| incident.id.clone());
    let mut place_of_cause = BTreeMap::new();
    incidents.sort_by_key(|incident| (incident.same_as.is_some(), incident.opened_at));
    for incident in incidents.into_iter().filter(|own| can_be_decided(own) && is_wanted(own, run_of(own))) {
        let place = *place_of_cause.entry(cause(&incident)).or_insert(decisions.len());
        let run = run_of(&incident);
        let decision = Decision::new(incident, run);
        match decisions.get_mut(place) {
            Some(first) => first.join(decision),
            None => decisions.push(decision),
        }
    }
    decisions.sort_by_key(|Decision { incident, .. }| Reverse((incident.kind.severity(), incident.opened_at)));
    Ok(decisions)
}
