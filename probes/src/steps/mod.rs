//! Measures how much of a step is new to its conversation.

pub mod format;
mod mask;
mod seen;

pub use seen::Seen;

use crate::redact;
use loopwarden_model::{Novelty, Step};
use std::time::Duration;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const INPUT_QUOTED: usize = 100;
const OUTPUT_QUOTED: usize = 120;

/// A tool call and its result, in full.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub tool: String,
    pub input: String,
    pub output: String,
    pub failed: bool,
    pub duration: Duration,
}

/// What one conversation has already asked and been told.
#[derive(Default)]
pub struct Memory {
    seen: Seen,
}

impl Memory {
    pub fn measure(&mut self, call: &Call) -> Step {
        let masked = mask::volatile(&call.output);
        let mut lines: Vec<u64> = mask::lines(&masked).map(xxh3_64).collect();
        // Sorted, because stdout and stderr, or parallel tests, come in any order.
        lines.sort_unstable();
        let result = lines.iter().fold(u64::from(call.failed), |all, line| xxh3_64_with_seed(&line.to_le_bytes(), all));
        let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        let novelty = Novelty {
            lines: count(lines.len()),
            new_lines: count(lines.iter().filter(|line| self.seen.insert(**line)).count()),
            new_call: self.seen.insert(xxh3_64_with_seed(call.input.as_bytes(), xxh3_64(call.tool.as_bytes()))),
            new_result: self.seen.insert(result),
            result: (result >> 32) as u32,
        };
        Step {
            tool: redact::quote(&call.tool, INPUT_QUOTED),
            input: redact::quote(&call.input, INPUT_QUOTED),
            output: redact::quote(&call.output, OUTPUT_QUOTED),
            failed: call.failed,
            duration: call.duration,
            novelty,
        }
    }
}
