//! A journal folded into what `show` and `ps` tell. Field names here are public interface.

use crate::{
    Action, AgentId, AgentKind, Answer, Baseline, Cause, CheckStatus, Ending, Entry, Evidence, Finding, Incident,
    IncidentKind, LeftOut, Mode, ModelCall, Observation, Opening, Outcome, Process, ProcessId, Quota, Receipt, Record,
    Repository, Resources, Review, Round, RoundSource, RunId, Signal, Spared, State, Status, StoredPath, Usage,
    Verdict, Verification,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Lists that grow with the length of a run keep this many of their newest entries. The journal has them all.
const KEPT: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunReport {
    pub id: RunId,
    pub task: String,
    pub label: String,
    /// What the command is, or else the first agent CLI found in it.
    pub agent: AgentKind,
    pub parent: Option<RunId>,
    pub is_job: bool,
    pub follows_failure: bool,
    pub command: Vec<String>,
    pub directory: StoredPath,
    pub policy: String,
    pub mode: Mode,
    pub detached: bool,
    pub direct_output: Option<String>,
    pub launcher: Option<Process>,
    pub pids: Option<Pids>,
    /// The process that waited for the host to have room.
    pub queued_as: Option<ProcessId>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub attempts: u32,
    /// Null between attempts.
    pub attempt_started_at: Option<Timestamp>,
    #[serde(flatten)]
    pub status: DatedStatus,
    pub outcome: Option<Outcome>,
    pub cause: Option<Cause>,
    pub exit: Option<Ending>,
    pub signals: Vec<SignalReport>,
    pub agents: Vec<AgentReport>,
    pub rounds: Vec<Round>,
    /// What HEAD was seen to move to.
    pub commits: Vec<String>,
    pub usage: Option<Usage>,
    pub model_calls: u64,
    /// Calls through the gateway that are in no usage.
    pub unmetered_calls: u64,
    pub cache_hit_rate: Option<f64>,
    /// Their calls are in the tokens and not in the cost.
    pub unpriced_models: Vec<String>,
    pub usage_since_evidence: Option<Usage>,
    /// The newest reading of each of the plan's windows.
    pub quotas: Vec<Quota>,
    pub incidents: Vec<Incident>,
    /// The newest round's, up to the first that failed.
    pub verifications: Vec<Verification>,
    /// What was done about its failures, oldest first.
    pub tried: Vec<String>,
    pub retries: u32,
    /// The incidents that a person has answered.
    pub answered: Vec<String>,
    pub review: Option<Review>,
    /// A check outside the run found its work wanting.
    pub failed_outside: bool,
    pub baseline: Option<Baseline>,
    /// What HEAD was at its end, if there is a baseline.
    pub head: Option<String>,
    /// Best first.
    pub findings: Vec<Finding>,
    pub checks: Vec<CheckStatus>,
    /// The newest reading.
    pub resources: Option<Resources>,
    pub peak_memory: Option<u64>,
    /// Why agents or tools inside the run were stopped alone.
    pub stopped: Vec<Cause>,
    pub withheld: Vec<Cause>,
    /// What could not be read, so that silence is not taken for health.
    pub blind_spots: Vec<String>,
    pub swept: Vec<Receipt>,
    pub spared: Vec<Spared>,
    pub repository: Option<Repository>,
    pub checkpoint: Option<String>,
    /// Oldest first.
    pub checkpoints: Vec<CheckpointReport>,
    /// Why there is no checkpoint, or why the newest attempt at one failed.
    pub checkpoint_problem: Option<String>,
    pub left_out: Vec<LeftOut>,
    pub left_out_total: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pids {
    pub guard: i32,
    pub keeper: i32,
    pub agent: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DatedStatus {
    pub state: State,
    pub state_reason: String,
    pub state_since: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SignalReport {
    pub at: Timestamp,
    pub signal: Signal,
    pub sender: Option<Process>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgentReport {
    pub name: AgentId,
    pub kind: AgentKind,
    pub pid: Option<i32>,
    pub is_detached: bool,
    /// It is the command that was wrapped.
    pub is_command: bool,
    pub version: Option<String>,
    pub conversation: Option<String>,
    #[serde(flatten)]
    pub status: DatedStatus,
    /// The start of the newest one.
    pub prompt: Option<String>,
    pub prompts: u64,
    pub steps: u64,
    pub failed_steps: u64,
    pub last_step: Option<String>,
    pub api_errors: u64,
    pub last_api_error: Option<String>,
    pub usage: Option<Usage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointReport {
    pub at: Timestamp,
    pub commit: String,
    pub files: usize,
    pub worktree: StoredPath,
}

impl DatedStatus {
    fn set(&mut self, status: Status, at: Timestamp) {
        if status.state != self.state {
            self.state_since = at;
        }
        (self.state, self.state_reason) = (status.state, status.reason);
    }
}

impl RunReport {
    pub fn absorb(&mut self, record: Record) {
        match record.entry {
            Entry::Opened(opening) => self.open(*opening, record.at),
            Entry::Observed(observation) => self.observe(observation, record.at),
            Entry::Decided(action) => self.decide(action, record.at),
            Entry::Closed(verdict) => self.close(verdict, record.at),
        }
    }

    pub fn is_live(&self) -> bool {
        self.outcome.is_none()
    }

    pub fn open(&mut self, opening: Opening, at: Timestamp) {
        *self = Self {
            id: opening.id,
            task: opening.task,
            label: opening.label,
            agent: opening.agent,
            is_job: opening.is_job,
            follows_failure: opening.follows_failure,
            parent: opening.parent,
            command: opening.command,
            directory: opening.directory,
            policy: opening.policy_name,
            mode: opening.mode,
            detached: opening.detached,
            direct_output: opening.direct_output,
            launcher: opening.launcher,
            started_at: at,
            status: DatedStatus { state_since: at, ..DatedStatus::default() },
            checkpoint_problem: opening.repository.is_none().then(|| "not in a git repository".to_owned()),
            repository: opening.repository,
            ..Self::default()
        };
    }

    fn observe(&mut self, observation: Observation, at: Timestamp) {
        let is_evidence = match &observation {
            Observation::StepTaken { step, .. } => step.novelty.new_result,
            Observation::EvidenceSeen { evidence, .. } => *evidence != Evidence::Output,
            Observation::NoteTaken { is_new, .. } => *is_new,
            _ => false,
        };
        self.unmetered_calls += u64::from(matches!(observation, Observation::CallUnmetered { .. }));
        if is_evidence && self.usage.is_some() {
            self.usage_since_evidence = Some(Usage::default());
        }
        match observation {
            Observation::AttemptStarted { process, guard, keeper } => {
                (self.attempts, self.attempt_started_at) = (self.attempts + 1, Some(at));
                self.pids = Some(Pids { guard, keeper, agent: process.pid });
            }
            Observation::WorktreeEntered(repository) => {
                (self.repository, self.checkpoint_problem) = (Some(repository), None);
            }
            Observation::RunQueued { process, .. } => self.queued_as = Some(process),
            Observation::FindingMade(finding) => drop(finding.rank_among(&mut self.findings)),
            Observation::ResourcesMeasured(resources) => {
                self.peak_memory = self.peak_memory.max(Some(resources.memory));
                self.resources = Some(resources);
            }
            Observation::SignalReceived { signal, sender } => {
                keep(&mut self.signals, SignalReport { at, signal, sender });
            }
            Observation::AgentFound { agent, kind, process, is_detached, is_command, .. } => {
                if self.agent == AgentKind::Custom {
                    self.agent = kind;
                }
                let status = DatedStatus { state_since: at, ..DatedStatus::default() };
                let pid = process.map(|process| process.pid);
                keep(
                    &mut self.agents,
                    AgentReport { name: agent, kind, pid, is_detached, is_command, status, ..AgentReport::default() },
                );
            }
            Observation::ConversationFound { agent, id, version } => {
                self.update(&agent, |agent| (agent.conversation, agent.version) = (Some(id), version));
            }
            Observation::StepTaken { agent, step } => self.update(&agent, |agent| {
                agent.steps += 1;
                agent.failed_steps += u64::from(step.failed);
                agent.last_step = Some(if step.input.is_empty() { step.tool } else { step.input });
            }),
            Observation::PromptReceived { agent, text } => {
                self.update(&agent, |agent| (agent.prompt, agent.prompts) = (Some(text), agent.prompts + 1))
            }
            Observation::ApiFailed { agent, error, .. } => {
                self.update(&agent, |agent| {
                    (agent.api_errors, agent.last_api_error) = (agent.api_errors + 1, Some(error));
                });
            }
            Observation::EvidenceSeen { commit: Some(commit), .. } => keep(&mut self.commits, commit),
            Observation::NoteTaken { note, .. } => {
                keep(&mut self.rounds, Round { attempt: self.attempts, at, source: RoundSource::Note, note });
            }
            Observation::TokensUsed { agent, call } => self.spend(&agent, &call),
            Observation::QuotaRead(quota) => {
                self.quotas.retain(|earlier| earlier.window != quota.window);
                self.quotas.push(quota);
            }
            Observation::AttemptEnded { .. } => self.attempt_started_at = None,
            Observation::ReadingMissed { reason, .. } | Observation::CallUnmetered { reason } => {
                if !self.blind_spots.contains(&reason) {
                    keep(&mut self.blind_spots, reason);
                }
            }
            Observation::CheckpointSaved(saved) => {
                (self.checkpoint, self.checkpoint_problem) = (Some(saved.reference), None);
                keep(
                    &mut self.checkpoints,
                    CheckpointReport { at, commit: saved.commit, files: saved.files, worktree: saved.worktree },
                );
            }
            Observation::CheckpointFailed { reason } => self.checkpoint_problem = Some(reason),
            Observation::FilesLeftOut { files, total } => (self.left_out, self.left_out_total) = (files, total),
            Observation::ProcessSwept(receipt) => {
                // A process that needed KILL after TERM is listed once, with the signal that ended it.
                self.swept.retain(|earlier| earlier.pid != receipt.pid);
                self.swept.push(receipt);
            }
            Observation::ProcessSpared(spared) => self.spared.push(spared),
            Observation::Verified { results } => self.verifications = results,
            Observation::BaselineTaken(baseline) => self.baseline = Some(baseline),
            Observation::HeadRead { commit } => self.head = Some(commit),
            Observation::FailureReported { .. } => self.failed_outside = true,
            Observation::MediatorAnswered(mediation) => keep(&mut self.tried, mediation.to_string()),
            Observation::Answered { incident, answer, by } => self.answer(&incident, &answer, &by),
            Observation::CallsHeld { .. }
            | Observation::BudgetReached { .. }
            | Observation::TurnCame
            | Observation::AttemptSettled(_)
            | Observation::ScopeChecked { .. }
            | Observation::MessageSent { .. }
            | Observation::LaunchRefused(_)
            | Observation::SupervisorDied { .. }
            | Observation::RunLost
            | Observation::StartFailed { .. }
            | Observation::HealthChecked { .. }
            | Observation::TreeRecorded { .. }
            | Observation::ScreenRecorded { .. }
            | Observation::StopRequested { .. }
            | Observation::RunPaused { .. }
            | Observation::RunResumed
            | Observation::ActivityChanged { .. }
            | Observation::EvidenceSeen { commit: None, .. }
            | Observation::WorkSeen { .. }
            | Observation::LookTaken
            | Observation::TimeLost { .. }
            | Observation::TaskRecalled { .. }
            | Observation::AgentLeft { .. } => {}
        }
    }

    fn spend(&mut self, agent: &AgentId, call: &ModelCall) {
        self.model_calls += 1;
        *self.usage.get_or_insert_default() += call;
        *self.usage_since_evidence.get_or_insert_default() += call;
        self.update(agent, |agent| *agent.usage.get_or_insert_default() += call);
        self.cache_hit_rate = self.usage.as_ref().and_then(Usage::cache_hit_rate);
        let model = call.model.as_deref().unwrap_or("unnamed");
        if call.cost.is_none() && !self.unpriced_models.iter().any(|known| known == model) {
            keep(&mut self.unpriced_models, model.to_owned());
        }
    }

    fn retry(&mut self, how: &str) {
        self.retries += 1;
        let after = self.incidents.last().map(|incident| format!(" after its {}", incident.kind)).unwrap_or_default();
        keep(&mut self.tried, format!("retry {}: the agent was {how}{after}", self.retries));
    }

    fn answer(&mut self, id: &str, answer: &Answer, by: &str) {
        // To approve of one change while the run goes on says nothing of its result.
        let is_interim = self.is_live()
            && self.incidents.iter().any(|incident| incident.id == id && incident.kind != IncidentKind::Approval);
        let (verb, review) = match answer {
            Answer::Reply(_) => ("replied", None),
            Answer::Approve => ("approved", (!is_interim).then_some(Review::Approved)),
            Answer::Reject => ("rejected", Some(Review::Rejected)),
        };
        keep(&mut self.answered, id.to_owned());
        self.review = review.or(self.review);
        keep(&mut self.tried, format!("{by} {verb}"));
        let has_ended = !self.is_live();
        self.incidents.iter_mut().for_each(|incident| incident.resolved |= incident.id == id || has_ended);
    }

    fn decide(&mut self, action: Action, at: Timestamp) {
        match action {
            Action::SetStatus { agent: None, status } => self.status.set(status, at),
            Action::SetStatus { agent: Some(agent), status } => {
                self.update(&agent, |agent| agent.status.set(status, at));
            }
            Action::OpenIncident(incident) => keep(&mut self.incidents, incident),
            Action::ResolveIncident { id } => {
                self.incidents.iter_mut().for_each(|incident| incident.resolved |= incident.id == id);
            }
            Action::Withhold { withheld } => {
                withheld.cause().into_iter().for_each(|cause| keep(&mut self.withheld, cause.clone()));
            }
            Action::SetHealth { check, status } => {
                self.checks.splice(check.min(self.checks.len())..(check + 1).min(self.checks.len()), [status]);
            }
            Action::StopProcess { cause, .. } | Action::StopTool { cause, .. } => keep(&mut self.stopped, cause),
            Action::MoveIncident { id, tier, kind, summary } => {
                if let Some(incident) = self.incidents.iter_mut().find(|incident| incident.id == id) {
                    (incident.tier, incident.kind, incident.summary) = (tier, kind, summary);
                }
            }
            Action::StartAttempt { is_retry: true, .. } => self.retry("started again"),
            Action::Send { agent: None, .. } => self.retry("told at its prompt"),
            Action::StopRun { .. }
            | Action::Look
            | Action::AwaitTurn { .. }
            | Action::StartAttempt { .. }
            | Action::Send { .. }
            | Action::Verify
            | Action::AskMediator { .. }
            | Action::Freeze { .. }
            | Action::Thaw => {}
        }
    }

    fn close(&mut self, verdict: Verdict, at: Timestamp) {
        for agent in self.agents.iter_mut().filter(|agent| agent.status.state != State::Ended) {
            agent.status.set(Status::new(State::Ended, "the run ended"), at);
        }
        for incident in &mut self.incidents {
            incident.resolved |= match incident.kind {
                // Nothing waits any more.
                IncidentKind::NeedsHuman | IncidentKind::Silence | IncidentKind::BudgetWarning => true,
                IncidentKind::Checkpoint | IncidentKind::Unmetered => false,
                _ if incident.tier < 3 => true,
                _ => verdict.outcome.is_success(),
            };
        }
        self.status.set(Status::new(State::Ended, &verdict.cause.summary), at);
        (self.outcome, self.cause, self.exit) = (Some(verdict.outcome), Some(verdict.cause), Some(verdict.exit));
        (self.ended_at, self.attempt_started_at) = (Some(at), None);
    }

    pub fn agent_named(&self, name: &AgentId) -> Option<&AgentReport> {
        self.agents.iter().rfind(|agent| agent.name == *name)
    }

    /// The agent, unless another run answers for its steps and calls: the run around this one, or a detached one inside.
    pub fn own_agent(&self, name: &AgentId) -> Option<&AgentReport> {
        self.agent_named(name).filter(|agent| !agent.is_detached && !self.is_inner())
    }

    /// That of the wrapped command, if it is an agent CLI.
    pub fn conversation(&self) -> Option<&str> {
        self.agents.iter().rev().filter(|agent| agent.is_command).find_map(|agent| agent.conversation.as_deref())
    }

    /// Its processes are part of another run's tree.
    pub fn is_inner(&self) -> bool {
        self.parent.is_some() && !self.detached
    }

    /// A child's and a job's troubles are their parent's to raise.
    pub fn raises_incidents(&self) -> bool {
        self.mode != Mode::Child && !self.is_job
    }

    fn update(&mut self, name: &AgentId, change: impl FnOnce(&mut AgentReport)) {
        if let Some(agent) = self.agents.iter_mut().rev().find(|agent| agent.name == *name) {
            change(agent);
        }
    }
}

fn keep<T>(list: &mut Vec<T>, item: T) {
    if list.len() == KEPT {
        list.remove(0);
    }
    list.push(item);
}
