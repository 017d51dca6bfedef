//! Turns one agent's readings into observations: named, redacted, measured for novelty and counted once.

use super::adapter::Reading;
use crate::history::Harvest;
use crate::redact;
use crate::steps::{Memory, Seen};
use loopwarden_model::{AgentId, AgentKind, Observation, ProcessId};
use std::collections::HashMap;

/// Sub-agents whose memory is kept at once; past this, the one that has been silent longest is forgotten.
const THREADS_REMEMBERED: usize = 64;
pub const QUOTED: usize = 300;
const MODEL_WIDTH: usize = 100;

/// What the agents of one run share.
pub struct Roster {
    command: ProcessId,
    names: HashMap<String, u32>,
    counted: Seen,
    pub harvest: Harvest,
    pub observations: Vec<Observation>,
}

pub struct Agent {
    pub name: AgentId,
    pub is_subscription: bool,
    /// Whether any of its steps was new to the run; `None` before its first.
    has_yielded: Option<bool>,
    /// Most recently used last.
    threads: Vec<(String, Memory)>,
}

impl Roster {
    pub fn new(command: ProcessId) -> Self {
        Self {
            command,
            names: HashMap::new(),
            counted: Seen::default(),
            harvest: Harvest::default(),
            observations: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub fn enrol(&mut self, wanted: &str, kind: AgentKind, process: Option<ProcessId>, is_detached: bool) -> Agent {
        let taken = self.names.entry(wanted.to_owned()).or_default();
        *taken += 1;
        if *taken > 1 {
            let numbered = format!("{wanted}-{taken}");
            return self.enrol(&numbered, kind, process, is_detached);
        }
        let (name, is_command) = (AgentId(wanted.to_owned()), process == Some(self.command));
        self.observations.push(Observation::AgentFound { agent: name.clone(), kind, process, is_command, is_detached });
        Agent { name, is_subscription: false, has_yielded: None, threads: Vec::new() }
    }

    pub fn is_first(&mut self, id: Option<&str>) -> bool {
        id.is_none_or(|id| self.counted.insert_text(id))
    }

    pub fn take(&mut self, from: &mut Agent, reading: Reading) {
        let (agent, quote) = (from.name.clone(), |text: String| redact::quote(&text, QUOTED));
        let observation = match reading {
            Reading::Step { id, .. } | Reading::Usage { id, .. } if !self.is_first(id.as_deref()) => return,
            Reading::Step { thread, call, .. } => {
                let (step, digest) = from.memory(thread).measure(&call);
                self.harvest.add(digest);
                *from.has_yielded.get_or_insert_default() |= self.counted.insert(digest);
                Observation::StepTaken { agent, step }
            }
            Reading::Usage { mut call, .. } => {
                call.model = call.model.map(|model| redact::quote(&model, MODEL_WIDTH));
                call.is_subscription |= from.is_subscription;
                Observation::TokensUsed { agent, call }
            }
            Reading::Quota(quota) => Observation::QuotaRead(quota),
            Reading::Conversation { id, version } => {
                Observation::ConversationFound { agent, id: quote(id), version: version.map(quote) }
            }
            Reading::Prompt(text) => Observation::PromptReceived { agent, text: quote(text) },
            Reading::ApiError(error) => Observation::ApiFailed { agent, error: quote(error) },
            Reading::Missed(reason) => Observation::ReadingMissed { agent: Some(agent), reason },
        };
        self.observations.push(observation);
    }
}

impl Agent {
    pub fn left(&self) -> Observation {
        Observation::AgentLeft { agent: self.name.clone(), was_barren: self.has_yielded == Some(false) }
    }

    fn memory(&mut self, thread: String) -> &mut Memory {
        let known = self.threads.extract_if(.., |(name, _)| *name == thread).next();
        if self.threads.len() == THREADS_REMEMBERED {
            self.threads.remove(0);
        }
        &mut self.threads.push_mut(known.unwrap_or((thread, Memory::default()))).1
    }
}
