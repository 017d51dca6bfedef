//! The moments of a run that are worth a line in a log or an event in a stream.

use loopwarden_model::{Action, Entry, Observation, Record, RunReport};
use serde_json::{Value, json};

/// These names are public interface.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    RunStarted,
    AttemptStarted,
    StateChanged,
    ModelCallFailed,
    CheckpointSaved,
    ProcessSwept,
    VerificationEnded,
    FailureReported,
    IncidentOpened,
    IncidentMoved,
    IncidentAnswered,
    IncidentAcknowledged,
    IncidentResolved,
    RunEnded,
}

pub struct Notice {
    pub event: Event,
    pub is_trouble: bool,
    /// An object of plain values, none of which an agent wrote.
    pub facts: Value,
    /// It may quote a command, a prompt or a tool's output.
    pub summary: Option<String>,
}

impl Notice {
    /// `before` is the run's report up to this record. A status that only rewords the current state is not news.
    pub fn if_news(before: &RunReport, record: &Record) -> Option<Self> {
        let (event, is_trouble, facts, summary) = match &record.entry {
            Entry::Opened(opening) => {
                (Event::RunStarted, false, json!({ "agent": opening.agent }), Some(opening.command.join(" ")))
            }
            Entry::Observed(Observation::AttemptStarted { .. }) => (Event::AttemptStarted, false, json!({}), None),
            Entry::Observed(Observation::ApiFailed { error, .. }) => {
                (Event::ModelCallFailed, true, json!({}), Some(error.clone()))
            }
            Entry::Observed(Observation::CheckpointSaved(saved)) => {
                (Event::CheckpointSaved, false, json!({ "commit": saved.commit, "files": saved.files }), None)
            }
            Entry::Observed(Observation::ProcessSwept(receipt)) => {
                let facts = json!({ "pid": receipt.pid, "signal": receipt.signal });
                (Event::ProcessSwept, false, facts, Some(receipt.command.clone()))
            }
            Entry::Decided(Action::SetStatus { agent: None, status }) if status.state != before.status.state => {
                (Event::StateChanged, false, json!({ "state": status.state }), Some(status.reason.clone()))
            }
            Entry::Decided(Action::OpenIncident(incident)) => {
                let facts = json!({ "incident": incident.id, "kind": incident.kind, "tier": incident.tier });
                (Event::IncidentOpened, true, facts, Some(incident.summary.clone()))
            }
            Entry::Decided(Action::MoveIncident { id, tier, kind, summary, .. }) => {
                let facts = json!({ "incident": id, "kind": kind, "tier": tier });
                (Event::IncidentMoved, true, facts, Some(summary.clone()))
            }
            Entry::Observed(Observation::Answered { incident, .. }) => {
                (Event::IncidentAnswered, false, json!({ "incident": incident }), None)
            }
            Entry::Observed(Observation::FailureReported { .. }) => (Event::FailureReported, true, json!({}), None),
            Entry::Observed(Observation::Verified { results }) => {
                let passed = results.iter().all(|result| result.passed);
                let command = results.last().map(|last| last.command.clone());
                (Event::VerificationEnded, !passed, json!({ "passed": passed }), command)
            }
            Entry::Decided(Action::ResolveIncident { id }) => {
                (Event::IncidentResolved, false, json!({ "incident": id }), None)
            }
            Entry::Closed(verdict) => {
                let mut facts = json!({ "outcome": verdict.outcome, "cause": verdict.cause.kind });
                if before.is_in_doubt() {
                    facts["doubts"] = before.doubts.iter().map(|doubt| doubt.kind.to_string()).collect();
                }
                (
                    Event::RunEnded,
                    !verdict.outcome.is_success() || before.is_in_doubt(),
                    facts,
                    Some(verdict.cause.summary.clone()),
                )
            }
            Entry::Observed(_) | Entry::Decided(_) => return None,
        };
        Some(Self { event, is_trouble, facts, summary })
    }
}
