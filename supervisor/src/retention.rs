//! Removes old runs with their checkpoints, and never a live run, an open incident or the only copy of someone's work.

use crate::checkpoint::discard;
use crate::store::home::Folder;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use loopwarden_model::RunId;
use loopwarden_policies::RetentionSettings;
use serde::Serialize;
use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

/// Each commit to the ledger waits for the disk, and holds up its other writers.
const FORGOTTEN_AT_ONCE: usize = 500;

/// Field names here are public interface.
#[derive(Default, Serialize)]
pub struct Pruned {
    pub removed: Vec<RunId>,
    pub freed_bytes: u64,
    pub remaining_bytes: u64,
    /// Runs that policy would remove, but that must stay.
    pub kept: Vec<Kept>,
}

#[derive(Serialize)]
pub struct Kept {
    pub id: RunId,
    pub reason: String,
}

pub fn file_age(path: &Path) -> Option<Duration> {
    path.metadata().ok()?.modified().ok()?.elapsed().ok()
}

pub fn prune(ledger: &Ledger, settings: &RetentionSettings, is_dry_run: bool) -> Result<Pruned> {
    let size = |id: RunId| {
        let files = fs::read_dir(ledger.home.path(Folder::Runs, &id)).into_iter().flatten().flatten();
        (id.to_string(), files.filter_map(|file| Some(file.metadata().ok()?.blocks() * 512)).sum())
    };
    let sizes: HashMap<String, u64> = ledger.home.list(Folder::Runs).into_iter().map(size).collect();
    let with_open_incident: BTreeSet<RunId> =
        ledger.incidents(false)?.into_iter().filter_map(|incident| incident.run).collect();
    let mut pruned = Pruned { remaining_bytes: sizes.values().sum(), ..Pruned::default() };
    let (now, mut refs) = (Timestamp::now(), discard::RefListings::default());
    let mut to_forget = Vec::new();
    for (name, ended_at) in ledger.ended_runs()? {
        let is_old = settings.age.0.is_some_and(|age| ended_at + age < now);
        if !is_old && settings.size.0.is_none_or(|most| pruned.remaining_bytes <= most.0) {
            break;
        }
        let Some(run) = RunId::parse(&name).and_then(|id| ledger.run(&id).transpose()).transpose()? else { continue };
        let mut remove = || {
            let is_settled = !with_open_incident.contains(&run.id);
            ensure!(is_settled, "it has an open incident; `loopwarden ack {name}` settles that");
            // Its keeper may still be sending telemetry.
            ensure!(!crate::store::journal::is_held(&ledger.home.journal(&run.id)), "it is still closing");
            if !refs.shows_no_ref_of(&run) {
                discard::ensure_copied(&run)?;
                if !is_dry_run {
                    discard::remove_ref(&run)?;
                }
            }
            if !is_dry_run {
                let folder = ledger.home.path(Folder::Runs, &run.id);
                if folder.exists() {
                    fs::remove_dir_all(&folder).context("its folder cannot be removed")?;
                }
                // The ledger comes last, so that if we are killed before, the next prune still finds the run.
                to_forget.push(run.id.clone());
            }
            Ok(())
        };
        match remove() {
            Ok(()) => {
                let size = sizes.get(&name).copied().unwrap_or_default();
                pruned.freed_bytes += size;
                pruned.remaining_bytes -= size;
                pruned.removed.push(run.id);
            }
            Err(error) => pruned.kept.push(Kept { id: run.id, reason: format!("{error:#}") }),
        }
        if to_forget.len() == FORGOTTEN_AT_ONCE {
            ledger.forget(&std::mem::take(&mut to_forget))?;
        }
    }
    if !to_forget.is_empty() {
        ledger.forget(&to_forget)?;
    }
    if let Some(age) = settings.age.0.filter(|_| !is_dry_run) {
        for file in loopwarden_probes::files::list(&ledger.home.tasks()) {
            // Removing a lock that someone is about to take would let two runs have one task.
            if file_age(&file).is_some_and(|since| since > age) && file.extension() != Some("lock".as_ref()) {
                let _ = fs::remove_file(file);
            }
        }
    }
    Ok(pruned)
}
