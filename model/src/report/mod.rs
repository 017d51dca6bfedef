//! A journal folded into what `show` and `ps` tell. Field names here are public interface.

mod fold;

pub(crate) use fold::keep;

use crate::{
    AgentId, AgentKind, Baseline, Cause, CheckStatus, Commit, Context, Doubt, Ending, Finding, Incident, LeftOut, Mode,
    Outcome, Process, ProcessId, Quota, Receipt, Repository, Resources, Review, Round, RunId, Session, Signal, Spared,
    State, StoredPath, Usage, Verification,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct RunReport {
    pub id: RunId,
    pub task: String,
    pub label: String,
    /// What the command is, or else the first agent CLI found in it.
    pub agent: AgentKind,
    pub parent: Option<RunId>,
    pub session: Option<Session>,
    /// The start of the first prompt that any agent got.
    pub prompt: Option<String>,
    /// The agent's last words, redacted.
    pub last_message: Option<String>,
    pub follows: Option<RunId>,
    pub variants: Vec<String>,
    pub is_job: bool,
    pub follows_failure: bool,
    pub command: Vec<String>,
    pub directory: StoredPath,
    pub policy: String,
    pub mode: Mode,
    pub detached: bool,
    pub direct_output: Option<String>,
    pub pane: Option<crate::Pane>,
    pub trace_id: Option<String>,
    pub launcher: Option<Process>,
    pub pids: Option<Pids>,
    /// Our process that waited in the queue.
    pub queued_as: Option<ProcessId>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub attempts: u32,
    /// Null between attempts.
    pub attempt_started_at: Option<Timestamp>,
    /// When a parked run goes on by itself.
    pub parked_until: Option<Timestamp>,
    #[serde(flatten)]
    pub status: DatedStatus,
    pub outcome: Option<Outcome>,
    pub cause: Option<Cause>,
    pub exit: Option<Ending>,
    /// How the last attempt's agent ended. `exit` is the run's, and may be a status of ours.
    pub agent_exit: Option<Ending>,
    /// Why the last attempt failed, in the agent's or its shell's words.
    pub stated_reason: Option<String>,
    /// Reasons not to believe that the run did its task.
    pub doubts: Vec<Doubt>,
    pub signals: Vec<SignalReport>,
    pub agents: Vec<AgentReport>,
    pub rounds: Vec<Round>,
    /// What HEAD was seen to move to.
    pub commits: Vec<String>,
    pub branch: Option<String>,
    /// The commits that were made in the run's worktree, oldest first.
    pub committed: Vec<Commit>,
    /// Null outside git, and until an attempt has ended.
    pub changes: Option<crate::ChangeCounts>,
    pub usage: Option<Usage>,
    pub model_calls: u64,
    /// Calls whose usage could not be read: in the gateway, or because a CLI does not record the calls that compact.
    pub unmetered_calls: u64,
    pub cache_hit_rate: Option<f64>,
    /// Models with no known price. Their calls count as tokens, and as cost only under a money budget.
    pub unpriced_models: Vec<String>,
    pub usage_since_evidence: Option<Usage>,
    /// The newest reading of each of the plan's windows.
    pub quotas: Vec<Quota>,
    pub incidents: Vec<Incident>,
    /// Null unless policy has a use for hooks.
    pub hooks: Option<crate::HookReport>,
    pub hints: crate::HintCounts,
    /// The results of the newest verification, up to the first command that failed.
    pub verifications: Vec<Verification>,
    /// The results of the `[[verify]]` commands that have `at_start`, from before the agent started.
    pub verifications_at_start: Vec<Verification>,
    /// What was done about the run's failures, oldest first.
    pub tried: Vec<String>,
    /// `tried` without a mediator's words, which may quote the agent's output.
    pub tried_headlines: Vec<String>,
    pub retries: u32,
    /// The incidents that a person has answered.
    pub answered: Vec<String>,
    pub review: Option<Review>,
    /// `loopwarden fail` reported a failure of the run's work.
    pub failed_outside: bool,
    pub baseline: Option<Baseline>,
    /// What HEAD was at the run's end, if there is a baseline.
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
    /// The agent is the wrapped command itself.
    pub is_command: bool,
    pub version: Option<String>,
    pub conversation: Option<String>,
    #[serde(flatten)]
    pub status: DatedStatus,
    /// The start of the newest prompt.
    pub prompt: Option<String>,
    pub prompts: u64,
    /// Only the keeper needs this, and it folds every record itself.
    #[serde(skip)]
    pub is_prompted_in_attempt: bool,
    pub steps: u64,
    /// How many of `steps` were taken in earlier attempts.
    pub earlier_steps: u64,
    pub failed_steps: u64,
    pub last_step: Option<String>,
    pub api_errors: u64,
    pub last_api_error: Option<String>,
    pub usage: Option<Usage>,
    pub context: Context,
    /// The dialog that is open.
    pub request: Option<crate::AgentRequest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckpointReport {
    pub at: Timestamp,
    pub commit: String,
    pub files: usize,
    pub worktree: StoredPath,
}

impl RunReport {
    pub fn is_live(&self) -> bool {
        self.outcome.is_none()
    }

    /// The newest unresolved incident that only a person's approval or rejection can settle.
    pub fn awaiting_approval(&self) -> Option<&Incident> {
        self.incidents.iter().rfind(|incident| !incident.resolved && incident.kind.needs_approval())
    }

    /// Whether a run of its own has started, and neither an adapter nor anything else reports steps in it.
    pub fn shows_no_steps(&self) -> bool {
        let is_followed = |agent: &AgentReport| agent.kind != AgentKind::Custom || agent.steps > 0;
        self.attempts > 0
            && self.parent.is_none()
            && self.agent == AgentKind::Custom
            && !self.agents.iter().any(is_followed)
    }

    /// The agent, unless another run counts its steps and calls: the parent run, or a detached child run.
    pub fn own_agent(&self, name: &AgentId) -> Option<&AgentReport> {
        self.agents.iter().rfind(|agent| agent.name == *name).filter(|agent| !agent.is_detached && !self.is_inner())
    }

    /// The wrapped command's conversation, if that command is an agent CLI.
    pub fn conversation(&self) -> Option<&str> {
        self.agents.iter().rev().filter(|agent| agent.is_command).find_map(|agent| agent.conversation.as_deref())
    }

    /// The dialogs and held calls that wait for an answer, each with its incident if it has one yet.
    pub fn open_requests(&self) -> Vec<(&crate::AgentRequest, Option<&Incident>)> {
        let open = self.incidents.iter().filter(|incident| !incident.resolved);
        let mut requests: Vec<_> =
            open.filter_map(|incident| Some((incident.request.as_deref()?, Some(incident)))).collect();
        for dialog in self.agents.iter().filter_map(|agent| agent.request.as_ref()) {
            if requests.iter().all(|(known, _)| known.id != dialog.id) {
                requests.push((dialog, None));
            }
        }
        requests
    }

    pub fn was_cut_off_by_hang_up(&self) -> bool {
        self.incidents.iter().any(|incident| incident.common_cause.as_deref() == Some(Incident::HUNG_UP))
    }

    /// The finding that explains why the run failed.
    pub fn finding_behind_end(&self) -> Option<&Finding> {
        let has_claimed_success = self.agent_exit == Some(Ending::Code(0));
        let cause =
            self.cause.as_ref().filter(|cause| cause.kind != crate::CauseKind::Exited || !has_claimed_success)?;
        Finding::behind_end(&self.findings, cause.kind).filter(|_| !self.outcome.is_some_and(Outcome::is_success))
    }

    /// The finding that explains an incident of this kind.
    pub fn finding_behind(&self, kind: crate::IncidentKind) -> Option<&Finding> {
        if kind == crate::IncidentKind::Failure && self.cause.is_some() {
            self.finding_behind_end()
        } else {
            Finding::behind_incident(&self.findings, kind)
        }
    }

    /// Whether the run's processes are part of another run's tree.
    pub fn is_inner(&self) -> bool {
        self.parent.is_some() && !self.detached
    }

    /// A child run or a job raises no incidents, because its parent run does.
    pub fn raises_incidents(&self) -> bool {
        self.mode != Mode::Child && !self.is_job
    }
}
