//! A run's place among the others: the queue before its start, and what it exchanges with the daemon.

pub mod directives;
pub mod history;
pub mod membership;
pub mod queue;
mod start_check;
