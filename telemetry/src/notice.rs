//! The moments of a run that are worth a line in a log or an event in a stream.

use loopwarden_model::{Action, Entry, Observation, Record, RunReport};
use serde_json::{Value, json};

pub struct Notice {
    pub event: &'static str,
    pub is_trouble: bool,
    /// An object of plain values, none of which an agent wrote.
    pub facts: Value,
    /// It may quote a command, a prompt or a tool's output.
    pub summary: Option<String>,
}

impl Notice {
    fn of(record: &Record) -> Option<Self> {
        let (event, is_trouble, facts, summary) = match &record.entry {
            Entry::Opened(opening) => {
                ("run_started", false, json!({ "agent": opening.agent }), Some(opening.command.join(" ")))
            }
            Entry::Observed(Observation::AttemptStarted { .. }) => ("attempt_started", false, json!({}), None),
            Entry::Observed(Observation::ApiFailed { error, .. }) => {
                ("model_call_failed", true, json!({}), Some(error.clone()))
            }
            Entry::Observed(Observation::CheckpointSaved(saved)) => {
                ("checkpoint_saved", false, json!({ "commit": saved.commit, "files": saved.files }), None)
            }
            Entry::Observed(Observation::ProcessSwept(receipt)) => {
                let facts = json!({ "pid": receipt.pid, "signal": receipt.signal });
                ("process_swept", false, facts, Some(receipt.command.clone()))
            }
            Entry::Decided(Action::SetStatus { agent: None, status }) => {
                ("state_changed", false, json!({ "state": status.state }), Some(status.reason.clone()))
            }
            Entry::Decided(Action::OpenIncident(incident)) => {
                let facts = json!({ "incident": incident.id, "kind": incident.kind, "tier": incident.tier });
                ("incident_opened", true, facts, Some(incident.summary.clone()))
            }
            Entry::Decided(Action::MoveIncident { id, tier, kind, summary, .. }) => {
                ("incident_moved", true, json!({ "incident": id, "kind": kind, "tier": tier }), Some(summary.clone()))
            }
            Entry::Observed(Observation::Answered { incident, .. }) => {
                ("incident_answered", false, json!({ "incident": incident }), None)
            }
            Entry::Observed(Observation::FailureReported { .. }) => ("failure_reported", true, json!({}), None),
            Entry::Observed(Observation::Verified { results }) => {
                let passed = results.iter().all(|result| result.passed);
                (
                    "verification_ended",
                    !passed,
                    json!({ "passed": passed }),
                    results.last().map(|last| last.command.clone()),
                )
            }
            Entry::Decided(Action::ResolveIncident { id }) => {
                ("incident_resolved", false, json!({ "incident": id }), None)
            }
            Entry::Closed(verdict) => {
                let facts = json!({ "outcome": verdict.outcome, "cause": verdict.cause.kind });
                ("run_ended", !verdict.outcome.is_success(), facts, Some(verdict.cause.summary.clone()))
            }
            Entry::Observed(_) | Entry::Decided(_) => return None,
        };
        Some(Self { event, is_trouble, facts, summary })
    }

    /// The same, less a change of state that only words the old one anew.
    pub fn if_news(before: &RunReport, record: &Record) -> Option<Self> {
        Self::of(record).filter(|notice| notice.facts.get("state") != Some(&json!(before.status.state)))
    }
}
