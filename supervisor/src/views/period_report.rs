//! The summary of a period's runs, for `report`. Field names here are public interface.

use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::IncidentReport;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{
    Cause, CauseKind, ChangeCounts, Commit, Cost, Doubt, Ending, Finding, HintCounts, Outcome, RunId, RunReport,
};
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
    pub hints: HintCounts,
}

#[derive(Serialize)]
pub struct EndedRun {
    pub run: RunId,
    pub task: String,
    pub outcome: Outcome,
    pub cause: Cause,
    pub finding: Option<String>,
    pub doubts: Vec<Doubt>,
    pub last_message: Option<String>,
    pub branch: Option<String>,
    pub changes: Option<ChangeCounts>,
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
        finding: run.finding_behind_end().map(Finding::with_fix),
        doubts: run.doubts.clone(),
        last_message: run.last_message.clone(),
        branch: run.branch.clone(),
        changes: run.changes,
        commits: if run.committed.is_empty() { seen() } else { run.committed.clone() },
        checkpoint: run.checkpoint.clone(),
    })
}

/// Why a run failed, in words that are equal for runs that the same fix would help.
pub fn root_cause(run: &RunReport) -> String {
    let summary = || run.cause.as_ref().map(|cause| cause.summary.clone()).unwrap_or_default();
    match (run.finding_behind_end(), run.cause.as_ref().map_or(CauseKind::Lost, |cause| cause.kind)) {
        _ if run.review == Some(loopwarden_model::Review::Rejected) => "a person rejected the work".to_owned(),
        _ if run.failed_outside => "a check outside the run failed".to_owned(),
        _ if run.was_cut_off_by_hang_up() => "its terminal was closed, or it got SIGHUP".to_owned(),
        (Some(finding), _) => finding.summary.clone(),
        (_, CauseKind::Verification | CauseKind::StartFailed | CauseKind::Deadline) => summary(),
        (_, CauseKind::Exited | CauseKind::Crashed | CauseKind::Signalled) => {
            // The status of a run that we handed over or stopped is ours.
            let run_exit = run.exit.as_ref().filter(|exit| ![Ending::HANDED_OVER, Ending::STOPPED].contains(exit));
            let is_by_signal = matches!(run_exit, Some(Ending::Signal(_)));
            let Some(exit) = run.agent_exit.as_ref().filter(|_| !is_by_signal).or(run_exit) else { return summary() };
            let reason = run.stated_reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            format!("{} {exit}{reason}", run.command[0].rsplit('/').next().unwrap_or_default())
        }
        (_, kind) => kind.to_string(),
    }
}

/// Equal also where the words differ: in the program that one file blocked, or in a quoted error's time or request id.
pub fn root_cause_key(run: &RunReport) -> String {
    let cause = root_cause(run);
    match run.finding_behind_end().filter(|finding| finding.path.is_some() && finding.summary == cause) {
        Some(finding) => format!("{:?} {:?}", finding.kind, finding.path),
        None => loopwarden_probes::steps::digest(&cause).to_string(),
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
            let result = |run: &RunReport| run.delivery().filter(|_| !run.waits_on_doubts());
            // An inner run's result counts, as in an SLO, while its usage is its parent's.
            let listed = all.iter().filter(|run| !run.is_inner() || run.delivery().is_some());
            listed.filter(move |run| result(run).map(|result| result.has_succeeded) == success)
        };
        let mut doubted = super::doubted::DoubtedRuns::default();
        for run in &all {
            doubted.note(run);
        }
        let group = |runs: Vec<&RunReport>| CauseGroup {
            cause: root_cause(runs[0]),
            fix: runs[0].finding_behind_end().and_then(|finding| finding.fix.clone()),
            runs: runs.iter().map(|run| run.id.clone()).collect(),
            tasks: runs.iter().map(|run| run.task.clone()).collect(),
        };
        let mut backlog: Vec<_> = grouped(with(Some(false)), root_cause_key).into_values().map(group).collect();
        backlog.sort_by_key(|group| (Reverse(group.runs.len()), group.cause.clone()));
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
            decisions: doubted
                .add_to(super::decisions::open(ledger)?)
                .into_iter()
                .map(|decision| decision.incident)
                .collect(),
            delivered: with(Some(true)).filter_map(ended).collect(),
            died: with(Some(false)).filter_map(ended).collect(),
            other: with(None).filter_map(ended).collect(),
            live: runs.clone().filter(|run| run.is_live()).count(),
            backlog,
            swept: all.iter().filter_map(swept).collect(),
            tasks,
            hints: HintCounts {
                given: runs.clone().map(|run| run.hints.given).sum(),
                followed_by_evidence: runs.clone().map(|run| run.hints.followed_by_evidence).sum(),
            },
            costs: super::costs(runs),
        })
    }
}
