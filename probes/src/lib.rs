//! Reads the world: processes, servers, the worktree and agents' transcripts.
//!
//! Probes report readings and leave verdicts to the engine. What cannot be read is unknown, never zero.

pub mod agents;
pub mod changes;
pub mod command;
pub mod commits;
pub mod escapes;
mod evidence;
pub mod excerpts;
pub mod files;
pub mod forensics;
pub mod health;
pub mod history;
pub mod host;
pub mod isolation;
mod json;
mod look_schedule;
pub mod orchestrator;
pub mod overlap;
pub mod processes;
pub mod provider_errors;
pub mod redact;
pub mod resources;
pub mod screen;
pub mod servers;
pub mod shell;
pub mod snapshot;
mod sockets;
pub mod steps;
mod tail;
pub mod test_counts;
mod waiting;
pub mod watch;
#[cfg(test)]
mod watch_tests;
pub mod weakening;
pub mod wire;
pub mod worktree;
