//! The run engine: a time and an observation go in, actions and the next deadline come out.
//!
//! It has no clock and touches nothing, so a journal replays to the actions that it records.

mod claims;
mod clock;
mod ending;
pub mod feedback;
mod health;
mod incidents;
mod intake;
mod ladder;
#[cfg(test)]
mod ladder_tests;
#[cfg(test)]
mod limit_tests;
mod limits;
mod parking;
#[cfg(test)]
mod property_tests;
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

use loopwarden_model::text::rounded;
use loopwarden_model::{
    Action, Activity, AgentId, Cause, CauseKind, Finding, IncidentKind, Mode, Observation, Opening, RunId, State,
    Status, Verdict,
};
use std::collections::BTreeMap;
use std::time::Duration;
use subject::Subject;

#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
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
    readings: limits::Readings,
    /// The command that last broke a limit.
    last_breach: Option<String>,
    findings: Vec<Finding>,
    is_queued: bool,
    resumed_at: Duration,
    deadline_passed: bool,
    incidents: incidents::Register,
    spending: spending::Spending,
    parking: parking::Parking,
    ladder: ladder::Ladder,
    claims: claims::Claims,
    /// Why the gateway holds a call, while it does.
    calls_held: Option<String>,
    /// Otherwise a plain failure is no incident, since whoever reads the exit status knows of it.
    has_notifier: bool,
    is_detached: bool,
    launcher: Option<i32>,
    status: Status,
    actions: Vec<Action>,
}

impl Engine {
    pub fn new(id: RunId, policy: Policy, mode: Mode) -> Self {
        Self {
            has_notifier: !policy.notify.0.is_empty(),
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
            readings: limits::Readings::default(),
            last_breach: None,
            findings: Vec::new(),
            is_queued: false,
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
        self.take_actions()
    }

    pub fn observe(&mut self, now: Duration, observation: &Observation) -> Vec<Action> {
        self.pass_time(now);
        self.circumstances.note(now, observation);
        self.follow_run(observation);
        self.follow_agents(observation);
        self.follow_sequel(observation);
        self.take_actions()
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

    fn take_actions(&mut self) -> Vec<Action> {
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
        if let Some(status) = self.ladder.status().filter(|_| !self.is_queued) {
            return status;
        }
        if let Some(reason) = self.clock.paused_because() {
            return Status::new(if self.is_queued { State::Queued } else { State::Paused }, reason);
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
