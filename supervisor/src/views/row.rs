//! One run as a line in a list. Field names here are public interface.

use jiff::Timestamp;
use loopwarden_model::{AgentKind, CauseKind, Cost, Ending, Outcome, Review, RunId, RunReport, State};
use serde::Serialize;

#[derive(Serialize)]
pub struct Row {
    pub id: RunId,
    pub task: String,
    pub label: String,
    pub agent: AgentKind,
    pub state: State,
    /// The reason for the run's state or, where more useful, its last step or commit.
    #[serde(rename = "news")]
    pub detail: String,
    pub state_since: Timestamp,
    pub outcome: Option<Outcome>,
    /// Its state or outcome in a few words, with whatever a person or a check has made of it since.
    pub status: String,
    /// Whether it counts as a success or as an error, here and in SLOs. Some runs count as neither.
    pub delivered: bool,
    pub failed: bool,
    /// It has doubts that no person has judged.
    pub in_doubt: bool,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub steps: u64,
    pub cost: Option<Cost>,
    /// When each of its incidents opened. Only the overview has them.
    pub incidents_at: Vec<Timestamp>,
}

pub fn steps(run: &RunReport) -> u64 {
    run.agents.iter().map(|agent| agent.steps).sum()
}

pub fn has_failed(run: &RunReport) -> bool {
    run.delivery().is_some_and(|result| !result.has_succeeded)
}

/// Why the run is as it is. What happened after its end outdates the reason that it ended with.
pub fn reason(run: &RunReport) -> String {
    match (run.review.filter(|_| !run.is_live()), run.doubts.first()) {
        (Some(review), _) => format!("a person {review} the work"),
        (None, _) if run.failed_outside && !run.is_live() => "a check outside the run failed".to_owned(),
        (None, Some(doubt)) if run.is_in_doubt() => format!("in doubt: {}", doubt.summary),
        (None, _) => run.status.state_reason.clone(),
    }
}

fn status(run: &RunReport) -> String {
    let Some(outcome) = run.outcome else { return run.status.state.to_string().replace('_', " ") };
    let cause = run.cause.as_ref().map(|cause| cause.kind);
    let words = match run.review {
        Some(Review::Approved) => "approved",
        Some(Review::Rejected) => "rejected",
        None if run.failed_outside && outcome.is_success() => "failed later",
        None if run.waits_on_doubts() => "in doubt",
        None if cause == Some(CauseKind::Approval) => {
            if run.incidents.iter().all(|incident| incident.resolved) {
                "draft, answered"
            } else {
                "draft"
            }
        }
        None if outcome == Outcome::Stopped && run.exit == Some(Ending::REFUSED) => "refused",
        None if outcome == Outcome::Stopped && has_failed(run) => {
            if cause == Some(CauseKind::Signalled) {
                "terminated"
            } else {
                "stopped by policy"
            }
        }
        None => return outcome.to_string().replace('_', " "),
    };
    words.to_owned()
}

impl From<&RunReport> for Row {
    fn from(run: &RunReport) -> Self {
        let is_delivered = run.delivery().is_some_and(|result| result.has_succeeded);
        let last_commit = run.committed.last().map(|commit| &commit.subject).filter(|_| is_delivered);
        let last_step = run.agents.last().and_then(|agent| agent.last_step.as_ref());
        let news = last_commit.or(last_step.filter(|_| run.status.state == State::Working));
        Self {
            id: run.id.clone(),
            task: run.task.clone(),
            label: run.label.clone(),
            agent: run.agent,
            state: run.status.state,
            detail: news.cloned().unwrap_or_else(|| reason(run)),
            state_since: run.status.state_since,
            outcome: run.outcome,
            status: status(run),
            delivered: is_delivered,
            failed: has_failed(run),
            in_doubt: run.is_in_doubt(),
            started_at: run.started_at,
            ended_at: run.ended_at,
            steps: steps(run),
            cost: run.usage.as_ref().and_then(|usage| usage.cost.clone()),
            incidents_at: Vec::new(),
        }
    }
}
