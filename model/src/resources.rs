//! What a run's tree uses, and which tool uses it.

use crate::ProcessId;
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// Resident plus swapped, in bytes.
    pub memory: u64,
    pub processes: u32,
    /// The most memory that the host or the container has.
    pub memory_capacity: Option<u64>,
    /// Only the branches that lead in some measure.
    pub branches: Vec<Branch>,
}

/// How busy the host is. A figure that policy does not limit is not read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostReading {
    /// Bytes in use, and bytes in all.
    pub memory: Option<(u64, u64)>,
    pub load_per_core: Option<f64>,
}

/// One process with its descendants, less those that are branches of their own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub process: ProcessId,
    pub command: String,
    pub role: BranchRole,
    #[serde(rename = "age_ms", with = "crate::millis")]
    pub age: Duration,
    pub memory: u64,
    pub processes: u32,
    /// Branches with this very command line, itself included.
    pub copies: u32,
    pub written: u64,
    /// The file that the branch has grown most, and the free bytes on that file's disk.
    pub file: Option<(String, u64)>,
    /// A terminal of its own, such as a tool's shell session.
    pub terminal: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BranchRole {
    /// The wrapped command, an agent, or a script between the two.
    Agent,
    /// A part of an agent that is no tool call, such as an MCP server.
    Helper,
    Tool,
    /// A process that outlived its tool call or its parent.
    Leftover,
}

/// One line of a process tree.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TreeLine {
    pub pid: i32,
    pub parent: i32,
    pub command: String,
}
