//! What a checkpoint holds, and where.

use crate::StoredPath;
use serde::{Deserialize, Serialize};
use strum::Display;

/// The git repository that a run works in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repository {
    pub worktree: StoredPath,
    /// Holds this worktree's HEAD and index.
    pub git_dir: StoredPath,
    /// Holds objects and refs, and outlives a linked worktree.
    pub common_dir: StoredPath,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub reference: String,
    pub worktree: StoredPath,
    pub commit: String,
    pub tree: String,
    /// The commit's parent; `None` on a branch with no commit yet.
    pub head: Option<String>,
    /// How many paths had uncommitted changes.
    pub files: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftOut {
    pub path: String,
    pub reason: Omission,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Omission {
    #[strum(to_string = "over checkpoint.max_file_size")]
    TooLarge,
    #[strum(to_string = "named like a credential")]
    Credential,
    #[strum(to_string = "matches checkpoint.leave_out")]
    Policy,
    #[strum(to_string = "another worktree, or a repository that cannot be read")]
    NestedRepository,
    #[strum(to_string = "not a readable file")]
    Unreadable,
    #[strum(to_string = "it kept changing while it was read")]
    Changing,
    #[strum(to_string = "git or a clean filter refused it")]
    Refused,
    #[strum(to_string = "git ran out of time")]
    TooSlow,
    #[strum(to_string = "rewritten so often that not every version is saved")]
    RewrittenOften,
    #[strum(to_string = "the run's checkpoints have reached their size limit")]
    RunLimit,
    #[strum(to_string = "too little free disk space")]
    DiskFull,
}

impl Omission {
    /// Whether work goes unsaved that policy would have saved, for a reason that will not pass by itself.
    pub fn needs_attention(self) -> bool {
        matches!(self, Self::Refused | Self::TooSlow | Self::RunLimit | Self::DiskFull)
    }
}

/// A commit that a run made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub id: String,
    pub subject: String,
    /// The commit that it replaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amends: Option<String>,
}

/// An entry of a worktree's reflog.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HeadMove {
    /// `None` where there was no commit yet.
    pub from: Option<String>,
    pub to: String,
    pub at: jiff::Timestamp,
    pub kind: MoveKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveKind {
    /// The move made the commit that it leads to.
    Commit,
    Checkout,
    RebaseEnd,
    /// A reset, a fast-forward, or any other move to a commit that existed.
    Other,
}
