//! What a task's recent runs brought, so that a shell loop which gets nowhere can be told from one that works.

use crate::files::{read_json, replace_json};
use jiff::Timestamp;
use loopwarden_model::Observation;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

/// Forgetting makes old things look new, which errs on the side of life.
const REMEMBERED: usize = 4096;

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    last_ended: Timestamp,
    #[serde(rename = "barren_runs")]
    runs_with_nothing_new: u32,
    barren_since: Timestamp,
    /// Oldest first.
    digests: Vec<u64>,
}

pub struct History {
    file: PathBuf,
    started: Timestamp,
    /// A run that starts this long after the last one ended is a poll or a schedule, and begins a new count.
    slow: Duration,
}

/// The digests of what one run brought.
#[derive(Default)]
pub struct Harvest(HashSet<u64>);

impl Harvest {
    pub fn add(&mut self, digest: u64) {
        if self.0.len() <= REMEMBERED {
            self.0.insert(digest);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl History {
    pub fn new(file: PathBuf, slow: Option<Duration>) -> Self {
        Self { file, started: Timestamp::now(), slow: slow.unwrap_or(Duration::MAX) }
    }

    /// Empty unless this run follows closely on the last. Runs that overlap are no loop.
    fn load(&self) -> Stored {
        let follows = |stored: &Stored| {
            Duration::try_from(self.started.duration_since(stored.last_ended)).is_ok_and(|gap| gap < self.slow)
        };
        read_json(&self.file).filter(follows).unwrap_or_default()
    }

    /// `present` yields digests of the state that this run starts in. Anything new there is reason to try again.
    pub fn recall(
        &self,
        runs_with_nothing_new: u32,
        present: impl FnOnce() -> Option<Vec<u64>>,
    ) -> Option<Observation> {
        let stored = Some(self.load()).filter(|stored| stored.runs_with_nothing_new >= runs_with_nothing_new)?;
        let spent = stored.last_ended.duration_since(stored.barren_since).unsigned_abs();
        let is_known = present()?.iter().all(|digest| stored.digests.contains(digest));
        is_known.then_some(Observation::TaskRecalled { runs_with_nothing_new: stored.runs_with_nothing_new, spent })
    }

    /// `harvest` is `None` when what the run brought is unknown.
    pub fn record(&self, harvest: Option<Harvest>, state: &[u64]) {
        let mut stored = self.load();
        let known: HashSet<u64> = stored.digests.iter().copied().collect();
        let is_unknown = harvest.is_none();
        let brought = harvest.unwrap_or_default().0.into_iter().chain(state.iter().copied());
        stored.digests.extend(brought.filter(|digest| !known.contains(digest)));
        stored.runs_with_nothing_new = if is_unknown || stored.digests.len() > known.len() {
            0
        } else {
            stored.runs_with_nothing_new.saturating_add(1)
        };
        if stored.runs_with_nothing_new <= 1 {
            stored.barren_since = self.started;
        }
        stored.digests.drain(..stored.digests.len().saturating_sub(REMEMBERED));
        stored.last_ended = Timestamp::now();
        let _ = replace_json(&self.file, &stored);
    }
}
