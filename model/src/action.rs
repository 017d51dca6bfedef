//! What the engine decides.

use crate::{AgentId, Cause, CheckStatus, ProcessId, Status};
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
    /// Its cause has passed.
    ResolveIncident {
        id: String,
    },
    /// The same trouble has gone to another tier, or has come back in another form.
    MoveIncident {
        id: String,
        tier: u8,
        kind: IncidentKind,
        summary: String,
    },
    /// Wait this long, counted from a time on the wall clock if there is one, and then for the fleet's leave.
    #[serde(rename = "await_turn")]
    AwaitAdmission {
        from: Option<Timestamp>,
        #[serde(rename = "wait_ms", with = "crate::millis")]
        wait: Duration,
    },
    /// Start the agent again, with this message. Going on after a usage limit is no retry.
    StartAttempt {
        message: String,
        is_retry: bool,
    },
    /// Type this at the agent's idle prompt. With no text, submit what is typed there.
    Send {
        agent: Option<AgentId>,
        text: String,
    },
    Verify,
    AskMediator {
        incident: String,
    },
    Freeze {
        reason: String,
    },
    Thaw,
    /// Read everything afresh, because a patience is running out.
    Look,
    StopRun {
        cause: Cause,
    },
    /// End one process with its descendants, and leave the rest of the run alone.
    StopProcess {
        process: ProcessId,
        cause: Cause,
    },
    /// The same, unless the sweep would spare it.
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
    /// Why it stops something, if it does.
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::StopRun { cause } | Self::StopProcess { cause, .. } | Self::StopTool { cause, .. } => Some(cause),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incident {
    pub id: String,
    pub kind: IncidentKind,
    /// Who has it: 1 is the agent, 2 a mediator, 3 a person.
    pub tier: u8,
    pub summary: String,
    #[serde(default)]
    pub resolved: bool,
    /// Incidents of different runs that have this in common are one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub common_cause: Option<String>,
}

#[derive(Clone, Copy, Debug, Display, EnumString, VariantNames, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum IncidentKind {
    Stall,
    /// It would be a stall, if the screen could be seen.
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
    /// A budget that nothing counts toward.
    Unmetered,
    /// A task's or a command's.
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
    /// What hosts share cannot be reached.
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
        matches!(self, Self::Approval | Self::Scope)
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
            _ => Severity::Critical,
        }
    }
}
