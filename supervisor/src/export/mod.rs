//! Reads journals for a collector. The daemon does it for all runs, or a run for itself where its host ends with it.

mod batcher;
pub mod otlp_sender;
pub mod targets;

pub use batcher::Batcher;
