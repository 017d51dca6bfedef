//! Brings a checkpoint's changes back into a worktree, file by file, and never over newer work.

use super::manifest::{Nested, Stored};
use super::new_worktree::{NewWorktree, is_missing_or_empty};
use super::permissions;
use super::scratch_index::{ScratchIndex, index_info, path_list};
use anyhow::{Context, Result, ensure};
use loopwarden_model::Repository;
use loopwarden_probes::worktree::{self, Version};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_mins(10);
pub(super) const SUBMODULE_MODE: &str = "160000";

#[derive(Default)]
pub struct Restoration {
    pub restored: Vec<PathBuf>,
    pub deleted: Vec<PathBuf>,
    pub already_there: Vec<PathBuf>,
    /// Files that changed after the checkpoint, and were not touched.
    pub newer: Vec<PathBuf>,
}

/// A version is `None` where there is no file.
#[derive(Clone)]
pub(super) struct Difference {
    pub path: PathBuf,
    pub before: Option<Version>,
    pub saved: Option<Version>,
}

/// Restores into `target`, which becomes a new worktree if it does not exist.
pub fn restore(repository: &Repository, commit: &str, target: &Path) -> Result<Restoration> {
    restore_on_branch(repository, commit, target, None)
}

/// `branch` is for a new worktree, if the checkpoint is too old to name its own.
pub fn restore_on_branch(
    repository: &Repository,
    commit: &str,
    target: &Path,
    branch: Option<&str>,
) -> Result<Restoration> {
    let deadline = Instant::now() + TIME_LIMIT;
    let index = ScratchIndex::for_nested(repository, deadline)?;
    let Stored { head, manifest, differences, .. } =
        Stored::read(&index, commit).context("the checkpoint is no longer in the repository")?;
    let is_replacement = **manifest.worktree.as_ref().unwrap_or(&repository.worktree) == *target;
    if is_missing_or_empty(target) {
        let branch = if manifest.worktree.is_some() { manifest.branch.as_deref() } else { branch };
        NewWorktree { repository, base: head.as_deref().unwrap_or(commit), branch, is_replacement }
            .add(target, deadline)?;
    }
    let is_worktree = worktree::discover(target)
        .is_some_and(|found| *found.worktree == *target && found.common_dir == repository.common_dir);
    ensure!(is_worktree, "{} is neither empty nor a worktree of the run's repository", target.display());

    let permissions = manifest.permissions.iter().map(|(path, mode)| (target.join(&**path), *mode)).collect();
    let mut restorer = Restorer { index, target, permissions, deadline, done: Restoration::default() };
    restorer.apply(Path::new(""), differences)?;
    for nested in &manifest.nested {
        restorer.apply_nested(nested, is_replacement)?;
    }
    Ok(restorer.done)
}

struct Restorer<'a> {
    index: ScratchIndex<'a>,
    target: &'a Path,
    permissions: HashMap<PathBuf, u32>,
    deadline: Instant,
    done: Restoration,
}

impl Restorer<'_> {
    fn apply_nested(&mut self, nested: &Nested, is_replacement: bool) -> Result<()> {
        let top = self.target.join(&*nested.folder);
        let is_reachable = !is_obstructed(self.target, &nested.folder.join(".git"));
        if let Some(base) = nested.head.as_deref().filter(|_| is_reachable && is_missing_or_empty(&top)) {
            let new =
                NewWorktree { repository: &nested.repository, base, branch: nested.branch.as_deref(), is_replacement };
            let _repository_may_be_gone = new.add(&top, self.deadline);
        }
        if is_reachable && worktree::discover(&top).is_some_and(|found| *found.worktree == *top) {
            return self.apply(&nested.folder, nested.differences());
        }
        // With the repository gone, its saved files come back as plain files, and none is replaced or deleted.
        let as_new =
            |file: Difference| Difference { path: nested.folder.join(file.path), before: None, saved: file.saved };
        self.apply(
            Path::new(""),
            nested.differences().into_iter().filter(|file| file.saved.is_some()).map(as_new).collect(),
        )
    }

    /// Applies the changes of the repository in `folder` of the target.
    fn apply(&mut self, folder: &Path, differences: Vec<Difference>) -> Result<()> {
        let top = &self.target.join(folder).components().collect::<PathBuf>();
        self.index.clear();
        let current = current_versions(&self.index, top, &differences)?;
        let was_committed = |path: &Path| worktree::is_in_commit(top, "HEAD", path, self.deadline);
        let mut to_write = Vec::new();
        for Difference { path, before, saved } in differences {
            let now = current.get(&path).cloned();
            if now == saved {
                self.done.already_there.push(folder.join(path));
            } else if now != before && (now.is_some() || !was_committed(&path)) {
                self.done.newer.push(folder.join(path));
            } else if let Some(saved) = saved {
                to_write.push((path, saved));
            } else {
                fs::remove_file(top.join(&path))?;
                let _ = path.ancestors().skip(1).try_for_each(|folder| fs::remove_dir(top.join(folder)));
                self.done.deleted.push(folder.join(path));
            }
        }
        // Checked after the deletions, which may have removed whatever was in the way.
        let blocked = to_write.extract_if(.., |(path, _)| {
            !current.contains_key(path) && (is_obstructed(top, path) || top.join(&path).symlink_metadata().is_ok())
        });
        self.done.newer.extend(blocked.map(|(path, _)| folder.join(path)));
        self.index.clear();
        let entries = index_info(to_write.iter().map(|(path, version)| (path, version)));
        self.index.in_store(&["update-index", "-z", "--index-info"], &entries)?;
        let paths = path_list(to_write.iter().map(|(path, _)| path));
        let written: Vec<_> = to_write.iter().map(|(path, _)| folder.join(path)).collect();
        permissions::keeping(self.target, &written, &self.permissions, || {
            self.index.in_worktree(top, &["checkout-index", "--force", "-z", "--stdin"], &paths).map(drop)
        })?;
        self.done.restored.extend(written);
        Ok(())
    }
}

/// Whether a file or a symbolic link stands where the path needs a folder.
pub(super) fn is_obstructed(worktree: &Path, path: &Path) -> bool {
    path.ancestors().skip(1).any(|folder| worktree.join(folder).symlink_metadata().is_ok_and(|found| !found.is_dir()))
}

pub(super) fn differences(index: &ScratchIndex<'_>, commit: &str) -> Result<Vec<Difference>> {
    let listing =
        index.in_store(&["diff-tree", "-r", "-z", "--root", "--no-commit-id", "--no-renames", commit, "--"], b"")?;
    let fields: Vec<&[u8]> = listing.split(|byte| *byte == 0).collect();
    let version = |mode: &str, id: &str| (mode != "000000").then(|| (mode.to_owned(), id.to_owned()));
    let difference = |pair: &[&[u8]]| {
        let summary = String::from_utf8_lossy(pair[0]);
        let [mode_before, mode, id_before, id, _] = summary.strip_prefix(':')?.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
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
) -> Result<HashMap<PathBuf, Version>> {
    let is_file = |path: &&PathBuf| {
        !is_obstructed(worktree, path) && worktree.join(path).symlink_metadata().is_ok_and(|found| !found.is_dir())
    };
    let files = path_list(differences.iter().map(|difference| &difference.path).filter(is_file));
    index.in_worktree(worktree, &["update-index", "--add", "--info-only", "-z", "--stdin"], &files)?;
    Ok(index_entries(&index.in_worktree(worktree, &["ls-files", "--stage", "-z"], b"")?))
}

/// Parses the output of `ls-files --stage -z`.
pub(super) fn index_entries(listing: &[u8]) -> HashMap<PathBuf, Version> {
    let entry = |line: &[u8]| {
        let (summary, path) = line.split_at(line.iter().position(|byte| *byte == b'\t')?);
        let mut fields = str::from_utf8(summary).ok()?.split(' ').map(str::to_owned);
        Some((OsStr::from_bytes(&path[1..]).into(), (fields.next()?, fields.next()?)))
    };
    listing.split(|byte| *byte == 0).filter_map(entry).collect()
}
