//! One line of a journal.

use crate::{Action, AgentKind, Observation, Process, Repository, RunId, StoredPath, Verdict};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const JOURNAL_FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub seq: u64,
    pub at: Timestamp,
    /// Since the run began, on a clock that stops while the host sleeps. The engine sees no other time.
    #[serde(rename = "elapsed_ms", with = "crate::millis")]
    pub elapsed: Duration,
    #[serde(flatten)]
    pub entry: Entry,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Opened(Box<Opening>),
    Observed(Observation),
    Decided(Action),
    Closed(Verdict),
}

/// The first record: all that is fixed before the agent starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Opening {
    pub format: u32,
    pub id: RunId,
    pub task: String,
    pub parent: Option<RunId>,
    /// The command line, redacted.
    pub command: Vec<String>,
    pub directory: StoredPath,
    pub repository: Option<Repository>,
    pub launcher: Option<Process>,
    /// The boot and the pid namespace in which this journal's pids mean something.
    pub pid_space: String,
    /// The launcher's W3C trace context, or a new one.
    pub traceparent: String,
    /// The launcher gave no trace context, so the run's span has no parent.
    #[serde(default)]
    pub starts_trace: bool,
    #[serde(default)]
    pub export: Option<Export>,
    /// Which agent CLI the wrapped command is.
    #[serde(default)]
    pub agent: AgentKind,
    #[serde(default = "default_label")]
    pub label: String,
    #[serde(default)]
    pub is_job: bool,
    /// The host ends with the run, so the run sends its own messages and telemetry.
    #[serde(default)]
    pub delivers_itself: bool,
    /// The task's last run did not succeed.
    #[serde(default)]
    pub follows_failure: bool,
    /// The Agent Orchestrator session that started the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<Session>,
    /// The run that `retry`, `reply` or `fail` started this one from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<RunId>,
    /// The adopted variants that change the policy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variants: Vec<String>,
    /// Higher for each later run: the start in microseconds since 1970, or more if the clock has stepped back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_order: Option<i64>,
    pub mode: Mode,
    pub detached: bool,
    /// The terminal or file that output goes straight to, and so stays out of the log.
    pub direct_output: Option<String>,
    pub policy_name: String,
    pub policy: serde_json::Value,
}

impl Opening {
    pub fn trace_id(&self) -> Option<String> {
        self.traceparent.split('-').nth(1).map(str::to_owned)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session {
    pub name: String,
    pub project: Option<String>,
    pub issue: Option<String>,
}

pub fn default_label() -> String {
    "default".to_owned()
}

/// Who sends a run's telemetry to the collector that it named.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Export {
    ByItself,
    /// `target` is a digest, since the settings may hold a secret.
    ByDaemon {
        target: String,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Enforce,
    /// A run inside another: it records and sweeps, and leaves judgement to its parent.
    Child,
    /// `--watch-only`: it signals nothing.
    WatchOnly,
}
