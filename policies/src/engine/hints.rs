//! Tells an agent in mid-turn what it is repeating, once a streak, and notes whether new evidence followed.

use super::Engine;
use super::agent_state::AgentState;
use loopwarden_model::{Action, RequestId};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Hint {
    #[default]
    NotGiven,
    /// The step whose result carries the hint has yet to be read. The model chose that step without the hint.
    Sent,
    Heard,
}

impl Hint {
    pub fn take_step(&mut self, is_evidence: bool, streak: u32) -> Option<Action> {
        let has_helped = *self == Self::Heard && is_evidence;
        *self = if streak == 0 || *self == Self::NotGiven { Self::NotGiven } else { Self::Heard };
        has_helped.then_some(Action::CreditHint)
    }
}

impl Engine {
    fn needs_hint(&self, agent: &AgentState) -> bool {
        let is_due = self.policy.stall.hint.0.is_some_and(|steps| agent.streak.length() >= steps);
        is_due && agent.is_command && agent.hint == Hint::NotGiven
    }

    /// Whether the call that has just ended should carry a hint.
    pub fn is_hint_due(&self) -> bool {
        self.agents.values().any(|agent| self.needs_hint(agent))
    }

    pub(super) fn give_hint(&mut self, call: RequestId) {
        let Some((name, agent)) = self.agents.iter().find(|(_, agent)| self.needs_hint(agent)) else { return };
        let text = format!(
            "loopwarden, which supervises this run: your last {} steps brought nothing new: {}. \
            Do not repeat them. Try something else, or stop and say what blocks you.",
            agent.streak.steps(),
            agent.streak.quotes()
        );
        self.actions.push(Action::GiveHint { call, text });
        self.update(Some(&name.clone()), |agent| agent.hint = Hint::Sent);
    }
}
