//! Replays past runs under two policies, and says whether the second does worse.

use super::case::{Attempt, Case, Fate, Stop};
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
pub struct Trial {
    pub runs: usize,
    pub healthy: usize,
    pub loops: usize,
    pub current: Score,
    pub candidate: Score,
}

/// The more lenient of this policy and the default, key by key. A failed attempt that even it flags is a loop.
fn reference(loaded: &Loaded) -> Policy {
    let (mut lenient, defaults) = (loaded.clone(), Loaded::defaults(String::new()));
    for key in THRESHOLDS
        .into_iter()
        .filter(|key| threshold(loaded, key).is_some_and(|own| Some(own) < threshold(&defaults, key)))
    {
        defaults.value(key).map(|value| lenient.set(&format!("{key}={value}")));
    }
    lenient.policy
}

impl Score {
    fn of(verdicts: &[(Fate, Stop)]) -> Self {
        let (mut score, mut waited) = (Self::default(), Duration::ZERO);
        for (fate, stop) in verdicts {
            match (fate, stop.is_flagged) {
                (Fate::Healthy, false) => continue,
                (Fate::Healthy, true) => score.false_stops += 1,
                (_, true) => (score.loops_caught, waited) = (score.loops_caught + 1, waited + stop.since_news),
                (fate, false) => score.loops_unknown += usize::from(*fate == Fate::CutShort),
            }
            (score.wasted_steps, score.wasted_tokens) =
                (score.wasted_steps + stop.steps, score.wasted_tokens.saturating_add(stop.tokens));
        }
        let mean = u32::try_from(score.loops_caught).ok().and_then(|count| waited.checked_div(count));
        Self { seconds_to_catch: mean.map(|mean| mean.as_secs_f64()), ..score }
    }
}

impl Trial {
    pub fn of<'a>(cases: impl IntoIterator<Item = &'a Case>, current: &Loaded, candidate: &Loaded) -> Self {
        let (cases, reference): (Vec<_>, _) = (cases.into_iter().collect(), reference(current));
        let judge = |attempt: &Attempt| {
            let stops = [current, candidate].map(|loaded| attempt.replay(&loaded.policy));
            let counts = match attempt.fate {
                Fate::Healthy => true,
                Fate::CutShort | Fate::Abandoned if stops.iter().any(|stop| stop.is_final) => true,
                _ => stops[0].is_flagged && attempt.replay(&reference).is_flagged,
            };
            counts.then(|| stops.map(|stop| (attempt.fate, stop)).into())
        };
        let (before, after): (Vec<(Fate, Stop)>, Vec<_>) =
            cases.iter().flat_map(|case| &case.attempts).filter_map(judge).unzip();
        let healthy = before.iter().filter(|(fate, _)| *fate == Fate::Healthy).count();
        Self {
            runs: cases.len(),
            healthy,
            loops: before.len() - healthy,
            current: Score::of(&before),
            candidate: Score::of(&after),
        }
    }

    /// Why the candidate does worse, if it does. Fewer false stops justify catching loops later.
    pub fn objection(&self, may_be_later: bool) -> Option<&'static str> {
        let (before, after) = (self.current, self.candidate);
        let is_later = after.wasted_steps > before.wasted_steps
            || after.loops_caught == before.loops_caught && after.seconds_to_catch > before.seconds_to_catch;
        Some(match () {
            () if after.false_stops > before.false_stops => "it makes more false stops",
            () if after.loops_caught + after.loops_unknown < before.loops_caught => {
                "it misses a loop that is caught now"
            }
            () if (is_later || after.loops_unknown > before.loops_unknown)
                && !may_be_later
                && after.false_stops == before.false_stops =>
            {
                "it catches loops later, and spares no healthy run"
            }
            () => return None,
        })
    }
}
