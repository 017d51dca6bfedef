//! Why an agent failed, or cannot do its work, and how to fix it.

use crate::{CauseKind, IncidentKind};
use serde::{Deserialize, Serialize};
use strum::Display;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub summary: String,
    /// The culprit, which may be a folder above the path that was asked for.
    pub path: Option<String>,
    pub basis: Basis,
    pub fix: Option<String>,
    pub confidence: Confidence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    PermissionDenied,
    ReadOnlyMount,
    NoexecMount,
    Sandbox,
    OutOfMemory,
    NoBlocks,
    NoInodes,
    NoDescriptors,
    NoInotify,
    NoTerminals,
    PortHeld,
    StaleLock,
    MissingInterpreter,
    MissingLibrary,
    FatalSignal,
    LoginExpired,
    /// An agent CLI's login or settings file ends in the middle of its JSON.
    TruncatedFile,
    /// Something differs from the task's last good run.
    Changed,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Basis {
    Inferred,
    Observed,
}

/// How likely a finding is to be the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Confidence {
    /// Healthy programs do this too, so it is mentioned only when the run fails.
    Low,
    Medium,
    /// The agent is of no use while this holds, even if it lives.
    High,
}

const MOST_KEPT: usize = 20;

impl Finding {
    /// The first finding of a ranked list, unless its confidence is low.
    pub fn likeliest(ranked: &[Self]) -> Option<&Self> {
        ranked.first().filter(|finding| finding.confidence > Confidence::Low)
    }

    /// The likeliest finding, if it can explain an incident of this kind.
    pub fn behind_incident(ranked: &[Self], kind: IncidentKind) -> Option<&Self> {
        use IncidentKind::{Deadline, Failure, Finding, Health, Login, NeedsHuman, Silence, Stall};
        let is_lack_of_work = matches!(kind, Deadline | Finding | Health | Login | NeedsHuman | Silence | Stall);
        Self::likeliest(ranked).filter(|best| kind == Failure || is_lack_of_work && best.confidence == Confidence::High)
    }

    /// The likeliest finding, if it can explain an end of this kind. An agent that we stopped had survived the others.
    pub fn behind_end(ranked: &[Self], kind: CauseKind) -> Option<&Self> {
        use CauseKind::{Crashed, Deadline, Exited, Health, Signalled, Stall, StartFailed};
        Self::likeliest(ranked).filter(|best| {
            matches!(kind, Exited | Crashed | StartFailed)
                || matches!(kind, Deadline | Health | Signalled | Stall) && best.confidence == Confidence::High
        })
    }

    /// Lowers the confidence of the finding about this culprit in a list that is best first.
    pub fn rule_out_among(&self, findings: &mut Vec<Self>) {
        let listed = findings.extract_if(.., |other| (other.kind, &other.path) == (self.kind, &self.path)).next();
        if let Some(listed) = listed {
            listed.with(Confidence::Low).rank_among(findings);
        }
    }

    pub fn new(kind: FindingKind, basis: Basis, summary: impl Into<String>) -> Self {
        Self { kind, summary: summary.into(), path: None, basis, fix: None, confidence: Confidence::Medium }
    }

    #[must_use]
    pub fn at(self, path: &std::path::Path) -> Self {
        Self { path: Some(path.display().to_string()), ..self }
    }

    #[must_use]
    pub fn fixed_by(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    #[must_use]
    pub fn with(self, confidence: Confidence) -> Self {
        Self { confidence, ..self }
    }

    /// Inserts the finding into a list that is best first. Of two equals the later wins, being nearer to the failure.
    /// Returns false if the list had this culprit already.
    pub fn rank_among(self, findings: &mut Vec<Self>) -> bool {
        let rank = |finding: &Self| (finding.confidence, finding.basis);
        let is_same = |other: &Self| {
            other.kind == self.kind
                && other.path == self.path
                && (self.kind != FindingKind::Changed || other.summary == self.summary)
        };
        let earlier = findings.extract_if(.., |other| is_same(other)).next();
        let is_new = earlier.is_none();
        let best = earlier.filter(|earlier| rank(earlier) >= rank(&self)).unwrap_or(self);
        findings.insert(findings.partition_point(|other| rank(other) > rank(&best)), best);
        findings.truncate(MOST_KEPT);
        is_new
    }

    /// One line, for a terminal.
    pub fn with_fix(&self) -> String {
        self.fix.as_ref().map_or_else(|| self.summary.clone(), |fix| format!("{}. Fix: {fix}", self.summary))
    }
}
