//! Saves uncommitted work to a git ref and brings it back, never touching the user's index or any branch.

pub mod discard;
pub mod restore;
pub mod revert;
mod save;
mod scratch_index;
mod selection;

pub use save::{Checkpointer, SaveTrigger};
