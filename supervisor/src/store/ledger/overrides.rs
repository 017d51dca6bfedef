//! Each SLO's standing, and the overrides that let launches go on in spite of it.

use super::{Ledger, time};
use crate::store::audit;
use crate::store::recorder::Recorder;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::text::moment;
use loopwarden_model::{IncidentKind, RunId, default_label};
use loopwarden_policies::Objective;
use loopwarden_policies::error_budget::SloStatus;
use serde::Serialize;

/// Field names here are public interface.
#[derive(Serialize)]
pub struct SloReport {
    #[serde(flatten)]
    pub standing: SloStatus,
    pub state: SloState,
    /// The newest override is in force.
    pub overridden: bool,
    /// Newest first.
    pub overrides: Vec<Override>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SloState {
    Overridden,
    Spent,
    TooFewRuns,
    Burning,
    Ok,
}

#[derive(Serialize)]
pub struct Override {
    pub at: Timestamp,
    pub until: Timestamp,
    pub by: String,
    pub reason: String,
}

impl Ledger {
    pub fn standings(&self, objectives: &[Objective]) -> Result<Vec<SloReport>> {
        let now = Timestamp::now();
        let results = self.recent_results(objectives)?;
        let report = |objective: &Objective| {
            let query = "SELECT * FROM overrides WHERE slo = ? ORDER BY at DESC LIMIT 100";
            let overrides = self.rows(query, [&objective.name], |row| {
                let (at, until) = (time(row, "at")?, time(row, "until")?);
                Ok(Override { at, until, by: row.get("by")?, reason: row.get("reason")? })
            })?;
            let overridden = overrides.first().is_some_and(|newest| now < newest.until);
            let standing = objective.status(now, &results);
            let state = if overridden {
                SloState::Overridden
            } else if standing.spent {
                SloState::Spent
            } else if standing.runs < objective.min_runs {
                SloState::TooFewRuns
            } else if standing.burn.iter().any(|burn| burn.firing) {
                SloState::Burning
            } else {
                SloState::Ok
            };
            Ok(SloReport { standing, state, overridden, overrides })
        };
        objectives.iter().map(report).collect()
    }

    /// Like `standings`, and keeps one incident open for each error budget that is spent.
    pub fn review_standings(&self, objectives: &[Objective], origin: Option<&RunId>) -> Result<Vec<SloReport>> {
        let reports = self.standings(objectives)?;
        for (objective, SloReport { standing, .. }) in objectives.iter().zip(&reports) {
            let topic = format!("slo {}", objective.name);
            if standing.spent {
                let group =
                    (objective.agent.unwrap_or_default(), objective.label.clone().unwrap_or_else(default_label));
                self.raise(&topic, IncidentKind::ErrorBudget, origin, group, &standing.why_spent())?;
            } else {
                self.clear(&topic)?;
            }
        }
        Ok(reports)
    }

    /// The SLOs of the newest run of each policy and directory, among the last hundred runs. Newest first.
    pub fn recent_objectives(&self) -> Result<Vec<Objective>> {
        let mut seen = std::collections::BTreeSet::new();
        let mut runs = self.runs_before(Timestamp::MAX, 100)?;
        runs.retain(|run| seen.insert((run.policy.clone(), run.directory.0.clone())));
        let policies = runs.iter().filter_map(|run| Recorder::policy_of(&self.home, &run.id).ok());
        Ok(policies.flat_map(|policy| policy.slo.0).collect())
    }

    pub fn record_override(&self, slo: &str, Override { at, until, by, reason }: &Override) -> Result<()> {
        let row = (slo, at.as_microsecond(), until.as_microsecond(), by, reason);
        self.execute("INSERT INTO overrides VALUES (?, ?, ?, ?, ?)", row)?;
        audit::record(&self.home, by, "override", slo, Some(&format!("until {}: {reason}", moment(*until))));
        Ok(())
    }
}
