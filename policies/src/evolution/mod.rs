//! Learns from past runs: classes them, proposes small changes, and tries each by replay. It is as pure as the engines.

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

/// Fewer runs than this show nothing.
pub const ENOUGH: usize = 5;
