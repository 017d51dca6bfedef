//! Counts the steps that a full journal no longer takes one by one.

use loopwarden_model::{AgentId, Entry, Observation};
use std::collections::BTreeMap;
use std::time::Duration;

const WRITTEN_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Tally {
    /// Steps, failed steps and the last one's title.
    counts: BTreeMap<AgentId, (u64, u64, String)>,
    written_at: Duration,
}

impl Tally {
    /// Returns what to write in place of the entry.
    pub fn thin(&mut self, now: Duration, entry: Entry) -> Vec<Entry> {
        let is_due = now >= self.written_at + WRITTEN_EVERY
            || matches!(entry, Entry::Closed(_) | Entry::Observed(Observation::AgentLeft { .. }));
        let kept = if let Entry::Observed(Observation::StepTaken { agent, step }) = entry {
            let (steps, failed, last) = self.counts.entry(agent).or_default();
            (*steps, *failed, *last) = (*steps + 1, *failed + u64::from(step.failed), step.title().to_owned());
            None
        } else {
            Some(entry)
        };
        if is_due {
            self.written_at = now;
        }
        let counts = self.counts.extract_if(.., |_, _| is_due);
        let tallies =
            counts.map(|(agent, (steps, failed, last))| Observation::StepsTallied { agent, steps, failed, last });
        tallies.map(Entry::Observed).chain(kept).collect()
    }
}
