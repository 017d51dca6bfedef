//! Deletes a run's checkpoints, once all the work in them can be found somewhere else.

use super::restore::{Difference, current_versions, differences};
use super::scratch_index::{ScratchIndex, path_list};
use anyhow::{Result, bail, ensure};
use loopwarden_model::RunReport;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_mins(2);
const HISTORY: [&str; 3] = ["--branches", "--tags", "--remotes"];

/// The run's checkpoint ref. `None` if the ref or its repository is gone, since there is then nothing to lose.
fn checkpoint_ref(run: &RunReport) -> Result<Option<(ScratchIndex<'_>, &str)>> {
    let repository = run.repository.as_ref().filter(|repository| repository.common_dir.exists());
    let Some((repository, reference)) = repository.zip(run.checkpoint.as_deref()) else { return Ok(None) };
    let index = ScratchIndex::new(repository, Instant::now() + TIME_LIMIT)?;
    Ok((!index.in_store(&["for-each-ref", reference], b"")?.is_empty()).then_some((index, reference)))
}

pub fn remove_ref(run: &RunReport) -> Result<()> {
    let Some((index, reference)) = checkpoint_ref(run)? else { return Ok(()) };
    index.in_store(&["update-ref", "-d", reference], b"").map(drop)
}

/// Fails if a checkpoint has the only copy of some work. A version that was later edited does not count;
/// a version that was later discarded does.
pub fn ensure_copied(run: &RunReport) -> Result<()> {
    let Some((index, reference)) = checkpoint_ref(run)? else { return Ok(()) };
    let lines = |arguments: &[&str]| -> Result<Vec<String>> {
        Ok(String::from_utf8_lossy(&index.in_store(arguments, b"")?).lines().map(str::to_owned).collect())
    };
    let mut commits = lines(&["rev-list", "--walk-reflogs", reference, "--"])?;
    commits.insert(0, reference.to_owned());
    let mut newest = BTreeMap::new();
    for commit in commits.iter().rev() {
        newest.extend(differences(&index, commit)?.into_iter().map(|change| (change.path.clone(), (commit, change))));
    }
    let mut at_risk = Vec::new();
    for (commit, change) in newest.into_values().filter(|(_, change)| change.saved.is_some()) {
        let is_final = commit == reference;
        if is_final || version_in(&index, reference, &change) == change.before.as_ref().map(|(_, id)| id.clone()) {
            at_risk.push(change);
        }
    }
    let worktrees: HashSet<_> =
        run.checkpoints.iter().map(|saved| &*saved.worktree).filter(|path| path.join(".git").exists()).collect();
    let mut heads = Vec::new();
    for worktree in worktrees {
        index.clear();
        let present = current_versions(&index, worktree, &at_risk)?;
        at_risk.retain(|change| present.get(&change.path) != change.saved.as_ref());
        let head = index.in_worktree(worktree, &["rev-parse", "--revs-only", "HEAD"], b"")?;
        heads.extend(String::from_utf8_lossy(&head).lines().map(str::to_owned));
    }
    let history: Vec<&str> = HISTORY.into_iter().chain(heads.iter().map(String::as_str)).collect();
    let committed = committed_versions(&index, &history, at_risk.iter().map(|change| &change.path))?;
    let is_only_copy = |change: &&Difference| change.saved.as_ref().is_some_and(|(_, id)| !committed.contains(id));
    if let Some(change) = at_risk.iter().find(is_only_copy) {
        bail!("{reference} has the only copy of {}", change.path.display());
    }
    let unreachable =
        lines(&[&["rev-list", "-1", &format!("{reference}^@"), "--not"], &history[..], &["--"]].concat())?;
    ensure!(unreachable.is_empty(), "{reference} is the only ref that reaches commit {}", unreachable.concat());
    Ok(())
}

fn version_in(index: &ScratchIndex<'_>, commit: &str, change: &Difference) -> Option<String> {
    index.object(&["rev-parse", "--verify", "-q", &format!("{commit}:{}", change.path.display())]).ok()
}

fn committed_versions<'a>(
    index: &ScratchIndex<'_>,
    history: &[&str],
    paths: impl Iterator<Item = &'a PathBuf>,
) -> Result<HashSet<String>> {
    let paths: Vec<u8> = path_list(paths).into_iter().map(|byte| if byte == 0 { b'\n' } else { byte }).collect();
    if paths.is_empty() {
        return Ok(HashSet::new());
    }
    let log =
        ["--literal-pathspecs", "log", "--full-history", "-m", "--format=", "--raw", "--no-abbrev", "--no-renames"];
    let listing = index.in_store(&[&log, history, &["--stdin"]].concat(), &[b"--\n", &paths[..]].concat())?;
    Ok(String::from_utf8_lossy(&listing).lines().filter_map(|line| Some(line.split(' ').nth(3)?.to_owned())).collect())
}
