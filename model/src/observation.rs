//! Everything that can be seen to happen to a run. These are the engine's only inputs.

use crate::{
    Activity, AgentId, AgentKind, AgentRequest, Answer, AttemptReview, Baseline, Cause, ChangedFile, Checkpoint,
    Destruction, Ending, Evidence, Finding, Health, HostReading, LeftOut, Mediation, ModelCall, Note, Process,
    ProcessId, ProposedCall, ProviderError, Quota, Receipt, Repository, RequestId, Resource, Resources, SensitiveText,
    Signal, Spared, Step, StoredPath, TreeLine, Verification, Weakening,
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
    /// An SLO that covers this run has spent its error budget, and nobody has overridden that.
    ErrorBudgetSpent {
        slo: String,
        summary: String,
    },
    HostMeasured(HostReading),
    /// The host or the fleet makes the run wait. `process` is our waiting process, since there may be no keeper yet.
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
    /// The launcher's terminal has hung up, whether or not a signal told us.
    TerminalClosed,
    /// The ending is unknown for the guard, which is not the keeper's child.
    SupervisorDied {
        role: Role,
        ending: Option<Ending>,
        launcher: Option<Process>,
    },
    RunLost,
    /// The daemon has a notifier of its own, which hears of this run's incidents.
    NotifierFound,
    /// The fleet refuses to start the agent.
    LaunchRefused(Cause),

    StopRequested {
        by: Option<Process>,
        /// For whom the process asked, as the daemon does for a caller of its API.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        person: Option<String>,
    },
    PauseRequested {
        by: Option<Process>,
        /// For whom the process asked, as the daemon does for a caller of its API.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        person: Option<String>,
    },
    ResumeRequested,
    /// Job control has stopped the agent. `is_attended`: it has a shell or a viewer that could continue it.
    AgentSuspended {
        signal: Signal,
        is_attended: bool,
    },
    /// The keeper has frozen the run's processes.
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
        /// The agent is in a detached run of its own, and the fleet's figures count it there.
        #[serde(default)]
        is_detached: bool,
        /// The agent has an interface, and waits for prompts.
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
    /// Replaces single steps in a journal that has passed `run.journal_size`.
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
    /// The model was called again with no tool result and no person's prompt to answer. `by` names what asked for it.
    TurnContinued {
        agent: AgentId,
        by: String,
        is_new: bool,
    },
    /// The last words of the main conversation, when a turn or the agent has ended.
    LastMessageSeen {
        agent: AgentId,
        text: String,
    },
    /// The CLI refused a tool call for lack of permission.
    ToolDenied {
        agent: AgentId,
        call: String,
    },
    /// The agent ended before this background work did.
    WorkLeftUnfinished {
        agent: AgentId,
        work: String,
    },
    /// The input tokens of the main conversation's newest model call, and how many its model takes.
    ContextMeasured {
        agent: AgentId,
        model: Option<String>,
        used: u64,
        limit: Option<u64>,
    },
    /// `is_counted`: the tokens of the call that wrote the summary are reported too.
    ContextCompacted {
        agent: AgentId,
        is_counted: bool,
    },
    /// The wrapped command has stopped at a limit that the user gave to the CLI itself, such as `--max-turns`.
    OwnLimitReached {
        limit: String,
    },
    /// The provider refused the wrapped command's request as invalid or too long, so the same request will fail again.
    RequestRejected,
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
    /// The gateway is holding a call; no reason means that it holds none any more.
    CallsHeld {
        reason: Option<String>,
    },
    BudgetReached {
        summary: String,
        is_spent: bool,
        is_shared: bool,
    },
    /// The wait that [`crate::Action::AwaitAdmission`] began is over.
    #[serde(rename = "turn_came")]
    Admitted,
    AttemptSettled(AttemptReview),
    Verified {
        results: Vec<Verification>,
    },
    /// The checks of the starting state, before the first attempt.
    StartVerified {
        results: Vec<Verification>,
    },
    /// How the worktree compares with the run's start. `has_changes` is unknown outside git.
    WorkReviewed {
        has_changes: Option<bool>,
        weakened: Vec<Weakening>,
    },
    BaselineTaken(Baseline),
    /// What HEAD was when the attempt had ended.
    HeadRead {
        commit: String,
    },
    /// How the set of paths that differ from the run's start has changed since the last report.
    FilesChanged {
        changed: Vec<ChangedFile>,
        restored: Vec<StoredPath>,
    },
    /// The changed paths could not be read at an attempt's end.
    ChangesUnreadable {
        reason: String,
    },
    /// The agent ran a command that `[risk]` forbids.
    RiskyCommandSeen {
        command: String,
        /// `None` for a match of `risk.commands`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        destruction: Option<Destruction>,
    },
    /// The agent ran a command that matches `risk.ask`, and no hook was there to hold it.
    UnapprovedCommandSeen {
        command: String,
    },
    /// Policy has a use for hooks. With no `problem`, they were offered to the agent.
    HooksWanted {
        problem: Option<String>,
    },
    /// The first hook of this attempt has called.
    HooksAttached,
    /// A hook waits to hear whether this call may run. Calls that concern no rule are not recorded.
    CallProposed(ProposedCall),
    /// The hook that held this call has gone.
    CallWithdrawn {
        call: RequestId,
    },
    /// A hook waits after a call, and can add a hint to its result. It is recorded only if a hint is due.
    CallEnded {
        call: RequestId,
    },
    /// The dialog that the agent shows now, if any.
    DialogChanged {
        agent: AgentId,
        request: Option<AgentRequest>,
    },
    /// A person's answer to a held call, or an answer that a dialog has taken.
    RequestAnswered {
        request: RequestId,
        answer: Answer<SensitiveText>,
        by: String,
    },
    /// Only in older journals: breaches as sentences. `is_whole`: they are all the files out of scope, and not commands.
    ScopeChecked {
        breaches: Vec<String>,
        is_whole: bool,
    },
    /// No problem means that the text was typed and submitted.
    MessageSent {
        text: String,
        problem: Option<String>,
    },
    MediatorAnswered(Mediation),
    Answered {
        incident: String,
        answer: Answer<SensitiveText>,
        by: String,
    },
    /// A log that `loopwarden fail` brought.
    FailureReported {
        log: SensitiveText,
    },
    /// No agent means the wrapped command. `is_unseen`: its screen cannot be read, and may show something else.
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
    /// The account that an agent CLI inside a script or a program uses.
    AccountFound {
        agent: AgentId,
        account: String,
    },
    /// `had_nothing_new`: the agent took steps, and all were repeats of earlier agents' steps.
    AgentLeft {
        agent: AgentId,
        #[serde(rename = "was_barren")]
        had_nothing_new: bool,
    },

    /// `age` is the time since the newest change.
    EvidenceSeen {
        evidence: Evidence,
        commit: Option<String>,
        #[serde(rename = "age_ms", with = "crate::millis")]
        age: Duration,
    },
    /// The agent has moved its work here, or made a repository where there was none.
    WorktreeEntered(Repository),
    /// No agent means that the work may be any agent's. `age` is the age of the process that does the work.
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
    /// How many of the task's latest runs in a row brought nothing new, and how long they took.
    TaskRecalled {
        #[serde(rename = "barren_runs")]
        runs_with_nothing_new: u32,
        #[serde(rename = "spent_ms", with = "crate::millis")]
        spent: Duration,
    },

    /// The branch that the worktree is on, and the commits and all moves of HEAD since the last reading.
    BranchRead {
        branch: Option<String>,
        commits: Vec<crate::Commit>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        moves: Vec<crate::HeadMove>,
    },
    /// `watch` is over, because its process has ended or because it was told to stop.
    WatchEnded {
        has_ended: bool,
    },

    FindingMade(Finding),
    /// These findings do not explain how the attempt ended, so their confidence is low from now on.
    FindingsRuledOut {
        findings: Vec<Finding>,
    },
    /// `check` counts the policy's checks from 0. Repeats beyond the check's thresholds are left out.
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

    PaneFound(crate::Pane),

    /// The commit that the run's changes are counted from, and the paths in its worktree that are not its work.
    StartRead {
        head: Option<String>,
        excluded: Vec<StoredPath>,
    },
    /// `end` is the commit that holds the run's work. There is none if checkpoints are off or have failed.
    ChangesCounted {
        changes: crate::ChangeCounts,
        end: Option<String>,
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
    /// Whether the observation shows progress. Output alone is only a sign of life.
    pub fn is_evidence(&self) -> bool {
        matches!(self, Self::StepTaken { step, .. } if step.novelty.new_result)
            || matches!(self, Self::EvidenceSeen { evidence, .. } if *evidence != Evidence::Output)
            || matches!(self, Self::NoteTaken { is_new: true, .. })
    }
}
