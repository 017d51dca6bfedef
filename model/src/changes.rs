//! How much a run changed in its repository.

use crate::text::counted;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The difference between the worktree as the run found it and as it left it. A binary file adds no lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeCounts {
    pub files: u64,
    pub insertions: u64,
    pub deletions: u64,
}

impl fmt::Display for ChangeCounts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { files: 0, .. } => formatter.write_str("none"),
            Self { files, insertions, deletions } => {
                write!(formatter, "{}, +{insertions} -{deletions}", counted(files, "file"))
            }
        }
    }
}
