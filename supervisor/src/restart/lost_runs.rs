//! Finds the runs that a reboot or a crash ended, and starts them again one by one.

use super::{Changes, start_again};
use crate::store::home::{Folder, Home, lock_file};
use crate::store::ledger::Ledger;
use crate::store::{journal, policy_secrets, secrets};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{CauseKind, Entry, Observation, Outcome, RunId, RunReport, Signal, SignalReport};
use loopwarden_probes::host;
use serde::Serialize;
use std::time::Duration;

pub const DEFAULT_AGE: Duration = Duration::from_hours(24);
pub const DEFAULT_GAP: Duration = Duration::from_secs(10);
/// A run that was lost this often in a row may be what brings the machine down.
const MOST_LOSSES: usize = 3;
/// A TERM from the service manager this soon before the boot was the shutdown.
const REBOOT_TAKES: Duration = Duration::from_mins(15);
const MESSAGE: &str = "The machine or your supervisor went down while you were working, so your last command may not have finished \
    and its servers are gone. Look at the state of the work, and go on with the task.";

/// Field names here are public interface.
#[derive(Serialize)]
pub struct Recovery {
    pub run: RunId,
    pub task: String,
    pub started: bool,
    /// What was done, or why nothing was.
    pub result: String,
    #[serde(skip)]
    pub has_failed: bool,
}

fn is_shutdown(received: &SignalReport, booted_at: Timestamp) -> bool {
    let is_manager = |command: &str| command.split(' ').next().is_some_and(|program| program.ends_with("/systemd"));
    let sender = received.sender.as_ref();
    received.signal == Signal::TERM
        && sender.is_some_and(|sender| sender.pid == 1 || sender.command.as_deref().is_some_and(is_manager))
        && (booted_at - REBOOT_TAKES..booted_at).contains(&received.at)
}

fn was_lost(run: &RunReport) -> bool {
    let was_signalled = run.cause.as_ref().is_some_and(|cause| cause.kind == CauseKind::Signalled);
    let by_shutdown = || host::booted_at().is_some_and(|at| run.signals.iter().any(|signal| is_shutdown(signal, at)));
    run.outcome == Some(Outcome::Lost) || was_signalled && by_shutdown()
}

/// Why this lost run is left as it is.
fn reason_to_leave(ledger: &Ledger, run: &RunReport) -> Result<Option<&'static str>> {
    let (mut is_stopped, mut is_paused) = (false, false);
    journal::read(&ledger.home.journal(&run.id), 0, |record| match record.entry {
        Entry::Observed(Observation::StopRequested { .. }) => is_stopped = true,
        Entry::Observed(Observation::PauseRequested { .. }) => is_paused = true,
        Entry::Observed(Observation::ResumeRequested) => is_paused = false,
        _ => {}
    })?;
    let losses = ledger.runs_back_from(Some(&run.id)).take(MOST_LOSSES);
    Ok(if is_stopped || run.review.is_some() {
        Some("a person had stopped it, or has settled it since")
    } else if is_paused {
        Some("a person had paused it")
    } else if run.awaiting_approval().is_some() {
        Some("it was waiting for a person's decision")
    } else if losses.filter(|run| run.outcome == Some(Outcome::Lost)).count() == MOST_LOSSES {
        Some("it was lost three times in a row")
    } else {
        None
    })
}

/// The lost runs that nothing has taken over from, oldest first.
fn find(ledger: &Ledger, since: Timestamp) -> Result<Vec<RunReport>> {
    let runs = ledger.runs_since(since, u32::MAX)?;
    let is_taken_over = |run: &RunReport| {
        let is_successor = |later: &RunReport| later.task == run.task && Some(later.started_at) >= run.ended_at;
        runs.iter()
            .any(|later| later.follows.as_ref() == Some(&run.id) || later.follows.is_none() && is_successor(later))
    };
    let is_wanted = |run: &&RunReport| was_lost(run) && !run.is_inner() && !run.is_job && !is_taken_over(run);
    Ok(runs.iter().rev().filter(is_wanted).cloned().collect())
}

/// Leaves `gap` between two starts. With no gap, it only tells what it would do.
pub fn recover(home: &Home, since: Timestamp, gap: Option<Duration>, mut report: impl FnMut(Recovery)) -> Result<()> {
    let mut ledger = Ledger::open_on_disk(home)?;
    let mut has_started = false;
    for run in find(&ledger, since)? {
        if let Some(gap) = gap.filter(|_| std::mem::take(&mut has_started)) {
            std::thread::sleep(gap);
        }
        // Another `recover`, or a person's `retry`, may have got there first.
        let _lock = lock_file(&home.path(Folder::Runs, &run.id).join("answer.lock"))?;
        ledger.catch_up()?;
        let Some(run) = find(&ledger, since)?.into_iter().find(|still| still.id == run.id) else { continue };
        policy_secrets::register_stored(home, Some(&run.id), &secrets::variable);
        let done = reason_to_leave(&ledger, &run).and_then(|reason| match (reason, gap) {
            (Some(reason), _) => Ok(format!("run {0} is left, because {reason}; `retry {0}` starts it", run.id)),
            (None, None) => Ok(format!("run {} would be started again", run.id)),
            (None, Some(_)) => start_again(home, &run, MESSAGE, &Changes::default()).inspect(|_| has_started = true),
        });
        let has_failed = done.is_err();
        let result = done.unwrap_or_else(|error| format!("{error:#}"));
        report(Recovery { run: run.id, task: run.task, started: has_started, result, has_failed });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use loopwarden_model::Process;

    #[test]
    fn only_the_service_managers_term_just_before_the_boot_is_a_shutdown() {
        let boot: Timestamp = "2026-03-01T03:00:00Z".parse().unwrap();
        let is_it = |minutes_before: i64, pid, command: &str| {
            let (at, command) = (boot - jiff::SignedDuration::from_mins(minutes_before), Some(command.to_owned()));
            is_shutdown(&SignalReport { at, signal: Signal::TERM, sender: Some(Process { pid, command }) }, boot)
        };
        assert!(is_it(1, 1, "/sbin/init") && is_it(2, 900, "/usr/lib/systemd/systemd --user"));
        assert!(!is_it(1, 900, "-bash") && !is_it(60, 1, "/sbin/init") && !is_it(-1, 1, "/sbin/init"));
    }
}
