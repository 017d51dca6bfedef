//! Deletes a run's checkpoints, once all the work in them can be found somewhere else.

use super::history;
use super::manifest::Stored;
use super::restore::{Difference, current_versions};
use super::scratch_index::{ScratchIndex, path_list};
use anyhow::{Result, bail, ensure};
use loopwarden_model::{Repository, RunReport};
use loopwarden_probes::worktree;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const TIME_LIMIT: Duration = Duration::from_mins(2);
const HISTORY: [&str; 3] = ["--branches", "--tags", "--remotes"];

/// A saved version of a file that is neither in a worktree nor committed.
pub struct OnlyCopy {
    pub commit: String,
    pub path: PathBuf,
}

/// `None` if the repository is gone, since there is then nothing to lose.
fn open(run: &RunReport) -> Result<Option<ScratchIndex<'_>>> {
    let repository = run.repository.as_ref().filter(|repository| repository.common_dir.exists());
    let index = repository.map(|repository| ScratchIndex::new(repository, Instant::now() + TIME_LIMIT)).transpose();
    // A repository that we cannot write to has no refs of a run that recorded no checkpoint.
    if run.checkpoint.is_none() { Ok(index.unwrap_or_default()) } else { index }
}

/// The checkpoints' commits, oldest first.
fn commits(index: &ScratchIndex<'_>, run: &RunReport) -> Result<Vec<String>> {
    let commits = history::commits(index, &run.id);
    if run.checkpoint.is_none() { Ok(commits.unwrap_or_default()) } else { commits }
}

/// Tells which runs have nothing in git, with one listing of each repository's refs.
#[derive(Default)]
pub struct RefListings(BTreeMap<PathBuf, Option<HashSet<String>>>);

impl RefListings {
    pub fn shows_no_ref_of(&mut self, run: &RunReport) -> bool {
        let Some(repository) = &run.repository else { return true };
        let list = || {
            let listing = ["for-each-ref", "--format=%(refname)", "refs/loopwarden", "refs/loopwarden-history"];
            Some(open(run).ok()??.object(&listing).ok()?.lines().map(str::to_owned).collect())
        };
        let refs = self.0.entry(repository.common_dir.0.clone()).or_insert_with(list).as_ref();
        let own = [history::newest_ref(&run.id), history::history_ref(&run.id)];
        // A run that was still closing may have made its refs since the listing.
        run.checkpoint.is_none() && refs.is_some_and(|refs| !own.iter().any(|name| refs.contains(name)))
    }
}

pub fn remove_ref(run: &RunReport) -> Result<()> {
    let Some(index) = open(run)? else { return Ok(()) };
    if !commits(&index, run)?.is_empty() {
        let deletions = format!("delete {}\ndelete {}\n", history::newest_ref(&run.id), history::history_ref(&run.id));
        index.in_store(&["update-ref", "--stdin"], deletions.as_bytes())?;
    }
    Ok(())
}

/// Fails if a checkpoint has the only copy of some work.
pub fn ensure_copied(run: &RunReport) -> Result<()> {
    let reference = history::newest_ref(&run.id);
    if let Some(OnlyCopy { path, .. }) = only_copies(run)?.first() {
        bail!("{reference} has the only copy of {}", path.display());
    }
    let Some(index) = open(run)? else { return Ok(()) };
    let Some(newest) = commits(&index, run)?.pop() else { return Ok(()) };
    let heads: Vec<_> = worktrees(run).into_iter().filter_map(|top| head(&index, top)).collect();
    let heads: Vec<_> = heads.iter().map(String::as_str).collect();
    let parent = format!("{newest}^@");
    let unreachable = index.object(&[&["rev-list", "-1", &parent, "--not"], &HISTORY[..], &heads, &["--"]].concat())?;
    ensure!(unreachable.is_empty(), "{reference} is the only ref that reaches commit {unreachable}");
    Ok(())
}

/// A version that was later edited does not count; a version that was later discarded does.
pub fn only_copies(run: &RunReport) -> Result<Vec<OnlyCopy>> {
    let (Some(index), Some(repository)) = (open(run)?, &run.repository) else { return Ok(Vec::new()) };
    let checkpoints: Vec<_> =
        commits(&index, run)?.iter().map(|commit| Stored::read(&index, commit)).collect::<Result<_>>()?;
    let nested = checkpoints.iter().flat_map(|checkpoint| &checkpoint.manifest.nested);
    let mut repositories: BTreeMap<&Path, &Repository> =
        nested.map(|nested| (&*nested.folder, &nested.repository)).collect();
    repositories.insert(Path::new(""), repository);
    let mut found = Vec::new();
    for (folder, repository) in repositories {
        let tops = worktrees(run).into_iter().map(|top| top.join(folder).components().collect::<PathBuf>());
        let tops: Vec<_> =
            tops.filter(|top| worktree::discover(top).is_some_and(|found| *found.worktree == **top)).collect();
        // `None` for a nested repository that has been deleted.
        let store = ScratchIndex::new(repository, Instant::now() + TIME_LIMIT).ok();
        let heads: Vec<_> = tops.iter().filter_map(|top| head(&index, top)).collect();
        let mut at_risk = unedited_versions(&checkpoints, folder, store.as_ref(), heads.first());
        for top in &tops {
            index.clear();
            let files: Vec<_> = at_risk.iter().map(|(_, file)| file.clone()).collect();
            let present = current_versions(&index, top, &files)?;
            at_risk.retain(|(_, file)| present.get(&file.path) != file.saved.as_ref());
        }
        if let Some(store) = &store {
            let history: Vec<&str> = HISTORY.into_iter().chain(heads.iter().map(String::as_str)).collect();
            let committed = committed_versions(store, &history, at_risk.iter().map(|(_, file)| &file.path))?;
            at_risk.retain(|(_, file)| file.saved.as_ref().is_some_and(|(_, id)| !committed.contains(id)));
        }
        found.extend(
            at_risk
                .into_iter()
                .map(|(commit, file)| OnlyCopy { commit: commit.to_owned(), path: folder.join(file.path) }),
        );
    }
    Ok(found)
}

fn worktrees(run: &RunReport) -> BTreeSet<&Path> {
    let saved = run.checkpoints.iter().map(|saved| &*saved.worktree);
    saved.chain(run.repository.iter().map(|repository| &*repository.worktree)).collect()
}

fn head(index: &ScratchIndex<'_>, top: &Path) -> Option<String> {
    let head = index.in_worktree(top, &["rev-parse", "--verify", "-q", "HEAD"], b"").ok()?;
    Some(String::from_utf8_lossy(&head).trim().to_owned())
}

/// The saved versions in `folder` that no edit followed, each with its checkpoint's commit.
///
/// A deletion is no edit. Nor is an empty file, which a checkpoint sees while git or an editor is rewriting the file,
/// or a version that was committed before the first checkpoint, which `git checkout COMMIT -- FILE` brings back.
fn unedited_versions<'a>(
    checkpoints: &'a [Stored],
    folder: &Path,
    store: Option<&ScratchIndex<'_>>,
    head_now: Option<&String>,
) -> Vec<(&'a str, Difference)> {
    let empty_file = store.and_then(|store| store.object(&["hash-object", "--stdin"]).ok());
    let old_versions =
        store.and_then(|store| versions_committed_before(checkpoints, folder, store)).unwrap_or_default();
    let mut unedited = Vec::new();
    // Each path's versions since it was last clean, oldest first.
    let mut drafts = BTreeMap::<PathBuf, Vec<(&str, Difference)>>::new();
    let mut earlier_head = None;
    for checkpoint in checkpoints {
        // A checkpoint does not record the HEAD of a nested repository that is clean.
        let (head, files) = checkpoint.changes_in(folder).unwrap_or((head_now.cloned(), Vec::new()));
        if let Some((store, head)) = store.zip(head.as_deref()).filter(|_| !drafts.is_empty() && head != earlier_head) {
            if let Ok(paths) = edited_by_commits(store, earlier_head.as_deref(), head) {
                drafts.retain(|path, _| !paths.contains(path));
            } else {
                // A reset writes the files before it moves HEAD, so the last version may be git's and not an edit.
                unedited.extend(drafts.values().filter_map(|versions| versions.iter().rev().nth(1)).cloned());
            }
        }
        let mut next = BTreeMap::new();
        for file in files {
            let Some((_, id)) = &file.saved else { continue };
            let mut versions = drafts.remove(&file.path).unwrap_or_default();
            let path = file.path.clone();
            if versions.is_empty() || Some(id) != empty_file.as_ref() {
                versions.pop_if(|(_, last)| last.saved == file.saved);
                if old_versions.contains(id) {
                    unedited.extend(std::mem::take(&mut versions).pop());
                }
                versions.push((checkpoint.commit.as_str(), file));
            }
            next.insert(path, versions);
        }
        unedited.extend(std::mem::replace(&mut drafts, next).values_mut().filter_map(Vec::pop));
        earlier_head = head;
    }
    unedited.extend(drafts.values_mut().filter_map(Vec::pop));
    unedited
}

/// The blob ids that were already committed at the first checkpoint, for the files that later checkpoints change.
fn versions_committed_before(
    checkpoints: &[Stored],
    folder: &Path,
    store: &ScratchIndex<'_>,
) -> Option<HashSet<String>> {
    let mut changes = checkpoints.iter().filter_map(|checkpoint| checkpoint.changes_in(folder));
    let first_head = changes.next()?.0?;
    let paths: BTreeSet<_> = changes.flat_map(|(_, files)| files).map(|file| file.path).collect();
    committed_versions(store, &[&first_head], paths.iter()).ok()
}

/// The paths that the commits after `old` add or change. Fails if `new` does not build on `old`, as after a reset.
fn edited_by_commits(store: &ScratchIndex<'_>, old: Option<&str>, new: &str) -> Result<HashSet<PathBuf>> {
    let listing = if let Some(old) = old {
        store.in_store(&["merge-base", "--is-ancestor", old, new], b"")?;
        store.in_store(&["diff-tree", "-r", "-z", "--name-only", "--diff-filter=d", old, new], b"")?
    } else {
        store.in_store(&["ls-tree", "-r", "-z", "--name-only", new], b"")?
    };
    Ok(listing.split(|byte| *byte == 0).map(|path| OsStr::from_bytes(path).into()).collect())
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
