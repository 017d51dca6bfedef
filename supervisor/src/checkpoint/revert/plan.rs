//! Works out what a revert would change, and changes nothing itself.

use super::branches::{self, DETACHED, MovedBranch};
use super::git::{Files, Git, Version};
use super::inventory::{FILE_CLOCK_LAG, changed_by};
use super::ownership::{KeepReason, Ownership};
use anyhow::{Context, Result, ensure};
use loopwarden_model::{Baseline, RunReport, StoredPath};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

/// `None` stands for no file, no index entry or no branch.
#[derive(Serialize, Deserialize)]
pub struct Change<Name, Value> {
    pub name: Name,
    pub from: Option<Value>,
    pub to: Option<Value>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Changes {
    pub files: Vec<Change<StoredPath, Version>>,
    pub index: Vec<Change<StoredPath, Version>>,
    pub refs: Vec<Change<String, String>>,
}

impl Changes {
    pub fn count(&self) -> usize {
        self.files.len() + self.index.len() + self.refs.len()
    }
}

#[derive(Default)]
pub struct Plan {
    pub changes: Changes,
    pub kept_files: BTreeMap<PathBuf, KeepReason>,
    pub kept_branches: Vec<MovedBranch>,
    pub kept_commits: Vec<String>,
    /// The commit that holds the worktree as the run left it.
    pub result: Option<String>,
}

/// The states of the worktree that a plan compares.
struct States {
    start_head: Files,
    /// The commit beneath the run's own moves, on the branch where the run ended.
    base: Files,
    /// `base`, with the changes that were uncommitted at the start.
    original: Files,
    /// The paths whose uncommitted changes at the start do not fit on `base`.
    conflicting: BTreeSet<PathBuf>,
    end_head: Files,
    result: Files,
    /// The newest checkpoint, which may be from after the run's loss.
    newest: Files,
    head_now: Files,
    head_after: Files,
}

pub fn make(git: &Git<'_>, run: &RunReport, baseline: &Baseline, ownership: &Ownership) -> Result<Plan> {
    let timeline = &ownership.timeline;
    let branches = branches::find(git, ownership)?;
    let end_branch = timeline.branch.as_ref().map_or(DETACHED.to_owned(), |name| format!("refs/heads/{name}"));
    let ended_on =
        branches.moved.iter().find(|branch| branch.name == end_branch && timeline.head == Some(branch.after.clone()));
    let base = ended_on.map_or(&timeline.head, |branch| &branch.before).clone();
    // A checkpoint on another commit is from before the last move of HEAD.
    let worktree = &git.repository.worktree;
    let checkpoint =
        timeline.checkpoint.as_ref().filter(|saved| saved.head == timeline.head && saved.worktree == *worktree);
    let result = checkpoint.map(|saved| saved.commit.clone()).or(timeline.head.clone());
    let mut plan = Plan { kept_commits: branches.remaining_commits, result, ..Plan::default() };
    for branch in branches.moved {
        if branch.obstacle.is_none() {
            plan.changes.refs.push(Change { name: branch.name, from: Some(branch.after), to: branch.before });
        } else if git.resolve(&branch.name) != branch.before {
            plan.kept_branches.push(branch);
        }
    }
    if !git.has_worktree() {
        return Ok(plan);
    }
    ensure_no_operation_under_way(git)?;
    let tree = |commit: Option<&String>| {
        git.tree(commit.map(String::as_str)).context("the run's checkpoints are no longer in the repository")
    };
    let head_now = git.resolve("HEAD");
    let current = git.lines(&["symbolic-ref", "-q", "HEAD"]).map_or(DETACHED.to_owned(), |lines| lines.concat());
    let head_after =
        plan.changes.refs.iter().find(|change| change.name == current).map_or(&head_now, |change| &change.to);
    let newest = run.checkpoints.last().filter(|last| last.worktree == *worktree);
    let mut states = States {
        start_head: tree(baseline.head.as_ref())?,
        base: tree(base.as_ref())?,
        original: tree(base.as_ref())?,
        conflicting: BTreeSet::new(),
        end_head: tree(timeline.head.as_ref())?,
        result: tree(plan.result.as_ref())?,
        newest: tree(newest.map(|last| &last.commit).or(plan.result.as_ref()))?,
        head_now: tree(head_now.as_ref())?,
        head_after: tree(head_after.as_ref())?,
    };
    if let Some(uncommitted) = &baseline.uncommitted {
        states.add_uncommitted_at_start(&tree(Some(uncommitted))?);
    }
    plan.add_files(git, ownership, &states)?;
    for file in &run.left_out {
        let path = PathBuf::from(&file.path);
        let reason = ownership.listed_reason(&path);
        let is_untouched = reason.is_some() && changed_by(&worktree.join(&path)) < timeline.began() - FILE_CLOCK_LAG;
        if !is_untouched && !plan.changes.files.iter().any(|change| *change.name == *path) {
            plan.kept_files.entry(path).or_insert(reason.unwrap_or(KeepReason::LeftOut));
        }
    }
    plan.add_index(git, ownership, &states)?;
    Ok(plan)
}

/// Git's state for these operations refers to HEAD and the index, which a revert would change beneath it.
fn ensure_no_operation_under_way(git: &Git<'_>) -> Result<()> {
    let markers = ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];
    let is_under_way = markers.iter().any(|marker| git.repository.git_dir.join(marker).exists());
    ensure!(
        !is_under_way && git.run(&["ls-files", "--unmerged"], b"")?.is_empty(),
        "{} is in the middle of a merge or a rebase; finish or abort that, and revert again",
        git.repository.worktree.display()
    );
    Ok(())
}

fn differing<'a>(one: &'a Files, other: &'a Files) -> impl Iterator<Item = &'a PathBuf> {
    one.keys().chain(other.keys()).filter(|path| one.get(*path) != other.get(*path))
}

impl States {
    fn add_uncommitted_at_start(&mut self, start: &Files) {
        for path in differing(start, &self.start_head) {
            if ![self.start_head.get(path), start.get(path)].contains(&self.base.get(path)) {
                self.conflicting.insert(path.clone());
            } else if let Some(version) = start.get(path) {
                self.original.insert(path.clone(), version.clone());
            } else {
                self.original.remove(path);
            }
        }
    }

    /// Whether somebody has committed the path, or checked out another version of it, since the run.
    fn has_new_commit(&self, path: &Path) -> bool {
        self.head_now.get(path) != self.end_head.get(path)
    }
}

impl Plan {
    fn add_files(&mut self, git: &Git<'_>, ownership: &Ownership, states: &States) -> Result<()> {
        let States { original, result, newest, .. } = states;
        let paths: BTreeSet<_> = differing(original, result).chain(differing(result, newest)).collect();
        let on_disk = git.on_disk(paths.iter().copied())?;
        let saved_contents: HashSet<_> = original.values().map(|version| &version.id).collect();
        for path in paths {
            let now = on_disk.get(path);
            let wanted = original.get(path);
            let is_submodule = [wanted, result.get(path)].into_iter().flatten().any(Version::is_submodule);
            if now == wanted && !is_submodule {
                continue;
            }
            // A lost run has no final checkpoint, but a file that has not changed since its last record is as it left it.
            let is_as_left = now == result.get(path)
                || now == newest.get(path)
                    && changed_by(&ownership.worktree.join(path)) < ownership.timeline.ended() - FILE_CLOCK_LAG;
            let is_only_copy = now.is_some_and(|now| wanted.is_none() && !saved_contents.contains(&now.id));
            let reason = if is_submodule {
                Some(KeepReason::Obstructed)
            } else if let Some(reason) = ownership.listed_reason(path) {
                Some(reason)
            } else if !is_as_left || states.has_new_commit(path) {
                Some(KeepReason::ChangedLater)
            } else if states.conflicting.contains(path) {
                Some(KeepReason::OtherCommit)
            } else if is_only_copy && ownership.predates_run(path) {
                Some(KeepReason::Unsaved)
            } else {
                ownership.reason_to_keep(path, original)
            };
            if let Some(reason) = reason {
                self.kept_files.insert(path.clone(), reason);
            } else {
                let name = StoredPath(path.clone());
                self.changes.files.push(Change { name, from: now.cloned(), to: wanted.cloned() });
            }
        }
        self.keep_obstructed(git);
        Ok(())
    }

    /// A deleted file comes back only if its place is free once the run's own files are gone.
    fn keep_obstructed(&mut self, git: &Git<'_>) {
        let worktree = &git.repository.worktree;
        let removals = self.changes.files.iter().filter(|change| change.to.is_none());
        let removed: HashSet<_> = removals.map(|change| worktree.join(&*change.name)).collect();
        let is_obstructed = |change: &mut Change<StoredPath, Version>| {
            let file = worktree.join(&*change.name);
            let is_parent_removed = file.ancestors().any(|above| removed.contains(above));
            change.from.is_none()
                && !is_parent_removed
                && (git.has_obstructed_parent(&change.name) || !is_freed(&file, &removed))
        };
        let obstructed = self.changes.files.extract_if(.., is_obstructed);
        self.kept_files.extend(obstructed.map(|change| (change.name.0, KeepReason::Obstructed)));
    }

    fn add_index(&mut self, git: &Git<'_>, ownership: &Ownership, states: &States) -> Result<()> {
        let inventory = &ownership.inventory;
        let index = git.index()?;
        let undone: HashSet<_> = self.changes.files.iter().map(|change| &change.name.0).collect();
        let paths: BTreeSet<_> =
            differing(&index, &states.head_after).chain(inventory.staged_at_start.keys()).collect();
        for path in paths {
            let now = index.get(path);
            let committed = states.head_after.get(path);
            let staged = inventory.staged_at_start.get(path).map(Option::as_ref).filter(|staged| {
                // Git prunes a version that has left the index after two weeks.
                let exists = || staged.is_none_or(|version| now == *staged || git.resolve(&version.id).is_some());
                committed == states.start_head.get(path) && exists()
            });
            let wanted = staged.unwrap_or(committed);
            let is_as_left = match &inventory.staged_at_end {
                Some(at_end) => now == at_end.get(path).map_or(states.end_head.get(path), Option::as_ref),
                None => undone.contains(path) && now == states.result.get(path),
            };
            let is_shared = ownership.reason_to_keep(path, &states.original).is_some_and(|reason| match reason {
                KeepReason::Unsaved => false,
                // A file that is still as it was at the start loses nothing when it is unstaged.
                _ => self.kept_files.contains_key(path) || now != states.original.get(path),
            });
            // Otherwise the contents of a commit that leaves the branch would stay staged.
            let follows_head = now == states.head_now.get(path) && now != committed;
            let is_own = is_as_left && !states.has_new_commit(path) && (undone.contains(path) || !is_shared);
            if now != wanted && (follows_head || is_own) {
                let name = StoredPath(path.clone());
                self.changes.index.push(Change { name, from: now.cloned(), to: wanted.cloned() });
            }
        }
        Ok(())
    }
}

/// Whether nothing is left at a path once the `removed` files are gone, with the folders that they leave empty.
fn is_freed(path: &Path, removed: &HashSet<PathBuf>) -> bool {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => {
            let entries: Vec<_> = path.read_dir().into_iter().flatten().flatten().collect();
            !entries.is_empty() && entries.iter().all(|entry| is_freed(&entry.path(), removed))
        }
        Ok(_) => removed.contains(path),
        Err(_) => true,
    }
}
