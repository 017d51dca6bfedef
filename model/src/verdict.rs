//! How a run ended, and why.

use crate::Ending;
use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Outcome,
    pub cause: Cause,
    /// How `run` and `wait` end.
    pub exit: Ending,
}

#[derive(Clone, Copy, Debug, Display, VariantNames, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Verified,
    /// The agent claimed success, and nothing verified it.
    Done,
    Failed,
    Stopped,
    HandedOver,
    Lost,
}

impl Outcome {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Done | Self::Verified)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: CauseKind,
    pub summary: String,
}

impl Cause {
    pub fn new(kind: CauseKind, summary: impl Into<String>) -> Self {
        Self { kind, summary: summary.into() }
    }
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum CauseKind {
    Exited,
    Crashed,
    Signalled,
    Stall,
    Deadline,
    Health,
    Limit,
    /// By `loopwarden stop`.
    Requested,
    StartFailed,
    /// An objective has spent its error budget, and policy freezes launches.
    Frozen,
    /// The run was not admitted within `admission.max_wait`.
    NotAdmitted,
    Budget,
    Verification,
    Scope,
    /// A draft that waits for a person.
    Approval,
    /// The run ended well, and its doubts wait for a person.
    Doubt,
    Rejected,
    /// The process was only watched, so its exit status is not known.
    Unobserved,
    Lost,
}
