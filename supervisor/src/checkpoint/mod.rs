//! Saves uncommitted work to a git ref and brings it back, never touching the user's index or any branch.

pub mod diff;
pub mod discard;
pub mod history;
mod manifest;
mod new_worktree;
mod permissions;
mod quarantine;
mod reader;
pub mod restore;
pub mod revert;
mod save;
mod scratch_index;
mod selection;
mod snapshot;
mod space;

pub use save::{Checkpointer, SaveTrigger};
