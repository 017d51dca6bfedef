//! Routes evidence to the agents that it concerns, and picks the smallest cure for a stall.

use super::Engine;
use super::incidents::Topic;
use super::subject::Subject;
use crate::settings::schema::StallAction;
use loopwarden_model::text::{counted, rounded};
use loopwarden_model::{Action, Activity, AgentId, AgentKind, Cause, CauseKind, IncidentKind, Step};
use std::time::Duration;

/// The agents that have run one after another in this run.
#[derive(Clone, Copy, Default)]
pub struct Succession {
    /// How many in a row brought the run nothing new, and since when.
    pub barren: u32,
    pub since: Duration,
    pub last_left: Option<Duration>,
}

impl Engine {
    /// `None` is the run as a whole.
    pub(super) fn subject(&mut self, name: Option<&AgentId>) -> Option<&mut Subject> {
        match name {
            Some(name) => self.agents.get_mut(name),
            None => Some(&mut self.whole),
        }
    }

    /// Those with a patience and a state of their own. An adapter knows more than the generic evidence does.
    pub(super) fn judged(&self) -> impl Iterator<Item = (Option<&AgentId>, &Subject)> {
        let has_adapter = |agent: &Subject| agent.kind != Some(AgentKind::Custom);
        let whole =
            (!self.agents.values().any(has_adapter) && self.ladder.is_agent_live()).then_some((None, &self.whole));
        self.agents
            .iter()
            .filter(move |(_, agent)| has_adapter(agent))
            .map(|(name, agent)| (Some(name), agent))
            .chain(whole)
    }

    /// Evidence from no agent in particular may be the doing of any that is not just waiting for its model.
    pub(super) fn credit_all(&mut self, sign: &str) {
        let now = self.clock.watched();
        for subject in self.agents.values_mut().chain([&mut self.whole]) {
            match subject.activity {
                _ if subject.kind.is_none() && !subject.waits_for_a_person() => subject.evidence(now, sign),
                Activity::Unknown if subject.kind == Some(AgentKind::Custom) => {}
                Activity::Unknown
                | Activity::Starting { .. }
                | Activity::RunningTool { .. }
                | Activity::Finished { .. } => {
                    subject.sign_of_life(now, sign);
                }
                _ => {}
            }
        }
    }

    pub(super) fn take_step(&mut self, name: &AgentId, step: &Step) {
        let (now, settings) = (self.clock.watched(), &self.policy.stall);
        let Some(agent) = self.agents.get_mut(name) else { return };
        agent.take_step(now, step, settings);
        self.whole.sign_of_life(now, "a step");
        if agent.streak.length() < settings.steps.0 {
            self.credit_all("a step");
        } else if agent.looping.is_some() || agent.streak.is_conclusive(settings) || !self.circumstances.is_running() {
            self.treat_loop(name);
        }
    }

    /// Agents whose repeats may yet be explained by a change to the files.
    pub(super) fn suspects(&self) -> Vec<AgentId> {
        self.agents
            .iter()
            .filter(|(_, agent)| agent.is_suspect(&self.policy.stall))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub(super) fn treat_loop(&mut self, name: &AgentId) {
        let Some(agent) = self.agents.get_mut(name) else { return };
        let is_news = agent.looping.is_none();
        if is_news {
            agent.convict(self.clock.watched());
        }
        let (summary, is_treated) =
            (format!("{name} stalled: {}", agent.looping.as_deref().unwrap_or_default()), agent.is_treated);
        if is_news {
            self.open_lasting(Topic::Loop(name.clone()), IncidentKind::Stall, summary.clone());
        }
        if is_news && self.nudge(name, &summary) {
            return;
        }
        if !is_treated && self.stop_alone(name, Cause::new(CauseKind::Stall, summary)) {
            self.agents.entry(name.clone()).and_modify(|agent| agent.is_treated = true);
        }
    }

    /// A script that starts one agent after another is a loop of its own. Returns whether this agent goes on with one.
    pub(super) fn follow_succession(&mut self) -> bool {
        let (now, Succession { barren, since, last_left }) = (self.clock.watched(), self.succession);
        let is_soon = last_left.is_some_and(|left| self.policy.stall.slow_poll.0.is_none_or(|slow| now < left + slow));
        let follows = is_soon && self.agents.is_empty();
        if !follows {
            self.succession = Succession::default();
        } else if Some(barren) == self.policy.stall.runs.0 {
            self.judge_task(barren, now.saturating_sub(since));
        }
        follows
    }

    /// Tells a stalled agent so by resuming its conversation, since nothing may be typed while it is busy.
    fn nudge(&mut self, name: &AgentId, summary: &str) -> bool {
        let can_resume = self.agents.get(name).is_some_and(|agent| agent.is_command && agent.has_conversation)
            && self.agents.len() == 1;
        let is_wanted = self.policy.stall.action == StallAction::Nudge && self.circumstances.is_running() && can_resume;
        is_wanted.then(|| self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Stall, summary) })).is_some()
    }

    fn may_stop(&self) -> bool {
        self.policy.stall.action == StallAction::Stop && self.circumstances.is_running()
    }

    /// Stops an agent, unless that would take a healthy one with it. Returns whether it did.
    fn stop_alone(&mut self, name: &AgentId, cause: Cause) -> bool {
        let (agent, now) = (&self.agents[name], self.clock.watched());
        let process = agent.process.filter(|_| !agent.is_command);
        // A framework's agent does not say when it has finished, so a long silence is taken for that.
        let is_healthy = |other: &Subject| {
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
            (None, Activity::Finished { error }) => {
                let has_succeeded = error.is_none();
                self.enforce(Action::StopRun { cause });
                self.circumstances.credit_result(has_succeeded);
            }
            (None, _) => self.enforce(Action::StopRun { cause }),
        }
        true
    }

    pub(super) fn next_silence(&self) -> Option<Duration> {
        self.judged().filter_map(|(_, subject)| subject.due(&self.policy.stall)).min()
    }

    /// Only after a fresh look, so that a probe which is late or dead condemns nobody.
    pub(super) fn judge_silence(&mut self, looked_at: Duration) {
        let is_due = |subject: &Subject| subject.due(&self.policy.stall).is_some_and(|due| due <= looked_at);
        let due: Vec<_> = self.judged().filter(|(_, subject)| is_due(subject)).map(|(name, _)| name.cloned()).collect();
        let now = self.clock.watched();
        for name in due {
            let Some(subject) = self.subject(name.as_ref()) else { continue };
            let why = subject.run_out_of_patience(now);
            let (activity, is_unseen, needs_person) =
                (subject.activity.clone(), subject.is_unseen, subject.waits_for_a_person());
            let who = name.as_ref().map_or("the command", |name| &name.0);
            let cause = Cause::new(CauseKind::Stall, format!("{who} stalled: {why}"));
            let topic = Topic::Patience(name.clone());
            if matches!(activity, Activity::Unsent { .. }) && self.policy.stall.submit_unsent {
                self.enforce(Action::Send { agent: name.clone(), text: String::new() });
            }
            if needs_person {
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
