//! Tells the engine what earlier runs mean for this launch. It reads the ledger itself, so it needs no daemon.

use super::queue::{self, REFUSAL_DELAY, Waiting};
use crate::keeper::Run;
use crate::store::ledger::Ledger;
use loopwarden_model::{Ending, Observation};
use loopwarden_probes::watch::Workspace;

/// Closes the run if the engine refuses a task whose last runs brought nothing new.
pub fn check_task(run: &mut Run, workspace: &mut Workspace) -> Option<Ending> {
    let history = workspace.recall(run.policy.stall.runs.0?)?;
    if queue::observe(run, history) != Some(Waiting::Closed) {
        return None;
    }
    let hint = "the run was not started; change the files, or wait for stall.slow_poll, to let the task run again";
    run.recorder.stderr.print(hint.to_owned());
    let ending = run.close();
    std::thread::sleep(REFUSAL_DELAY);
    workspace.record_refusal();
    Some(ending)
}

/// Closes the run if the engine refuses it for a spent error budget.
pub fn check_error_budgets(run: &mut Run) -> Option<Ending> {
    let mut objectives = run.policy.slo.0.clone();
    objectives.retain(|objective| objective.covers(run.opening.agent, &run.opening.label));
    // A run inside another is part of work that has begun, so reading the ledger for it would be wasted.
    let home = run.recorder.home().filter(|_| !objectives.is_empty() && run.opening.parent.is_none())?;
    let reports =
        Ledger::open_on_disk(home).and_then(|ledger| ledger.review_standings(&objectives, Some(&run.opening.id)));
    let reports =
        reports.inspect_err(|error| run.recorder.stderr.print(format!("no SLO was checked: {error:#}"))).ok()?;
    for report in reports.into_iter().filter(|report| report.standing.spent && !report.overridden) {
        let (slo, summary) = (report.standing.name.clone(), report.standing.why_spent());
        run.recorder.stderr.print(summary.clone());
        let hint = format!("launches are frozen; `loopwarden slo override '{slo}' --reason TEXT` lets them go on");
        if queue::observe(run, Observation::ErrorBudgetSpent { slo, summary }) == Some(Waiting::Closed) {
            run.recorder.stderr.print(hint);
            return Some(run.close());
        }
    }
    None
}
