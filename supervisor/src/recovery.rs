//! Closes runs whose guard and keeper both died. Their processes can no longer be proven ours, so they are only listed.

use crate::checkpoint::{Checkpointer, SaveTrigger};
use crate::store::home::{Folder, Home};
use crate::store::journal;
use crate::store::recorder::{Recorder, Resumed};
use anyhow::Result;
use loopwarden_model::{Observation, RunId, Spared};
use loopwarden_probes::processes::{self, Entry, Tree};
use std::fs::File;

/// For a command that is about to open the ledger, which shows a lost run as live until that run is closed.
pub fn close_lost_runs() {
    if let Ok(home) = Home::locate() {
        close_all(&home);
    }
}

pub fn close_all(home: &Home) {
    for id in home.list(Folder::Live) {
        if !journal::is_held(&home.journal(&id)) {
            // A run that cannot be closed now stays marked, and the next command tries again.
            let _ = close(home, &id);
        }
    }
}

fn close(home: &Home, id: &RunId) -> Result<()> {
    // Commands that find the same lost run wait for this lock, and then find the run closed.
    let marker = File::open(home.path(Folder::Live, id))?;
    marker.lock()?;
    if !home.journal(id).exists() {
        return Ok(home.mark_ended(id)?);
    }
    let mut run = Recorder::resume(home, id)?;
    if run.verdict.is_some() {
        return Ok(home.mark_ended(id)?);
    }
    let mut observations = vec![Observation::RunLost];
    if let Some(mut checkpointer) = Checkpointer::new(&run.opening, &run.policy.checkpoint, run.last_checkpoint.take())
    {
        observations.extend(checkpointer.save(SaveTrigger::Routine));
    }
    observations.extend(leftovers(&run).iter().map(|entry| {
        let reason = "left behind when the run was lost".to_owned();
        Observation::ProcessSpared(Spared { pid: entry.id.pid, command: entry.command(), reason })
    }));
    for observation in observations {
        run.recorder.observe(observation);
    }
    run.recorder.close();
    Ok(())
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
