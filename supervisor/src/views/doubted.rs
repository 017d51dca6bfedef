//! Lists among the decisions the runs whose doubts opened no incident, because policy only reports them.

use super::decisions::Decision;
use crate::store::ledger::incidents::{IncidentReport, IncidentState};
use loopwarden_model::{Doubt, IncidentKind, RunId, RunReport};
use std::collections::BTreeSet;

#[derive(Default)]
pub struct DoubtedRuns {
    decisions: Vec<Decision>,
    /// Runs that `reply`, `retry` or `fail` has started again, which was the decision.
    followed: BTreeSet<RunId>,
}

impl DoubtedRuns {
    pub fn note(&mut self, run: &RunReport) {
        self.followed.extend(run.follows.clone());
        let has_incident =
            run.incidents.iter().any(|incident| incident.kind == IncidentKind::Doubt && !incident.resolved);
        if !run.is_in_doubt() || has_incident || run.is_inner() || run.is_job {
            return;
        }
        let opened_at = run.ended_at.unwrap_or(run.status.state_since);
        let incident = IncidentReport {
            // Every answer takes a run's id in place of an incident's.
            id: run.id.to_string(),
            run: Some(run.id.clone()),
            task: Some(run.task.clone()),
            kind: IncidentKind::Doubt,
            tier: 3,
            state: IncidentState::Open,
            opened_at,
            summary: Doubt::summarize(&run.doubts),
            runs: 1,
            same_as: None,
            request: None,
            reached_at: opened_at,
            origin: None,
            may_be_shared: false,
            acknowledged_by: None,
        };
        self.decisions.push(Decision::new(incident, Some(run)));
    }

    pub fn add_to(self, mut decisions: Vec<Decision>) -> Vec<Decision> {
        let is_open =
            |decision: &Decision| decision.incident.run.as_ref().is_some_and(|run| !self.followed.contains(run));
        decisions.extend(self.decisions.into_iter().filter(is_open));
        decisions
    }
}
