//! The fleet's metrics: what they are, how a journal adds to them, and their values at one moment.

pub mod catalog;
mod snapshot;
mod text;
mod totals;

pub use snapshot::{Origin, Snapshot, Waiting};
pub(crate) use snapshot::{Series, buckets};
pub use totals::{Group, Groups, Totals};
