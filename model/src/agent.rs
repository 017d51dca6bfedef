//! The agents inside a run: who they are and what state they are in.

use serde::{Deserialize, Serialize};
use std::fmt;
use strum::{Display, EnumString, VariantNames};

/// Names one agent within one run, such as `codex` or `claude-2`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AgentId(pub String);

impl AgentId {
    /// The name of an agent that is known only by its calls through the gateway.
    pub const BEHIND_GATEWAY: &str = "gateway";

    /// The agent as the subject of a sentence.
    pub fn in_words(&self) -> &str {
        if self.0 == Self::BEHIND_GATEWAY { "the agent" } else { &self.0 }
    }
}

impl fmt::Display for AgentId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// The one list of the agent CLIs that have an adapter: each [`AgentKind`], with its module in the probes' `agents/`.
///
/// It hands the list to the macro that it is given.
#[macro_export]
macro_rules! agent_clis {
    ($define:ident) => {
        $define! {
            Claude: claude,
            Codex: codex,
            OpenCode: opencode,
            Gemini: gemini,
            Copilot: copilot,
            Pi: pi,
        }
    };
}

macro_rules! define_kinds {
    ($($kind:ident: $module:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Display, EnumString, VariantNames, Serialize, Deserialize)]
        #[serde(rename_all = "lowercase")]
        #[strum(serialize_all = "lowercase")]
        pub enum AgentKind {
            $($kind,)*
            /// An agent with no adapter, which is read through the Agent Client Protocol.
            Acp,
            /// Any program that appends to `LOOPWARDEN_STEPS`.
            #[default]
            Custom,
        }
    };
}

agent_clis!(define_kinds);

/// In order of need for attention: a run shows the first that any of its agents is in.
#[derive(
    Clone, Copy, Debug, Default, Display, VariantNames, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Queued,
    Parked,
    Paused,
    NeedsHuman,
    Stalled,
    Throttled,
    Verifying,
    Working,
    WaitingOnTool,
    WaitingOnModel,
    Idle,
    #[default]
    Unknown,
    Ended,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    pub reason: String,
}

impl Status {
    pub fn new(state: State, reason: impl Into<String>) -> Self {
        Self { state, reason: reason.into() }
    }
}
