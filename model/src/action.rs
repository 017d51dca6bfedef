//! What the engine decides.

use crate::{AgentId, Cause, CheckStatus, ProcessId, Status};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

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
}

#[derive(Clone, Copy, Debug, Display, VariantNames, PartialEq, Eq, Serialize, Deserialize)]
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
}
