//! Decides which incidents of earlier runs a later success resolves.
//!
//! The rule uses only facts from the journals, and not the order in which they are read, so a rebuilt ledger agrees.

use super::incidents::{self, IncidentState};
use super::{json, parsed, time};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{IncidentKind, RunId, RunReport};
use rusqlite::Connection;
use std::collections::BTreeSet;
use std::path::PathBuf;

pub struct SuccessfulRun {
    id: RunId,
    project: PathBuf,
    started_at: Timestamp,
    ended_at: Option<Timestamp>,
    follows: Option<RunId>,
}

/// The repository, which linked worktrees share, or else the directory.
pub fn project(run: &RunReport) -> &PathBuf {
    run.repository.as_ref().map_or(&run.directory.0, |repository| &repository.common_dir.0)
}

impl From<&RunReport> for SuccessfulRun {
    fn from(run: &RunReport) -> Self {
        let RunReport { started_at, ended_at, .. } = *run;
        Self { id: run.id.clone(), project: project(run).clone(), started_at, ended_at, follows: run.follows.clone() }
    }
}

/// The runs that `reply`, `retry` or `fail` carried on into one of `successes`, directly or through other runs.
fn followed_runs(database: &Connection, successes: &[SuccessfulRun]) -> Result<BTreeSet<String>> {
    let query = "WITH RECURSIVE followed(id) AS (
            VALUES (?) UNION SELECT report ->> '$.follows' FROM runs JOIN followed USING (id))
        SELECT id FROM followed WHERE id IS NOT NULL";
    let mut followed = BTreeSet::new();
    for run in successes.iter().filter_map(|success| success.follows.as_ref()) {
        for id in database.prepare_cached(query)?.query_map([run.as_str()], |row| row.get(0))? {
            followed.insert(id?);
        }
    }
    Ok(followed)
}

pub fn resolve(database: &Connection, task: &str, successes: &[SuccessfulRun]) -> Result<()> {
    let followed = followed_runs(database, successes)?;
    let mut order_of = database.prepare_cached("SELECT coalesce(max(started), 0) FROM runs WHERE id = ?")?;
    let orders = successes.iter().map(|success| order_of.query_row([success.id.as_str()], |row| row.get(0)));
    let orders: Vec<i64> = orders.collect::<Result<_, _>>()?;
    let query = "SELECT incidents.id, kind, opened, started, report FROM incidents CROSS JOIN runs ON runs.id = run
        WHERE state != 'resolved' AND incidents.task = ? AND NOT live";
    let mut query = database.prepare_cached(query)?;
    let mut rows = query.query([task])?;
    let mut superseded: Vec<String> = Vec::new();
    while let Some(row) = rows.next()? {
        let run: RunReport = json(row, "report")?;
        let kind: IncidentKind = parsed(row, "kind")?;
        let opened_at = time(row, "opened")?;
        let run_order: i64 = row.get("started")?;
        let is_later_in_project = |(success, order): (&SuccessfulRun, &i64)| {
            let is_later = opened_at < success.started_at && run.ended_at <= success.ended_at;
            let has_clock_stepped_back = success.started_at < run.started_at;
            run_order < *order && (is_later || has_clock_stepped_back) && success.project == *project(&run)
        };
        // Another run's success says nothing about a draft or a change that a person has yet to judge.
        if followed.contains(run.id.as_str())
            || !kind.needs_approval() && successes.iter().zip(&orders).any(is_later_in_project)
        {
            superseded.push(row.get("id")?);
        }
    }
    superseded.iter().try_for_each(|id| incidents::set_state(database, id, IncidentState::Resolved))
}
