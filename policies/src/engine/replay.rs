//! Feeds the engine from a record instead of from the world.

use super::Engine;
use loopwarden_model::{Action, AgentId, AgentKind, Entry, IncidentKind, Observation, ProcessId, Record, Step};
use std::time::Duration;

/// Brings `engine` to where the journal's writer had it, and returns what it decides and when.
pub fn exactly(engine: &mut Engine, records: impl IntoIterator<Item = Record>) -> Vec<(Duration, Action)> {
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

/// Tries another policy on a journal. Its timers fall between the records, where a look finds nothing new.
pub struct PolicyReplay {
    engine: Engine,
    /// All decisions but changes of status and resolved incidents.
    pub decided: Vec<(Duration, Action)>,
}

impl PolicyReplay {
    pub fn new(engine: Engine) -> Self {
        Self { engine, decided: Vec::new() }
    }

    pub fn take(&mut self, record: &Record) {
        let (mut until, mut observation) = (record.elapsed, None);
        match &record.entry {
            // Nobody was looking in that time, so no timer may have fired in it.
            Entry::Observed(lost @ Observation::TimeLost { duration }) => {
                (until, observation) = (until.saturating_sub(*duration), Some(lost));
            }
            Entry::Observed(seen) => observation = Some(seen),
            Entry::Decided(_) => return,
            Entry::Opened(_) | Entry::Closed(_) => {}
        }
        while let Some(due) = self.engine.next_deadline().filter(|due| *due <= until) {
            let actions = self.engine.advance(due);
            self.keep(due, actions);
        }
        if let Some(observation) = observation {
            self.observe(record.elapsed, observation);
        }
    }

    fn observe(&mut self, now: Duration, observation: &Observation) {
        let actions = self.engine.observe(now, observation);
        self.keep(now, actions);
    }

    fn keep(&mut self, now: Duration, actions: Vec<Action>) {
        for action in actions {
            if action == Action::Look {
                self.observe(now, &Observation::LookTaken);
            } else if !matches!(action, Action::SetStatus { .. } | Action::ResolveIncident { .. }) {
                self.decided.push((now, action));
            }
        }
    }
}

/// The first stall in a list of steps, each with its agent: the step's number, from 1, and the verdict.
pub fn first_stall(engine: Engine, steps: impl IntoIterator<Item = (AgentId, Step)>) -> Option<(usize, String)> {
    let (mut policy_replay, mut now) = (PolicyReplay::new(engine), Duration::ZERO);
    policy_replay
        .observe(now, &Observation::AttemptStarted { process: ProcessId { pid: 0, start: 0 }, guard: 0, keeper: 0 });
    (1..).zip(steps).find_map(|(number, (agent, step))| {
        if !policy_replay.engine.agents.contains_key(&agent) {
            policy_replay.observe(
                now,
                &Observation::AgentFound {
                    agent: agent.clone(),
                    kind: AgentKind::Custom,
                    process: None,
                    is_command: false,
                    is_detached: false,
                    is_interactive: false,
                },
            );
        }
        now += step.duration;
        policy_replay.observe(now, &Observation::StepTaken { agent, step });
        policy_replay.decided.drain(..).find_map(|(_, action)| {
            let Action::OpenIncident(incident) = action else { return None };
            (incident.kind == IncidentKind::Stall).then_some((number, incident.summary))
        })
    })
}
