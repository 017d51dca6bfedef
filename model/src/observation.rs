//! Everything that can be seen to happen to a run. These are the engine's only inputs.

use crate::{
    Activity, AgentId, AgentKind, Checkpoint, Ending, Evidence, LeftOut, Note, Process, ProcessId, Receipt, Resource,
    Signal, Spared, Step, Tokens,
};
use serde::{Deserialize, Serialize};
use std::time::Duration;
use strum::Display;

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Role {
    Guard,
    Keeper,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Observation {
    AttemptStarted {
        process: ProcessId,
        guard: i32,
        keeper: i32,
    },
    StartFailed {
        reason: String,
        exit: Ending,
    },
    AttemptEnded {
        ending: Ending,
    },
    /// No sender means the kernel, usually on behalf of the terminal.
    SignalReceived {
        signal: Signal,
        sender: Option<Process>,
    },
    /// The ending is unknown for the guard, which is not the keeper's child.
    SupervisorDied {
        role: Role,
        ending: Option<Ending>,
        launcher: Option<Process>,
    },
    RunLost,
    StopRequested {
        by: Option<Process>,
    },
    RunPaused {
        reason: String,
    },
    RunResumed,

    /// `is_command`: this agent is the command that was wrapped, so stopping it ends the run.
    AgentFound {
        agent: AgentId,
        kind: AgentKind,
        process: Option<ProcessId>,
        is_command: bool,
    },
    ConversationFound {
        agent: AgentId,
        id: String,
        version: Option<String>,
    },
    StepTaken {
        agent: AgentId,
        step: Step,
    },
    TokensUsed {
        agent: AgentId,
        tokens: Tokens,
    },
    PromptReceived {
        agent: AgentId,
        text: String,
    },
    ApiFailed {
        agent: AgentId,
        error: String,
    },
    /// Without an agent, it is the command's. `is_unseen`: it has a screen that could show otherwise.
    ActivityChanged {
        agent: Option<AgentId>,
        activity: Activity,
        is_unseen: bool,
    },
    /// Something could not be read, and may have been evidence.
    ReadingMissed {
        agent: Option<AgentId>,
        reason: String,
    },
    AgentLeft {
        agent: AgentId,
    },

    EvidenceSeen {
        evidence: Evidence,
        commit: Option<String>,
    },
    /// Without an agent, it may be any agent's. `age` is that of the job which does the work.
    WorkSeen {
        agent: Option<AgentId>,
        resource: Resource,
        #[serde(rename = "age_ms", with = "crate::millis")]
        age: Duration,
    },
    NoteTaken {
        note: Note,
        is_new: bool,
    },
    /// All that could be read since [`crate::Action::Look`] has been reported.
    LookTaken,
    /// Nobody was watching, as when the host was frozen.
    TimeLost {
        #[serde(rename = "duration_ms", with = "crate::millis")]
        duration: Duration,
    },
    /// The runs just before this one that brought its task nothing new.
    TaskRecalled {
        barren_runs: u32,
        #[serde(rename = "spent_ms", with = "crate::millis")]
        spent: Duration,
    },

    CheckpointSaved(Checkpoint),
    CheckpointFailed {
        reason: String,
    },
    /// `files` stops at a hundred entries; `total` counts them all.
    FilesLeftOut {
        files: Vec<LeftOut>,
        total: usize,
    },
    ProcessSwept(Receipt),
    ProcessSpared(Spared),
}
