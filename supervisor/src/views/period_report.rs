//! The summary of a period's runs, for `report`. Field names here are public interface.

use super::Costs;
use super::doubted::DoubtedRuns;
use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::IncidentReport;
use crate::store::spool::Spool;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{
    Cause, CauseKind, ChangeCounts, Commit, Cost, Doubt, Ending, Finding, HintCounts, Outcome, RunId, RunReport,
};
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

#[derive(Serialize)]
pub struct PeriodReport {
    pub since: Timestamp,
    pub until: Timestamp,
    pub decisions: Vec<IncidentReport>,
    pub delivered: Spool<EndedRun>,
    pub died: Spool<EndedRun>,
    /// Stopped by their user, never started, or waiting for approval.
    pub other: Spool<EndedRun>,
    pub live: usize,
    /// Largest first.
    pub backlog: Vec<CauseGroup>,
    pub swept: Spool<SweptRun>,
    /// Most expensive first.
    pub tasks: Spool<TaskTotals>,
    pub costs: Vec<Cost>,
    pub hints: HintCounts,
}

#[derive(Serialize, Deserialize)]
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

#[derive(Serialize, Deserialize)]
pub struct SweptRun {
    pub run: RunId,
    pub task: String,
    pub commands: Vec<String>,
}

#[derive(Serialize, Deserialize)]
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

#[derive(Default, Serialize, Deserialize)]
struct TaskSums {
    task: String,
    runs: usize,
    time: Duration,
    tokens: Option<u64>,
    costs: Vec<Cost>,
    is_cost_partial: bool,
}

impl TaskSums {
    fn with(self, run: &RunReport) -> Self {
        let mut costs = Costs { sums: self.costs, is_partial: self.is_cost_partial };
        costs.add(run);
        Self {
            task: run.task.clone(),
            runs: self.runs + 1,
            time: self.time + took(run),
            tokens: super::add_tokens(self.tokens, run),
            costs: costs.sums,
            is_cost_partial: costs.is_partial,
        }
    }

    fn into_totals(self) -> TaskTotals {
        let Self { task, runs, time, tokens, costs, .. } = self;
        TaskTotals { task, runs, seconds: time.as_secs(), tokens, costs }
    }
}

fn swept(run: &RunReport) -> Option<SweptRun> {
    let is_leftover = |pid: i32| run.pids.is_none_or(|pids| pids.agent != pid);
    let leftovers = run.swept.iter().filter(|receipt| is_leftover(receipt.pid));
    let commands: Vec<_> = leftovers.map(|receipt| receipt.command.clone()).collect();
    (!commands.is_empty()).then(|| SweptRun { run: run.id.clone(), task: run.task.clone(), commands })
}

fn add_to_backlog(backlog: &mut BTreeMap<String, CauseGroup>, run: &RunReport) {
    let group = backlog.entry(root_cause_key(run)).or_insert_with(|| CauseGroup {
        cause: root_cause(run),
        fix: run.finding_behind_end().and_then(|finding| finding.fix.clone()),
        runs: Vec::new(),
        tasks: BTreeSet::new(),
    });
    group.runs.push(run.id.clone());
    group.tasks.insert(run.task.clone());
}

impl PeriodReport {
    fn empty(since: Timestamp) -> Result<Self> {
        Ok(Self {
            since,
            until: Timestamp::now(),
            decisions: Vec::new(),
            delivered: Spool::new()?,
            died: Spool::new()?,
            other: Spool::new()?,
            live: 0,
            backlog: Vec::new(),
            swept: Spool::new()?,
            tasks: Spool::ordered_by(
                "ifnull(item ->> '$.costs[0].amount', 0) DESC, item ->> 'seconds' DESC, item ->> 'task'",
            )?,
            costs: Vec::new(),
            hints: HintCounts::default(),
        })
    }

    /// Loads one run at a time.
    pub fn read(ledger: &Ledger, since: Timestamp) -> Result<Self> {
        let mut report = Self::empty(since)?;
        let (mut doubted, mut costs) = (DoubtedRuns::default(), Costs::default());
        let (mut backlog, mut tasks) = (BTreeMap::new(), Spool::<TaskSums>::new()?);
        ledger.visit_in_order_since(since, |mut run| {
            doubted.note(&run);
            report.swept.extend(swept(&run))?;
            // An inner run's result counts, as in an SLO, while its usage is its parent's.
            match run.delivery().filter(|_| !run.waits_on_doubts()) {
                Some(result) if result.has_succeeded => report.delivered.extend(ended(&run))?,
                Some(_) => {
                    // Nobody was left to count a lost run's changes.
                    if run.outcome == Some(Outcome::Lost) {
                        run.changes = super::changes::count(&ledger.home, &run);
                    }
                    report.died.extend(ended(&run))?;
                    add_to_backlog(&mut backlog, &run);
                }
                None if run.is_inner() && run.delivery().is_none() => {}
                None => report.other.extend(ended(&run))?,
            }
            if !run.is_inner() {
                report.live += usize::from(run.is_live());
                report.hints.given += run.hints.given;
                report.hints.followed_by_evidence += run.hints.followed_by_evidence;
                tasks.update(&run.task, |sums| sums.unwrap_or_default().with(&run))?;
                costs.add(&run);
            }
            Ok(())
        })?;
        let decisions = doubted.add_to(super::decisions::open(ledger)?);
        report.decisions = decisions.into_iter().map(|decision| decision.incident).collect();
        report.backlog = backlog.into_values().collect();
        report.backlog.sort_by_cached_key(|group| (Reverse(group.runs.len()), group.cause.clone()));
        tasks.items()?.try_for_each(|sums| report.tasks.extend([sums?.into_totals()]))?;
        Ok(Self { costs: costs.sums, ..report })
    }
}
