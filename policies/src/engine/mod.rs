//! The run engine: a time and an observation go in, actions and the next deadline come out.
//!
//! It has no clock and touches nothing, so a journal replays to the actions that it records.

mod claims;
mod clock;
mod ending;
mod health;
mod incidents;
mod ladder;
#[cfg(test)]
mod ladder_tests;
#[cfg(test)]
mod limit_tests;
mod limits;
mod parking;
pub mod replay;
mod spending;
#[cfg(test)]
mod stall_tests;
mod stalls;
mod streak;
mod subject;
#[cfg(test)]
mod tests;

use crate::Policy;
use clock::Clock;
use ending::Circumstances;
use incidents::Topic;
use ladder::Phase;
use loopwarden_model::text::rounded;
use loopwarden_model::{
    Action, Activity, AgentId, Cause, CauseKind, Confidence, Evidence, Finding, FindingKind, IncidentKind, Mode,
    Observation, Opening, RunId, State, Status, Verdict,
};
use std::collections::BTreeMap;
use std::time::Duration;
use subject::Subject;

pub struct Engine {
    id: RunId,
    policy: Policy,
    mode: Mode,
    clock: Clock,
    agents: BTreeMap<AgentId, Subject>,
    whole: Subject,
    succession: stalls::Succession,
    /// When a fresh look was asked for, until it comes.
    looking_since: Option<Duration>,
    circumstances: Circumstances,
    checks: BTreeMap<usize, health::Tally>,
    usage: limits::Usage,
    /// The command that last broke a limit.
    last_breach: Option<String>,
    findings: Vec<Finding>,
    /// Why the agent has not been started yet.
    queued: Option<String>,
    resumed_at: Duration,
    deadline_passed: bool,
    incidents: incidents::Register,
    spending: spending::Spending,
    parking: parking::Parking,
    ladder: ladder::Ladder,
    claims: claims::Claims,
    /// Why the gateway holds a call, while it does.
    calls_held: Option<String>,
    is_detached: bool,
    launcher: Option<i32>,
    status: Status,
    actions: Vec<Action>,
}

impl Engine {
    pub fn new(id: RunId, policy: Policy, mode: Mode) -> Self {
        Self {
            id,
            policy,
            mode,
            clock: Clock::default(),
            agents: BTreeMap::new(),
            whole: Subject::default(),
            succession: stalls::Succession::default(),
            looking_since: None,
            circumstances: Circumstances::default(),
            checks: BTreeMap::new(),
            usage: limits::Usage::default(),
            last_breach: None,
            findings: Vec::new(),
            queued: None,
            resumed_at: Duration::ZERO,
            deadline_passed: false,
            incidents: incidents::Register::default(),
            spending: spending::Spending::default(),
            parking: parking::Parking::default(),
            ladder: ladder::Ladder::default(),
            claims: claims::Claims::default(),
            calls_held: None,
            is_detached: false,
            launcher: None,
            status: Status::default(),
            actions: Vec::new(),
        }
    }

    pub fn for_run(opening: &Opening, policy: Policy) -> Self {
        let launcher = opening.launcher.as_ref().map(|launcher| launcher.pid);
        Self { is_detached: opening.detached, launcher, ..Self::new(opening.id.clone(), policy, opening.mode) }
    }

    /// Whether the run has yet to get its verdict. Between attempts, it has.
    pub fn is_running(&self) -> bool {
        self.circumstances.is_running()
    }

    /// Why a person's reply could not reach the agent now, if it could not.
    pub fn hinders_reply(&self) -> Option<&'static str> {
        let is_asking = self.agents.values().any(|agent| matches!(agent.activity, Activity::Dialog { .. }));
        match () {
            () if !self.ladder.is_agent_live() => None,
            () if !self.claims.is_interactive => {
                Some("its agent is at work and has no prompt; `stop` it, and then reply")
            }
            () => is_asking.then_some("a dialog is open, which only a person at its terminal answers"),
        }
    }

    /// Whether the provider's refusal is the last that was heard of it.
    pub fn has_provider_trouble(&self) -> bool {
        self.parking.trouble.is_some()
    }

    /// When `advance` next has something to do, unless an observation comes first.
    pub fn next_deadline(&self) -> Option<Duration> {
        let now = self.clock.watched();
        let changes = self.agents.values().chain([&self.whole]).filter_map(|subject| subject.assess(now).1);
        let watched = changes
            .chain(self.next_silence().filter(|_| self.looking_since.is_none()))
            .chain(self.unmetered_at())
            .chain(self.parking.confirm_by)
            .min();
        let watched = watched.and_then(|target| self.clock.when_watched_reaches(target));
        watched
            .into_iter()
            .chain(self.run_deadline())
            .chain(self.gives_up_at())
            .min()
            .filter(|_| self.circumstances.is_running())
    }

    fn run_deadline(&self) -> Option<Duration> {
        let deadline = self.policy.run.deadline.0.filter(|_| !self.deadline_passed && self.circumstances.is_running());
        self.clock.when_active_reaches(deadline?)
    }

    pub fn advance(&mut self, now: Duration) -> Vec<Action> {
        self.pass_time(now);
        self.finish_turn()
    }

    pub fn observe(&mut self, now: Duration, observation: &Observation) -> Vec<Action> {
        self.pass_time(now);
        self.circumstances.note(now, observation);
        self.follow_run(observation);
        self.follow_agents(observation);
        self.follow_sequel(observation);
        self.finish_turn()
    }

    /// How the run ends, given all that has been observed.
    pub fn verdict(&self) -> Verdict {
        self.circumstances.verdict()
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn best_finding(&self) -> Option<&Finding> {
        self.findings.first()
    }

    fn follow_run(&mut self, observation: &Observation) {
        match observation {
            Observation::StopRequested { .. }
                if matches!(self.ladder.phase, Phase::HandedOver { .. }) && !self.ladder.is_agent_live() =>
            {
                self.conclude(Some(self.handed_over()));
            }
            Observation::StopRequested { by } => {
                let by = by.as_ref().map(|process| format!(" by {process}")).unwrap_or_default();
                self.stop_run(Cause::new(CauseKind::Requested, format!("stop was requested{by}")));
            }
            Observation::RunQueued { reason, .. } => self.clock.pause(self.queued.insert(reason.clone())),
            Observation::AttemptStarted { process, .. } => {
                self.whole = Subject::new(self.clock.watched());
                self.whole.process = Some(*process);
                self.queued.take().inspect(|_| self.clock.resume());
                (self.checks, self.parking.trouble, self.claims.is_interactive, self.succession) = Default::default();
                self.forget_the_attempts_topics();
                self.announce_checks();
            }
            Observation::FindingMade(finding) => {
                let is_new = finding.clone().rank_among(&mut self.findings);
                // Twenty lost logins are the provider's one incident.
                let is_the_fleets =
                    finding.kind == FindingKind::LoginExpired && self.policy.breaker.provider_errors.0.is_some();
                if is_new && finding.confidence == Confidence::High && !is_the_fleets {
                    self.open_incident(IncidentKind::Finding, finding.with_fix());
                }
            }
            Observation::HealthChecked { check, result, reason } => self.judge_check(*check, *result, reason),
            Observation::ResourcesMeasured(reading) => self.judge_resources(reading),
            Observation::RunPaused { reason } => self.clock.pause(reason),
            Observation::RunResumed => {
                self.clock.resume();
                self.resumed_at = self.clock.active();
                if matches!(self.ladder.phase, Phase::Frozen { .. }) {
                    self.enter(Phase::Working);
                }
            }
            Observation::TimeLost { duration } => self.clock.lose(*duration),
            Observation::SupervisorDied { .. } | Observation::RunLost => {
                self.open_incident(IncidentKind::Supervisor, self.verdict().cause.summary);
            }
            Observation::CheckpointFailed { reason } => {
                self.open_lasting(
                    Topic::Checkpoint,
                    IncidentKind::Checkpoint,
                    format!("no checkpoint was saved: {reason}"),
                );
            }
            Observation::LaunchRefused(cause) => {
                self.enforce(Action::StopRun { cause: cause.clone() });
                self.whole.process.is_none().then(|| self.circumstances.refuse());
            }

            Observation::CheckpointSaved(_) => self.resolve(&Topic::Checkpoint),
            Observation::TaskRecalled { barren_runs, spent } => self.judge_task(*barren_runs, *spent),
            Observation::LookTaken => {
                for suspect in self.suspects() {
                    self.treat_loop(&suspect);
                }
                if let Some(asked_at) = self.looking_since.take().filter(|_| self.circumstances.is_running()) {
                    self.judge_silence(asked_at.min(self.clock.watched()));
                }
            }
            _ => {}
        }
    }

    /// Budgets, limits, claims and answers.
    fn follow_sequel(&mut self, observation: &Observation) {
        match observation {
            Observation::TokensUsed { agent, call } => {
                self.parking.trouble = None;
                self.update(Some(agent), |agent| agent.is_excused = false);
                self.note_work();
                self.count_call(call);
            }
            Observation::StepTaken { .. } => self.note_work(),
            Observation::CallUnmetered { reason } => self.count_blindly(reason),
            Observation::ConversationFound { agent, .. } => {
                self.spending.has_meter = true;
                self.update(Some(agent), |agent| agent.has_conversation = true);
            }
            Observation::ApiFailed { agent, trouble: Some(trouble), .. } => self.note_trouble(agent, *trouble),
            Observation::QuotaRead(quota) => self.judge_quota(quota),
            Observation::BudgetReached { summary, is_spent, is_shared } => {
                self.reach_budget(summary.clone(), *is_spent, *is_shared)
            }
            Observation::CallsHeld { reason } => {
                let now = self.clock.watched();
                self.calls_held.clone_from(reason);
                self.agents
                    .values_mut()
                    .chain([&mut self.whole])
                    .for_each(|subject| subject.sign_of_life(now, "a call that we held"));
            }
            Observation::EvidenceSeen { evidence: Evidence::Files | Evidence::Commit, .. }
                if !self.claims.is_absorbing || self.agents.values().any(|agent| agent.is_in_turn) =>
            {
                (self.claims.is_dirty, self.ladder.has_news) = (true, true);
            }
            Observation::NoteTaken { is_new: true, .. } => self.ladder.has_news = true,
            Observation::LookTaken => {
                self.claims.is_absorbing &= self.ladder.phase == Phase::Verifying;
                self.end_turn();
            }
            Observation::SignalReceived { .. } if !self.ladder.is_agent_live() => {
                if let Some(verdict) = self.circumstances.interruption(self.clock.now()) {
                    let is_handed_over = matches!(self.ladder.phase, Phase::HandedOver { .. });
                    self.conclude(Some(if is_handed_over { self.handed_over() } else { verdict }));
                }
            }
            Observation::AttemptSettled(aftermath) => self.settle_attempt(aftermath),
            Observation::ScopeChecked { breaches, is_whole } => self.judge_scope(breaches, *is_whole),
            _ if !self.circumstances.is_running() => {}
            Observation::TurnCame => {
                self.queued.take().inspect(|_| self.clock.resume());
                self.take_turn();
            }
            Observation::Verified { results } => self.take_verification(results),
            Observation::MessageSent { problem: Some(problem), .. } => self.note_unsent(problem),
            Observation::MediatorAnswered(mediation) => self.take_mediation(mediation),
            Observation::Answered { incident, answer, .. } => self.take_answer(incident, answer),
            Observation::FailureReported { log } => self.take_report(log),
            _ => {}
        }
    }

    fn follow_agents(&mut self, observation: &Observation) {
        let now = self.clock.watched();
        match observation {
            Observation::AgentFound { agent, kind, process, is_command, is_interactive, .. } => {
                let mut found = Subject::new(now);
                found.is_successor = self.follow_succession();
                (found.kind, found.process, found.is_command) = (Some(*kind), *process, *is_command);
                found.is_interactive = *is_interactive;
                self.claims.is_interactive |= *is_interactive;
                self.agents.insert(agent.clone(), found);
            }
            Observation::AgentLeft { agent, was_barren } => {
                if self.agents.remove(agent).is_some_and(|agent| agent.is_successor && *was_barren) {
                    self.succession.barren += 1;
                } else {
                    (self.succession.barren, self.succession.since) = (0, now);
                }
                self.succession.last_left = Some(now);
                self.whole.sign_of_life(now, "an agent ended");
                let status = Status::new(State::Ended, "its process ended");
                self.actions.push(Action::SetStatus { agent: Some(agent.clone()), status });
            }
            Observation::StepTaken { agent, step } => self.take_step(agent, step),
            Observation::TokensUsed { agent, call } => self.update(Some(agent), |agent| agent.spend(call.tokens)),
            Observation::PromptReceived { agent, .. } => {
                self.update(Some(agent), |agent| {
                    agent.start_afresh(now, "a prompt");
                    agent.is_in_turn = true;
                });
            }
            Observation::ReadingMissed { agent, .. } => {
                self.update(agent.as_ref(), |subject| subject.start_afresh(now, "something that could not be read"));
            }
            Observation::ActivityChanged { agent, activity, is_unseen } => {
                self.follow_activity(agent.as_ref(), activity, *is_unseen)
            }
            Observation::EvidenceSeen { evidence, age, .. } => {
                self.credit_all(&evidence.to_string());
                if *evidence != Evidence::Output {
                    self.succession.barren = 0;
                    // Among several agents, a change would most likely be another's.
                    self.sole_agent().into_iter().for_each(|agent| agent.files_changed(now.saturating_sub(*age)));
                }
            }
            Observation::NoteTaken { is_new: true, .. } => {
                self.credit_all("a note");
                // A note does not say whose it is, so it speaks for an agent only if there is no other.
                if let Some(agent) = self.sole_agent() {
                    agent.start_afresh(now, "a note");
                }
            }
            Observation::WorkSeen { agent, resource, age } => {
                let concerned =
                    self.agents.iter_mut().filter(|(name, _)| agent.as_ref().is_none_or(|agent| agent == *name));
                for subject in concerned.map(|(_, subject)| subject).chain([&mut self.whole]) {
                    subject.work(now, *age, format!("sustained use of {resource}"));
                }
            }
            _ => {}
        }
    }

    fn follow_activity(&mut self, name: Option<&AgentId>, activity: &Activity, is_unseen: bool) {
        let now = self.clock.watched();
        let Some(subject) = self.subject(name) else { return };
        subject.change_activity(now, activity, is_unseen);
        if *activity == Activity::Idle {
            subject.start_afresh(now, "the end of a turn");
            let ends_turn = std::mem::take(&mut subject.is_in_turn) && subject.is_interactive;
            if ends_turn && (!self.policy.verify.is_empty() || self.has_lower_tiers() || self.claims.has_report()) {
                self.claims.is_turn_over = true;
                self.actions.push(Action::Look);
            }
        }
    }

    fn sole_agent(&mut self) -> Option<&mut Subject> {
        let is_alone = self.agents.len() == 1;
        self.agents.values_mut().next().filter(|_| is_alone)
    }

    fn update(&mut self, name: Option<&AgentId>, change: impl FnOnce(&mut Subject)) {
        self.subject(name).map(change);
    }

    fn pass_time(&mut self, now: Duration) {
        let due = self.run_deadline().is_some_and(|deadline| deadline <= now);
        self.clock.advance(now);
        if self.circumstances.is_running() {
            self.unmetered_at().is_some_and(|due| due <= self.clock.watched()).then(|| self.judge_metering());
            self.gives_up_at().is_some_and(|due| due <= now).then(|| self.give_up_waiting());
            self.confirm_restart();
        }
        if let Some(deadline) = self.policy.run.deadline.0.filter(|_| due) {
            self.deadline_passed = true;
            let summary = format!("the run reached its deadline of {}", rounded(deadline));
            self.open_incident(IncidentKind::Deadline, summary.clone());
            self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Deadline, summary) });
        }
    }

    /// Carries out what policy asks for, unless this run only watches.
    fn enforce(&mut self, action: Action) {
        match (self.mode, action) {
            (Mode::Enforce, Action::StopRun { cause }) => {
                let may_be_retried = matches!(cause.kind, CauseKind::Stall | CauseKind::Health | CauseKind::Limit)
                    && self.whole.process.is_some();
                if may_be_retried {
                    self.adopt_the_newest();
                }
                self.stop_run(cause);
            }
            (Mode::Enforce, action) => {
                if let Action::StopProcess { cause, .. } = &action {
                    self.circumstances.stop_part(self.clock.now(), cause);
                }
                self.actions.push(action);
            }
            (Mode::Child | Mode::WatchOnly, action) => {
                self.actions.push(Action::Withhold { withheld: Box::new(action) });
            }
        }
    }

    fn stop_run(&mut self, cause: Cause) {
        if self.circumstances.stop(&cause) {
            self.actions.push(Action::StopRun { cause });
        }
    }

    fn finish_turn(&mut self) -> Vec<Action> {
        let now = self.clock.watched();
        let is_running = self.circumstances.is_running();
        let is_in_doubt = self.next_silence().is_some_and(|due| due <= now) || !self.suspects().is_empty();
        if is_running && is_in_doubt && self.looking_since.is_none() {
            self.looking_since = Some(now);
            self.actions.push(Action::Look);
        }
        self.resolve_recovered();
        is_running.then(|| self.park_if_at_rest());
        for (name, agent) in &mut self.agents {
            let status = agent.assess(now).0;
            if std::mem::replace(&mut agent.status, status.clone()) != status {
                self.actions.push(Action::SetStatus { agent: Some(name.clone()), status });
            }
        }
        let status = self.run_status();
        if is_running && std::mem::replace(&mut self.status, status.clone()) != status {
            self.actions.push(Action::SetStatus { agent: None, status });
        }
        std::mem::take(&mut self.actions)
    }

    /// That of the agent which most needs attention.
    fn run_status(&self) -> Status {
        if let Some(status) = self.ladder.status().filter(|_| self.queued.is_none()) {
            return status;
        }
        if let Some(reason) = self.clock.paused_because() {
            return Status::new(if self.queued.is_some() { State::Queued } else { State::Paused }, reason);
        }
        if let Some(reason) = &self.calls_held {
            return Status::new(State::Throttled, reason);
        }
        let looping =
            self.agents.iter().filter(|(_, agent)| agent.looping.is_some()).map(|(name, agent)| (Some(name), agent));
        let statuses =
            self.judged().chain(looping).map(|(name, subject)| (name, subject.assess(self.clock.watched()).0));
        match statuses.min_by_key(|(_, status)| status.state) {
            Some((Some(name), status)) if self.agents.len() > 1 => {
                Status::new(status.state, format!("{name}: {}", status.reason))
            }
            other => other.map(|(_, status)| status).unwrap_or_default(),
        }
    }
}
