//! Groups by cause the failed runs that no incident brings to a person, as when policy has no notifier.

use super::decisions::Affected;
use super::period_report::{root_cause, root_cause_key};
use crate::store::ledger::incidents::IncidentReport;
use crate::store::ledger::{self, Ledger};
use anyhow::Result;
use loopwarden_model::{RunId, RunReport, Severity};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// The memo that holds the runs which a person has dismissed, oldest first.
const DISMISSED: &str = "dismissed failures";
const MOST_REMEMBERED: usize = 5000;
/// A card names and acts on this many runs. The next appear when those are settled.
const MOST_AFFECTED: usize = 100;

/// Field names here are public interface.
#[derive(Serialize)]
pub struct FailureGroup {
    pub cause: String,
    pub fix: Option<String>,
    pub affected: Vec<Affected>,
    #[serde(skip)]
    has_finding: bool,
}

pub struct Failures {
    settled: BTreeSet<RunId>,
    seen_tasks: BTreeSet<(String, PathBuf)>,
    groups: BTreeMap<String, FailureGroup>,
}

pub fn dismiss(ledger: &Ledger, run: &RunReport, by: &str) -> Result<()> {
    let mut dismissed: Vec<RunId> = ledger.memo(DISMISSED)?;
    dismissed.push(run.id.clone());
    crate::store::audit::record(&ledger.home, by, "dismiss", run.id.as_str(), Some(&run.task));
    ledger.store_memo(DISMISSED, &&dismissed[dismissed.len().saturating_sub(MOST_REMEMBERED)..])
}

impl Failures {
    pub fn new(ledger: &Ledger, acknowledged: &[IncidentReport]) -> Result<Self> {
        let mut settled: BTreeSet<RunId> = ledger.memo(DISMISSED)?;
        settled.extend(acknowledged.iter().filter_map(|incident| incident.run.clone()));
        Ok(Self { settled, seen_tasks: BTreeSet::new(), groups: BTreeMap::new() })
    }

    /// Takes the runs newest first, since only a task's newest run matters.
    pub fn note(&mut self, run: &RunReport) {
        if run.is_inner() || !self.seen_tasks.insert((run.task.clone(), ledger::project(run).clone())) {
            return;
        }
        let has_own_card = run.is_in_doubt()
            || run
                .incidents
                .iter()
                .any(|incident| incident.tier == 3 && incident.kind.severity() == Severity::Critical);
        if !super::row::has_failed(run) || has_own_card || run.review.is_some() || self.settled.contains(&run.id) {
            return;
        }
        let finding = run.finding_behind_end();
        let group = self.groups.entry(root_cause_key(run)).or_insert_with(|| FailureGroup {
            cause: root_cause(run),
            fix: finding.and_then(|finding| finding.fix.clone()),
            affected: Vec::new(),
            has_finding: finding.is_some(),
        });
        if group.affected.len() < MOST_AFFECTED {
            group.affected.push(Affected::new(run, None));
        }
    }

    /// One plain failure is left to its row: whoever started it has its exit status, and there is nothing to add.
    pub fn into_groups(self) -> Vec<FailureGroup> {
        self.groups.into_values().filter(|group| group.has_finding || group.affected.len() > 1).collect()
    }
}
