//! Brings a checkpoint's changes back into a worktree, file by file, and never over newer work.

use super::scratch_index::{ScratchIndex, path_list};
use anyhow::{Context, Result, ensure};
use loopwarden_model::Repository;
use loopwarden_probes::{command, worktree};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_mins(10);
const SUBMODULE_MODE: &str = "160000";

#[derive(Default)]
pub struct Restoration {
    pub restored: Vec<PathBuf>,
    pub deleted: Vec<PathBuf>,
    pub already_there: Vec<PathBuf>,
    /// Files that changed after the checkpoint, and were not touched.
    pub newer: Vec<PathBuf>,
}

/// A file's mode and object id; `None` where there is no file.
type Version = Option<(String, String)>;

pub(super) struct Difference {
    pub path: PathBuf,
    pub before: Version,
    pub saved: Version,
}

/// Restores into `target`, which becomes a new worktree at the checkpoint's parent if it does not exist.
pub fn restore(repository: &Repository, commit: &str, target: &Path) -> Result<Restoration> {
    let deadline = Instant::now() + TIME_LIMIT;
    let index = ScratchIndex::new(repository, deadline)?;
    let differences = differences(&index, commit).context("the checkpoint is no longer in the repository")?;
    if fs::read_dir(target).map_or(true, |mut entries| entries.next().is_none()) {
        let base =
            index.object(&["rev-parse", "--verify", "-q", &format!("{commit}^")]).unwrap_or_else(|_| commit.to_owned());
        let mut add = worktree::git(&repository.common_dir);
        add.args(["--git-dir=.", "worktree", "add", "--force", "--detach", "--"]).arg(target).arg(base);
        command::output(&mut add, b"", deadline)?;
    }
    let is_worktree = worktree::discover(target)
        .is_some_and(|found| *found.worktree == *target && found.common_dir == repository.common_dir);
    ensure!(is_worktree, "{} is neither empty nor a worktree of the run's repository", target.display());

    let current = current_versions(&index, target, &differences)?;
    let mut restoration = Restoration::default();
    let mut to_write = Vec::new();
    for Difference { path, before, saved } in differences {
        let now = current.get(&path).cloned();
        if now == saved {
            restoration.already_there.push(path);
        } else if now != before && (now.is_some() || !worktree::is_in_commit(target, "HEAD", &path, deadline)) {
            restoration.newer.push(path);
        } else if saved.is_some() {
            to_write.push(path);
        } else {
            fs::remove_file(target.join(&path))?;
            let _ = path.ancestors().skip(1).try_for_each(|folder| fs::remove_dir(target.join(folder)));
            restoration.deleted.push(path);
        }
    }
    // Checked after the deletions, which may have removed whatever was in the way.
    restoration.newer.extend(to_write.extract_if(.., |path| {
        !current.contains_key(path) && (is_obstructed(target, path) || target.join(&path).symlink_metadata().is_ok())
    }));
    index.clear();
    index.in_store(&["read-tree", commit], b"")?;
    index.in_worktree(target, &["checkout-index", "--force", "-z", "--stdin"], &path_list(&to_write))?;
    restoration.restored.extend(to_write);
    Ok(restoration)
}

/// Whether a file or a symbolic link stands where the path needs a folder.
fn is_obstructed(worktree: &Path, path: &Path) -> bool {
    path.ancestors().skip(1).any(|folder| worktree.join(folder).symlink_metadata().is_ok_and(|found| !found.is_dir()))
}

pub(super) fn differences(index: &ScratchIndex<'_>, commit: &str) -> Result<Vec<Difference>> {
    let listing =
        index.in_store(&["diff-tree", "-r", "-z", "--root", "--no-commit-id", "--no-renames", commit, "--"], b"")?;
    let fields: Vec<&[u8]> = listing.split(|byte| *byte == 0).collect();
    let version = |mode: &str, id: &str| (mode != "000000").then(|| (mode.to_owned(), id.to_owned()));
    let difference = |pair: &[&[u8]]| {
        let summary = String::from_utf8_lossy(pair[0]);
        let parts: Vec<_> = summary.strip_prefix(':')?.split(' ').collect();
        let [mode_before, mode, id_before, id, _] = parts[..] else { return None };
        let path = OsStr::from_bytes(pair[1]).into();
        let is_file = mode != SUBMODULE_MODE && mode_before != SUBMODULE_MODE;
        is_file.then(|| Difference { path, before: version(mode_before, id_before), saved: version(mode, id) })
    };
    Ok(fields.chunks_exact(2).filter_map(difference).collect())
}

/// Asks git, so that filters and line endings count as they did when the checkpoint was made.
pub(super) fn current_versions(
    index: &ScratchIndex<'_>,
    worktree: &Path,
    differences: &[Difference],
) -> Result<HashMap<PathBuf, (String, String)>> {
    let is_file = |path: &&PathBuf| {
        !is_obstructed(worktree, path) && worktree.join(path).symlink_metadata().is_ok_and(|found| !found.is_dir())
    };
    let files = path_list(differences.iter().map(|difference| &difference.path).filter(is_file));
    index.in_worktree(worktree, &["update-index", "--add", "--info-only", "-z", "--stdin"], &files)?;
    let listing = index.in_worktree(worktree, &["ls-files", "--stage", "-z"], b"")?;
    let entry = |line: &[u8]| {
        let (summary, path) = line.split_at(line.iter().position(|byte| *byte == b'\t')?);
        let mut fields = str::from_utf8(summary).ok()?.split(' ').map(str::to_owned);
        Some((OsStr::from_bytes(&path[1..]).into(), (fields.next()?, fields.next()?)))
    };
    Ok(listing.split(|byte| *byte == 0).filter_map(entry).collect())
}
