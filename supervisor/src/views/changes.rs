//! What a run has changed, as a count or as a patch.

use crate::checkpoint::diff::{Diff, Moment};
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::recorder::Recorder;
use crate::store::{policy_secrets, secrets};
use anyhow::Result;
use loopwarden_model::{ChangeCounts, Outcome, Review, RunReport};
use loopwarden_probes::processes::Entry;
use loopwarden_probes::redact;
use std::time::Duration;

/// `show` must answer even where git is slow or hangs.
const COUNT_WITHIN: Duration = Duration::from_secs(1);
pub const DIFF_WITHIN: Duration = Duration::from_mins(2);

pub fn open(home: &Home, run: &RunReport, limit: Duration) -> Result<Diff> {
    let mut settings = Recorder::policy_of(home, &run.id)?.checkpoint;
    settings.timeout.0 = limit;
    let moment = if run.is_live() { Moment::WhileLive } else { Moment::AfterRun };
    Diff::of(home, &run.id, settings, moment)
}

/// Counts the changes now if the report cannot have them: for a run that is live or lost, or that version 0.1.0 started.
pub fn count(home: &Home, run: &RunReport) -> Option<ChangeCounts> {
    let is_needed = run.repository.is_some() && !run.is_job && (run.is_live() || run.changes.is_none());
    if is_needed {
        open(home, run, COUNT_WITHIN).and_then(|diff| diff.count()).ok().or(run.changes)
    } else {
        run.changes
    }
}

/// An ended run's variables are gone, so its patch is the copy that its keeper redacted, if there is one.
fn redacted_patch(home: &Home, run: &RunReport) -> Result<String> {
    let diff = open(home, run, DIFF_WITHIN)?;
    policy_secrets::register_stored(home, Some(&run.id), &secrets::variable);
    if let Some(keeper) = run.pids.filter(|_| run.is_live()).and_then(|pids| Entry::read(pids.keeper)) {
        keeper.learn_secrets();
    }
    let copy = diff.read_copy(false).ok().filter(|_| run.outcome.is_some_and(|outcome| outcome != Outcome::Lost));
    Ok(redact::text(&String::from_utf8_lossy(&copy.map_or_else(|| diff.ask_git(&[]), Ok)?)))
}

/// The run's patch, after those of the runs that it carries on and that nobody has approved, since an approval covers them too.
pub fn unapproved_patches(ledger: &Ledger, run: &RunReport) -> Result<String> {
    let own = redacted_patch(&ledger.home, run)?;
    let mut patches = String::new();
    for earlier in ledger.runs_back_from(run.follows.as_ref()).take_while(|run| run.review != Some(Review::Approved)) {
        let patch =
            redacted_patch(&ledger.home, &earlier).unwrap_or_else(|error| format!("It cannot be read: {error:#}\n"));
        if !patch.is_empty() {
            patches.insert_str(0, &format!("# The earlier run {}\n{patch}", earlier.id));
        }
    }
    Ok(if patches.is_empty() {
        own
    } else {
        format!("{patches}# This run{}\n{own}", if own.is_empty() { " has changed no file" } else { "" })
    })
}
