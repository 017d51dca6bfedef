//! Stores files as git objects, so that a file that is changing, refused or slow costs only itself.

use super::restore::index_entries;
use super::scratch_index::{ScratchIndex, index_info, path_list};
use anyhow::Result;
use loopwarden_model::Omission;
use loopwarden_probes::command::CommandError;
use loopwarden_probes::worktree::{Change, ChangeKind, Version};
use std::collections::{HashMap, HashSet, VecDeque};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

const BATCH_FILES: usize = 1000;
/// A larger file is read alone.
const BATCH_FILE_SIZE: u64 = 1 << 20;
const TRIES_WHILE_CHANGING: u8 = 3;
/// Some filesystems give the same time to writes this far apart.
const COARSEST_CLOCK: Duration = Duration::from_secs(2);

/// Differs once a file has been written, replaced or given other permissions.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    pub size: u64,
    inode: u64,
    changed: Duration,
}

impl Stamp {
    pub fn of(file: &Path) -> Option<Self> {
        let found = file.symlink_metadata().ok()?;
        let changed = Duration::new(found.ctime().cast_unsigned(), found.ctime_nsec().try_into().ok()?);
        Some(Self { size: found.len(), inode: found.ino(), changed })
    }

    /// Whether any later write is sure to give another stamp.
    pub fn is_settled(&self) -> bool {
        SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now.saturating_sub(self.changed) > COARSEST_CLOCK)
    }
}

pub struct Reader<'a> {
    pub index: &'a ScratchIndex<'a>,
    pub worktree: &'a Path,
    pub deadline: Instant,
}

struct Batch<'a> {
    paths: Vec<&'a PathBuf>,
    tries: u8,
}

impl Reader<'_> {
    /// `files` come with their sizes, and are read in the order given, except that those with a clean filter go last.
    pub fn read(&self, files: &[(&Change, u64)]) -> Result<HashMap<PathBuf, Result<Version, Omission>>> {
        if files.is_empty() {
            return Ok(HashMap::new());
        }
        // Git takes the executable bit and the line endings from the old entry, where it is configured to.
        let committed = files.iter().map(|(change, _)| (&change.path, change.committed.as_ref()));
        self.index.clear();
        let seed = index_info(committed.filter_map(|(path, version)| Some((path, version?))));
        self.index.in_store(&["update-index", "-z", "--index-info"], &seed)?;
        let mut batches = self.batches(files)?;
        let mut omissions = HashMap::new();
        while let Some(Batch { paths, tries }) = batches.pop_front() {
            let stamps: Vec<_> = paths.iter().map(|path| Stamp::of(&self.worktree.join(path))).collect();
            let failure = self.store(&paths).err();
            if failure.is_some() && paths.len() > 1 && Instant::now() < self.deadline {
                for half in paths.chunks(paths.len().div_ceil(2)).rev() {
                    batches.push_front(Batch { paths: half.to_vec(), tries });
                }
                continue;
            }
            let mut again = Vec::new();
            for (path, stamp) in paths.into_iter().zip(stamps) {
                let has_changed = stamp.is_none() || stamp != Stamp::of(&self.worktree.join(path));
                if !has_changed || failure == Some(Omission::TooSlow) {
                    omissions.extend(failure.map(|reason| (path, reason)));
                } else if tries < TRIES_WHILE_CHANGING {
                    again.push(path);
                } else {
                    omissions.insert(path, Omission::Changing);
                }
            }
            if !again.is_empty() {
                batches.push_front(Batch { paths: again, tries: tries + 1 });
            }
        }
        let mut entries = index_entries(&self.index.in_store(&["ls-files", "--stage", "-z"], b"")?);
        let outcome = |path: &PathBuf| match omissions.get(path) {
            Some(reason) => Err(*reason),
            None => entries.remove(path).ok_or(Omission::Refused),
        };
        let paths = || files.iter().map(|(change, _)| &change.path);
        Ok(paths().cloned().zip(paths().map(outcome)).collect())
    }

    fn batches<'c>(&self, files: &[(&'c Change, u64)]) -> Result<VecDeque<Batch<'c>>> {
        let paths = path_list(files.iter().map(|(change, _)| &change.path));
        let attributes = self.index.in_worktree(self.worktree, &["check-attr", "-z", "--stdin", "filter"], &paths)?;
        let fields: Vec<_> = attributes.split(|byte| *byte == 0).collect();
        let filtered: HashSet<_> =
            fields.chunks_exact(3).filter(|answer| answer[2] != b"unspecified").map(|answer| answer[0]).collect();
        let (filtered, plain): (Vec<_>, Vec<_>) =
            files.iter().copied().partition(|(change, _)| filtered.contains(change.path.as_os_str().as_bytes()));
        let are_alike = |(first, first_size): &(&Change, u64), (second, second_size): &(&Change, u64)| {
            *first_size.max(second_size) <= BATCH_FILE_SIZE
                && (first.kind == ChangeKind::Untracked) == (second.kind == ChangeKind::Untracked)
        };
        let groups = plain.chunk_by(are_alike).flat_map(|alike| alike.chunks(BATCH_FILES)).chain(filtered.chunks(1));
        Ok(groups
            .map(|group| Batch { paths: group.iter().map(|(change, _)| &change.path).collect(), tries: 1 })
            .collect())
    }

    /// Gives git half of the time that is left, so that a file that hangs leaves some for the others.
    fn store(&self, paths: &[&PathBuf]) -> Result<(), Omission> {
        let left = self.deadline.checked_duration_since(Instant::now()).ok_or(Omission::TooSlow)?;
        // Above its threshold git would write a pack, and the quarantine takes only loose objects.
        let update = ["-c", "core.bigFileThreshold=1000g", "update-index", "--add", "--replace", "-z", "--stdin"];
        let input = path_list(paths.iter().copied());
        let stored = self.index.in_worktree_until(self.worktree, &update, &input, Instant::now() + left / 2);
        stored.map(drop).map_err(|error| {
            self.index.unlock();
            if is_timeout(&error) { Omission::TooSlow } else { Omission::Refused }
        })
    }
}

pub fn is_timeout(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(CommandError::TimedOut { .. }))
}
