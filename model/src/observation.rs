//! Everything that can be seen to happen to a run. These are the engine's only inputs.

use crate::{
    Activity, AgentId, AgentKind, Answer, AttemptReview, Baseline, Cause, Checkpoint, Ending, Evidence, Finding,
    Health, LeftOut, Mediation, ModelCall, Note, Process, ProcessId, ProviderError, Quota, Receipt, Repository,
    Resource, Resources, Signal, Spared, Step, TreeLine, Verification,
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
    /// `process` is the one that waits, since there is no keeper yet.
    RunQueued {
        reason: String,
        process: ProcessId,
    },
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
    /// The daemon has a notifier of its own, which hears of this run's incidents.
    NotifierFound,
    /// Policy will not have the agent started.
    LaunchRefused(Cause),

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
        /// It is in a detached run of its own, which the fleet's figures take it from.
        #[serde(default)]
        is_detached: bool,
        /// It has an interface, and waits for prompts.
        #[serde(default)]
        is_interactive: bool,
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
    /// Stands for steps in a journal that has passed `run.journal_size`.
    StepsTallied {
        agent: AgentId,
        steps: u64,
        failed: u64,
        last: String,
    },
    TokensUsed {
        agent: AgentId,
        #[serde(flatten)]
        call: ModelCall,
    },
    QuotaRead(Quota),
    PromptReceived {
        agent: AgentId,
        text: String,
    },
    ApiFailed {
        agent: AgentId,
        error: String,
        #[serde(default)]
        trouble: Option<ProviderError>,
    },
    /// A call went through the gateway, and its usage could not be read.
    CallUnmetered {
        reason: String,
    },
    /// The gateway is holding a call; with no reason, it has let the last one go.
    CallsHeld {
        reason: Option<String>,
    },
    BudgetReached {
        summary: String,
        is_spent: bool,
        is_shared: bool,
    },
    /// What [`crate::Action::AwaitAdmission`] waited for.
    #[serde(rename = "turn_came")]
    Admitted,
    AttemptSettled(AttemptReview),
    Verified {
        results: Vec<Verification>,
    },
    BaselineTaken(Baseline),
    /// What HEAD was when the attempt had ended.
    HeadRead {
        commit: String,
    },
    /// `is_whole`: these are all the paths that are out of bounds now. Otherwise they are commands.
    ScopeChecked {
        breaches: Vec<String>,
        is_whole: bool,
    },
    /// With no problem, it was typed and submitted.
    MessageSent {
        text: String,
        problem: Option<String>,
    },
    MediatorAnswered(Mediation),
    Answered {
        incident: String,
        answer: Answer,
        by: String,
    },
    /// By `loopwarden fail`: the end of a log.
    FailureReported {
        log: String,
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
    /// `had_nothing_new`: it took steps, and the run had seen every one of them.
    AgentLeft {
        agent: AgentId,
        #[serde(rename = "was_barren")]
        had_nothing_new: bool,
    },

    /// `age` is that of the newest change.
    EvidenceSeen {
        evidence: Evidence,
        commit: Option<String>,
        #[serde(rename = "age_ms", with = "crate::millis")]
        age: Duration,
    },
    /// The agent has moved its work here, or made a repository where there was none.
    WorktreeEntered(Repository),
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
        #[serde(rename = "barren_runs")]
        runs_with_nothing_new: u32,
        #[serde(rename = "spent_ms", with = "crate::millis")]
        spent: Duration,
    },

    /// The branch that the worktree is on, and the commits made since the last reading.
    BranchRead {
        branch: Option<String>,
        commits: Vec<crate::Commit>,
    },
    /// `watch` is over, because its process has ended or because it was told to stop.
    WatchEnded {
        has_ended: bool,
    },

    FindingMade(Finding),
    /// `check` counts the policy's checks from 0. Results that only repeat a settled one are left out.
    HealthChecked {
        check: usize,
        result: Health,
        reason: String,
    },
    ResourcesMeasured(Resources),
    /// What was running when the run began to end.
    TreeRecorded {
        processes: Vec<TreeLine>,
    },
    ScreenRecorded {
        lines: Vec<String>,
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

impl Observation {
    /// Whether it is something new. Output alone is only a sign of life.
    pub fn is_evidence(&self) -> bool {
        match self {
            Self::StepTaken { step, .. } => step.novelty.new_result,
            Self::EvidenceSeen { evidence, .. } => *evidence != Evidence::Output,
            Self::NoteTaken { is_new, .. } => *is_new,
            _ => false,
        }
    }
}
