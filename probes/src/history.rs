//! Remembers the results of a task's recent runs, to tell a shell loop that gets nowhere from one that makes progress.

use crate::files::{read_json, replace_json};
use jiff::Timestamp;
use loopwarden_model::Observation;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

/// A forgotten result looks new again, so this limit never gets a run stopped.
const MAX_DIGESTS: usize = 4096;

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    last_ended: Timestamp,
    #[serde(rename = "barren_runs")]
    runs_with_nothing_new: u32,
    #[serde(rename = "barren_since")]
    nothing_new_since: Timestamp,
    /// Oldest first.
    digests: Vec<u64>,
}

pub struct History {
    file: PathBuf,
    started: Timestamp,
    /// A run that starts this long after the last one ended is a poll or a schedule, and begins a new count.
    max_gap: Duration,
}

/// Digests of one run's steps, notes or output lines.
#[derive(Default)]
pub struct ResultDigests(HashSet<u64>);

impl ResultDigests {
    pub fn add(&mut self, digest: u64) {
        if self.0.len() <= MAX_DIGESTS {
            self.0.insert(digest);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl History {
    pub fn new(file: PathBuf, max_gap: Option<Duration>) -> Self {
        Self { file, started: Timestamp::now(), max_gap: max_gap.unwrap_or(Duration::MAX) }
    }

    /// Empty unless this run started soon after the last one ended. Overlapping runs are not a loop.
    fn load(&self) -> Stored {
        let follows = |stored: &Stored| {
            Duration::try_from(self.started.duration_since(stored.last_ended)).is_ok_and(|gap| gap < self.max_gap)
        };
        read_json(&self.file).filter(follows).unwrap_or_default()
    }

    /// `present` yields digests of the state that this run starts in. Anything new there is reason to try again.
    pub fn recall(&self, min_runs: u32, present: impl FnOnce() -> Option<Vec<u64>>) -> Option<Observation> {
        let stored = Some(self.load()).filter(|stored| stored.runs_with_nothing_new >= min_runs)?;
        let spent = stored.last_ended.duration_since(stored.nothing_new_since).unsigned_abs();
        let is_known = present()?.iter().all(|digest| stored.digests.contains(digest));
        is_known.then_some(Observation::TaskRecalled { runs_with_nothing_new: stored.runs_with_nothing_new, spent })
    }

    /// `digests` is `None` when the run's results are unknown.
    pub fn record(&self, digests: Option<ResultDigests>, state: &[u64]) {
        let mut stored = self.load();
        let known: HashSet<u64> = stored.digests.iter().copied().collect();
        let is_unknown = digests.is_none();
        let all_digests = digests.unwrap_or_default().0.into_iter().chain(state.iter().copied());
        stored.digests.extend(all_digests.filter(|digest| !known.contains(digest)));
        let may_be_new = is_unknown || stored.digests.len() > known.len();
        stored.runs_with_nothing_new = if may_be_new { 0 } else { stored.runs_with_nothing_new.saturating_add(1) };
        if stored.runs_with_nothing_new <= 1 {
            stored.nothing_new_since = self.started;
        }
        stored.digests.drain(..stored.digests.len().saturating_sub(MAX_DIGESTS));
        stored.last_ended = Timestamp::now();
        let _ = replace_json(&self.file, &stored);
    }
}
