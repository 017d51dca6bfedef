//! Exports journals to OTLP collectors. The daemon does so for all runs, unless a run's host ends with the run.

mod batcher;
pub mod otlp_sender;
pub mod targets;

pub use batcher::Batcher;
