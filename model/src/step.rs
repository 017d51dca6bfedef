//! A step is one tool call with its result, reduced to the readings that a stall verdict needs.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub tool: String,
    /// Short, redacted excerpts, for quoting.
    pub input: String,
    pub output: String,
    pub failed: bool,
    #[serde(rename = "duration_ms", with = "crate::millis")]
    pub duration: Duration,
    pub novelty: Novelty,
}

impl Step {
    pub fn title(&self) -> &str {
        if self.input.is_empty() { &self.tool } else { &self.input }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    #[default]
    Ordinary,
    /// Nothing but an exit status, as from a search with no match.
    Silent,
    /// The output reads as an error, from a pipeline that hides the exit status.
    HiddenError,
}

/// What a step is for, where that changes what its repetition means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// The call waits on purpose, as `sleep 30` does.
    Sleep,
    /// The result says that something is still under way, as a pending check does.
    Poll,
    /// The call writes a long text into a file.
    LongEdit,
}

/// How a step compares with the earlier ones of its conversation, once times, ids, counters and temporary paths are masked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Novelty {
    pub lines: u32,
    pub new_lines: u32,
    /// This tool was never called with this input.
    pub new_call: bool,
    /// No step had this result as a whole.
    pub new_result: bool,
    pub reply: Reply,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub purpose: Option<Purpose>,
}
