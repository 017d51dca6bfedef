//! Decides which version of each changed file a checkpoint gets, in the run's worktree and the repositories inside it.

use super::manifest::{Nested, Stored};
use super::quarantine::Quarantine;
use super::reader::{Reader, Stamp, is_timeout};
use super::restore::{SUBMODULE_MODE, is_obstructed};
use super::scratch_index::ScratchIndex;
use super::selection;
use super::space::{Allowance, Usage};
use anyhow::{Result, ensure};
use loopwarden_model::{LeftOut, Omission, Repository, StoredPath};
use loopwarden_policies::CheckpointSettings;
use loopwarden_probes::worktree::{self, Change, ChangeKind, Status, Version};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// Files that need not be read again while their stamps stay the same, by their paths from the run's worktree.
pub type Known = HashMap<PathBuf, (Stamp, Version)>;

/// The changes of one repository, by their paths in it.
pub type Entries = BTreeMap<PathBuf, Entry>;

pub struct Entry {
    pub committed: Option<Version>,
    pub saved: Option<Version>,
}

#[derive(Default)]
pub struct Snapshot {
    pub entries: Entries,
    pub nested: Vec<Nested>,
    pub left_out: Vec<LeftOut>,
    pub known: Known,
    /// The disk space that each file's new version takes.
    pub new_versions: Vec<(PathBuf, u64)>,
}

pub struct SnapshotBuilder<'a> {
    pub repository: &'a Repository,
    pub settings: &'a CheckpointSettings,
    pub quarantine: &'a Quarantine,
    pub index: &'a ScratchIndex<'a>,
    pub previous: Option<&'a Stored>,
    pub known: Known,
    pub usage: &'a mut Usage,
    pub allowance: Allowance,
    pub is_timed: bool,
    pub deadline: Instant,
    /// The folders of the nested repositories that have yet to be read.
    pub pending: VecDeque<PathBuf>,
    pub snapshot: Snapshot,
}

impl SnapshotBuilder<'_> {
    pub fn build(mut self, status: &Status) -> Result<Snapshot> {
        self.snapshot.entries = self.read_changes(Path::new(""), status)?;
        while let Some(folder) = self.pending.pop_front() {
            if let Err(error) = self.read_nested(&folder) {
                self.leave_out(
                    &folder,
                    if is_timeout(&error) { Omission::TooSlow } else { Omission::NestedRepository },
                );
                let earlier = self.previous.iter().flat_map(|previous| &previous.manifest.nested);
                self.snapshot.nested.extend(earlier.filter(|nested| *nested.folder == *folder).cloned());
            }
        }
        Ok(self.snapshot)
    }

    fn leave_out(&mut self, path: &Path, reason: Omission) {
        self.snapshot.left_out.push(LeftOut { path: path.display().to_string(), reason });
    }

    fn read_nested(&mut self, folder: &Path) -> Result<()> {
        let top = self.repository.worktree.join(folder).components().collect::<PathBuf>();
        // Another worktree of the run's repository is another run's to save.
        let is_separate =
            |found: &Repository| *found.worktree == *top && found.common_dir != self.repository.common_dir;
        let Some(repository) = worktree::discover(&top).filter(is_separate) else {
            anyhow::bail!("it is not a repository of its own");
        };
        let status = selection::status(&top, self.deadline)?;
        if status.changes.is_empty() {
            return Ok(());
        }
        let empty_id = ["hash-object", "--stdin"];
        ensure!(
            self.index.in_worktree(&top, &empty_id, b"")? == self.index.in_store(&empty_id, b"")?,
            "it names its objects by another hash"
        );
        let is_file = |version: &Option<Version>| version.as_ref().is_none_or(|(mode, _)| mode != SUBMODULE_MODE);
        let files: Vec<_> = (self.read_changes(folder, &status)?.into_iter())
            .filter(|(_, entry)| entry.saved != entry.committed && is_file(&entry.saved) && is_file(&entry.committed))
            .map(|(path, entry)| (StoredPath(path), entry.committed, entry.saved))
            .collect();
        if !files.is_empty() {
            let folder = StoredPath(folder.components().collect());
            self.snapshot.nested.push(Nested { folder, repository, head: status.head, branch: status.branch, files });
        }
        Ok(())
    }

    /// A path that gets no entry keeps the version in the user's index.
    fn read_changes(&mut self, folder: &Path, status: &Status) -> Result<Entries> {
        let top = self.repository.worktree.join(folder);
        let is_nested = !folder.as_os_str().is_empty();
        let mut entries = Entries::new();
        let mut omitted = Vec::new();
        let mut candidates = Vec::new();
        for change in &status.changes {
            let (path, file) = (folder.join(&change.path), top.join(&change.path));
            let mut set = |saved| insert(&mut entries, change, saved);
            let found = match file.symlink_metadata() {
                Ok(found) => found,
                Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {
                    // A staged file outside a sparse checkout is absent, and not deleted.
                    if change.kind != ChangeKind::Staged || selection::withheld(change, &path, self.settings).is_some()
                    {
                        set(None);
                    }
                    continue;
                }
                Err(_) => {
                    omitted.push((change, Omission::Unreadable));
                    continue;
                }
            };
            let is_repository = found.is_dir() && file.join(".git").exists();
            let is_deleted = [ChangeKind::Missing, ChangeKind::Unstaged].contains(&change.kind)
                && (found.is_dir() || is_obstructed(&top, &change.path));
            if is_deleted || found.is_dir() && !is_repository {
                // A submodule that is not checked out is an empty folder.
                if change.kind != ChangeKind::Staged {
                    set(None);
                }
            } else if change.kind == ChangeKind::Unstaged {
                // The file is listed again as untracked, unless it is ignored. Either way it was not deleted.
                set(change.committed.clone());
            } else if let Some(reason) = selection::withheld(change, &path, self.settings) {
                self.leave_out(&path, reason);
                if change.kind != ChangeKind::Untracked {
                    set(change.committed.clone());
                }
            } else if is_repository && change.kind == ChangeKind::Untracked {
                self.pending.push_back(path);
            } else if let Some(reason) = selection::unfit(change, &file, self.settings) {
                omitted.push((change, reason));
            } else if change.kind != ChangeKind::Staged || is_nested {
                if is_repository {
                    self.pending.push_back(path);
                }
                // A submodule's folder keeps its stamp when its HEAD moves.
                let stamp = Stamp::of(&file).filter(|stamp| stamp.is_settled() && !is_repository);
                candidates.push((change, found.len(), stamp));
            }
        }
        candidates.sort_by_key(|(change, size, _)| (change.kind == ChangeKind::Untracked, *size));
        for (change, outcome) in self.read_files(folder, candidates)? {
            match outcome {
                Ok(version) => insert(&mut entries, change, Some(version)),
                Err(reason) => omitted.push((change, reason)),
            }
        }
        // What was saved on top of another HEAD may be older than what is committed now.
        let earlier =
            self.previous.and_then(|previous| previous.changes_in(folder)).filter(|(head, _)| *head == status.head);
        let earlier: HashMap<_, _> = earlier
            .into_iter()
            .flat_map(|(_, files)| files)
            .filter_map(|file| Some((file.path, file.saved?)))
            .collect();
        for (change, reason) in omitted {
            self.leave_out(&folder.join(&change.path), reason);
            if let Some(version) = earlier.get(&change.path) {
                insert(&mut entries, change, Some(version.clone()));
            } else if change.kind == ChangeKind::Unmerged {
                insert(&mut entries, change, change.committed.clone());
            }
        }
        Ok(entries)
    }

    fn read_files<'c>(
        &mut self,
        folder: &Path,
        candidates: Vec<(&'c Change, u64, Option<Stamp>)>,
    ) -> Result<Vec<(&'c Change, Result<Version, Omission>)>> {
        let mut outcomes = Vec::new();
        let mut wanted = Vec::new();
        let mut stamps = Vec::new();
        for (change, size, stamp) in candidates {
            let path = folder.join(&change.path);
            if let Some(known) = self.known.remove(&path).filter(|(known, _)| Some(*known) == stamp) {
                outcomes.push((change, Ok(known.1.clone())));
                self.snapshot.known.insert(path, known);
            } else if self.is_timed && !self.usage.is_due(&path) {
                outcomes.push((change, Err(Omission::RewrittenOften)));
            } else if let Err(reason) = self.allowance.take(size, change.kind != ChangeKind::Untracked) {
                outcomes.push((change, Err(reason)));
            } else {
                wanted.push((change, size));
                stamps.push((path, stamp));
            }
        }
        let worktree = &self.repository.worktree.join(folder).components().collect::<PathBuf>();
        let mut read = Reader { index: self.index, worktree, deadline: self.deadline }.read(&wanted)?;
        for ((change, _), (path, stamp)) in wanted.into_iter().zip(stamps) {
            let Some(outcome) = read.remove(&change.path) else { continue };
            if let Ok(version) = &outcome {
                self.snapshot.new_versions.push((path.clone(), self.quarantine.size_of(&version.1)));
                self.snapshot.known.extend(stamp.map(|stamp| (path, (stamp, version.clone()))));
            }
            outcomes.push((change, outcome));
        }
        Ok(outcomes)
    }
}

/// A path that was taken out of the index is listed twice, and only the first listing has its committed version.
fn insert(entries: &mut Entries, change: &Change, saved: Option<Version>) {
    let new = Entry { committed: change.committed.clone(), saved: None };
    entries.entry(change.path.clone()).or_insert(new).saved = saved;
}
