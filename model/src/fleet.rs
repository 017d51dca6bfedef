//! What a run and the fleet engine say to each other.

use crate::{AgentKind, Cause, ProviderError, Quota, RunId, Spend};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The groups that a run belongs to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Member {
    pub run: RunId,
    pub launched_at: Timestamp,
    /// It is part of work that has been let in, so it never waits and takes no place.
    pub is_child: bool,
    pub task: String,
    /// The user named the task, so it has one live run at most.
    #[serde(default)]
    pub is_named: bool,
    pub agent: AgentKind,
    /// The program; for a shell or an interpreter, with a digest of its command line.
    pub command: String,
    pub account: String,
    pub label: String,
    /// What spent error budgets allow.
    pub slowdowns: Vec<Slowdown>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slowdown {
    pub slo: String,
    pub agent: Option<AgentKind>,
    pub label: Option<String>,
    pub runs: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunMessage {
    /// It would start its agent, or have it go on.
    #[serde(rename = "wants_turn")]
    WantsAdmission,
    /// Its agent took a step or got an answer, so the command can start.
    Progressed,
    /// What an adapter saw of a call: `None` is an answer.
    #[serde(rename = "provider_said")]
    ProviderAnswered(Option<(ProviderError, String)>),
    /// What the daemon before this one may not have heard or stored.
    #[serde(rename = "trouble_recalled")]
    ProviderErrorRecalled {
        account: String,
        said: (ProviderError, String),
    },
    QuotaRead(Quota),
    Finished(RunResult),
    WantsCall {
        call: u64,
        account: String,
        estimate: Spend,
    },
    CallAnswered {
        call: u64,
        trouble: Option<(ProviderError, String)>,
    },
    /// Also for a call that gave up waiting.
    CallEnded {
        call: u64,
        used: Spend,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunResult {
    Succeeded,
    Failed { why: String, at_start: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Directive {
    Go,
    Wait(String),
    Refuse(Cause),
    /// With no reason to hold it, it may go.
    Call {
        call: u64,
        held: Option<String>,
    },
    Budget {
        summary: String,
        is_spent: bool,
    },
}
