//! Bounds the disk space that a run's checkpoints take: for each file, for the run, and short of a full disk.

use anyhow::{Result, ensure};
use loopwarden_model::Omission;
use rustix::fs::statvfs;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

const BLOCK: u64 = 4096;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// What a checkpoint needs for its trees, commits and refs, besides two copies of the index.
const OVERHEAD_BYTES: u64 = 256 << 10;
const OVERHEAD_INODES: u64 = 64;
const MOST_INODES_RESERVED: u64 = 50_000;

/// What the run's checkpoints have taken so far.
pub struct Usage {
    run_limit: u64,
    file_limit: u64,
    bytes: u64,
    objects: u64,
    files: HashMap<PathBuf, FileUsage>,
}

#[derive(Default)]
struct FileUsage {
    bytes: u64,
    /// How many timed checkpoints have wanted a new version since `bytes` passed the limit.
    requests: u64,
}

/// What one checkpoint may still take.
pub struct Allowance {
    run: u64,
    bytes: Share,
    inodes: Share,
}

/// A checkpoint's part of the disk's free bytes or inodes.
#[derive(Clone, Copy)]
struct Share {
    for_any: u64,
    /// Comes out of the disk's reserve, so that small edits are saved for as long as can be.
    for_tracked: u64,
}

impl Usage {
    pub fn new(max_file_size: u64) -> Self {
        let run_limit = max_file_size.saturating_mul(100).max(GIB);
        Self { run_limit, file_limit: max_file_size.max(MIB), bytes: 0, objects: 0, files: HashMap::new() }
    }

    pub fn add_version(&mut self, file: PathBuf, bytes: u64) {
        self.files.entry(file).or_default().bytes += bytes;
    }

    /// Whether a timed checkpoint takes a new version of the file. Past the file's limit, each wait is twice the last.
    pub fn is_due(&mut self, file: &Path) -> bool {
        let Some(usage) = self.files.get_mut(file).filter(|usage| usage.bytes >= self.file_limit) else { return true };
        usage.requests += 1;
        usage.requests >= 8 && usage.requests.is_power_of_two()
    }

    pub fn add_objects(&mut self, sizes: &[u64]) {
        self.bytes += sizes.iter().sum::<u64>();
        self.objects += sizes.len() as u64;
    }

    /// A timed checkpoint gets half of what the run has left, so small edits and the last checkpoint still fit.
    pub fn allowance(&self, store: &Path, index_size: u64, is_timed: bool) -> Result<Allowance> {
        let disk = statvfs(store)?;
        let free = (disk.f_bavail * disk.f_frsize).saturating_sub(OVERHEAD_BYTES + 2 * index_size);
        // Some filesystems count no inodes.
        let free_inodes = if disk.f_files == 0 { GIB } else { disk.f_favail.saturating_sub(OVERHEAD_INODES) };
        ensure!(free > 0 && free_inodes > 0, "the repository's disk is almost full");
        // An object may need an inode for its folder too.
        let inodes = Share::of(free_inodes / 2, self.objects, (disk.f_files / 8).min(MOST_INODES_RESERVED));
        Ok(Allowance {
            run: self.run_limit.saturating_sub(self.bytes) / if is_timed { 2 } else { 1 },
            bytes: Share::of(free, self.bytes, (disk.f_blocks * disk.f_frsize / 4).min(GIB)),
            inodes,
        })
    }
}

impl Share {
    /// On a disk that is already short of its reserve, a run takes a quarter of what would be free without it.
    fn of(free: u64, taken: u64, reserve: u64) -> Self {
        let reserve = reserve.min((free + taken) / 4 * 3);
        Self { for_any: free.saturating_sub(reserve) / 2, for_tracked: (free / 16).min(MIB) }
    }

    fn after(self, amount: u64, is_tracked: bool) -> Option<Self> {
        if let Some(for_any) = self.for_any.checked_sub(amount) {
            return Some(Self { for_any, ..self });
        }
        Some(Self { for_tracked: self.for_tracked.checked_sub(amount).filter(|_| is_tracked)?, ..self })
    }
}

impl Allowance {
    /// Sets space aside for a file of this size, as if it did not compress.
    pub fn take(&mut self, size: u64, is_tracked: bool) -> Result<(), Omission> {
        let size = size.max(1).next_multiple_of(BLOCK);
        *self = Self {
            bytes: self.bytes.after(size, is_tracked).ok_or(Omission::DiskFull)?,
            inodes: self.inodes.after(1, is_tracked).ok_or(Omission::DiskFull)?,
            run: self.run.checked_sub(size).ok_or(Omission::RunLimit)?,
        };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_the_runs_limit_small_edits_and_the_last_checkpoint_still_fit() {
        let mut usage = Usage::new(10 * MIB);
        let takes = |usage: &Usage, size, is_timed| {
            let allowance = usage.allowance(&std::env::temp_dir(), 0, is_timed).unwrap();
            Allowance { bytes: Share::of(GIB, 0, 0), ..allowance }.take(size, false)
        };
        while takes(&usage, 9 * MIB, true).is_ok() {
            usage.add_objects(&[9 * MIB]);
        }
        assert!((GIB - 18 * MIB..GIB).contains(&usage.bytes));
        assert_eq!(takes(&usage, 9 * MIB, true), Err(Omission::RunLimit));
        assert_eq!((takes(&usage, 50_000, true), takes(&usage, 9 * MIB, false)), (Ok(()), Ok(())));
    }
}
