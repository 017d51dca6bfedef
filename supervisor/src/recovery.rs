//! Closes runs whose guard and keeper both died. Their processes can no longer be proven ours, so they are only listed.

use crate::checkpoint::{Checkpointer, SaveTrigger};
use crate::ipc::daemon::{self, ToDaemon};
use crate::notify::unsent;
use crate::os::stderr::print_message;
use crate::store::home::{Folder, Home};
use crate::store::journal;
use crate::store::ledger::{Ledger, repair};
use crate::store::recorder::{Recorder, Resumed};
use crate::store::secrets::Credentials;
use anyhow::{Result, ensure};
use loopwarden_model::{Observation, RunId, Spared};
use loopwarden_probes::processes::{self, Entry, Tree};
use std::collections::BTreeSet;
use std::fs::File;

/// Checking a ledger of this size takes a few milliseconds. A larger one is checked once a query fails.
const ALWAYS_CHECKED_BYTES: u64 = 1 << 20;

/// For a command that is about to open the ledger, which shows a lost run as live until that run is closed.
/// Also has a daemon send whatever is owed, since after a reboot there may be none.
pub fn close_lost_runs() {
    let Ok(home) = Home::locate() else { return };
    let mut owed = close_all(&home);
    let _ = repair::finish_interrupted(&home);
    if home.ledger().metadata().is_ok_and(|file| file.len() <= ALWAYS_CHECKED_BYTES) {
        let _ = repair::rebuild_if_corrupt(&home);
    }
    // Catching up marks the unclosed runs that had no marker. The command itself reports a ledger that cannot be used.
    if home.folder(Folder::Runs).exists()
        && let Ok(ledger) = Ledger::open_on_disk(&home)
    {
        owed.extend(close_all(&home));
        let find_again = |error| {
            ensure!(repair::suggests_corruption(&error) && repair::rebuild_if_corrupt(&home)?, error);
            unsent::find(Ledger::open_on_disk(&home)?)
        };
        owed.extend(unsent::find(ledger).or_else(find_again).unwrap_or_default().runs);
    }
    wake_daemon(&home, owed);
}

/// For a launch, which must not wait for the ledger.
pub fn close_and_notify(home: &Home) {
    wake_daemon(home, close_all(home));
}

/// Starts a daemon if none is running, and gives it the runs' secrets as this process finds them.
fn wake_daemon(home: &Home, runs: BTreeSet<RunId>) {
    let secrets = |run: RunId| {
        let policy = Recorder::policy_of(home, &run).ok()?;
        Some((run, policy.notify.0.iter().map(|notifier| Credentials::reveal(notifier).ok()).collect()))
    };
    // A live run sends its own messages, or keeps a daemon running.
    let needs_daemon = |run: &RunId| !journal::is_held(&home.journal(run)) && unsent::has_notifiers(home, run);
    let secrets: Vec<_> = runs.into_iter().filter(needs_daemon).filter_map(secrets).collect();
    if !secrets.is_empty()
        && let Err(error) = daemon::tell(home, &ToDaemon::NotifierSecrets(secrets))
    {
        print_message(format_args!("messages about earlier runs are not being sent: {error:#}"));
    }
}

/// The runs that nobody is left to close.
pub fn lost_runs(home: &Home) -> impl Iterator<Item = RunId> {
    home.list(Folder::Live).into_iter().filter(|id| !journal::is_held(&home.journal(id)))
}

/// Returns the runs that were lost. One that cannot be closed now stays marked, and the next command tries again.
pub fn close_all(home: &Home) -> BTreeSet<RunId> {
    lost_runs(home).filter(|id| close(home, id).is_ok()).collect()
}

fn close(home: &Home, id: &RunId) -> Result<()> {
    // Commands that find the same lost run wait for this lock, and then find the run closed.
    let marker = File::open(home.path(Folder::Live, id))?;
    marker.lock()?;
    if journal::has_lost_opening(&home.journal(id)) {
        home.mark_ended(id)?;
        return report_unreadable(home, id);
    }
    let mut run = Recorder::resume(home, id)?;
    if run.verdict.is_some() {
        return Ok(home.mark_ended(id)?);
    }
    run.recorder.write_unwritten(std::mem::take(&mut run.unwritten));
    // Only the last records are missing, so the outcome is known. The worktree may hold newer work by now.
    if run.recorder.engine.is_closed() {
        run.recorder.close();
        return Ok(());
    }
    let mut observations = vec![Observation::RunLost];
    if let Some(mut checkpointer) = Checkpointer::new(&run.opening, &run.policy.checkpoint, run.last_checkpoint.take())
    {
        observations.extend(checkpointer.find_unrecorded());
        observations.extend(checkpointer.save(SaveTrigger::Routine));
    }
    let leftovers = leftovers(&run);
    if leftovers.is_empty() {
        let _ = loopwarden_probes::agents::hooks::remove_folder(
            &home.path(Folder::Runs, id).join(crate::store::home::HOOKS),
        );
    }
    observations.extend(leftovers.iter().map(|entry| {
        let reason = "left behind when the run was lost".to_owned();
        Observation::ProcessSpared(Spared { pid: entry.id.pid, command: entry.command(), reason })
    }));
    for observation in observations {
        run.recorder.observe(observation);
    }
    run.recorder.close();
    Ok(())
}

/// Without its first record a run has no task, directory or notifiers, so it cannot be listed or checkpointed.
fn report_unreadable(home: &Home, id: &RunId) -> Result<()> {
    if !home.journal(id).exists() {
        return Ok(());
    }
    let folder = home.path(Folder::Runs, id);
    let summary = format!("run {id} was lost with the start of its journal; what is left is in {}", folder.display());
    print_message(&summary);
    Ledger::open_on_disk(home)?.raise_storage_incident(&format!("unreadable run {id}"), &summary)
}

fn leftovers(run: &Resumed) -> Vec<Entry> {
    if run.opening.pid_space != processes::pid_space() {
        return Vec::new();
    }
    let agent = run.agent_process;
    let is_marked = |entry: &Entry| entry.variable("LOOPWARDEN_RUN").is_some_and(|id| id == run.opening.id.as_str());
    let roots = processes::all().filter(|entry| !entry.is_zombie && (Some(entry.id) == agent || is_marked(entry)));
    let mut found: Vec<Entry> =
        roots.flat_map(|root| Tree::below(root.id.pid).entries.into_iter().chain([root])).collect();
    found.retain(|entry| entry.id.pid != processes::own_pid());
    found.sort_by_key(|entry| entry.id.pid);
    found.dedup_by_key(|entry| entry.id.pid);
    found
}
