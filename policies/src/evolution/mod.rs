//! Learns from past runs: classifies them, proposes small changes, and tests each by replay. It does no I/O.

mod candidates;
mod comparison;
mod past_run;
#[cfg(test)]
mod tests;
mod variant;

pub use candidates::{Candidate, suggest};
pub use comparison::{Comparison, Score};
pub use past_run::{PastRun, RunClass};
pub use variant::{Change, Overlay, Variant, scope};

/// The fewest runs that a suggestion or recommendation may be based on.
pub const MIN_RUNS: usize = 5;
