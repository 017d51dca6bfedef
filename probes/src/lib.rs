//! Reads the world: processes, servers, the worktree and agents' transcripts.
//!
//! Probes report readings and leave verdicts to the engine. What cannot be read is unknown, never zero.

pub mod agents;
pub mod command;
pub mod escapes;
pub mod processes;
pub mod redact;
pub mod servers;
pub mod steps;
mod tail;
pub mod worktree;
