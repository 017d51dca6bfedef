//! The run engine: a time and an observation go in, actions and the next deadline come out.
//!
//! It has no clock and touches nothing, so a journal replays to the actions that it records.
//! `phase.rs` has the states, and `intake.rs` leads from each observation to its transitions.
#![cfg_attr(not(test), deny(clippy::wildcard_enum_match_arm))]

mod admission;
mod agent_state;
mod asking;
#[cfg(test)]
mod call_tests;
mod calls;
mod clock;
#[cfg(test)]
mod doubt_tests;
mod doubt_texts;
mod doubts;
mod earlier_checks;
mod escalation;
#[cfg(test)]
mod escalation_tests;
pub mod feedback;
mod hang_up;
mod health;
mod hints;
mod incidents;
mod intake;
mod lifecycle;
#[cfg(test)]
mod limit_tests;
mod limits;
mod parking;
mod pause;
mod phase;
pub mod replay;
mod scope;
#[cfg(test)]
mod simulation;
mod spending;
#[cfg(test)]
mod stall_tests;
mod stalls;
mod status;
mod streak;
#[cfg(test)]
mod tests;
mod verdicts;
mod verification;

use crate::Policy;
use agent_state::AgentState;
use loopwarden_model::text::rounded;
use loopwarden_model::{
    Action, AgentId, Cause, CauseKind, Finding, IncidentKind, Mode, Observation, Opening, RunId, Status, Verdict,
};
use phase::{Attempt, FollowUp, Phase, QueuedFor};
use std::collections::BTreeMap;
use std::time::Duration;

#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct Engine {
    id: RunId,
    policy: Policy,
    mode: Mode,
    is_detached: bool,
    has_parent: bool,
    has_notifier: bool,
    launcher: Option<i32>,

    phase: Phase,
    started: phase::Started,
    /// Why the host or the fleet makes the run wait, while it does.
    queue_reason: Option<String>,
    /// Set from a person's `pause` until `resume`. It says who paused the run.
    pause_request: Option<String>,
    clock: clock::Clock,
    /// The active time at which the last pause ended.
    resumed_at: Duration,
    has_passed_deadline: bool,
    end_causes: verdicts::EndCauses,
    hang_up: hang_up::HangUp,

    agents: BTreeMap<AgentId, AgentState>,
    /// The wrapped command as a whole, which is judged where no adapter knows more.
    command: AgentState,
    sequence: stalls::AgentSequence,
    /// The repeated steps of the last stall, or nothing if that stall was silence.
    stall_signature: String,
    look_asked_at: Option<Duration>,
    checks: BTreeMap<usize, health::CheckResults>,
    readings: limits::Readings,
    spending: spending::Spending,
    parking: parking::Parking,
    /// Why the gateway holds a call, while it does.
    calls_held: Option<String>,

    scope: scope::Scope,
    calls: calls::Calls,
    verification: verification::VerificationState,
    earlier_checks: earlier_checks::EarlierChecks,
    doubts: doubts::Doubts,
    escalation: escalation::Escalation,
    findings: Vec<Finding>,
    incidents: incidents::Incidents,
    status: Status,
    actions: Vec<Action>,
}

impl Engine {
    #[expect(clippy::default_trait_access, reason = "the fields above name the types")]
    pub fn new(id: RunId, policy: Policy, mode: Mode) -> Self {
        Self {
            id,
            has_notifier: !policy.notify.0.is_empty(),
            policy,
            mode,
            is_detached: false,
            has_parent: false,
            launcher: None,
            phase: Phase::Queued(QueuedFor::Launch),
            started: Default::default(),
            queue_reason: None,
            pause_request: None,
            clock: clock::Clock::waiting(),
            resumed_at: Duration::ZERO,
            has_passed_deadline: false,
            end_causes: Default::default(),
            hang_up: Default::default(),
            agents: BTreeMap::new(),
            command: Default::default(),
            sequence: Default::default(),
            stall_signature: String::new(),
            look_asked_at: None,
            checks: BTreeMap::new(),
            readings: Default::default(),
            spending: Default::default(),
            parking: Default::default(),
            calls_held: None,
            scope: Default::default(),
            calls: Default::default(),
            verification: Default::default(),
            earlier_checks: Default::default(),
            doubts: Default::default(),
            escalation: Default::default(),
            findings: Vec::new(),
            incidents: Default::default(),
            status: Status::default(),
            actions: Vec::new(),
        }
    }

    pub fn for_run(opening: &Opening, policy: Policy) -> Self {
        Self {
            is_detached: opening.detached,
            has_parent: opening.parent.is_some(),
            launcher: opening.launcher.as_ref().map(|launcher| launcher.pid),
            earlier_checks: earlier_checks::EarlierChecks::new(opening.follows.is_some()),
            ..Self::new(opening.id.clone(), policy, opening.mode)
        }
    }

    pub fn observe(&mut self, now: Duration, observation: &Observation) -> Vec<Action> {
        self.pass_time(now);
        self.route(observation);
        // The end of a verification can make this overdue during a pause, when no timer would fire.
        self.check_unanswered();
        self.take_actions()
    }

    pub fn advance(&mut self, now: Duration) -> Vec<Action> {
        self.pass_time(now);
        self.take_actions()
    }

    /// When `advance` next has something to do, unless an observation comes first.
    pub fn next_deadline(&self) -> Option<Duration> {
        let now = self.clock.watched();
        let status_changes = self.agents.values().chain([&self.command]).filter_map(|agent| agent.assess(now).1);
        let silence = self.next_silence().filter(|_| self.look_asked_at.is_none());
        let watched = status_changes
            .chain([silence, self.unmetered_at(), self.parking.confirm_by, self.unanswered_at()].into_iter().flatten());
        let watched = watched.min().and_then(|target| self.clock.when_watched_reaches(target));
        let deadlines = [watched, self.run_deadline(), self.answer_deadline(), self.calls.next_deadline()];
        deadlines.into_iter().flatten().min().filter(|_| self.phase.is_open())
    }

    /// The final verdict. Until the engine has decided to close the run, its end would be a loss.
    pub fn verdict(&self) -> Verdict {
        if let Phase::Closed(verdict) = &self.phase { verdict.clone() } else { verdicts::lost() }
    }

    /// How the attempt that is being settled ended, before any check.
    pub fn attempt_verdict(&self) -> Option<&Verdict> {
        if let Phase::Settling(settling) = &self.phase { Some(&settling.verdict) } else { None }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed(_))
    }

    pub fn is_agent_live(&self) -> bool {
        self.phase.is_agent_live()
    }

    pub fn has_interface(&self) -> bool {
        self.verification.is_interactive
    }

    /// Whether the provider refused the last call.
    pub fn has_provider_error(&self) -> bool {
        self.parking.provider_error.is_some()
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    fn is_queued(&self) -> bool {
        matches!(self.phase, Phase::Queued(_))
    }

    fn run_deadline(&self) -> Option<Duration> {
        let deadline = self.policy.run.deadline.0.filter(|_| !self.has_passed_deadline && self.phase.is_open());
        self.clock.when_active_reaches(deadline?)
    }

    fn update(&mut self, name: Option<&AgentId>, change: impl FnOnce(&mut AgentState)) {
        if let Some(agent) = self.agent_or_command(name) {
            change(agent);
        }
    }

    fn pass_time(&mut self, now: Duration) {
        let is_past_deadline = self.run_deadline().is_some_and(|deadline| deadline <= now);
        self.clock.advance(now);
        if !self.phase.is_open() {
            return;
        }
        if self.unmetered_at().is_some_and(|due| due <= self.clock.watched()) {
            self.judge_metering();
        }
        self.check_work_restarted();
        self.check_call_deadlines();
        self.check_unanswered();
        if self.answer_deadline().is_some_and(|due| due <= now) {
            self.give_up_waiting();
        } else if let Some(deadline) = self.policy.run.deadline.0.filter(|_| is_past_deadline) {
            self.has_passed_deadline = true;
            let summary = format!("the run reached its deadline of {}", rounded(deadline));
            self.open_incident(IncidentKind::Deadline, summary.clone());
            self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Deadline, summary) });
        }
    }

    /// Does what policy asks for. A run that only watches records the action instead.
    fn enforce(&mut self, action: Action) {
        if self.mode != Mode::Enforce {
            self.actions.push(Action::Withhold { withheld: Box::new(action) });
        } else if let Action::StopRun { cause } = action {
            if matches!(cause.kind, CauseKind::Stall | CauseKind::Health | CauseKind::Limit) && !self.is_queued() {
                self.escalate_newest_incident();
            }
            self.stop_run(cause);
        } else {
            if let Action::StopProcess { cause, .. } = &action {
                self.end_causes.agent_stopped = Some((self.clock.now(), cause.clone()));
            }
            self.actions.push(action);
        }
    }

    fn take_actions(&mut self) -> Vec<Action> {
        if self.phase.is_open() {
            // What an agent does while it is being stopped is no recovery.
            self.resolve_recovered();
            self.update_parked_interface();
            // This comes last, since an agent that is no longer parked may be in doubt at once.
            let now = self.clock.watched();
            let is_in_doubt = self.next_silence().is_some_and(|due| due <= now) || !self.possible_loops().is_empty();
            if is_in_doubt && self.look_asked_at.is_none() {
                self.look_asked_at = Some(now);
                self.actions.push(Action::Look);
            }
        }
        self.clock.is_waiting = self.is_queued()
            || self.queue_reason.is_some()
            || self.pause_request.is_some()
            || matches!(self.phase, Phase::FollowUp(Attempt::Ended(_), FollowUp::Parked(_) | FollowUp::HandedOver(_)));
        self.announce_statuses();
        std::mem::take(&mut self.actions)
    }
}
