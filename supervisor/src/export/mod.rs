//! Reads journals for a collector. The daemon does it for all runs, or a run for itself where its host ends with it.

pub mod courier;
mod feed;
pub mod own_post;
pub mod targets;

pub use feed::Feed;
