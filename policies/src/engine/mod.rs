//! The run engine: a time and an observation go in, actions and the next deadline come out.
//!
//! It has no clock and touches nothing, so a journal replays to the actions that it records.

mod clock;
mod ending;
mod streak;
#[cfg(test)]
mod tests;

use crate::Policy;
use crate::settings::schema::StallAction;
use clock::Clock;
use ending::Circumstances;
use loopwarden_model::text::rounded;
use loopwarden_model::{
    Action, AgentId, Cause, CauseKind, Entry, Incident, IncidentKind, Mode, Observation, ProcessId, Record, RunId,
    State, Status, Verdict,
};
use std::collections::BTreeMap;
use std::time::Duration;
use streak::Streak;

pub struct Engine {
    id: RunId,
    policy: Policy,
    mode: Mode,
    clock: Clock,
    agents: BTreeMap<AgentId, Agent>,
    circumstances: Circumstances,
    deadline_passed: bool,
    checkpoint_failing: bool,
    incidents: u32,
    status: Status,
    actions: Vec<Action>,
}

struct Agent {
    process: Option<ProcessId>,
    is_command: bool,
    streak: Streak,
    status: Status,
}

/// Feeds a journal's observations to `engine`, and returns what it decides and when.
pub fn replay(engine: &mut Engine, records: impl IntoIterator<Item = Record>) -> Vec<(Duration, Action)> {
    let mut decided = Vec::new();
    for record in records {
        let actions = match &record.entry {
            Entry::Observed(observation) => engine.observe(record.elapsed, observation),
            Entry::Opened(_) | Entry::Decided(_) | Entry::Closed(_) => engine.advance(record.elapsed),
        };
        decided.extend(actions.into_iter().map(|action| (record.elapsed, action)));
    }
    decided
}

impl Engine {
    pub fn new(id: RunId, policy: Policy, mode: Mode) -> Self {
        Self {
            id,
            policy,
            mode,
            clock: Clock::default(),
            agents: BTreeMap::new(),
            circumstances: Circumstances::default(),
            deadline_passed: false,
            checkpoint_failing: false,
            incidents: 0,
            status: Status::default(),
            actions: Vec::new(),
        }
    }

    /// When `advance` next has something to do, unless an observation comes first.
    pub fn next_deadline(&self) -> Option<Duration> {
        let deadline =
            self.policy.run.deadline.0.filter(|_| !self.deadline_passed && self.circumstances.is_running())?;
        self.clock.when_active_reaches(deadline)
    }

    pub fn advance(&mut self, now: Duration) -> Vec<Action> {
        self.fire_timers(now);
        self.finish_turn()
    }

    pub fn observe(&mut self, now: Duration, observation: &Observation) -> Vec<Action> {
        self.fire_timers(now);
        self.circumstances.note(now, observation);
        match observation {
            Observation::StopRequested { by } => {
                let by = by.as_ref().map(|process| format!(" by {process}")).unwrap_or_default();
                self.stop_run(Cause::new(CauseKind::Requested, format!("stop was requested{by}")));
            }
            Observation::RunPaused { reason } => self.clock.pause(reason),
            Observation::RunResumed => self.clock.resume(),
            Observation::SupervisorDied { .. } | Observation::RunLost => {
                self.open_incident(IncidentKind::Supervisor, self.verdict().cause.summary);
            }
            Observation::CheckpointFailed { reason } => {
                if !std::mem::replace(&mut self.checkpoint_failing, true) {
                    self.open_incident(IncidentKind::Checkpoint, format!("no checkpoint was saved: {reason}"));
                }
            }
            Observation::CheckpointSaved(_) => self.checkpoint_failing = false,
            Observation::AgentFound { agent, process, is_command, .. } => {
                let streak = Streak::new(self.clock.active());
                let found = Agent { process: *process, is_command: *is_command, streak, status: Status::default() };
                self.agents.insert(agent.clone(), found);
            }
            Observation::StepTaken { agent: name, step } => {
                let (settings, now) = (&self.policy.stall, self.clock.active());
                if let Some(summary) =
                    self.agents.get_mut(name).and_then(|agent| agent.streak.take(step, now, settings))
                {
                    self.treat_stall(name, format!("{name} stalled: {summary}"));
                }
            }
            Observation::TokensUsed { agent, tokens } => {
                self.agents.entry(agent.clone()).and_modify(|agent| agent.streak.spend(*tokens));
            }
            Observation::PromptReceived { agent } | Observation::ReadingMissed { agent: Some(agent), .. } => {
                let fresh = Streak::new(self.clock.active());
                self.agents.entry(agent.clone()).and_modify(|agent| agent.streak = fresh);
            }
            Observation::AgentLeft { agent } => {
                self.agents.remove(agent);
                let status = Status::new(State::Ended, "its process ended");
                self.actions.push(Action::SetStatus { agent: Some(agent.clone()), status });
            }
            Observation::AttemptStarted { .. }
            | Observation::StartFailed { .. }
            | Observation::AttemptEnded { .. }
            | Observation::SignalReceived { .. }
            | Observation::ConversationFound { .. }
            | Observation::ReadingMissed { agent: None, .. }
            | Observation::FilesLeftOut { .. }
            | Observation::ProcessSwept(_)
            | Observation::ProcessSpared(_) => {}
        }
        self.finish_turn()
    }

    /// How the run ends, given all that has been observed.
    pub fn verdict(&self) -> Verdict {
        self.circumstances.verdict()
    }

    fn fire_timers(&mut self, now: Duration) {
        let due = self.next_deadline().is_some_and(|deadline| deadline <= now);
        self.clock.advance(now);
        if let Some(deadline) = self.policy.run.deadline.0.filter(|_| due) {
            self.deadline_passed = true;
            let summary = format!("the run reached its deadline of {}", rounded(deadline));
            self.open_incident(IncidentKind::Deadline, summary.clone());
            self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Deadline, summary) });
        }
    }

    fn treat_stall(&mut self, name: &AgentId, summary: String) {
        self.open_incident(IncidentKind::Stall, summary.clone());
        if self.policy.stall.action == StallAction::Warn || !self.circumstances.is_running() {
            return;
        }
        let (agent, cause) = (&self.agents[name], Cause::new(CauseKind::Stall, summary));
        let all_stalled = self.agents.values().all(|agent| agent.streak.verdict().is_some());
        match agent.process {
            Some(process) if !agent.is_command => self.enforce(Action::StopProcess { process, cause }),
            _ if all_stalled => self.enforce(Action::StopRun { cause }),
            _ => {}
        }
    }

    /// Carries out what policy asks for, unless this run only watches.
    fn enforce(&mut self, action: Action) {
        match (self.mode, action) {
            (Mode::Enforce, Action::StopRun { cause }) => self.stop_run(cause),
            (Mode::Enforce, action) => self.actions.push(action),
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

    fn open_incident(&mut self, kind: IncidentKind, summary: String) {
        self.incidents += 1;
        let id = format!("{}-{}", self.id, self.incidents);
        self.actions.push(Action::OpenIncident(Incident { id, kind, tier: 3, summary }));
    }

    fn finish_turn(&mut self) -> Vec<Action> {
        let mut run = Status::new(State::Unknown, "no agent that reports its steps was found");
        for (name, agent) in &mut self.agents {
            let status = match agent.streak.verdict() {
                Some(summary) => Status::new(State::Stalled, summary),
                None => Status::new(State::Working, "its steps bring something new"),
            };
            if run.state != State::Stalled {
                run = status.clone();
            }
            if std::mem::replace(&mut agent.status, status.clone()) != status {
                self.actions.push(Action::SetStatus { agent: Some(name.clone()), status });
            }
        }
        if let Some(reason) = self.clock.paused_because() {
            run = Status::new(State::Paused, reason);
        }
        if self.circumstances.is_running() && std::mem::replace(&mut self.status, run.clone()) != run {
            self.actions.push(Action::SetStatus { agent: None, status: run });
        }
        std::mem::take(&mut self.actions)
    }
}
