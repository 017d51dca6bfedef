//! What is checked when an agent claims to be done, and what comes back from those who are asked for help.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// One `[[verify]]` command's result.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verification {
    pub command: String,
    pub passed: bool,
    /// Such as `exited with status 1`.
    pub ending: String,
    /// The end of it, redacted.
    pub output: String,
    /// Equal for outputs that differ only in times and ids.
    pub digest: u64,
    #[serde(rename = "duration_ms", with = "crate::millis")]
    pub duration: Duration,
}

/// What is known of an attempt once it is over and all that it wrote has been read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptReview {
    /// Its conversation can be resumed.
    pub is_resumable: bool,
    /// Its output's last lines, redacted, and their digest.
    pub last_words: String,
    pub digest: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "decision", rename_all = "snake_case")]
pub enum Mediation {
    Retry {
        #[serde(default)]
        advice: String,
    },
    Stop {
        #[serde(default)]
        reason: String,
    },
    Escalate {
        #[serde(default)]
        reason: String,
    },
}

impl std::fmt::Display for Mediation {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (verb, text) = match self {
            Self::Retry { advice } => ("advised a retry", advice),
            Self::Stop { reason } => ("stopped it", reason),
            Self::Escalate { reason } => ("escalated", reason),
        };
        write!(formatter, "the mediator {verb}: {}", crate::text::excerpt(text, 200))
    }
}

/// A person's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Reply(String),
    Approve,
    Reject,
}

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Review {
    Approved,
    Rejected,
}

/// The worktree as a run found it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    /// `None` on a branch with no commit yet.
    pub head: Option<String>,
    /// A commit on top of that with the changes that were there already, if there were any.
    pub uncommitted: Option<String>,
}
