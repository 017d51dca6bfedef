//! Reasons not to believe that a run which ended well did its task, and the readings that they rest on.

use crate::{CauseKind, Outcome, RunReport, StoredPath};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    pub kind: DoubtKind,
    pub summary: String,
}

#[derive(Clone, Copy, Debug, Display, VariantNames, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DoubtKind {
    Question,
    ToolsDenied,
    Unfinished,
    TestsWeakened,
    NoTestsRan,
    NotVerified,
}

impl Doubt {
    /// All the summaries, as one line.
    pub fn summarize(doubts: &[Self]) -> String {
        doubts.iter().map(|doubt| doubt.summary.as_str()).collect::<Vec<_>>().join("; ")
    }
}

/// One change that makes the tests prove less than they did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Weakening {
    pub kind: WeakeningKind,
    pub path: StoredPath,
    /// `None` if the change concerns the whole file.
    pub test: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WeakeningKind {
    Deleted,
    Emptied,
    Skipped,
    /// Assertions were removed, loosened or kept from failing.
    Stripped,
    /// The file is a verification's script, or holds a test runner's settings.
    Reconfigured,
}

/// What a test runner says of its own run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TestCounts {
    /// Skipped tests did not run.
    pub ran: u64,
    pub failed: u64,
    /// Equal for runs in which tests of the same names failed.
    pub failures_digest: u64,
}

impl RunReport {
    /// Whether the run has a doubt, and no person has approved or rejected it.
    pub fn is_in_doubt(&self) -> bool {
        !self.doubts.is_empty() && self.review.is_none()
    }

    /// Whether only its doubts keep an ended run from being delivered.
    pub fn waits_on_doubts(&self) -> bool {
        let was_handed_over = self.cause.as_ref().is_some_and(|cause| cause.kind == CauseKind::Doubt);
        self.is_in_doubt() && !self.failed_outside && (was_handed_over || self.outcome.is_some_and(Outcome::is_success))
    }
}
