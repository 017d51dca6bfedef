//! A bounded set of digests. A forgotten digest looks new again, so the bound never gets a run stopped.

use std::collections::HashSet;

/// Holds between one and two times `GENERATION` digests.
#[derive(Default)]
pub struct RecentDigests<const GENERATION: usize = 50_000> {
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

impl<const GENERATION: usize> RecentDigests<GENERATION> {
    pub fn contains(&self, digest: u64) -> bool {
        self.recent.contains(&digest) || self.older.contains(&digest)
    }

    /// True when the digest is new.
    pub fn insert(&mut self, digest: u64) -> bool {
        if self.recent.len() == GENERATION {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(digest) && !self.older.contains(&digest)
    }

    pub fn insert_text(&mut self, text: &str) -> bool {
        self.insert(xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
    }
}
