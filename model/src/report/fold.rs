//! Brings a report up to date with each record of its journal.

use super::{AgentReport, CheckpointReport, DatedStatus, Pids, RunReport, SignalReport};
use crate::text::excerpt;
use crate::{
    Action, AgentId, AgentKind, Answer, Entry, Incident, IncidentKind, ModelCall, Observation, Opening, Record, Review,
    Round, RoundSource, SensitiveText, State, Status, Usage, Verdict,
};
use jiff::Timestamp;

/// Lists that grow with the length of a run keep this many of their newest entries. The journal has them all.
const KEPT: usize = 1000;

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

    pub fn open(&mut self, opening: Opening, at: Timestamp) {
        *self = Self {
            trace_id: opening.trace_id(),
            id: opening.id,
            task: opening.task,
            label: opening.label,
            agent: opening.agent,
            is_job: opening.is_job,
            follows: opening.follows,
            variants: opening.variants,
            session: opening.session,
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

    #[expect(clippy::too_many_lines, reason = "one match, so that a new observation cannot be overlooked")]
    fn observe(&mut self, observation: Observation, at: Timestamp) {
        if let Observation::CallUnmetered { .. } | Observation::ContextCompacted { is_counted: false, .. } = observation
        {
            self.unmetered_calls += 1;
            self.mark_cost_if_partial();
        }
        if observation.is_evidence() && self.usage.is_some() {
            self.usage_since_evidence = Some(Usage::default());
        }
        match observation {
            Observation::AttemptStarted { process, guard, keeper } => {
                self.add_observed_round(at);
                (self.agent_exit, self.stated_reason) = (None, None);
                if let Some(hooks) = &mut self.hooks {
                    hooks.is_attached = false;
                }
                for agent in &mut self.agents {
                    (agent.earlier_steps, agent.is_prompted_in_attempt) = (agent.steps, false);
                }
                (self.attempts, self.attempt_started_at) = (self.attempts + 1, Some(at));
                self.pids = Some(Pids { guard, keeper, agent: process.pid });
            }
            Observation::WorktreeEntered(repository) => {
                (self.repository, self.checkpoint_problem) = (Some(repository), None);
            }
            Observation::RunQueued { process, .. } => self.queued_as = Some(process),
            Observation::FindingMade(finding) => drop(finding.rank_among(&mut self.findings)),
            Observation::FindingsRuledOut { findings } => {
                for finding in findings {
                    finding.rule_out_among(&mut self.findings);
                }
            }
            Observation::PaneFound(pane) => self.pane = Some(pane),
            Observation::ChangesCounted { changes, .. } => self.changes = Some(changes),
            Observation::AttemptSettled(review) => self.stated_reason = review.stated_reason,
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
                // An agent that is started again keeps its name, and its counts go on.
                let earlier = self.agents.extract_if(.., |known| known.name == agent).next().unwrap_or_default();
                keep(
                    &mut self.agents,
                    AgentReport { name: agent, kind, pid, is_detached, is_command, status, ..earlier },
                );
            }
            Observation::ConversationFound { agent, id, version } => {
                self.update(&agent, |agent| (agent.conversation, agent.version) = (Some(id), version));
            }
            Observation::StepTaken { agent, step } => self.count_steps(&agent, 1, step.failed.into(), step.title()),
            Observation::StepsTallied { agent, steps, failed, last } => {
                self.count_steps(&agent, steps, failed, &last);
                self.note_blind_spot(
                    "the journal passed run.journal_size, and later steps are only counted".to_owned(),
                );
            }
            Observation::BranchRead { branch, commits, .. } => {
                self.branch = branch.or(self.branch.take());
                for commit in commits {
                    self.committed.retain(|earlier| Some(&earlier.id) != commit.amends.as_ref());
                    keep(&mut self.committed, commit);
                }
            }
            Observation::PromptReceived { agent, text } => {
                // Over ACP a prompt's words may be unknown.
                self.prompt = self.prompt.take().or_else(|| (!text.is_empty()).then(|| text.clone()));
                self.update(&agent, |agent| {
                    (agent.prompt, agent.prompts, agent.is_prompted_in_attempt) = (Some(text), agent.prompts + 1, true);
                });
            }
            Observation::LastMessageSeen { text, .. } => self.last_message = Some(text),
            Observation::ContextMeasured { agent, used, limit, .. } => self.update(&agent, |agent| {
                (agent.context.used, agent.context.limit) = (Some(used), limit);
                agent.context.compactions.get_or_insert(0);
            }),
            Observation::ContextCompacted { agent, .. } => self.update(&agent, |agent| {
                agent.context.used = None;
                *agent.context.compactions.get_or_insert(0) += 1;
            }),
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
            Observation::AttemptEnded { ending } => (self.attempt_started_at, self.agent_exit) = (None, Some(ending)),
            Observation::ReadingMissed { reason, .. } | Observation::CallUnmetered { reason } => {
                self.note_blind_spot(reason);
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
                keep(&mut self.swept, receipt);
            }
            Observation::ProcessSpared(spared) => keep(&mut self.spared, spared),
            Observation::Verified { results } => self.verifications = results,
            Observation::StartVerified { results } => self.verifications_at_start = results,
            Observation::BaselineTaken(baseline) => self.baseline = Some(baseline),
            Observation::HeadRead { commit } => self.head = Some(commit),
            Observation::FailureReported { .. } => self.failed_outside = true,
            Observation::MediatorAnswered(mediation) => {
                let (decision, words) = mediation.describe();
                self.note_tried(decision.to_owned(), Some(words));
            }
            Observation::Answered { incident, answer, by } => self.answer(&incident, &answer, &by),
            Observation::HooksWanted { problem } => self.hooks.get_or_insert_default().problem = problem,
            Observation::HooksAttached => self.hooks.get_or_insert_default().is_attached = true,
            Observation::DialogChanged { agent, request } => self.update(&agent, |agent| agent.request = request),
            Observation::AgentLeft { agent, .. } => self.update(&agent, |agent| agent.request = None),
            Observation::RequestAnswered { request, answer, by } => {
                let is_its = |incident: &&Incident| incident.request.as_ref().is_some_and(|own| own.id == request);
                // A key pressed at the dialog resolves its incident, and more waiting opens another.
                for incident in self.incidents.iter().filter(is_its) {
                    keep(&mut self.answered, incident.id.clone());
                }
                let verb = match answer {
                    Answer::Reply(_) => "replied to",
                    Answer::Approve => "approved",
                    Answer::Reject => "rejected",
                };
                self.note_tried(format!("{by} {verb} a request of the agent"), None);
            }
            Observation::CallsHeld { .. }
            | Observation::CallProposed(_)
            | Observation::CallWithdrawn { .. }
            | Observation::CallEnded { .. }
            | Observation::UnapprovedCommandSeen { .. }
            | Observation::TurnContinued { .. }
            | Observation::ToolDenied { .. }
            | Observation::WorkLeftUnfinished { .. }
            | Observation::OwnLimitReached { .. }
            | Observation::RequestRejected
            | Observation::ErrorBudgetSpent { .. }
            | Observation::HostMeasured(_)
            | Observation::PauseRequested { .. }
            | Observation::ResumeRequested
            | Observation::AgentSuspended { .. }
            | Observation::FilesChanged { .. }
            | Observation::ChangesUnreadable { .. }
            | Observation::RiskyCommandSeen { .. }
            | Observation::BudgetReached { .. }
            | Observation::Admitted
            | Observation::AccountFound { .. }
            | Observation::StartRead { .. }
            | Observation::TerminalClosed
            | Observation::ScopeChecked { .. }
            | Observation::WorkReviewed { .. }
            | Observation::MessageSent { .. }
            | Observation::LaunchRefused(_)
            | Observation::SupervisorDied { .. }
            | Observation::RunLost
            | Observation::NotifierFound
            | Observation::WatchEnded { .. }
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
            | Observation::TaskRecalled { .. } => {}
        }
    }

    fn note_blind_spot(&mut self, reason: String) {
        if !self.blind_spots.contains(&reason) {
            keep(&mut self.blind_spots, reason);
        }
    }

    fn count_steps(&mut self, agent: &AgentId, steps: u64, failed: u64, last: &str) {
        self.update(agent, |agent| {
            (agent.steps, agent.failed_steps) = (agent.steps + steps, agent.failed_steps + failed);
            agent.last_step = Some(last.to_owned());
        });
    }

    fn spend(&mut self, agent: &AgentId, call: &ModelCall) {
        self.model_calls += call.count();
        *self.usage.get_or_insert_default() += call;
        *self.usage_since_evidence.get_or_insert_default() += call;
        self.update(agent, |agent| *agent.usage.get_or_insert_default() += call);
        self.cache_hit_rate = self.usage.as_ref().and_then(Usage::cache_hit_rate);
        let model = call.model.as_deref().unwrap_or("unnamed");
        let is_unpriced = call.cost.as_ref().is_none_or(|cost| cost.assumed);
        if is_unpriced && !self.unpriced_models.iter().any(|known| known == model) {
            keep(&mut self.unpriced_models, model.to_owned());
        }
        self.mark_cost_if_partial();
    }

    fn mark_cost_if_partial(&mut self) {
        if let Some(cost) = self.usage.as_mut().and_then(|usage| usage.cost.as_mut()) {
            cost.partial |= self.unmetered_calls > 0;
        }
    }

    fn retry(&mut self, how: &str) {
        self.retries += 1;
        let escalating = self.incidents.iter().rfind(|incident| incident.tier < 3 && !incident.resolved);
        let after = escalating
            .or(self.incidents.last())
            .map(|incident| match incident.kind {
                IncidentKind::Scope => " after a hit of [scope] or [risk]".to_owned(),
                kind => format!(" after its {kind}"),
            })
            .unwrap_or_default();
        self.note_tried(format!("retry {}: the agent was {how}{after}", self.retries), None);
    }

    fn note_tried(&mut self, headline: String, quote: Option<&str>) {
        let quote = quote.map(|quote| format!(": {}", excerpt(quote, 200))).unwrap_or_default();
        keep(&mut self.tried, format!("{headline}{quote}"));
        keep(&mut self.tried_headlines, headline);
    }

    fn answer(&mut self, id: &str, answer: &Answer<SensitiveText>, by: &str) {
        // Approving one change while the run goes on does not approve the run's result.
        let is_about_result =
            |kind| kind == IncidentKind::Approval || kind == IncidentKind::Doubt && self.attempt_started_at.is_none();
        let is_interim = self.is_live()
            && self.incidents.iter().any(|incident| incident.id == id && !is_about_result(incident.kind));
        let (verb, review) = match answer {
            Answer::Reply(_) => ("replied", None),
            Answer::Approve => ("approved", (!is_interim).then_some(Review::Approved)),
            Answer::Reject => ("rejected", Some(Review::Rejected)),
        };
        keep(&mut self.answered, id.to_owned());
        self.review = review.or(self.review);
        self.note_tried(format!("{by} {verb}"), None);
        let has_ended = !self.is_live();
        self.incidents.iter_mut().for_each(|incident| incident.resolved |= incident.id == id || has_ended);
    }

    fn decide(&mut self, action: Action, at: Timestamp) {
        match action {
            Action::AwaitAdmission { from, wait } => {
                self.parked_until = from.unwrap_or(at).max(at).checked_add(wait).ok();
            }
            Action::SetStatus { agent: None, status } => {
                self.parked_until = self.parked_until.filter(|_| status.state == State::Parked);
                self.status.set(status, at);
            }
            Action::SetStatus { agent: Some(agent), status } => {
                self.update(&agent, |agent| agent.status.set(status, at));
            }
            Action::OpenIncident(incident) => keep(&mut self.incidents, incident),
            Action::SetDoubts { doubts } => self.doubts = doubts,
            Action::ResolveIncident { id } => {
                self.incidents.iter_mut().for_each(|incident| incident.resolved |= incident.id == id);
            }
            Action::Withhold { withheld } => {
                if let Some(cause) = withheld.cause() {
                    keep(&mut self.withheld, cause.clone());
                }
            }
            Action::SetHealth { check, status } => {
                self.checks.splice(check.min(self.checks.len())..(check + 1).min(self.checks.len()), [status]);
            }
            Action::StopProcess { cause, .. } | Action::StopTool { cause, .. } => keep(&mut self.stopped, cause),
            Action::MoveIncident { id, tier, kind, summary, headline } => {
                if let Some(incident) = self.incidents.iter_mut().find(|incident| incident.id == id) {
                    incident.headline = headline.or(incident.headline.take().filter(|_| incident.kind == kind));
                    (incident.tier, incident.kind, incident.summary) = (tier, kind, summary);
                }
            }
            Action::StartAttempt { is_retry: true, .. } => self.retry("started again"),
            Action::Send { agent: None, .. } => self.retry("told at its prompt"),
            Action::RefuseCall { reason, .. } => keep(&mut self.hooks.get_or_insert_default().refused, reason),
            Action::GiveHint { .. } => self.hints.given += 1,
            Action::CreditHint => self.hints.followed_by_evidence += 1,
            Action::StopRun { .. }
            | Action::AllowCall { .. }
            | Action::HoldCall { .. }
            | Action::Look
            | Action::SlowDown(_)
            | Action::AwaitHost { .. }
            | Action::StartFirstAttempt
            | Action::Settle { .. }
            | Action::Cancel { .. }
            | Action::Close
            | Action::StartAttempt { .. }
            | Action::Send { .. }
            | Action::Verify
            | Action::VerifyStart
            | Action::ReviewWork
            | Action::AskMediator { .. }
            | Action::Freeze { .. }
            | Action::Thaw => {}
        }
    }

    fn close(&mut self, verdict: Verdict, at: Timestamp) {
        for agent in self.agents.iter_mut().filter(|agent| agent.status.state != State::Ended) {
            agent.status.set(Status::new(State::Ended, "the run ended"), at);
            agent.request = None;
        }
        for incident in &mut self.incidents {
            incident.resolved |= incident.ends_with_run(verdict.outcome);
        }
        self.status.set(Status::new(State::Ended, &verdict.cause.summary), at);
        (self.outcome, self.cause, self.exit) = (Some(verdict.outcome), Some(verdict.cause), Some(verdict.exit));
        (self.ended_at, self.attempt_started_at) = (Some(at), None);
    }

    fn update(&mut self, name: &AgentId, change: impl FnOnce(&mut AgentReport)) {
        if let Some(agent) = self.agents.iter_mut().rev().find(|agent| agent.name == *name) {
            change(agent);
        }
    }
}

pub fn keep<T>(list: &mut Vec<T>, item: T) {
    if list.len() == KEPT {
        list.remove(0);
    }
    list.push(item);
}
