//! A run's two refs: one names its newest checkpoint, and the other keeps all its checkpoints from `git gc`.
//!
//! The second is a chain of commits from an empty root. Each has the one before it as its first parent, a checkpoint
//! as its second, and that checkpoint's files from nested repositories as its tree. A reflog would expire.

use super::manifest::Stored;
use super::scratch_index::ScratchIndex;
use anyhow::Result;
use loopwarden_model::{Checkpoint, Repository, RunId};
use std::collections::HashSet;
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_secs(30);

pub fn newest_ref(id: &RunId) -> String {
    format!("refs/loopwarden/{id}")
}

pub(super) fn history_ref(id: &RunId) -> String {
    format!("refs/loopwarden-history/{id}")
}

fn resolve(index: &ScratchIndex<'_>, reference: &str) -> Result<Option<String>> {
    let commit = index.object(&["for-each-ref", "--format=%(objectname)", reference])?;
    Ok(Some(commit).filter(|commit| !commit.is_empty()))
}

/// Writes the next commit of the chain, and returns the `git update-ref --stdin` commands that move both refs.
pub(super) fn extend(index: &ScratchIndex<'_>, id: &RunId, checkpoint: &str, nested_files: &str) -> Result<String> {
    let (history, message) = (history_ref(id), format!("Checkpoints of run {id}"));
    let commit = |rest: &[&str]| index.object(&[&["commit-tree", "--no-gpg-sign", "-m", &message], rest].concat());
    let previous = match resolve(index, &history)? {
        Some(previous) => previous,
        None => commit(&[&index.object(&["mktree"])?])?,
    };
    let next = commit(&["-p", &previous, "-p", checkpoint, nested_files])?;
    Ok(format!("update {history} {next}\nupdate {} {checkpoint}\n", newest_ref(id)))
}

/// The commits of the run's checkpoints, oldest first.
pub(super) fn commits(index: &ScratchIndex<'_>, id: &RunId) -> Result<Vec<String>> {
    let mut newest_first = Vec::new();
    let newest = resolve(index, &newest_ref(id))?;
    newest_first.extend(newest.clone());
    if let Some(history) = resolve(index, &history_ref(id))? {
        let chain = index.object(&["rev-list", "--first-parent", "--parents", &history, "--"])?;
        newest_first.extend(chain.lines().filter_map(|line| line.split(' ').nth(2)).map(str::to_owned));
    }
    if newest.is_some() {
        // Version 0.1.0 kept earlier checkpoints only in the reflog.
        let reflog = index.object(&["rev-list", "--walk-reflogs", &newest_ref(id), "--"])?;
        newest_first.extend(reflog.lines().map(str::to_owned));
    }
    let mut seen = HashSet::new();
    newest_first.retain(|commit| seen.insert(commit.clone()));
    Ok(newest_first.into_iter().rev().collect())
}

/// The newest checkpoint whose commit starts with `prefix`, even if the journal has lost its record.
pub fn find(repository: &Repository, id: &RunId, prefix: &str) -> Result<Option<Checkpoint>> {
    let index = ScratchIndex::new(repository, Instant::now() + TIME_LIMIT)?;
    let Some(commit) = commits(&index, id)?.into_iter().rfind(|commit| commit.starts_with(prefix)) else {
        return Ok(None);
    };
    let stored = Stored::read(&index, &commit)?;
    let files = stored.files();
    let worktree = stored.manifest.worktree.unwrap_or_else(|| repository.worktree.clone());
    Ok(Some(Checkpoint { reference: newest_ref(id), worktree, commit, tree: stored.tree, head: stored.head, files }))
}
