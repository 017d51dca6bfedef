//! What an agent is seen to be doing, and the signs that it is getting anywhere.

use crate::ProcessId;
use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "doing", rename_all = "snake_case")]
pub enum Activity {
    /// No adapter knows, so only output, files and resource use show what the agent does.
    #[default]
    Unknown,
    /// A headless agent before its first model call.
    Starting {
        reads_stdin: bool,
    },
    Thinking,
    RunningTool {
        call: String,
    },
    /// A headless agent has ended its turn, and stays for a command that it started in the background.
    AwaitingBackground {
        command: String,
    },
    Retrying {
        error: String,
        is_throttled: bool,
    },
    Dialog {
        text: String,
    },
    /// A pager, an editor or a password prompt inside a tool.
    Blocked {
        command: String,
        process: ProcessId,
    },
    Idle,
    IdleAfterError {
        error: String,
    },
    Unsent {
        text: String,
    },
    /// A headless agent has given its answer, or its error, and has nothing left to do but exit.
    Finished {
        error: Option<String>,
    },
}

impl Activity {
    /// Whether the agent's turn is over.
    pub fn is_at_rest(&self) -> bool {
        matches!(self, Self::Idle | Self::IdleAfterError { .. })
    }
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    #[strum(to_string = "new output")]
    Output,
    #[strum(to_string = "changed files")]
    Files,
    #[strum(to_string = "a new commit")]
    Commit,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resource {
    #[strum(to_string = "the processor")]
    Cpu,
    #[strum(to_string = "the disk")]
    Disk,
    #[strum(to_string = "the network")]
    Network,
    #[strum(to_string = "a log file, which gains new lines")]
    Log,
    #[strum(to_string = "a file lock, which another program holds")]
    Lock,
    #[strum(to_string = "a socket whose traffic cannot be measured")]
    Socket,
}

/// One round of work, as `loopwarden note` records it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    pub input: Option<String>,
    pub action: Option<String>,
    pub evidence: Vec<String>,
    pub unconfirmed: Vec<String>,
    #[serde(rename = "continue")]
    pub should_continue: Option<bool>,
}
