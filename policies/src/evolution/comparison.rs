//! Replays past runs under two policies, and says whether the second does worse.

use super::past_run::{Attempt, AttemptResult, PastRun, StallPoint};
use super::variant::{THRESHOLDS, threshold};
use crate::{Loaded, Policy};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Field names here are public interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Score {
    pub false_stops: usize,
    pub loops_caught: usize,
    /// Loops that the other policy catches, but whose journals end at a real stop before this policy would decide.
    pub loops_unknown: usize,
    /// The mean time from a loop's last evidence to its detection.
    pub seconds_to_catch: Option<f64>,
    /// Counted in healthy attempts up to a false stop, and in loops up to their end.
    pub wasted_steps: u64,
    pub wasted_tokens: u64,
}

/// Field names here are public interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Comparison {
    pub runs: usize,
    pub healthy: usize,
    pub loops: usize,
    pub current: Score,
    pub candidate: Score,
}

/// The more lenient of this policy and the default, key by key. A failed attempt that even it flags is a loop.
fn reference(loaded: &Loaded) -> Policy {
    let mut lenient = loaded.clone();
    let defaults = Loaded::defaults(String::new());
    for key in THRESHOLDS {
        let is_stricter = threshold(loaded, key).is_some_and(|current| Some(current) < threshold(&defaults, key));
        if is_stricter && let Some(value) = defaults.value(key) {
            let _ = lenient.set(&format!("{key}={value}"));
        }
    }
    lenient.policy
}

impl Score {
    fn of(verdicts: &[(AttemptResult, StallPoint)]) -> Self {
        let mut score = Self::default();
        let mut waited = Duration::ZERO;
        for (end, stop) in verdicts {
            match (end, stop.is_flagged) {
                (AttemptResult::Healthy, false) => continue,
                (AttemptResult::Healthy, true) => score.false_stops += 1,
                (_, true) => {
                    score.loops_caught += 1;
                    waited += stop.since_evidence;
                }
                (end, false) => score.loops_unknown += usize::from(*end == AttemptResult::StoppedForStall),
            }
            score.wasted_steps += stop.steps;
            score.wasted_tokens = score.wasted_tokens.saturating_add(stop.tokens);
        }
        let mean = u32::try_from(score.loops_caught).ok().and_then(|count| waited.checked_div(count));
        Self { seconds_to_catch: mean.map(|mean| mean.as_secs_f64()), ..score }
    }
}

impl Comparison {
    pub fn of<'a>(runs: impl IntoIterator<Item = &'a PastRun>, current: &Loaded, candidate: &Loaded) -> Self {
        let runs: Vec<_> = runs.into_iter().collect();
        let reference = reference(current);
        let judge = |attempt: &Attempt| {
            let stops = [current, candidate].map(|loaded| attempt.replay(&loaded.policy));
            let is_final = stops.iter().any(|stop| stop.is_final);
            let counts = match attempt.end {
                AttemptResult::Healthy => true,
                AttemptResult::StoppedForStall | AttemptResult::Interrupted if is_final => true,
                _ => stops[0].is_flagged && attempt.replay(&reference).is_flagged,
            };
            counts.then(|| stops.map(|stop| (attempt.end, stop)).into())
        };
        let (before, after): (Vec<(AttemptResult, StallPoint)>, Vec<_>) =
            runs.iter().flat_map(|run| &run.attempts).filter_map(judge).unzip();
        let healthy = before.iter().filter(|(end, _)| *end == AttemptResult::Healthy).count();
        let loops = before.len() - healthy;
        Self { runs: runs.len(), healthy, loops, current: Score::of(&before), candidate: Score::of(&after) }
    }

    /// Why the candidate does worse, if it does. Fewer false stops justify catching loops later.
    pub fn regression(&self, may_be_later: bool) -> Option<&'static str> {
        let before = self.current;
        let after = self.candidate;
        let is_later = after.wasted_steps > before.wasted_steps
            || after.loops_caught == before.loops_caught && after.seconds_to_catch > before.seconds_to_catch;
        let may_catch_later = may_be_later || after.false_stops < before.false_stops;
        if after.false_stops > before.false_stops {
            Some("it makes more false stops")
        } else if after.loops_caught + after.loops_unknown < before.loops_caught {
            Some("it misses a loop that is caught now")
        } else if (is_later || after.loops_unknown > before.loops_unknown) && !may_catch_later {
            Some("it catches loops later, and avoids no false stop")
        } else {
            None
        }
    }
}
