//! The summary of a period's runs, for `report`. Field names here are public interface.

use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::IncidentReport;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{Cause, CauseKind, Commit, Cost, Finding, Outcome, RunId, RunReport};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Serialize)]
pub struct PeriodReport {
    pub since: Timestamp,
    pub until: Timestamp,
    pub decisions: Vec<IncidentReport>,
    pub delivered: Vec<EndedRun>,
    pub died: Vec<EndedRun>,
    /// Stopped by their user, never started, or waiting for approval.
    pub other: Vec<EndedRun>,
    pub live: usize,
    /// Largest first.
    pub backlog: Vec<CauseGroup>,
    pub swept: Vec<SweptRun>,
    /// Most expensive first.
    pub tasks: Vec<TaskTotals>,
    pub costs: Vec<Cost>,
}

#[derive(Serialize)]
pub struct EndedRun {
    pub run: RunId,
    pub task: String,
    pub outcome: Outcome,
    pub cause: Cause,
    pub finding: Option<String>,
    pub branch: Option<String>,
    pub commits: Vec<Commit>,
    pub checkpoint: Option<String>,
}

#[derive(Serialize)]
pub struct CauseGroup {
    pub cause: String,
    pub fix: Option<String>,
    pub runs: Vec<RunId>,
    pub tasks: BTreeSet<String>,
}

#[derive(Serialize)]
pub struct SweptRun {
    pub run: RunId,
    pub task: String,
    pub commands: Vec<String>,
}

#[derive(Serialize)]
pub struct TaskTotals {
    pub task: String,
    pub runs: usize,
    pub seconds: u64,
    pub tokens: Option<u64>,
    pub costs: Vec<Cost>,
}

fn finding(run: &RunReport) -> Option<&Finding> {
    Finding::likeliest(&run.findings)
}

fn took(run: &RunReport) -> Duration {
    run.ended_at.unwrap_or_else(Timestamp::now).duration_since(run.started_at).try_into().unwrap_or_default()
}

fn ended(run: &RunReport) -> Option<EndedRun> {
    // Without a reflog, only the commits that HEAD was seen to point at are known.
    let seen =
        || run.commits.iter().map(|id| Commit { id: id.clone(), subject: String::new(), amends: None }).collect();
    Some(EndedRun {
        run: run.id.clone(),
        task: run.task.clone(),
        outcome: run.outcome?,
        cause: run.cause.clone()?,
        finding: finding(run).map(Finding::with_fix),
        branch: run.branch.clone(),
        commits: if run.committed.is_empty() { seen() } else { run.committed.clone() },
        checkpoint: run.checkpoint.clone(),
    })
}

/// A key for grouping failed runs: equal for runs that the same fix would help.
pub fn root_cause(run: &RunReport) -> String {
    let (cause, exit) = (run.cause.as_ref(), run.exit.as_ref().map(ToString::to_string).unwrap_or_default());
    match (finding(run), cause.map_or(CauseKind::Lost, |cause| cause.kind)) {
        _ if run.review == Some(loopwarden_model::Review::Rejected) => "a person rejected the work".to_owned(),
        _ if run.failed_outside => "a check outside the run failed".to_owned(),
        (Some(finding), _) => finding.summary.clone(),
        (_, CauseKind::Verification | CauseKind::StartFailed | CauseKind::Deadline) => {
            cause.map(|cause| cause.summary.clone()).unwrap_or_default()
        }
        (_, CauseKind::Exited | CauseKind::Crashed | CauseKind::Signalled) => {
            format!("{} {exit}", run.command[0].rsplit('/').next().unwrap_or_default())
        }
        (_, kind) => kind.to_string(),
    }
}

fn grouped<'a>(
    runs: impl Iterator<Item = &'a RunReport>,
    key: impl Fn(&RunReport) -> String,
) -> BTreeMap<String, Vec<&'a RunReport>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for run in runs {
        groups.entry(key(run)).or_default().push(run);
    }
    groups
}

impl PeriodReport {
    pub fn read(ledger: &Ledger, since: Timestamp) -> Result<Self> {
        let mut all = ledger.runs_since(since, u32::MAX)?;
        all.reverse();
        let runs = all.iter().filter(|run| !run.is_inner());
        let with = |success: Option<bool>| {
            runs.clone().filter(move |run| run.delivery().map(|result| result.has_succeeded) == success)
        };
        let group = |(cause, runs): (String, Vec<&RunReport>)| CauseGroup {
            cause,
            fix: finding(runs[0]).and_then(|finding| finding.fix.clone()),
            runs: runs.iter().map(|run| run.id.clone()).collect(),
            tasks: runs.iter().map(|run| run.task.clone()).collect(),
        };
        let mut backlog: Vec<_> = grouped(with(Some(false)), root_cause).into_iter().map(group).collect();
        backlog.sort_by_key(|group| Reverse(group.runs.len()));
        let totals = |(task, runs): (String, Vec<&RunReport>)| TaskTotals {
            task,
            runs: runs.len(),
            seconds: runs.iter().copied().map(took).sum::<Duration>().as_secs(),
            tokens: super::tokens(runs.iter().copied()),
            costs: super::costs(runs),
        };
        let mut tasks: Vec<_> = grouped(runs.clone(), |run| run.task.clone()).into_iter().map(totals).collect();
        let price = |totals: &TaskTotals| totals.costs.first().map_or(0.0, |cost| cost.amount);
        tasks.sort_by(|one, other| price(other).total_cmp(&price(one)).then(other.seconds.cmp(&one.seconds)));
        let swept = |run: &RunReport| {
            let is_leftover = |pid: i32| run.pids.is_none_or(|pids| pids.agent != pid);
            let leftovers = run.swept.iter().filter(|receipt| is_leftover(receipt.pid));
            let commands: Vec<_> = leftovers.map(|receipt| receipt.command.clone()).collect();
            (!commands.is_empty()).then(|| SweptRun { run: run.id.clone(), task: run.task.clone(), commands })
        };
        Ok(Self {
            since,
            until: Timestamp::now(),
            decisions: ledger.awaiting_a_person()?,
            delivered: with(Some(true)).filter_map(ended).collect(),
            died: with(Some(false)).filter_map(ended).collect(),
            other: with(None).filter_map(ended).collect(),
            live: runs.clone().filter(|run| run.is_live()).count(),
            backlog,
            swept: all.iter().filter_map(swept).collect(),
            tasks,
            costs: super::costs(runs),
        })
    }
}
