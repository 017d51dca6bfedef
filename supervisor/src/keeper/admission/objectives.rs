//! What a spent error budget does to a launch. It asks the ledger, so it holds with no daemon.

use crate::keeper::Run;
use crate::store::ledger::Ledger;
use loopwarden_model::{Action, Cause, CauseKind, Ending, Observation, Slowdown};
use loopwarden_policies::WhenSpent;

/// Closes the run unstarted if launches are frozen. A run inside another is part of work that has begun.
pub fn heed(run: &mut Run) -> Option<Ending> {
    let mut objectives = run.policy.slo.0.clone();
    objectives
        .retain(|objective| objective.covers(run.opening.agent, &run.opening.label) && run.opening.parent.is_none());
    let home = run.recorder.home().filter(|_| !objectives.is_empty())?;
    let reports =
        Ledger::open_on_disk(home).and_then(|ledger| ledger.review_standings(&objectives, Some(&run.opening.id)));
    let reports =
        reports.inspect_err(|error| run.recorder.stderr.print(format!("no SLO was checked: {error:#}"))).ok()?;
    for (objective, report) in
        objectives.iter().zip(reports).filter(|(_, report)| report.standing.spent && !report.overridden)
    {
        let summary = report.standing.why_spent();
        run.recorder.stderr.print(summary.clone());
        if let WhenSpent::Slow(runs) = objective.when_spent {
            let (slo, agent, label) = (objective.name.clone(), objective.agent, objective.label.clone());
            run.connections.slowdowns.push(Slowdown { slo, agent, label, runs });
        } else if objective.when_spent == WhenSpent::Freeze {
            let actions = run.recorder.observe(Observation::LaunchRefused(Cause::new(CauseKind::Frozen, summary)));
            if actions.iter().any(|action| matches!(action, Action::StopRun { .. })) {
                let name = &objective.name;
                run.recorder.stderr.print(format!(
                    "launches are frozen; `loopwarden slo override '{name}' --reason TEXT` lets them go on"
                ));
                return Some(run.close());
            }
        }
    }
    None
}
