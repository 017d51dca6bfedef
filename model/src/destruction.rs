//! The kinds of command that `risk.destructive_commands` forbids.

use serde::{Deserialize, Serialize};
use strum::Display;

/// Displays as a noun phrase that follows "this command is".
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destruction {
    #[strum(to_string = "a forced push")]
    ForcedPush,
    #[strum(to_string = "a push that deletes a remote branch or tag")]
    RemoteDeletion,
    #[strum(to_string = "a hard reset")]
    HardReset,
    #[strum(to_string = "a removal of untracked files")]
    GitClean,
    #[strum(to_string = "a recursive removal outside the worktree")]
    RemovalOutside,
    #[strum(to_string = "the publishing of a package, image or release")]
    Publishing,
}
