//! The four golden signals of a period, in total and over time. Field names here are public interface.

use super::row;
use jiff::Timestamp;
use loopwarden_model::{RunReport, State};
use serde::Serialize;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_mins(30);

/// Over the live runs and the runs that ended in the period.
#[derive(Default, Serialize)]
pub struct Totals {
    #[serde(flatten)]
    pub results: Results,
    pub longest_delivery_seconds: Option<u64>,
    pub live: usize,
    pub queued: usize,
    pub steps: u64,
    pub model_calls: u64,
    pub failed_steps: u64,
    pub tokens: Option<u64>,
    pub costs: super::Costs,
    pub memory_bytes: u64,
    pub quota_used: Option<f64>,
    /// Oldest first.
    pub intervals: Vec<Interval>,
}

/// Counted by the same rule as an SLO of success.
#[derive(Default, Serialize)]
pub struct Results {
    pub delivered: usize,
    pub failed: usize,
    pub median_delivery_seconds: Option<u64>,
    #[serde(skip)]
    took: Vec<Duration>,
}

#[derive(Default, Serialize)]
pub struct Interval {
    pub since: Timestamp,
    /// Of the runs that ended in it.
    #[serde(flatten)]
    pub results: Results,
    /// The runs that were live at any time in it.
    pub live: usize,
    pub tokens: u64,
}

fn rounded_seconds(time: Duration) -> u64 {
    (time + Duration::from_millis(500)).as_secs()
}

impl Results {
    fn count(&mut self, run: &RunReport) {
        self.failed += usize::from(row::has_failed(run));
        self.took.extend(run.delivery().filter(|result| result.has_succeeded).map(|result| result.took));
    }

    fn finish(&mut self) {
        self.took.sort_unstable();
        self.delivered = self.took.len();
        let middle = |count: usize| (self.took[(count - 1) / 2] + self.took[count / 2]) / 2;
        self.median_delivery_seconds = (self.delivered > 0).then(|| rounded_seconds(middle(self.delivered)));
    }
}

impl Totals {
    pub fn between(since: Timestamp, until: Timestamp) -> Self {
        let starts =
            std::iter::successors(Some(since), |start| Some(*start + INTERVAL)).take_while(|start| *start < until);
        Self { intervals: starts.map(|since| Interval { since, ..Interval::default() }).collect(), ..Self::default() }
    }

    fn interval_of(&mut self, moment: Timestamp) -> Option<&mut Interval> {
        self.intervals.iter_mut().rfind(|interval| interval.since <= moment)
    }

    pub fn count(&mut self, run: &RunReport) {
        self.results.count(run);
        if let Some(interval) = run.ended_at.and_then(|end| self.interval_of(end)) {
            interval.results.count(run);
        }
        // The parent has an inner run's steps, calls and processes.
        if run.is_inner() {
            return;
        }
        for interval in &mut self.intervals {
            let overlaps =
                run.started_at < interval.since + INTERVAL && run.ended_at.is_none_or(|end| end >= interval.since);
            interval.live += usize::from(overlaps);
        }
        self.steps += row::steps(run);
        self.model_calls += run.model_calls;
        self.failed_steps += run.agents.iter().map(|agent| agent.failed_steps).sum::<u64>();
        self.tokens = super::add_tokens(self.tokens, run);
        self.costs.add(run);
        if run.is_live() {
            self.live += 1;
            self.queued += usize::from(run.status.state == State::Queued);
            self.memory_bytes += run.resources.as_ref().map_or(0, |resources| resources.memory);
            self.quota_used = run.quotas.iter().map(|quota| quota.used).chain(self.quota_used).reduce(f64::max);
        }
    }

    /// Call it once every run has been counted.
    pub fn finish(&mut self, tokens_by_time: Vec<(Timestamp, u64)>) {
        for (at, tokens) in tokens_by_time {
            if let Some(interval) = self.interval_of(at) {
                interval.tokens += tokens;
            }
        }
        self.intervals.iter_mut().for_each(|interval| interval.results.finish());
        self.results.finish();
        self.longest_delivery_seconds = self.results.took.last().copied().map(rounded_seconds);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        let median = |seconds: &[u64]| {
            let mut results =
                Results { took: seconds.iter().copied().map(Duration::from_secs).collect(), ..Results::default() };
            results.finish();
            results.median_delivery_seconds
        };
        assert_eq!([median(&[9, 1]), median(&[9, 1, 2]), median(&[])], [Some(5), Some(2), None]);
    }
}
