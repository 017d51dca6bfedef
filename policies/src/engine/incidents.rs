//! Opens one incident for each cause, and resolves the incidents whose cause has passed.

use super::Engine;
use super::agent_state::AgentState;
use super::escalation::{AGENT_TIER, PERSON_TIER};
use loopwarden_model::{Action, AgentId, AgentRequest, Finding, Incident, IncidentKind, RequestId};

/// A cause that has one incident for as long as it lasts.
#[derive(Clone, PartialEq)]
pub enum Topic {
    Loop(AgentId),
    /// An agent, or else the wrapped command, has been silent for too long.
    Silence(Option<AgentId>),
    /// A call waits for approval.
    HeldCall(RequestId),
    Check(usize),
    Checkpoint,
    /// Checkpoints are being saved without some of the work.
    LeftOut,
    BudgetWarning,
    Unmetered,
    Unpriced,
    /// The agent was told to go on, and has not.
    Restart,
    /// Job control has stopped the agent.
    Suspended,
    /// The guard or the keeper died. The survivor may die too, which is the same incident.
    Supervisor,
}

/// See the fields of the same names in [`Incident`].
pub struct Description {
    pub summary: String,
    pub headline: Option<String>,
}

impl From<String> for Description {
    fn from(summary: String) -> Self {
        Self { summary, headline: None }
    }
}

#[derive(Default)]
pub struct Incidents {
    opened: u32,
    /// The id of each topic's open incident.
    lasting: Vec<(Topic, String)>,
}

impl Engine {
    pub fn has_raised_an_incident(&self) -> bool {
        self.incidents.opened > 0
    }

    pub(super) fn open_incident(&mut self, kind: IncidentKind, description: impl Into<Description>) {
        self.open_at_tier(kind, description.into(), PERSON_TIER);
    }

    /// Does nothing while this topic has an open incident.
    pub(super) fn open_lasting(&mut self, topic: Topic, kind: IncidentKind, description: impl Into<Description>) {
        if self.incidents.lasting.iter().all(|(open, _)| *open != topic) {
            let id = self.open_at_tier(kind, description.into(), PERSON_TIER);
            self.incidents.lasting.push((topic, id));
        }
    }

    /// Opens the incident that a person answers this request by.
    pub(super) fn open_request(&mut self, topic: Topic, summary: String, headline: &str, request: AgentRequest) {
        self.resolve(&topic);
        self.open_lasting(
            topic,
            IncidentKind::NeedsHuman,
            Description { summary, headline: Some(headline.to_owned()) },
        );
        if let Some(Action::OpenIncident(incident)) = self.actions.last_mut() {
            incident.request = Some(Box::new(request));
        }
    }

    /// Returns the new incident's id.
    pub(super) fn open_at_tier(
        &mut self,
        kind: IncidentKind,
        Description { summary, headline }: Description,
        tier: u8,
    ) -> String {
        self.incidents.opened += 1;
        let id = format!("{}-{}", self.id, self.incidents.opened);
        let common_cause = self.common_cause(kind, &summary);
        let incident =
            Incident { id: id.clone(), kind, tier, summary, headline, resolved: false, common_cause, request: None };
        self.actions.push(Action::OpenIncident(incident));
        id
    }

    /// A key that is equal for runs that one launcher ended, or that one file blocks.
    fn common_cause(&self, kind: IncidentKind, summary: &str) -> Option<String> {
        if kind == IncidentKind::Finding {
            Some(summary.to_owned())
        } else if kind == IncidentKind::Supervisor {
            Some(format!("killed under {}", self.launcher?))
        } else if kind != IncidentKind::Failure {
            None
        } else if self.hang_up.has_cut_work_off() {
            Some(Incident::HUNG_UP.to_owned())
        } else if let Some(sender) = self.end_causes.sender_of_term() {
            Some(format!("terminated by {sender}"))
        } else {
            let finding = Finding::likeliest(&self.findings).filter(|finding| finding.path.is_some())?;
            Some(format!("{:?} {:?}", finding.kind, finding.path))
        }
    }

    /// Makes the incident that was just opened for a stop the one that is escalated, starting at the lowest tier.
    pub(super) fn escalate_newest_incident(&mut self) {
        let tier = if self.has_lower_tiers() { AGENT_TIER } else { PERSON_TIER };
        let Some(Action::OpenIncident(incident)) = self.actions.last_mut() else { return };
        self.incidents.lasting.retain(|(_, id)| *id != incident.id);
        if self.escalation.is_below_person() {
            // The incident that is being escalated already covers this failure.
            self.actions.pop();
            self.incidents.opened -= 1;
        } else {
            incident.tier = tier;
            self.escalation.incident = Some((incident.id.clone(), tier));
        }
    }

    /// For a new attempt. A failing health check stays one incident from attempt to attempt.
    pub(super) fn resolve_stalls(&mut self) {
        self.resolve_all(|topic| matches!(topic, Topic::Loop(_) | Topic::Silence(_)));
    }

    pub(super) fn resolve(&mut self, topic: &Topic) {
        self.resolve_all(|open| open == topic);
    }

    fn resolve_all(&mut self, has_passed: impl Fn(&Topic) -> bool) {
        let passed = self.incidents.lasting.extract_if(.., |(open, _)| has_passed(open));
        self.actions.extend(passed.map(|(_, id)| Action::ResolveIncident { id }));
    }

    pub(super) fn resolve_recovered(&mut self) {
        let is_active = |agent: &AgentState| agent.overdue.is_none() && !agent.was_stopped;
        let mut recovered = Vec::from_iter(is_active(&self.command).then_some(Topic::Silence(None)));
        for (name, agent) in self.agents.iter().filter(|_| !self.incidents.lasting.is_empty()) {
            recovered.extend(agent.looping.is_none().then(|| Topic::Loop(name.clone())));
            recovered.extend(is_active(agent).then(|| Topic::Silence(Some(name.clone()))));
        }
        self.resolve_all(|topic| recovered.contains(topic));
    }
}
