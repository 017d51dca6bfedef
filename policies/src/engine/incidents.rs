//! Opens incidents, one for each cause, and resolves those whose cause has passed.

use super::Engine;
use super::subject::Subject;
use loopwarden_model::{Action, AgentId, Incident, IncidentKind};

/// A cause that can pass while the run lives.
#[derive(Clone, PartialEq)]
pub enum Topic {
    Loop(AgentId),
    Patience(Option<AgentId>),
    Check(usize),
    Checkpoint,
}

#[derive(Default)]
pub struct Register {
    opened: u32,
    lasting: Vec<(Topic, String)>,
}

impl Engine {
    pub fn has_raised_an_incident(&self) -> bool {
        self.incidents.opened > 0
    }

    fn newest_incident(&self) -> String {
        format!("{}-{}", self.id, self.incidents.opened)
    }

    pub(super) fn open_incident(&mut self, kind: IncidentKind, summary: String) {
        self.incidents.opened += 1;
        let id = self.newest_incident();
        self.actions.push(Action::OpenIncident(Incident { id, kind, tier: 3, summary, resolved: false }));
    }

    /// Does nothing while this topic has an open incident.
    pub(super) fn open_lasting(&mut self, topic: Topic, kind: IncidentKind, summary: String) {
        if self.incidents.lasting.iter().all(|(open, _)| *open != topic) {
            self.open_incident(kind, summary);
            self.incidents.lasting.push((topic, self.newest_incident()));
        }
    }

    pub(super) fn resolve(&mut self, topic: &Topic) {
        let passed = self.incidents.lasting.extract_if(.., |(open, _)| open == topic);
        self.actions.extend(passed.map(|(_, id)| Action::ResolveIncident { id }));
    }

    /// What an agent does while it is being stopped is no recovery.
    pub(super) fn resolve_recovered(&mut self) {
        let is_patient = |subject: &Subject| subject.overdue.is_none() && !subject.is_treated;
        let has_passed = |topic: &&Topic| match topic {
            Topic::Loop(name) => self.agents.get(name).is_some_and(|agent| agent.looping.is_none()),
            Topic::Patience(Some(name)) => self.agents.get(name).is_some_and(is_patient),
            Topic::Patience(None) => is_patient(&self.whole),
            Topic::Check(_) | Topic::Checkpoint => false,
        };
        let topics = self.incidents.lasting.iter().map(|(topic, _)| topic);
        for topic in topics.filter(has_passed).filter(|_| self.circumstances.is_running()).cloned().collect::<Vec<_>>()
        {
            self.resolve(&topic);
        }
    }
}
