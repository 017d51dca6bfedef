//! The one message that every tier gets. Its fields are public interface, and the doc comments become its JSON Schema.

use crate::store::ledger::incidents::IncidentReport;
use jiff::Timestamp;
use loopwarden_model::text::{counted, excerpt, printable, start_and_end};
use loopwarden_model::{AgentRequest, Incident, IncidentKind, RunReport, Severity};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const TRIED_SHOWN: usize = 3;
/// The bytes of a request that the text holds. A chat takes little more.
const REQUEST_SHOWN: (usize, usize) = (450, 350);

/// What loopwarden says of an incident, to an agent, a mediator or a person. Later versions may add fields.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[expect(clippy::struct_field_names, reason = "the report has `last_message` too")]
pub struct Message {
    /// 1, until a field changes its meaning.
    pub version: u32,
    /// The idempotency key: a message that is sent again has the same id.
    pub id: String,
    /// `retry` (tier 1), `mediate` (tier 2), `opened`, `reminder`, `resolved` or `test`.
    pub event: String,
    pub host: String,
    pub incident: About,
    /// Null for an incident of the whole fleet.
    pub run: Option<Brief>,
    /// What has been done about the incident, oldest first.
    pub tried: Vec<String>,
    /// The likeliest cause, and how to fix it.
    pub finding: Option<String>,
    /// The output of the verification that failed, if content may be sent.
    pub evidence: Option<String>,
    /// The agent's last words, if content may be sent.
    #[serde(default)]
    pub last_message: Option<String>,
    /// The dialog or held call that waits for an answer, if content may be sent.
    /// Its fields are `id`, `tool`, `detail`, `question`, `choices` and `is_question`.
    #[serde(default)]
    #[schemars(with = "Option<serde_json::Map<String, serde_json::Value>>")]
    pub request: Option<AgentRequest>,
    pub choices: Vec<Choice>,
    /// The incident on the page, if `serve.url` is set.
    #[serde(default)]
    pub link: Option<String>,
    /// For a mediator: the other live runs.
    pub others: Vec<Brief>,
    /// All this as a few plain lines; at tier 1, what the agent is told.
    pub text: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct About {
    pub id: String,
    #[schemars(with = "String")]
    pub kind: IncidentKind,
    /// 1 is the agent, 2 a mediator, 3 a person.
    pub tier: u8,
    /// `warning` or `critical`.
    #[schemars(with = "String")]
    pub severity: Severity,
    pub summary: String,
    #[schemars(with = "String")]
    pub at: Timestamp,
    /// How many runs the same cause has affected so far.
    pub runs: u32,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Brief {
    pub id: String,
    pub task: String,
    pub label: String,
    pub agent: String,
    pub directory: String,
    pub state: String,
    pub outcome: Option<String>,
    pub attempts: u32,
    /// The git ref that holds the run's uncommitted work.
    pub checkpoint: Option<String>,
    /// For a live run in tmux, the command that shows its pane.
    #[serde(default)]
    pub attach: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Choice {
    /// `ack`, `reply`, `approve` or `reject`; for a mediator `retry`, `stop` or `escalate`.
    pub action: String,
    /// The command line for this choice, or the answer that a mediator gives for it.
    pub how: String,
}

impl From<&RunReport> for Brief {
    fn from(run: &RunReport) -> Self {
        Self {
            id: run.id.to_string(),
            task: run.task.clone(),
            label: run.label.clone(),
            agent: run.agent.to_string(),
            directory: run.directory.display().to_string(),
            state: run.status.state.to_string(),
            outcome: run.outcome.map(|outcome| outcome.to_string()),
            attempts: run.attempts,
            checkpoint: run.checkpoint.clone(),
            attach: run.pane.as_ref().filter(|_| run.is_live()).map(|pane| pane.attach.clone()),
        }
    }
}

/// What replaces the summary of a kind that may quote a screen, a command or its output.
fn summary_without_content(kind: IncidentKind, headline: Option<&str>) -> Option<&str> {
    use IncidentKind as Kind;
    match kind {
        Kind::Stall => Some("the agent has stalled: it brings nothing new"),
        Kind::Silence => Some("the agent may have stalled, or be waiting on a screen that cannot be seen"),
        Kind::NeedsHuman => headline.or(Some("the agent waits for a person at its terminal")),
        Kind::Limit => Some("one of its processes broke a limit"),
        // Runs that an older release started have no headlines.
        Kind::Health => headline.or(Some("a health check failed")),
        Kind::Scope => headline.or(Some("it changed a file or ran a command that policy does not allow")),
        Kind::Doubt => headline.or(Some("there is reason to doubt that the run did its task")),
        Kind::Failure => headline.or(Some("the agent failed, or was ended from outside")),
        Kind::Supervisor => headline.or(Some("a loopwarden process of this run was killed")),
        Kind::Approval
        | Kind::Breaker
        | Kind::Budget
        | Kind::BudgetWarning
        | Kind::Bypassed
        | Kind::Checkpoint
        | Kind::Cluster
        | Kind::Deadline
        | Kind::Duplicate
        | Kind::ErrorBudget
        | Kind::Finding
        | Kind::Ghost
        | Kind::GroupLoss
        | Kind::Login
        | Kind::Overloaded
        | Kind::Quota
        | Kind::Rollback
        | Kind::Throttled
        | Kind::Trigger
        | Kind::Unmetered
        | Kind::Verification => None,
    }
}

fn choices(about: &About, has_run: bool, request: Option<&AgentRequest>) -> Vec<Choice> {
    let choice = |action: &str, how: &str| Choice { action: action.to_owned(), how: how.to_owned() };
    let command = |action: &str, rest: &str| choice(action, &format!("loopwarden {action} {}{rest}", about.id));
    match about.tier {
        1 => Vec::new(),
        2 => vec![
            choice("retry", r#"{"decision":"retry","advice":"TEXT"}"#),
            choice("stop", r#"{"decision":"stop"}"#),
            choice("escalate", r#"{"decision":"escalate"}"#),
        ],
        _ => {
            let can_approve = about.kind.needs_approval() || request.is_some_and(|request| !request.is_question);
            let approve = can_approve.then(|| command("approve", ""));
            let reject = (can_approve || request.is_some()).then(|| command("reject", ""));
            let reply = has_run.then(|| command("reply", " TEXT"));
            [approve, reject, reply, Some(command("ack", ""))].into_iter().flatten().collect()
        }
    }
}

impl Message {
    fn new(mut incident: About, run: Option<&RunReport>, (event, number): (&str, usize), has_content: bool) -> Self {
        let own =
            run.and_then(|run| run.incidents.iter().find(|own| own.id == incident.id && own.kind == incident.kind));
        let headline = own.and_then(|own| own.headline.as_deref());
        let request = own.filter(|own| !own.resolved).and_then(|own| own.request.as_deref());
        if let Some(summary) = summary_without_content(incident.kind, headline).filter(|_| !has_content) {
            summary.clone_into(&mut incident.summary);
        }
        let failed = run.and_then(|run| run.verifications.iter().find(|check| !check.passed)).filter(|_| has_content);
        let tried = run.map(|run| if has_content { &run.tried } else { &run.tried_headlines });
        let finding = run.and_then(|run| run.finding_behind(incident.kind));
        let mut message = Self {
            version: VERSION,
            id: format!("{}-{event}-{number}", incident.id),
            event: event.to_owned(),
            host: loopwarden_probes::host::name(),
            choices: choices(&incident, run.is_some(), request),
            request: request.filter(|_| has_content).cloned(),
            incident,
            run: run.map(Brief::from),
            tried: tried.cloned().unwrap_or_default(),
            finding: finding.map(loopwarden_model::Finding::with_fix),
            evidence: failed.map(|check| check.output.redacted().to_owned()),
            last_message: run.and_then(|run| run.last_message.clone()).filter(|_| has_content),
            others: Vec::new(),
            link: None,
            text: String::new(),
        };
        message.text = [message.account(), message.offer()].concat();
        message
    }

    pub fn of_run(run: &RunReport, incident: &Incident, event: &str, has_content: bool) -> Self {
        let Incident { id, kind, tier, summary, .. } = incident.clone();
        let about = About { id, kind, tier, severity: kind.severity(), summary, at: Timestamp::now(), runs: 1 };
        Self::new(about, Some(run), (event, run.tried.len() + 1), has_content)
    }

    /// `event` comes with how many messages about this incident the notifier has had, this one included.
    pub fn of_incident(
        incident: &IncidentReport,
        run: Option<&RunReport>,
        event: (&str, usize),
        has_content: bool,
    ) -> Self {
        let IncidentReport { id, kind, tier, summary, opened_at: at, runs, .. } = incident.clone();
        // An incident about our own storage has no run, and quotes nothing.
        let has_content = has_content || kind == IncidentKind::Supervisor && incident.run.is_none();
        Self::new(About { id, kind, tier, severity: kind.severity(), summary, at, runs }, run, event, has_content)
    }

    pub fn test() -> Self {
        let id = format!("test-{:08x}", fastrand::u32(..));
        let summary = "this is a test, and needs no answer".to_owned();
        let kind = IncidentKind::NeedsHuman;
        let about = About { id, kind, tier: 3, severity: Severity::Warning, summary, at: Timestamp::now(), runs: 0 };
        let mut message = Self { choices: Vec::new(), ..Self::new(about, None, ("test", 1), true) };
        message.text = message.account();
        message
    }

    #[must_use]
    pub fn beside(self, live: &[RunReport]) -> Self {
        let is_other = |other: &&RunReport| self.run.as_ref().is_none_or(|own| own.id != other.id.as_str());
        Self { others: live.iter().filter(is_other).map(Brief::from).collect(), ..self }
    }

    #[must_use]
    pub fn linked_to(self, page: Option<&loopwarden_policies::PageUrl>) -> Self {
        let link = page.map(|page| page.with_fragment(&format!("/incidents/{}", self.incident.id)));
        let text = self.text + &link.as_ref().map(|link| format!("{link}\n")).unwrap_or_default();
        Self { link, text, ..self }
    }

    /// What happened, in lines that may hold anyone's text.
    pub fn account(&self) -> String {
        let incident = &self.incident;
        let line = |label: &str, text: &str, width| format!("{label}{}\n", printable(&excerpt(text, width)));
        let owner = self.run.as_ref().map_or("the fleet", |run| &run.task);
        let event = if self.event == "opened" { incident.severity.to_string() } else { self.event.clone() };
        let mut text = line("", &format!("[{event}] {} on {}: {}", excerpt(owner, 80), self.host, incident.kind), 200)
            + &line("", &incident.summary, 500);
        if let Some(request) = &self.request {
            let shown = loopwarden_probes::excerpts::both_ends(&request.lines().join("\n"), REQUEST_SHOWN);
            text.extend(shown.lines().map(|line| printable(line) + "\n"));
        }
        let shared = (incident.runs > 1).then(|| counted(incident.runs, "run"));
        text.extend(shared.map(|runs| format!("The same cause affects {runs}.\n")));
        text.extend(self.finding.iter().map(|finding| line("Finding: ", finding, 400)));
        let last_tried = &self.tried[self.tried.len().saturating_sub(TRIED_SHOWN)..];
        text.extend(last_tried.iter().map(|tried| line("Tried: ", tried, 120)));
        if let Some(output) = &self.evidence {
            text += &line("Output: ", &output[output.floor_char_boundary(output.len().saturating_sub(300))..], 300);
        }
        text.extend(self.last_message.iter().map(|words| line("Last message: ", &start_and_end(words, 300), 300)));
        let checkpoint = self.run.as_ref().and_then(|run| run.checkpoint.as_ref());
        text.extend(checkpoint.map(|reference| format!("Its work is saved in {reference}\n")));
        let attach = self.run.as_ref().and_then(|run| run.attach.as_ref());
        text.extend(attach.map(|command| line("Its tmux pane: ", command, 200)));
        text
    }

    /// What can be done, in lines that hold only our own words.
    pub fn offer(&self) -> String {
        self.choices.iter().flat_map(|choice| [&choice.how, "\n"]).collect()
    }
}
