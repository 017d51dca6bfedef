//! The checks on an agent's work, and the answers that a mediator or a person gives when they fail.

use crate::{SensitiveText, StoredPath, TestCounts};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// One `[[verify]]` command's result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub command: String,
    pub passed: bool,
    /// Such as `exited with status 1`.
    pub ending: String,
    /// The start and the end of the output.
    pub output: SensitiveText,
    /// Equal for outputs that differ only in times and ids.
    pub digest: u64,
    #[serde(rename = "duration_ms", with = "crate::millis")]
    pub duration: Duration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tests: Option<TestCounts>,
}

/// What is known of an attempt once it is over and all that it wrote has been read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptReview {
    /// Another attempt can go on with the same conversation.
    pub is_resumable: bool,
    /// The attempt could not go on with its conversation, and the next one would begin a new one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_lost_conversation: bool,
    #[serde(rename = "last_words")]
    pub last_output: SensitiveText,
    /// The digest of `last_output`.
    pub digest: u64,
    /// Why the agent failed, in its own or its shell's words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stated_reason: Option<String>,
}

/// A path that differs from how the run found it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangedFile {
    pub path: StoredPath,
    /// Finding this out costs a git call, so it is true only for tests under `risk.deleted_tests`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_deleted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "decision", rename_all = "snake_case")]
pub enum Mediation {
    Retry {
        #[serde(default)]
        advice: SensitiveText,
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

impl Mediation {
    /// What the mediator decided, and its own words.
    pub fn describe(&self) -> (&'static str, &str) {
        match self {
            Self::Retry { advice } => ("the mediator advised a retry", advice.redacted()),
            Self::Stop { reason } => ("the mediator stopped it", reason),
            Self::Escalate { reason } => ("the mediator escalated", reason),
        }
    }
}

/// A person's answer to an incident. A reply is a plain string on its way to the run, and `SensitiveText` from there on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer<Text = String> {
    Reply(Text),
    Approve,
    Reject,
}

impl Answer {
    pub fn with_text(&self, convert: impl FnOnce(&str) -> SensitiveText) -> Answer<SensitiveText> {
        match self {
            Self::Reply(text) => Answer::Reply(convert(text)),
            Self::Approve => Answer::Approve,
            Self::Reject => Answer::Reject,
        }
    }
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
    /// A commit on top of `head` with the uncommitted changes, if there were any.
    pub uncommitted: Option<String>,
}
