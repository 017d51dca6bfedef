//! Routes evidence to the agents that it concerns, and picks the smallest stop that ends a stall.

use super::Engine;
use super::agent_state::AgentState;
use super::incidents::Topic;
use super::phase::Phase;
use crate::settings::schema::StallAction;
use loopwarden_model::text::{counted, rounded};
use loopwarden_model::{
    Action, Activity, AgentId, AgentKind, Cause, CauseKind, IncidentKind, Outcome, SensitiveText, Step,
};
use std::time::Duration;

/// The agents that have run one after another in this run.
#[derive(Clone, Copy, Default)]
pub struct AgentSequence {
    /// How many agents in a row brought nothing new, and since when.
    pub with_nothing_new: u32,
    pub since: Duration,
    pub last_ended: Option<Duration>,
}

impl Engine {
    /// `None` is the wrapped command.
    pub(super) fn agent_or_command(&mut self, name: Option<&AgentId>) -> Option<&mut AgentState> {
        match name {
            Some(name) => self.agents.get_mut(name),
            None => Some(&mut self.command),
        }
    }

    /// What silence is judged for: the agents that have an adapter, or else the wrapped command.
    pub(super) fn judged(&self) -> impl Iterator<Item = (Option<&AgentId>, &AgentState)> {
        let has_adapter = |agent: &AgentState| agent.kind != Some(AgentKind::Custom);
        let command =
            (!self.agents.values().any(has_adapter) && self.phase.is_agent_live()).then_some((None, &self.command));
        self.agents
            .iter()
            .filter(move |(_, agent)| has_adapter(agent))
            .map(|(name, agent)| (Some(name), agent))
            .chain(command)
    }

    /// Evidence that names no agent counts for every agent that could have caused it.
    pub(super) fn credit_all(&mut self, sign: &str) {
        let now = self.clock.watched();
        for state in self.agents.values_mut().chain([&mut self.command]) {
            let may_be_working = matches!(
                state.activity,
                Activity::Starting { .. }
                    | Activity::RunningTool { .. }
                    | Activity::AwaitingBackground { .. }
                    | Activity::Finished { .. }
            ) || state.activity == Activity::Unknown && state.kind != Some(AgentKind::Custom);
            if state.kind.is_none() && !state.waits_for_a_person() {
                state.evidence(now, sign);
            } else if may_be_working {
                state.sign_of_life(now, sign);
            }
        }
    }

    pub(super) fn take_step(&mut self, name: &AgentId, step: &Step) {
        let (now, settings) = (self.clock.watched(), &self.policy.stall);
        let Some(agent) = self.agents.get_mut(name) else { return };
        let is_evidence = agent.take_step(now, step, settings);
        self.actions.extend(agent.hint.take_step(is_evidence, agent.streak.length()));
        self.command.sign_of_life(now, "a step");
        if agent.streak.length() < settings.steps.0 {
            self.credit_all("a step");
        } else if agent.looping.is_some() || agent.streak.is_certain(settings) || !self.phase.is_open() {
            self.handle_loop(name);
        }
    }

    pub(super) fn on_turn_continued(&mut self, name: &AgentId, by: &str, is_new: bool) {
        let Some(agent) = self.agents.get_mut(name) else { return };
        agent.is_in_turn = true;
        if agent.take_continuation(self.clock.watched(), by, is_new, &self.policy.stall) {
            self.handle_loop(name);
        }
        self.on_turn_started();
    }

    /// Agents that repeat themselves, unless a fresh look finds that the files have changed.
    pub(super) fn possible_loops(&self) -> Vec<AgentId> {
        self.agents
            .iter()
            .filter(|(_, agent)| agent.may_be_looping(&self.policy.stall))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub(super) fn handle_loop(&mut self, name: &AgentId) {
        let Some(agent) = self.agents.get_mut(name) else { return };
        let is_new = agent.looping.is_none();
        if is_new {
            agent.mark_looping(self.clock.watched());
        }
        let (summary, was_stopped) = (
            format!("{} stalled: {}", name.in_words(), agent.looping.as_deref().unwrap_or_default()),
            agent.was_stopped,
        );
        // Released digests of stalls leave out the first character of the quoted steps.
        self.stall_signature = agent.repeated().chars().skip(1).collect();
        if is_new {
            self.open_lasting(Topic::Loop(name.clone()), IncidentKind::Stall, summary.clone());
        }
        if is_new && self.nudge(name, &summary) {
            return;
        }
        if !was_stopped && self.stop_alone(name, Cause::new(CauseKind::Stall, summary)) {
            self.agents.entry(name.clone()).and_modify(|agent| agent.was_stopped = true);
        }
    }

    /// A script that starts one agent after another is a loop of its own. Returns whether a new agent continues such a sequence.
    pub(super) fn extend_sequence(&mut self) -> bool {
        let (now, AgentSequence { with_nothing_new, since, last_ended }) = (self.clock.watched(), self.sequence);
        let is_soon = last_ended.is_some_and(|left| self.policy.stall.slow_poll.0.is_none_or(|slow| now < left + slow));
        let follows = is_soon && self.agents.is_empty();
        if !follows {
            self.sequence = AgentSequence::default();
        } else if Some(with_nothing_new) == self.policy.stall.runs.0 {
            self.judge_task(with_nothing_new, now.saturating_sub(since));
        }
        follows
    }

    /// Stops a stalled agent to resume it with a message, since nothing may be typed while it is busy.
    fn nudge(&mut self, name: &AgentId, summary: &str) -> bool {
        let can_resume = self.agents.get(name).is_some_and(|agent| agent.is_command && agent.has_conversation)
            && self.agents.len() == 1;
        let is_wanted = self.policy.stall.action == StallAction::Nudge && self.phase.is_open() && can_resume;
        if is_wanted {
            self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Stall, summary) });
        }
        is_wanted
    }

    fn may_stop(&self) -> bool {
        self.policy.stall.action == StallAction::Stop && self.phase.is_open()
    }

    /// Stops an agent, unless that would take a healthy agent with it. Returns whether the agent was stopped.
    fn stop_alone(&mut self, name: &AgentId, cause: Cause) -> bool {
        let (agent, now) = (&self.agents[name], self.clock.watched());
        let process = agent.process.filter(|_| !agent.is_command);
        // A framework's agent does not say when it has finished, so a long silence counts as finished.
        let is_healthy = |other: &AgentState| {
            let has_finished =
                other.kind == Some(AgentKind::Custom) && other.due(&self.policy.stall).is_some_and(|due| due <= now);
            other.looping.is_none() && other.overdue.is_none() && !has_finished
        };
        let mut others = self.agents.iter().filter(|(other, _)| *other != name).map(|(_, other)| other);
        if !self.may_stop() || others.any(|other| is_healthy(other) && (process.is_none() || other.process == process))
        {
            return false;
        }
        match (process, &agent.activity) {
            (Some(process), _) => self.enforce(Action::StopProcess { process, cause }),
            (None, activity @ (Activity::Finished { .. } | Activity::AwaitingBackground { .. }))
                if agent.looping.is_none() =>
            {
                let has_succeeded = !matches!(activity, Activity::Finished { error: Some(_) });
                self.enforce(Action::StopRun { cause });
                if let Phase::Settling(settling) = &mut self.phase {
                    // The agent had given its result, and only failed to exit.
                    settling.verdict.outcome = if has_succeeded { Outcome::Done } else { Outcome::Failed };
                }
            }
            (None, _) => self.enforce(Action::StopRun { cause }),
        }
        true
    }

    pub(super) fn next_silence(&self) -> Option<Duration> {
        self.judged().filter_map(|(_, state)| self.silence_due(state)).min()
    }

    /// An agent is silent for a good reason while we hold its call.
    fn silence_due(&self, state: &AgentState) -> Option<Duration> {
        state.due(&self.policy.stall).filter(|_| state.waits_for_a_person() || self.calls.first_held().is_none())
    }

    /// Called only after a fresh look, so that a late or dead probe never causes a stop.
    pub(super) fn judge_silence(&mut self, looked_at: Duration) {
        let is_due = |state: &AgentState| self.silence_due(state).is_some_and(|due| due <= looked_at);
        let due: Vec<_> = self.judged().filter(|(_, state)| is_due(state)).map(|(name, _)| name.cloned()).collect();
        let now = self.clock.watched();
        for name in due {
            let Some(state) = self.agent_or_command(name.as_ref()) else { continue };
            let why = state.mark_overdue(now);
            let dialog = state.dialog.clone();
            let (activity, is_unseen, needs_person) =
                (state.activity.clone(), state.is_unseen, state.waits_for_a_person());
            let who = name.as_ref().map_or("the command", AgentId::in_words);
            let cause = Cause::new(CauseKind::Stall, format!("{who} stalled: {why}"));
            self.stall_signature.clear();
            let topic = Topic::Silence(name.clone());
            if matches!(activity, Activity::Unsent { .. }) && self.policy.stall.submit_unsent {
                self.enforce(Action::Send { agent: name.clone(), text: SensitiveText::default() });
            }
            if let Some(request) = dialog.filter(|_| needs_person) {
                let headline =
                    if request.is_question { "the agent asks a question" } else { "the agent waits at a dialog" };
                self.open_request(topic, format!("{who} needs a person: {why}"), headline, request);
            } else if needs_person {
                self.open_lasting(topic, IncidentKind::NeedsHuman, format!("{who} needs a person: {why}"));
            } else if is_unseen {
                let summary = format!("{who} may have stalled, or be waiting on a screen that cannot be seen: {why}");
                self.open_lasting(topic, IncidentKind::Silence, summary);
            } else {
                self.open_lasting(topic, IncidentKind::Stall, cause.summary.clone());
                match (activity, &name) {
                    (activity, Some(name))
                        if !matches!(activity, Activity::Blocked { .. }) && self.nudge(name, &cause.summary) => {}
                    _ if !self.may_stop() => {}
                    (Activity::Blocked { process, .. }, _) => self.enforce(Action::StopProcess { process, cause }),
                    (_, Some(name)) => drop(self.stop_alone(name, cause)),
                    (_, None) => self.enforce(Action::StopRun { cause }),
                }
            }
        }
    }

    pub(super) fn judge_task(&mut self, runs_with_nothing_new: u32, spent: Duration) {
        if self.policy.stall.runs.0.is_none_or(|runs| runs_with_nothing_new < runs) {
            return;
        }
        let (runs, spent) = (counted(runs_with_nothing_new, "run"), rounded(spent));
        let summary = format!("the task stalled: its last {runs} in a row, over {spent}, brought nothing new");
        self.open_incident(IncidentKind::Stall, summary.clone());
        if self.may_stop() {
            self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Stall, summary) });
        }
    }
}
