//! Plays one past conversation to an engine that only watches, and notes its loops, its waits and the engine's actions.

use jiff::Timestamp;
use loopwarden_model::{
    Action, Activity, AgentId, AgentKind, Context, Entry, IncidentKind, Mode, Observation, ProcessId, ProviderError,
    ProviderErrorKind, Record, RunId, RunReport, Step, Usage,
};
use loopwarden_policies::{Engine, Policy};
use loopwarden_probes::agents::past::Conversation;
use serde::Serialize;
use std::time::Duration;

/// The tools with which the CLIs ask a person.
const QUESTION_TOOLS: [&str; 6] =
    ["AskUserQuestion", "ExitPlanMode", "request_user_input", "question", "ask_user", "exit_plan_mode"];
/// These take no time of their own, so a slow one waited at a permission dialog.
const INSTANT_TOOLS: [&str; 9] =
    ["Edit", "MultiEdit", "Write", "Read", "apply_patch", "edit", "write", "write_file", "replace"];
const SHORTEST_DIALOG: Duration = Duration::from_secs(10);
/// How many loops, and how many actions, are listed for one conversation.
const MOST_LISTED: usize = 100;

#[derive(Default, Serialize)]
pub struct ConversationReport {
    pub id: String,
    pub agent: AgentKind,
    pub path: String,
    pub directory: Option<String>,
    /// The start of the first prompt, redacted.
    pub prompt: Option<String>,
    pub started_at: Timestamp,
    pub ended_at: Timestamp,
    pub prompts: u64,
    pub steps: u64,
    pub model_calls: u64,
    pub unmetered_calls: u64,
    /// It started sub-agents, whose transcripts are missing.
    pub lacks_sub_agents: bool,
    pub usage: Usage,
    pub context: Context,
    pub dialog_seconds: u64,
    pub usage_limit_seconds: u64,
    pub loops: Vec<Loop>,
    pub actions: Vec<PolicyAction>,
}

#[derive(Serialize)]
pub struct Loop {
    /// When the loop would have been flagged.
    pub at: Timestamp,
    pub summary: String,
    /// From the last evidence before the loop to its end.
    pub usage: Usage,
}

#[derive(Serialize)]
pub struct PolicyAction {
    pub at: Timestamp,
    /// `open_incident`, `stop_run` or `park`.
    pub action: &'static str,
    pub summary: String,
}

pub struct Replay {
    pub report: ConversationReport,
    engine: Engine,
    /// Counts what `show` would have shown of a live run.
    run: RunReport,
    name: AgentId,
    /// The incident of the newest loop, while that loop lasts.
    open_loop: Option<String>,
    /// How long the newest step waited for its result, unless that is counted as a dialog already.
    step_wait: Duration,
    last_step_at: Timestamp,
    at_limit: Option<(Timestamp, ProviderError)>,
}

fn between(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).try_into().unwrap_or_default()
}

impl Replay {
    pub fn new(conversation: &Conversation, started_at: Timestamp, policy: &Policy) -> Self {
        let (main, kind) = (conversation.main(), conversation.kind());
        let report = ConversationReport {
            id: main.conversation.clone(),
            agent: kind,
            path: main.file.display().to_string(),
            directory: main.directory.as_ref().map(|directory| directory.display().to_string()),
            started_at,
            ended_at: started_at,
            ..ConversationReport::default()
        };
        let name = AgentId(kind.to_string());
        let mut replay = Self {
            report,
            engine: Engine::new(RunId::default(), policy.clone(), Mode::WatchOnly),
            run: RunReport::default(),
            name: name.clone(),
            open_loop: None,
            step_wait: Duration::ZERO,
            last_step_at: started_at,
            at_limit: None,
        };
        let process = ProcessId { pid: 0, start: 0 };
        replay.take(started_at, &Observation::AttemptStarted { process, guard: 0, keeper: 0 });
        let (process, is_command, is_detached, is_interactive) = (Some(process), true, false, false);
        replay.take(
            started_at,
            &Observation::AgentFound { agent: name, kind, process, is_command, is_detached, is_interactive },
        );
        replay
    }

    pub fn take(&mut self, at: Timestamp, observation: &Observation) {
        let previous = std::mem::replace(&mut self.report.ended_at, at);
        self.count_waits(at, observation);
        if let Observation::TurnContinued { .. } = observation {
            // A live run would have seen the agent idle until now, and forgives what follows a long rest.
            for (at, activity) in [(previous, Activity::Idle), (at, Activity::Unknown)] {
                let agent = Some(self.name.clone());
                self.decide(at, &Observation::ActivityChanged { agent, activity, is_unseen: false });
            }
        } else if let Observation::PromptReceived { .. } = observation {
            self.run.usage_since_evidence = None;
        } else if let Observation::TokensUsed { call, .. } = observation
            && let Some(current) = self.report.loops.last_mut().filter(|_| self.open_loop.is_some())
        {
            current.usage += call;
        }
        self.run.absorb(Record { seq: 0, at, elapsed: Duration::ZERO, entry: Entry::Observed(observation.clone()) });
        self.decide(at, observation);
    }

    fn decide(&mut self, at: Timestamp, observation: &Observation) {
        for action in self.engine.observe(between(self.report.started_at, at), observation) {
            if action == Action::Look {
                self.decide(at, &Observation::LookTaken);
            } else if let Action::ResolveIncident { id } = action {
                self.open_loop.take_if(|open| *open == id);
            } else if let Action::Withhold { withheld } = action {
                if let Some(cause) = withheld.cause() {
                    self.note_action(at, "stop_run", cause.summary.clone());
                }
            } else if let Action::OpenIncident(incident) = action {
                if incident.kind == IncidentKind::Stall && self.report.loops.len() < MOST_LISTED {
                    let usage = self.run.usage_since_evidence.clone().unwrap_or_default();
                    self.report.loops.push(Loop { at, summary: incident.summary.clone(), usage });
                    self.open_loop = Some(incident.id);
                }
                // Before its first call a conversation may sit for any length of time.
                if incident.kind != IncidentKind::Unmetered || self.run.model_calls > 0 {
                    self.note_action(at, "open_incident", incident.summary);
                }
            }
        }
    }

    fn note_action(&mut self, at: Timestamp, action: &'static str, summary: String) {
        if self.report.actions.len() < MOST_LISTED {
            self.report.actions.push(PolicyAction { at, action, summary });
        }
    }

    fn count_waits(&mut self, at: Timestamp, observation: &Observation) {
        if let Observation::StepTaken { step: Step { tool, duration, .. }, .. } = observation {
            // Calls that were made together wait for each other, and that time is not a dialog's.
            self.step_wait = between(std::mem::replace(&mut self.last_step_at, at), at).min(*duration);
            let is_slow = INSTANT_TOOLS.contains(&tool.as_str()) && self.step_wait >= SHORTEST_DIALOG;
            if is_slow || QUESTION_TOOLS.contains(&tool.as_str()) {
                self.report.dialog_seconds += std::mem::take(&mut self.step_wait).as_secs();
            }
        } else if let Observation::ToolDenied { .. } = observation {
            self.report.dialog_seconds += std::mem::take(&mut self.step_wait).as_secs();
        } else if let Observation::ApiFailed { error, trouble: Some(limit), .. } = observation
            && limit.kind == ProviderErrorKind::QuotaSpent
            && self.at_limit.is_none()
        {
            self.at_limit = Some((at, *limit));
            if self.engine.policy().quota.park {
                self.note_action(at, "park", error.clone());
            }
        } else if let Observation::TokensUsed { .. } = observation
            && let Some((since, limit)) = self.at_limit.take()
        {
            self.report.usage_limit_seconds += between(since, limit.until.map_or(at, |reset| reset.min(at))).as_secs();
        }
    }

    pub fn finish(mut self) -> ConversationReport {
        // A conversation that was given up at its limit would have had to wait for the reset.
        if let Some((since, ProviderError { until: Some(reset), .. })) = self.at_limit {
            self.report.usage_limit_seconds += between(since, reset.min(Timestamp::now())).as_secs();
        }
        let agent = self.run.agents.pop().unwrap_or_default();
        ConversationReport {
            prompt: self.run.prompt,
            prompts: agent.prompts,
            steps: agent.steps,
            model_calls: self.run.model_calls,
            unmetered_calls: self.run.unmetered_calls,
            usage: self.run.usage.unwrap_or_default(),
            context: agent.context,
            ..self.report
        }
    }
}
