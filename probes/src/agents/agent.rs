//! Turns one agent's readings into observations: named, redacted, measured for novelty and counted once.

use super::adapter::Reading;
use crate::history::ResultDigests;
use crate::isolation::{Panics, Probe};
use crate::redact;
use crate::steps::{Memory, RecentDigests, shell_command};
use crate::wire::GatewayCounts;
use loopwarden_model::{AgentId, AgentKind, Observation, ProcessId};
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How many sub-agents' steps are remembered. Past this, the sub-agent silent for longest is forgotten.
const MAX_THREADS: usize = 64;
pub const QUOTE_WIDTH: usize = 300;
const MODEL_WIDTH: usize = 100;

pub type IsRisky = Box<dyn Fn(&str) -> bool + Send>;

#[derive(Clone, Copy, Default)]
pub struct AgentFlags {
    pub is_detached: bool,
    pub is_interactive: bool,
}

/// What the agents of one run share.
pub struct AgentRegistry {
    pub command: ProcessId,
    /// The calls that the gateway has already counted, if the run has a gateway.
    pub relayed: Option<Arc<GatewayCounts>>,
    has_seen_bypass: bool,
    /// Whether a shell command is one that policy forbids.
    pub is_risky: Option<IsRisky>,
    names: HashMap<String, u32>,
    counted: RecentDigests,
    pub digests: ResultDigests,
    pub observations: Vec<Observation>,
    pub panics: Panics,
}

pub struct Agent {
    pub name: AgentId,
    pub is_subscription: bool,
    /// Whether any step was new to the run; `None` before the first step.
    had_new_step: Option<bool>,
    /// Most recently used last.
    threads: Vec<(String, Memory)>,
}

impl AgentRegistry {
    pub fn new(command: ProcessId) -> Self {
        Self {
            command,
            relayed: None,
            has_seen_bypass: false,
            is_risky: None,
            names: HashMap::new(),
            counted: RecentDigests::default(),
            digests: ResultDigests::default(),
            observations: Vec::new(),
            panics: Panics::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub fn register(&mut self, wanted: &str, kind: AgentKind, process: Option<ProcessId>, flags: AgentFlags) -> Agent {
        let taken = self.names.entry(wanted.to_owned()).or_default();
        *taken += 1;
        if *taken > 1 {
            let numbered = format!("{wanted}-{taken}");
            return self.register(&numbered, kind, process, flags);
        }
        let (name, is_command) = (AgentId(wanted.to_owned()), process == Some(self.command));
        let AgentFlags { is_detached, is_interactive } = flags;
        self.observations.push(Observation::AgentFound {
            agent: name.clone(),
            kind,
            process,
            is_command,
            is_detached,
            is_interactive,
        });
        Agent { name, is_subscription: false, had_new_step: None, threads: Vec::new() }
    }

    pub fn is_first(&mut self, id: Option<&str>) -> bool {
        id.is_none_or(|id| self.counted.insert_text(id))
    }

    /// Each part of a command line counts, from its start.
    pub fn check_command(&mut self, input: &str) {
        let Some(is_risky) = &self.is_risky else { return };
        let Some(line) = shell_command(input) else { return };
        let parts = line.split(['\n', ';', '&', '|', '(', ')', '`']);
        let parts = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
        let risky: Vec<_> = parts.filter(|part| is_risky(part)).map(|part| redact::quote(&part, 100)).collect();
        let new = risky.into_iter().filter(|command| self.counted.insert_text(&format!("risky {command}")));
        self.observations.extend(new.map(|command| Observation::RiskyCommandSeen { command }));
    }

    /// Records a reading from an adapter or the steps file, unless it is a repeat or the gateway has reported it.
    pub fn take(&mut self, from: &mut Agent, reading: Reading) {
        let take_one = |count: &AtomicU64| count.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok();
        match &reading {
            Reading::Step { id, .. } | Reading::Usage { id, .. } if !self.is_first(id.as_deref()) => return,
            Reading::Usage { .. } => match self.relayed.as_ref().map(|relayed| take_one(&relayed.answered)) {
                Some(true) => return,
                Some(false) if !std::mem::replace(&mut self.has_seen_bypass, true) => {
                    let name = &from.name;
                    let reason =
                        format!("{name} makes calls that bypass the gateway: the gateway cannot meter or limit them");
                    self.observations.push(Observation::ReadingMissed { agent: None, reason });
                }
                _ => {}
            },
            Reading::ApiError(_, provider_error)
                if provider_error.is_none_or(|provider_error| provider_error.kind.is_transient())
                    && self.relayed.as_ref().is_some_and(|relayed| take_one(&relayed.failed)) =>
            {
                return;
            }
            _ => {}
        }
        self.record(from, reading);
    }

    /// A panic in the check costs only the check, and not the step.
    pub fn check_command_isolated(&mut self, input: &str) {
        self.panics.clone().catch(Probe::RISKY_COMMANDS, || self.check_command(input));
    }

    pub fn record(&mut self, from: &mut Agent, reading: Reading) {
        let name = from.name.clone();
        match self.panics.clone().catch_for(Probe::STEPS, Some(&name), || self.observation(from, reading)) {
            Some(observation) => self.observations.push(observation),
            // The reading that was lost may have been a new step.
            None => from.had_new_step = Some(true),
        }
    }

    fn observation(&mut self, from: &mut Agent, reading: Reading) -> Observation {
        let (agent, quote) = (from.name.clone(), |text: String| redact::quote(&text, QUOTE_WIDTH));
        match reading {
            Reading::Step { thread, call, .. } => {
                self.check_command_isolated(&call.input);
                let (step, digest) = from.memory(thread).measure(&call);
                self.digests.add(digest);
                *from.had_new_step.get_or_insert_default() |= self.counted.insert(digest);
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
            Reading::ApiError(error, provider_error) => {
                Observation::ApiFailed { agent, error: quote(error), trouble: provider_error }
            }
            Reading::Missed(reason) => Observation::ReadingMissed { agent: Some(agent), reason },
        }
    }
}

impl Agent {
    /// Lets gateway calls be credited to this agent after it has ended.
    pub fn copy_without_memory(&self) -> Self {
        Self { name: self.name.clone(), is_subscription: self.is_subscription, had_new_step: None, threads: Vec::new() }
    }

    pub fn left(&self) -> Observation {
        Observation::AgentLeft { agent: self.name.clone(), had_nothing_new: self.had_new_step == Some(false) }
    }

    fn memory(&mut self, thread: String) -> &mut Memory {
        let known = self.threads.extract_if(.., |(name, _)| *name == thread).next();
        if self.threads.len() == MAX_THREADS {
            self.threads.remove(0);
        }
        &mut self.threads.push_mut(known.unwrap_or((thread, Memory::default()))).1
    }
}
