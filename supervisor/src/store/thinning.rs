//! Thins what goes into a full journal: steps are counted, and of routine readings only the newest is kept.

use loopwarden_model::{Action, AgentId, Entry, Observation, State};
use std::collections::BTreeMap;
use std::time::Duration;

const SOONEST_AGAIN: Duration = Duration::from_secs(10);

/// The kinds of record of which only the newest matters.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Routine {
    Evidence,
    ChangedFiles,
    Work,
    Activity(Option<AgentId>),
    Context(AgentId),
    Peak,
    Resources,
    Busy(Option<AgentId>),
}

#[derive(Default)]
pub struct Thinning {
    /// Steps, failed steps and the last one's title.
    counts: BTreeMap<AgentId, (u64, u64, String)>,
    held: BTreeMap<Routine, Entry>,
    /// Whether the last status of the run, or of an agent, showed it at work.
    is_busy: BTreeMap<Option<AgentId>, bool>,
    peak_memory: u64,
    began: Duration,
    written_at: Duration,
}

impl Thinning {
    pub fn new(began: Duration) -> Self {
        Self { began, written_at: began, ..Self::default() }
    }

    /// Returns what to write in place of the entry.
    pub fn thin(&mut self, now: Duration, entry: Entry) -> Vec<Entry> {
        let kept = self.hold(entry);
        // The pause grows with the time since the journal filled, so a week costs little more than a day.
        let pause = (self.written_at.saturating_sub(self.began) / 10).max(SOONEST_AGAIN);
        let must_come_last = matches!(
            kept,
            Some(
                Entry::Closed(_)
                    | Entry::Observed(Observation::AgentLeft { .. })
                    | Entry::Decided(Action::SetStatus { .. })
            )
        );
        if !must_come_last && now < self.written_at + pause {
            return kept.into_iter().collect();
        }
        self.written_at = now;
        let thinning = |(agent, (steps, failed, last))| Observation::StepsTallied { agent, steps, failed, last };
        let tallies = std::mem::take(&mut self.counts).into_iter().map(thinning).map(Entry::Observed);
        tallies.chain(std::mem::take(&mut self.held).into_values()).chain(kept).collect()
    }

    /// Returns the entry if it must be written at once.
    fn hold(&mut self, entry: Entry) -> Option<Entry> {
        let kind = match &entry {
            Entry::Observed(Observation::StepTaken { agent, step }) => {
                let (steps, failed, last) = self.counts.entry(agent.clone()).or_default();
                (*steps, *failed, *last) = (*steps + 1, *failed + u64::from(step.failed), step.title().to_owned());
                return None;
            }
            Entry::Observed(Observation::EvidenceSeen { commit: None, .. }) => Routine::Evidence,
            Entry::Observed(Observation::FilesChanged { .. }) => Routine::ChangedFiles,
            Entry::Observed(Observation::ContextMeasured { agent, .. }) => Routine::Context(agent.clone()),
            Entry::Observed(Observation::WorkSeen { .. }) => Routine::Work,
            Entry::Observed(Observation::ActivityChanged { agent, .. }) => Routine::Activity(agent.clone()),
            Entry::Observed(Observation::ResourcesMeasured(reading)) if reading.memory > self.peak_memory => {
                self.peak_memory = reading.memory;
                self.held.remove(&Routine::Resources);
                Routine::Peak
            }
            Entry::Observed(Observation::ResourcesMeasured(_)) => Routine::Resources,
            Entry::Decided(Action::SetStatus { agent, status }) => {
                let is_busy = matches!(status.state, State::Working | State::WaitingOnModel | State::WaitingOnTool);
                let was_busy = self.is_busy.insert(agent.clone(), is_busy);
                if !is_busy || was_busy != Some(true) {
                    return Some(entry);
                }
                Routine::Busy(agent.clone())
            }
            Entry::Opened(_) | Entry::Observed(_) | Entry::Decided(_) | Entry::Closed(_) => return Some(entry),
        };
        self.held.insert(kind, entry);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use loopwarden_model::Status;

    #[test]
    fn a_busy_week_adds_a_hundred_records_and_a_change_of_state_is_written_at_once() {
        let status = |state, second: u64| {
            Entry::Decided(Action::SetStatus { agent: None, status: Status::new(state, second.to_string()) })
        };
        let (mut thinning, week) = (Thinning::new(Duration::ZERO), 7 * 24 * 3600);
        let mut thin = |state, second| thinning.thin(Duration::from_secs(second), status(state, second));
        let written = (0..week).step_by(5).flat_map(|second| thin(State::Working, second)).count();
        assert!((90..=110).contains(&written), "{written}");
        assert_eq!(thin(State::NeedsHuman, week), [status(State::Working, week - 5), status(State::NeedsHuman, week)]);
        assert_eq!(thin(State::Working, week + 1), [status(State::Working, week + 1)]);
    }
}
