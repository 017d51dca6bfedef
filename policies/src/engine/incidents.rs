//! Opens incidents, one for each cause, and resolves those whose cause has passed.

use super::Engine;
use super::subject::Subject;
use loopwarden_model::{Action, AgentId, Finding, Incident, IncidentKind};

/// A cause that has one incident for as long as it lasts.
#[derive(Clone, PartialEq)]
pub enum Topic {
    Loop(AgentId),
    Patience(Option<AgentId>),
    Check(usize),
    Checkpoint,
    BudgetWarning,
    Unmetered,
    Unpriced,
    /// The agent was to go on, and has not.
    Restart,
    /// The one that is left may die too, while it closes the run.
    Supervisor,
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
        self.open_at_tier(kind, summary, 3);
    }

    /// Five runs that one launcher ended, or that one file bars, have one cause.
    fn common_cause(&self, kind: IncidentKind, summary: &str) -> Option<String> {
        match kind {
            IncidentKind::Finding => Some(summary.to_owned()),
            IncidentKind::Supervisor => Some(format!("killed under {}", self.launcher?)),
            IncidentKind::Failure => {
                self.circumstances.terminator().map(|sender| format!("terminated by {sender}")).or_else(|| {
                    let finding = Finding::likeliest(&self.findings).filter(|finding| finding.path.is_some())?;
                    Some(format!("{:?} {:?}", finding.kind, finding.path))
                })
            }
            _ => None,
        }
    }

    /// The incident that explains a stop goes to the agent first, if policy has it tried again.
    pub(super) fn adopt_the_newest(&mut self) {
        let tier = if self.has_lower_tiers() { 1 } else { 3 };
        let Some(Action::OpenIncident(incident)) = self.actions.last_mut() else { return };
        self.incidents.lasting.retain(|(_, id)| *id != incident.id);
        if self.ladder.is_climbing() {
            // The one that is climbing stands for it.
            self.actions.pop();
            self.incidents.opened -= 1;
        } else {
            incident.tier = tier;
            self.ladder.incident = Some((incident.id.clone(), tier));
        }
    }

    /// A failing check stays one incident from attempt to attempt.
    pub(super) fn resolve_the_last_attempts(&mut self) {
        self.resolve_all(|topic| matches!(topic, Topic::Loop(_) | Topic::Patience(_)));
    }

    pub(super) fn open_at_tier(&mut self, kind: IncidentKind, summary: String, tier: u8) -> String {
        self.incidents.opened += 1;
        let (id, common_cause) = (self.newest_incident(), self.common_cause(kind, &summary));
        self.actions.push(Action::OpenIncident(Incident {
            id: id.clone(),
            kind,
            tier,
            summary,
            resolved: false,
            common_cause,
        }));
        id
    }

    /// Does nothing while this topic has an open incident.
    pub(super) fn open_lasting(&mut self, topic: Topic, kind: IncidentKind, summary: String) {
        if self.incidents.lasting.iter().all(|(open, _)| *open != topic) {
            self.open_incident(kind, summary);
            self.incidents.lasting.push((topic, self.newest_incident()));
        }
    }

    pub(super) fn resolve(&mut self, topic: &Topic) {
        self.resolve_all(|open| open == topic);
    }

    fn resolve_all(&mut self, has_passed: impl Fn(&Topic) -> bool) {
        let passed = self.incidents.lasting.extract_if(.., |(open, _)| has_passed(open));
        self.actions.extend(passed.map(|(_, id)| Action::ResolveIncident { id }));
    }

    /// What an agent does while it is being stopped is no recovery.
    pub(super) fn resolve_recovered(&mut self) {
        let is_patient = |subject: &Subject| subject.overdue.is_none() && !subject.is_treated;
        let has_passed = |topic: &&Topic| match topic {
            Topic::Loop(name) => self.agents.get(name).is_some_and(|agent| agent.looping.is_none()),
            Topic::Patience(Some(name)) => self.agents.get(name).is_some_and(is_patient),
            Topic::Patience(None) => is_patient(&self.whole),
            _ => false,
        };
        let topics = self.incidents.lasting.iter().map(|(topic, _)| topic);
        for topic in topics.filter(has_passed).filter(|_| self.circumstances.is_running()).cloned().collect::<Vec<_>>()
        {
            self.resolve(&topic);
        }
    }
}
