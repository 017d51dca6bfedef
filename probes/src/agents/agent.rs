//! Turns one agent's readings into observations: named, redacted, measured for novelty and counted once.

use super::adapter::Reading;
use super::counted_calls::CountedCalls;
use super::dialogs::RequestIds;
use crate::history::ResultDigests;
use crate::isolation::{Panics, Probe};
use crate::shell::{Checked, CommandMatcher};
use crate::steps::{Call, Excerpts, Memory, RecentDigests};
use crate::wire::GatewayCounts;
use crate::{excerpts, redact};
use loopwarden_model::{AgentId, AgentKind, Observation, ProcessId};
use std::collections::HashMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How many sub-agents' steps are remembered. Past this, the sub-agent silent for longest is forgotten.
const MAX_THREADS: usize = 64;
pub const QUOTE_WIDTH: usize = 300;
const MODEL_WIDTH: usize = 100;
/// The bytes kept of the start and the end of an agent's last words. A question comes at the end.
const LAST_WORDS_KEPT: (usize, usize) = (600, 1390);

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
    /// Finds the shell commands that policy forbids, if it forbids any.
    pub command_matcher: Option<CommandMatcher>,
    pub excerpts: Excerpts,
    /// Finds the commands in `risk.ask`, if there are any.
    pub ask_matcher: Option<CommandMatcher>,
    /// A hook has called in this attempt.
    pub is_hooked: bool,
    pub request_ids: RequestIds,
    names: HashMap<String, u32>,
    /// The agent CLI that ended last, and its conversation.
    pub last_left: Option<(AgentId, String)>,
    counted: RecentDigests,
    calls: CountedCalls,
    /// The first prompt that the wrapped command got, as it was given.
    pub task: Option<String>,
    pub digests: ResultDigests,
    pub observations: Vec<Observation>,
    pub panics: Panics,
}

#[derive(Default)]
pub struct Agent {
    pub name: AgentId,
    pub is_subscription: bool,
    pub is_command: bool,
    /// The model's newest words, until they are reported.
    last_words: Option<String>,
    /// The input tokens of the last call that was reported as the context.
    context_used: Option<u64>,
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
            command_matcher: None,
            excerpts: Excerpts::All,
            ask_matcher: None,
            is_hooked: false,
            request_ids: RequestIds::default(),
            names: HashMap::new(),
            last_left: None,
            counted: RecentDigests::default(),
            calls: CountedCalls::default(),
            task: None,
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
        Agent { name, is_command, ..Agent::default() }
    }

    /// Frees the names of the agents that have ended, so that an agent is called the same in every attempt.
    pub fn free_names(&mut self, in_use: &[AgentId]) {
        for (name, taken) in &mut self.names {
            *taken = in_use.iter().any(|used| used.0 == *name).into();
        }
        self.last_left = None;
    }

    /// Like `register`, but an agent that resumes the conversation of the agent that ended last gets that agent's name.
    pub fn register_cli(
        &mut self,
        kind: AgentKind,
        conversation: Option<&String>,
        process: ProcessId,
        flags: AgentFlags,
    ) -> Agent {
        let resumed = self.last_left.take_if(|(_, earlier)| Some(&*earlier) == conversation);
        let Some((name, _)) = resumed else { return self.register(&kind.to_string(), kind, Some(process), flags) };
        let taken = self.names.remove(&name.0);
        let agent = self.register(&name.0, kind, Some(process), flags);
        self.names.extend(taken.map(|taken| (name.0, taken)));
        agent
    }

    pub fn is_first(&mut self, id: Option<&str>) -> bool {
        id.is_none_or(|id| self.counted.insert_text(id))
    }

    /// Checks the command line in a tool call's input.
    pub fn check_command(&mut self, input: &str) {
        self.check(|matcher| matcher.check_call(input));
    }

    pub fn checks_commands(&self) -> bool {
        self.command_matcher.is_some() || self.ask_matcher.is_some()
    }

    /// Checks the arguments of a running process, unless the same ones have been checked before.
    pub fn check_process(&mut self, arguments: &[OsString]) {
        if self.counted.insert_text(&format!("process {arguments:?}")) {
            self.check(|matcher| matcher.check_arguments(arguments));
        }
    }

    fn check(&mut self, check: impl Fn(&mut CommandMatcher) -> Checked) {
        for hit in self.command_matcher.as_mut().map(&check).unwrap_or_default().hits {
            if self.counted.insert_text(&format!("risky {}", hit.quote())) {
                let (command, destruction) = (hit.quote(), hit.destruction);
                self.observations.push(Observation::RiskyCommandSeen { command, destruction });
            }
        }
        // Only the hooks know which calls a person has approved.
        for hit in self.ask_matcher.as_mut().filter(|_| !self.is_hooked).map(&check).unwrap_or_default().hits {
            if self.counted.insert_text(&format!("unapproved {}", hit.quote())) {
                self.observations.push(Observation::UnapprovedCommandSeen { command: hit.quote() });
            }
        }
    }

    /// Records a reading from an adapter or the steps file, unless it is a repeat or the gateway has reported it.
    pub fn take(&mut self, from: &mut Agent, reading: Reading) {
        let take_one = |count: &AtomicU64| count.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_ok();
        match &reading {
            Reading::Step { id, .. } | Reading::Denied { id, .. } if !self.is_first(id.as_deref()) => return,
            Reading::Usage { id: Some(id), call } if !self.is_first(Some(id)) => {
                let Some(call) = self.calls.growth(id, call.clone()) else { return };
                return self.record(from, Reading::Usage { id: None, call });
            }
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
            Reading::Prompt(_) => self.report_last_words(from),
            _ => {}
        }
        if let Reading::Usage { id: Some(id), call } = &reading {
            self.calls.insert(id, call);
        }
        self.record(from, reading);
    }

    /// Called when a turn or the agent has ended.
    pub fn report_last_words(&mut self, from: &mut Agent) {
        let Some(words) = from.last_words.take() else { return };
        let text = self.panics.catch(Probe::STEPS, || excerpts::both_ends(&redact::text(&words), LAST_WORDS_KEPT));
        self.observations.extend(text.map(|text| Observation::LastMessageSeen { agent: from.name.clone(), text }));
    }

    /// A panic in the check costs only the check, and not the step.
    pub fn check_command_isolated(&mut self, input: &str) {
        self.panics.clone().catch(Probe::RISKY_COMMANDS, || self.check_command(input));
    }

    pub fn record(&mut self, from: &mut Agent, reading: Reading) {
        let name = from.name.clone();
        match self.panics.clone().catch_for(Probe::STEPS, Some(&name), || self.observation(from, reading)) {
            Some(observation) => self.observations.extend(observation),
            // The reading that was lost may have been a new step.
            None => from.had_new_step = Some(true),
        }
    }

    fn observation(&mut self, from: &mut Agent, reading: Reading) -> Option<Observation> {
        let (agent, quote) = (from.name.clone(), |text: String| redact::quote(&text, QUOTE_WIDTH));
        Some(match reading {
            Reading::Step { thread, call, .. } => {
                self.check_command_isolated(&call.input);
                let (step, digest) = from.memory(thread).measure_with(&call, self.excerpts);
                self.digests.add(digest);
                *from.had_new_step.get_or_insert_default() |= self.counted.insert(digest);
                Observation::StepTaken { agent, step }
            }
            Reading::Usage { mut call, .. } => {
                call.model = call.model.as_deref().map(model_name);
                call.is_subscription |= from.is_subscription;
                Observation::TokensUsed { agent, call }
            }
            Reading::Quota(quota) => Observation::QuotaRead(quota),
            Reading::Conversation { id, version } => {
                Observation::ConversationFound { agent, id: quote(id), version: version.map(quote) }
            }
            Reading::Prompt(text) => {
                if from.is_command && self.task.is_none() {
                    self.task = Some(text.clone());
                }
                Observation::PromptReceived { agent, text: quote(text) }
            }
            Reading::Continued { thread, by, text } => {
                // As a failure, the text is compared with its counters masked.
                let call = Call { output: text, failed: true, ..Call::default() };
                let is_new = from.memory(thread + " continued").measure(&call).0.novelty.new_result;
                Observation::TurnContinued { agent, by: quote(by), is_new }
            }
            Reading::Said(words) => {
                from.last_words = Some(words);
                return None;
            }
            Reading::Denied { call, .. } => Observation::ToolDenied { agent, call: quote(call) },
            Reading::Context { used, .. } if from.context_used.replace(used) == Some(used) => return None,
            Reading::Context { model, used, limit } => {
                Observation::ContextMeasured { agent, model: model.as_deref().map(model_name), used, limit }
            }
            Reading::Compacted { is_counted } => {
                from.context_used = None;
                Observation::ContextCompacted { agent, is_counted: is_counted || self.relayed.is_some() }
            }
            Reading::OwnLimit(limit) if from.is_command => Observation::OwnLimitReached { limit: quote(limit) },
            Reading::Rejected if from.is_command => Observation::RequestRejected,
            Reading::OwnLimit(_) | Reading::Rejected | Reading::UnknownRow(_) => return None,
            Reading::ApiError(error, provider_error) => {
                Observation::ApiFailed { agent, error: quote(error), trouble: provider_error }
            }
            Reading::Missed(reason) => Observation::ReadingMissed { agent: Some(agent), reason },
        })
    }
}

fn model_name(model: &str) -> String {
    redact::quote(model, MODEL_WIDTH)
}

impl Agent {
    /// Lets gateway calls be credited to this agent after it has ended.
    pub fn copy_without_memory(&self) -> Self {
        Self {
            name: self.name.clone(),
            is_subscription: self.is_subscription,
            is_command: self.is_command,
            ..Self::default()
        }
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
