//! The messages between a run and the fleet engine.

use crate::{AgentKind, Cause, ProviderError, Quota, RunId, Spend};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The groups that a run belongs to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Member {
    pub run: RunId,
    pub launched_at: Timestamp,
    /// The run is part of admitted work, so it never waits and counts toward no concurrency limit.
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
    /// Concurrency limits from SLOs whose error budget is spent.
    pub slowdowns: Vec<Slowdown>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slowdown {
    pub slo: String,
    pub agent: Option<AgentKind>,
    pub label: Option<String>,
    pub runs: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunMessage {
    /// The run asks to start its agent, or to let a waiting agent go on.
    #[serde(rename = "wants_turn")]
    WantsAdmission,
    /// The agent took a step or got an answer, which proves that the command can start.
    Progressed,
    /// The run has turned out to use this account.
    UsesAccount(String),
    /// How a call ended, as an adapter saw it. `None` is a success.
    #[serde(rename = "provider_said")]
    ProviderAnswered(Option<(ProviderError, String)>),
    /// An error that the previous daemon may not have received or stored.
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
    /// Also sent for a call that gave up waiting.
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
    /// The call may go once `held` is `None`.
    Call {
        call: u64,
        held: Option<String>,
    },
    Budget {
        summary: String,
        is_spent: bool,
    },
}
