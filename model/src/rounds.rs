//! A run's rounds: for each attempt, its input, action, evidence, unconfirmed items and whether to continue.

use crate::text::{counted, excerpt};
use crate::{AgentReport, Ending, Note, Outcome, RunReport};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Round {
    pub attempt: u32,
    pub at: Timestamp,
    pub source: RoundSource,
    #[serde(flatten)]
    pub note: Note,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoundSource {
    /// The agent's own claim.
    Note,
    Observed,
}

impl RunReport {
    #[must_use]
    pub fn with_observed_round(mut self) -> Self {
        self.add_observed_round(self.ended_at.unwrap_or(self.started_at));
        self
    }

    /// Gives the last attempt, if it left no note, a round made of what was observed.
    pub(crate) fn add_observed_round(&mut self, at: Timestamp) {
        if self.attempts > 0 && self.rounds.last().is_none_or(|round| round.attempt < self.attempts) {
            let round = Round { attempt: self.attempts, at, source: RoundSource::Observed, note: self.observed_note() };
            crate::report::keep(&mut self.rounds, round);
        }
    }

    fn observed_note(&self) -> Note {
        let is_in_attempt = |agent: &&AgentReport| self.attempts == 1 || agent.steps > agent.earlier_steps;
        let prompt = self.agents.iter().filter(is_in_attempt).find_map(|agent| agent.prompt.clone());
        let prompt = prompt.or_else(|| self.agents.iter().rev().find_map(|agent| agent.prompt.clone()));
        let steps = self.agents.iter().filter(is_in_attempt).filter_map(|agent| {
            Some(format!(
                "{} took {}, the last `{}`",
                agent.name,
                counted(agent.steps - agent.earlier_steps, "step"),
                agent.last_step.as_ref()?
            ))
        });
        let stated = self.agent_exit.as_ref().zip(self.stated_reason.as_ref());
        let ending = self.cause.as_ref().map(|cause| cause.summary.clone());
        let ending = ending.or(stated.map(|(exit, reason)| format!("the agent {exit}: {reason}")));
        let action: Vec<_> = steps.chain(ending).collect();
        let conversations = self
            .agents
            .iter()
            .filter_map(|agent| Some(format!("{} conversation {}", agent.kind, agent.conversation.as_ref()?)));
        let commits = self.commits.iter().map(|commit| format!("commit {commit}"));
        // The checks of an earlier attempt stay in the report while later attempts fail before theirs.
        let has_claim = self.attempts == 1 || self.agent_exit.as_ref().is_none_or(|exit| *exit == Ending::Code(0));
        let checks = self.verifications.iter().filter(|_| has_claim);
        let checks = checks.map(|check| format!("`{}` {}", check.command, check.ending));
        let is_new = |item: &String| self.rounds.iter().all(|earlier| !earlier.note.evidence.contains(item));
        let claim = (self.outcome == Some(Outcome::Done))
            .then(|| "success is the agent's claim, and nothing verified it".to_owned());
        Note {
            input: Some(prompt.unwrap_or_else(|| excerpt(&self.command.join(" "), 200))),
            action: Some(if action.is_empty() { "no step was seen".to_owned() } else { action.join("; ") }),
            evidence: commits
                .filter(is_new)
                .chain(checks)
                .chain(self.checkpoint.clone())
                .chain(conversations.filter(is_new))
                .collect(),
            unconfirmed: claim.into_iter().chain(self.blind_spots.iter().cloned()).collect(),
            should_continue: Some(self.is_live()),
        }
    }
}
