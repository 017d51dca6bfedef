//! Undoes a run's changes, and keeps them in a ref. Changes made before or after the run stay.

use super::restore::restore;
use super::scratch_index::{ScratchIndex, path_list};
use anyhow::{Context, Result, ensure};
use loopwarden_model::text::counted;
use loopwarden_model::{Baseline, Repository, RunReport};
use loopwarden_probes::{command, worktree};
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_mins(10);

pub fn ensure_possible(run: &RunReport) -> Result<(&Repository, &Baseline)> {
    let why =
        "the run has no baseline to undo to: one is recorded only in git, under [scope], [risk], [[verify]] or retries";
    run.repository.as_ref().zip(run.baseline.as_ref()).context(why)
}

/// Returns what was done, in words.
pub fn revert(run: &RunReport) -> Result<String> {
    let (repository, baseline) = ensure_possible(run)?;
    let deadline = Instant::now() + TIME_LIMIT;
    ensure!(run.checkpoint_problem.is_none(), "its last checkpoint failed, so its work could not be kept");
    let index = ScratchIndex::new(repository, deadline)?;
    let result = run.checkpoints.last().map(|last| &last.commit).or(run.head.as_ref());
    let result = result.context("the run's final state was not recorded")?;
    let reference = format!("refs/loopwarden-rejected/{}", run.id);
    index.in_store(&["update-ref", &reference, result], b"")?;
    let before = match baseline.uncommitted.as_ref().or(baseline.head.as_ref()) {
        Some(commit) => format!("{commit}^{{tree}}"),
        None => index.object(&["mktree"])?,
    };
    // Undo by restoring a commit whose parent is the run's result and whose tree is the baseline.
    let undo_commit = index.object(&["commit-tree", "--no-gpg-sign", "-m", "Undo", "-p", result, &before])?;
    let done = restore(repository, &undo_commit, &repository.worktree)?;
    let git = |arguments: &[&str], input: &[u8]| {
        command::output(worktree::git(&repository.worktree).args(arguments), input, deadline)
    };
    let mut commits = "";
    let mut paths = path_list(done.restored.iter().chain(&done.deleted).chain(&done.already_there));
    if let Some((base, head)) = baseline.head.as_ref().zip(run.head.as_ref()).filter(|(base, head)| base != head) {
        let count =
            |more: &[&str]| git(&[&["rev-list", "--count", &format!("{base}..{head}")], more, &["--"]].concat(), b"");
        let is_private = git(&["merge-base", "--is-ancestor", base, head], b"").is_ok()
            && count(&[])? == count(&["--not", "--remotes"])?;
        // HEAD moves only if it is still where the run left it.
        let has_moved = is_private && git(&["update-ref", "-m", "loopwarden reject", "HEAD", base, head], b"").is_ok();
        commits = if has_moved {
            // Other people's changes that the run committed would otherwise stay staged.
            paths.extend(git(&["diff", "--name-only", "--no-renames", "-z", base, head, "--"], b"")?);
            ", and its commits are off the branch"
        } else {
            "; its commits were pushed or built on, so they stay and the undo is uncommitted"
        };
    }
    if !paths.is_empty() {
        git(&["--literal-pathspecs", "reset", "-q", "--pathspec-from-file=-", "--pathspec-file-nul"], &paths)?;
    }
    let newer: Vec<_> = done.newer.iter().map(|path| path.display().to_string()).collect();
    let kept = if newer.is_empty() { "" } else { "; not undone, because they changed later: " };
    let changes = counted(done.restored.len() + done.deleted.len(), "change");
    Ok(format!("{changes} undone{commits}; {reference} keeps the work{kept}{}", newer.join(", ")))
}
