//! Learns from past runs: classifies them, proposes small changes, and tests each by replay. It does no I/O.

mod candidates;
mod case;
#[cfg(test)]
mod tests;
mod trial;
mod variant;

pub use candidates::{Candidate, suggest};
pub use case::{Case, Class};
pub use trial::{Score, Trial};
pub use variant::{Change, Overlay, Variant, scope};

/// The fewest runs that a suggestion or recommendation may be based on.
pub const ENOUGH: usize = 5;
