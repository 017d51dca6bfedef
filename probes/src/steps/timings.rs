//! Notices a duration that keeps falling in a result that is otherwise the same, as in a slow test that is being tuned.

use super::mask;
use std::collections::VecDeque;

const RESULTS_REMEMBERED: usize = 16;
const DURATIONS_COMPARED: usize = 64;
/// A new best counts as a trend if another came at most this many results earlier. Noise soon stops setting records.
const TREND_GAP: u32 = 3;

/// The lowest value of one duration, and how many results ago that value was beaten.
struct Best {
    seconds: f64,
    since_beaten: u32,
}

#[derive(Default)]
pub struct Timings(VecDeque<(u64, Vec<Best>)>);

impl Timings {
    /// `result` is the digest of the output with its durations masked.
    pub fn are_improving(&mut self, result: u64, output: &[u8]) -> bool {
        let durations = mask::durations(output).take(DURATIONS_COMPARED);
        let Some((_, bests)) = self.0.iter_mut().find(|(known, _)| *known == result) else {
            self.0.truncate(RESULTS_REMEMBERED - 1);
            self.0.push_front((result, durations.map(|seconds| Best { seconds, since_beaten: TREND_GAP }).collect()));
            return false;
        };
        let mut is_trend = false;
        for (best, seconds) in bests.iter_mut().zip(durations) {
            if seconds < best.seconds {
                is_trend |= best.since_beaten < TREND_GAP;
                *best = Best { seconds, since_beaten: 0 };
            } else {
                best.since_beaten = best.since_beaten.saturating_add(1);
            }
        }
        is_trend
    }
}
