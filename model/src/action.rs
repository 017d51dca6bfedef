//! What the engine decides.

use crate::{
    AgentId, AgentRequest, Cause, CheckStatus, Doubt, Outcome, ProcessId, RequestId, SensitiveText, Slowdown, Status,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use strum::{Display, EnumString, VariantNames};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    /// Without an agent, the status is the whole run's.
    SetStatus {
        agent: Option<AgentId>,
        status: Status,
    },
    OpenIncident(Incident),
    /// The incident's cause has passed.
    ResolveIncident {
        id: String,
    },
    /// The incident has gone to another tier, or its failure has come back in another form.
    MoveIncident {
        id: String,
        tier: u8,
        kind: IncidentKind,
        summary: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        headline: Option<String>,
    },
    /// Tell the fleet of this limit, which a spent error budget sets.
    SlowDown(Slowdown),
    /// The host is saturated. Measure it again in a moment.
    AwaitHost {
        reason: String,
    },
    /// Wait this long, counted from `from` or else from now, and then until the fleet admits the run.
    #[serde(rename = "await_turn")]
    AwaitAdmission {
        from: Option<Timestamp>,
        #[serde(rename = "wait_ms", with = "crate::millis")]
        wait: Duration,
    },
    StartFirstAttempt,
    /// Start the agent again, with this message. Going on after a usage limit is no retry.
    StartAttempt {
        message: SensitiveText,
        is_retry: bool,
    },
    /// Type this at the agent's idle prompt. With no text, submit what is typed there.
    Send {
        agent: Option<AgentId>,
        text: SensitiveText,
    },
    /// Let the call run, after a checkpoint if it needs one.
    AllowCall {
        call: RequestId,
        needs_checkpoint: bool,
    },
    /// `reason` is for the report, and the model is told `message`.
    RefuseCall {
        call: RequestId,
        reason: String,
        message: SensitiveText,
    },
    /// Keep the call waiting. Its hook refuses it with `otherwise` if no decision comes in time.
    HoldCall {
        call: RequestId,
        otherwise: String,
    },
    /// Add this text to the call's result.
    GiveHint {
        call: RequestId,
        text: String,
    },
    /// Records that new evidence followed the last hint.
    CreditHint,
    /// Sweep the attempt's processes, save its work and read all that it wrote. Then report `AttemptSettled`.
    Settle {
        ended_by: AttemptEnd,
    },
    Verify,
    /// Run the checks of the starting state. Then report `StartVerified`.
    VerifyStart,
    /// Compare the worktree with how the run found it. Then report `WorkReviewed`.
    ReviewWork,
    /// These replace the run's earlier doubts.
    SetDoubts {
        doubts: Vec<Doubt>,
    },
    AskMediator {
        incident: String,
    },
    /// End this work, and never report its result.
    Cancel {
        work: Cancellable,
    },
    /// The verdict is final. Write the last record and exit.
    Close,
    Freeze {
        reason: String,
    },
    Thaw,
    /// Run every probe now, since a verdict depends on a fresh reading. Then report `LookTaken`.
    Look,
    /// Records why the run is stopped. The `Settle` or `Close` that follows does the stopping.
    StopRun {
        cause: Cause,
    },
    /// End one process with its descendants, and leave the rest of the run alone.
    StopProcess {
        process: ProcessId,
        cause: Cause,
    },
    /// Like `StopProcess`, unless the sweep would spare the process.
    StopTool {
        process: ProcessId,
        cause: Cause,
    },
    /// `check` counts the policy's checks from 0.
    SetHealth {
        check: usize,
        status: CheckStatus,
    },
    /// What policy asked for in a run that only watches.
    Withhold {
        withheld: Box<Action>,
    },
}

impl Action {
    /// The cause, if this action stops something.
    pub fn cause(&self) -> Option<&Cause> {
        if let Self::StopRun { cause } | Self::StopProcess { cause, .. } | Self::StopTool { cause, .. } = self {
            Some(cause)
        } else {
            None
        }
    }
}

/// What first brought an attempt to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttemptEnd {
    AgentExit,
    Stop,
    FailedStart,
    SupervisorDeath,
    /// `watch` is over. Its processes are not ours, so nothing is swept.
    EndOfWatch,
}

/// Work that belongs to one phase of a run, and must not outlast that phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cancellable {
    Admission,
    Verification,
    Mediation,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incident {
    pub id: String,
    pub kind: IncidentKind,
    /// Who must act: 1 is the agent, 2 a mediator, 3 a person.
    pub tier: u8,
    pub summary: String,
    /// The summary without what it quotes of a command or its output, for messages that may carry no content.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub headline: Option<String>,
    #[serde(default)]
    pub resolved: bool,
    /// Incidents of different runs that have the same value here are announced together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub common_cause: Option<String>,
    /// What the agent waits for an answer to. Each request has an incident of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Box<AgentRequest>>,
}

impl Incident {
    /// The `common_cause` of runs whose work a closed terminal cut off.
    pub const HUNG_UP: &str = "hung up";

    /// Whether the end of its run resolves the incident.
    pub fn ends_with_run(&self, outcome: Outcome) -> bool {
        use IncidentKind::{BudgetWarning, Checkpoint, NeedsHuman, Silence, Unmetered};
        let is_about_waiting = matches!(self.kind, NeedsHuman | Silence | BudgetWarning);
        let is_lasting_loss = matches!(self.kind, Checkpoint | Unmetered);
        is_about_waiting || !is_lasting_loss && (self.tier < 3 || outcome.is_success())
    }
}

#[derive(Clone, Copy, Debug, Display, EnumString, VariantNames, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    Stall,
    /// The agent is silent, and may be waiting on a screen that cannot be seen.
    Silence,
    NeedsHuman,
    Deadline,
    Checkpoint,
    Finding,
    Health,
    Limit,
    /// The guard or the keeper died.
    Supervisor,
    ErrorBudget,
    Budget,
    BudgetWarning,
    /// A budget is set, and some or all spending is not counted.
    Unmetered,
    /// The circuit breaker of a task or a command is open.
    Breaker,
    Throttled,
    Overloaded,
    Quota,
    Login,
    /// The agent crashed, was killed or exited with an error.
    Failure,
    Verification,
    Scope,
    Approval,
    /// There is reason not to believe that the run did its task.
    Doubt,
    Duplicate,
    GroupLoss,
    /// An orchestrator lists a session that has no live agent.
    Ghost,
    /// An orchestrator's agent runs outside any run.
    Bypassed,
    /// A loop could not be started.
    Trigger,
    /// A variant of the policy burned the error budget.
    Rollback,
    /// The Valkey server that hosts share cannot be reached.
    Cluster,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    Warning,
    /// Work has stopped, and will not go on without a person.
    Critical,
}

impl IncidentKind {
    pub fn needs_approval(self) -> bool {
        matches!(self, Self::Approval | Self::Scope | Self::Doubt)
    }

    pub fn severity(self) -> Severity {
        match self {
            Self::Approval
            | Self::BudgetWarning
            | Self::Bypassed
            | Self::Checkpoint
            | Self::Duplicate
            | Self::ErrorBudget
            | Self::Limit
            | Self::Overloaded
            | Self::Quota
            | Self::Rollback
            | Self::Cluster
            | Self::Silence
            | Self::Throttled
            | Self::Unmetered => Severity::Warning,
            Self::Breaker
            | Self::Budget
            | Self::Deadline
            | Self::Doubt
            | Self::Failure
            | Self::Finding
            | Self::Ghost
            | Self::GroupLoss
            | Self::Health
            | Self::Login
            | Self::NeedsHuman
            | Self::Scope
            | Self::Stall
            | Self::Supervisor
            | Self::Trigger
            | Self::Verification => Severity::Critical,
        }
    }
}
