//! A fingerprint of the work in a directory, taken with no git lock and within a small share of a core.

use crate::steps::RecentDigests;
use crate::worktree;
use loopwarden_model::Repository;
use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// After a look, wait this many times its duration before the next.
const PAUSE_FACTOR: u32 = 250;
const MOST_WINDOWS_SKIPPED: u32 = 3;
const TIME_LIMIT: Duration = Duration::from_mins(1);
/// Larger files, and files past `MAX_FILES_READ`, are compared by size and time instead of by content.
const LARGEST_READ: u64 = 256 << 10;
const MAX_FILES_READ: usize = 1000;
/// Outside git, at most this many directory entries are looked at.
const MAX_FILES_WALKED: usize = 10_000;

#[derive(Clone, PartialEq)]
pub struct Fingerprint {
    pub head: Option<String>,
    pub digest: u64,
    /// The age of the newest changed file, or zero if unknown.
    pub age: Duration,
}

pub struct Files {
    root: PathBuf,
    repository: Option<Repository>,
    /// Our own state, and files that the command's output goes to.
    pub excluded: Vec<PathBuf>,
    /// Each file's content digest, keyed by a digest of its name, size and time.
    known: HashMap<u64, u64>,
    seen: RecentDigests,
    pub last: Option<Fingerprint>,
    next_look_at: Instant,
    looked_at: Instant,
    changed_at: Instant,
}

impl Files {
    pub fn new(directory: &Path, excluded: Vec<PathBuf>) -> Self {
        let repository = worktree::discover(directory);
        let root = repository.as_ref().map_or(directory, |repository| &repository.worktree).to_owned();
        Self {
            root,
            repository,
            excluded,
            known: HashMap::new(),
            seen: RecentDigests::default(),
            last: None,
            next_look_at: Instant::now(),
            looked_at: Instant::now(),
            changed_at: Instant::now(),
        }
    }

    /// Follows an agent into another worktree of its repository, or notices the first repository.
    pub fn follow(&mut self, directory: Option<&Path>) -> Option<Repository> {
        let found = worktree::discover(if self.repository.is_some() { directory? } else { &self.root })?;
        let is_sibling = |known: &Repository| {
            known.common_dir.canonicalize().ok() == found.common_dir.canonicalize().ok()
                && known.worktree != found.worktree
        };
        if !self.repository.as_ref().is_none_or(is_sibling) {
            return None;
        }
        *self = Self::new(&found.worktree, std::mem::take(&mut self.excluded));
        Some(found)
    }

    /// Whether a routine look is due. Files that have stayed the same are looked at less often.
    pub fn is_due(&self, is_window_over: bool, window: Duration) -> bool {
        let pause = (self.looked_at - self.changed_at).min(window * MOST_WINDOWS_SKIPPED);
        let is_wanted = self.last.is_none() || is_window_over && self.looked_at.elapsed() >= pause;
        is_wanted && self.next_look_at <= Instant::now()
    }

    /// Takes a fingerprint. Returns the previous one if the files are in a state never seen before.
    pub fn look(&mut self) -> anyhow::Result<Option<Fingerprint>> {
        let began = Instant::now();
        // Stands if the fingerprint panics, so that git is not run again at every look.
        self.next_look_at = began + TIME_LIMIT;
        let fingerprint = self.fingerprint(began + TIME_LIMIT);
        self.next_look_at = began + began.elapsed() * PAUSE_FACTOR;
        let fingerprint = fingerprint?;
        self.looked_at = began;
        if self.last.as_ref().is_none_or(|last| last.digest != fingerprint.digest) {
            self.changed_at = began;
        }
        let is_new = self.seen.insert(fingerprint.digest);
        Ok(self.last.replace(fingerprint).filter(|_| is_new))
    }

    fn fingerprint(&mut self, deadline: Instant) -> anyhow::Result<Fingerprint> {
        let is_included = |path: &Path| !self.excluded.iter().any(|excluded| path.starts_with(excluded));
        let (head, paths): (_, Vec<_>) = if self.repository.is_some() {
            let status = worktree::status(&self.root, deadline)?;
            (
                status.head,
                status
                    .changes
                    .iter()
                    .map(|change| self.root.join(&change.path))
                    .filter(|path| is_included(path))
                    .collect(),
            )
        } else {
            let walk = walkdir::WalkDir::new(&self.root).same_file_system(true).into_iter();
            let entries = walk.filter_entry(|entry| is_included(entry.path())).take(MAX_FILES_WALKED).flatten();
            (None, entries.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path).collect())
        };
        let earlier = std::mem::take(&mut self.known);
        let mut age = None;
        let mut digest = xxh3_64(head.as_deref().unwrap_or_default().as_bytes());
        for (index, path) in paths.iter().enumerate() {
            let (name, found) = (xxh3_64(path.as_os_str().as_bytes()), path.symlink_metadata().ok());
            let stamp = found.as_ref().map(|found| (found.len(), found.mtime(), found.mtime_nsec()));
            let stamp = xxh3_64_with_seed(format!("{stamp:?}").as_bytes(), name);
            if !earlier.contains_key(&stamp) {
                age =
                    age.into_iter().chain(found.as_ref().and_then(|found| found.modified().ok()?.elapsed().ok())).min();
            }
            let is_small =
                index < MAX_FILES_READ && found.is_some_and(|found| found.is_file() && found.len() <= LARGEST_READ);
            let content = || Some(xxh3_64_with_seed(&fs::read(path).ok()?, name));
            let file = earlier.get(&stamp).copied().or_else(|| is_small.then(content)?).unwrap_or(stamp);
            self.known.insert(stamp, file);
            digest = digest.wrapping_add(file);
        }
        Ok(Fingerprint { head, digest, age: age.unwrap_or_default() })
    }
}
