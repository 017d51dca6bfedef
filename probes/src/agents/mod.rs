//! Finds the agents in a process tree and follows what each one does. One agent's quirks live in its adapter.

mod claude;
pub mod codex;
mod steps_file;
mod transcript;

use crate::processes::{Entry, Tree};
use crate::steps::{Call, Memory, Seen};
use jiff::Timestamp;
use loopwarden_model::{AgentId, AgentKind, Observation, ProcessId, Tokens};
use std::collections::HashMap;
use std::path::PathBuf;
use steps_file::StepsFile;

/// Sub-agents whose memory is kept at once; past this, the one that has been silent longest is forgotten.
const THREADS_REMEMBERED: usize = 64;

/// What an adapter yields. An `id` is the agent's own, and lets a row that is read twice count once.
#[derive(Debug, PartialEq)]
enum Reading {
    Conversation {
        id: String,
        version: Option<String>,
    },
    /// `thread` tells sub-agents apart: what one has read is still new to another.
    Step {
        id: Option<String>,
        thread: String,
        call: Call,
    },
    Usage {
        id: Option<String>,
        tokens: Tokens,
    },
    Prompt,
    Missed(String),
}

trait Adapter: Send {
    /// `processes` are the agent's launcher and what it launched; none once they have ended.
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>);
}

fn recognize(entry: &Entry) -> Option<AgentKind> {
    let program = entry.program();
    match program.file_stem()?.to_str()? {
        "claude" => Some(AgentKind::Claude),
        "cli" if program.parent()?.ends_with("claude-code") => Some(AgentKind::Claude),
        "codex" => Some(AgentKind::Codex),
        _ => None,
    }
}

fn adapter(kind: AgentKind, entry: &Entry, since: Timestamp) -> Option<Box<dyn Adapter>> {
    match kind {
        AgentKind::Claude => Some(Box::new(claude::Claude::new(entry, since))),
        AgentKind::Codex => Some(Box::new(codex::Codex::new(since))),
        AgentKind::Custom => None,
    }
}

/// Every agent of one run.
pub struct Agents {
    command: ProcessId,
    /// Rows older than this are history from a resumed conversation.
    since: Timestamp,
    running: Vec<Running>,
    steps_file: Option<StepsFile>,
    names: Names,
    counted: Seen,
}

struct Running {
    kind: AgentKind,
    process: ProcessId,
    adapter: Box<dyn Adapter>,
    /// `None` until it shows a conversation, so that `codex --version` is no agent.
    agent: Option<Agent>,
}

struct Agent {
    name: AgentId,
    /// Most recently used last.
    threads: Vec<(String, Memory)>,
}

#[derive(Default)]
struct Names(HashMap<String, u32>);

impl Names {
    fn issue(&mut self, wanted: &str) -> AgentId {
        let taken = self.0.entry(wanted.to_owned()).or_default();
        *taken += 1;
        match *taken {
            1 => AgentId(wanted.to_owned()),
            nth => self.issue(&format!("{wanted}-{nth}")),
        }
    }
}

impl Agents {
    pub fn new(command: ProcessId, since: Timestamp, steps_file: Option<PathBuf>) -> Self {
        let steps_file = steps_file.map(StepsFile::new);
        Self { command, since, running: Vec::new(), steps_file, names: Names::default(), counted: Seen::default() }
    }

    pub fn read(&mut self, tree: &Tree, observations: &mut Vec<Observation>) {
        let mut groups = launch_groups(tree);
        for (kind, processes) in &groups {
            let process = processes[0].id;
            if !self.running.iter().any(|running| running.process == process) {
                let adapter = adapter(*kind, processes[0], self.since);
                self.running.extend(adapter.map(|adapter| Running { kind: *kind, process, adapter, agent: None }));
            }
        }
        self.running.retain_mut(|running| {
            let group = groups.extract_if(.., |(_, processes)| processes[0].id == running.process).next();
            let mut readings = Vec::new();
            running.adapter.read(&group.map(|(_, processes)| processes).unwrap_or_default(), &mut readings);
            for reading in readings {
                let agent = running.agent.get_or_insert_with(|| {
                    let (name, process) = (self.names.issue(&running.kind.to_string()), Some(running.process));
                    Agent::found(name, running.kind, process, self.command, observations)
                });
                observations.extend(agent.observe(reading, &mut self.counted));
            }
            let is_alive = Entry::find(running.process).is_some_and(|entry| !entry.is_zombie);
            if let Some(agent) = running.agent.as_ref().filter(|_| !is_alive) {
                observations.push(Observation::AgentLeft { agent: agent.name.clone() });
            }
            is_alive
        });
        if let Some(file) = &mut self.steps_file {
            file.read(tree, self.command, &mut self.names, &mut self.counted, observations);
        }
    }
}

/// Each agent's processes, launcher first. A tool gets a session of its own, so an agent run as a tool stands apart.
fn launch_groups(tree: &Tree) -> Vec<(AgentKind, Vec<&Entry>)> {
    let mut groups: Vec<(AgentKind, Vec<&Entry>)> = Vec::new();
    for entry in &tree.entries {
        let Some(kind) = recognize(entry) else { continue };
        let launched = |launcher: &&Entry| launcher.id.pid == entry.parent && launcher.session == entry.session;
        match groups.iter_mut().find(|(other, processes)| *other == kind && processes.iter().any(launched)) {
            Some((_, processes)) => processes.push(entry),
            None => groups.push((kind, vec![entry])),
        }
    }
    groups
}

impl Agent {
    fn found(
        name: AgentId,
        kind: AgentKind,
        process: Option<ProcessId>,
        command: ProcessId,
        observations: &mut Vec<Observation>,
    ) -> Self {
        let is_command = process == Some(command);
        observations.push(Observation::AgentFound { agent: name.clone(), kind, process, is_command });
        Self { name, threads: Vec::new() }
    }

    fn observe(&mut self, reading: Reading, counted: &mut Seen) -> Option<Observation> {
        let mut is_first = |id: Option<String>| id.is_none_or(|id| counted.insert_text(&id));
        let agent = self.name.clone();
        match reading {
            Reading::Conversation { id, version } => Some(Observation::ConversationFound { agent, id, version }),
            Reading::Step { id, thread, call } => {
                is_first(id).then(|| Observation::StepTaken { agent, step: self.memory(thread).measure(&call) })
            }
            Reading::Usage { id, tokens } => is_first(id).then_some(Observation::TokensUsed { agent, tokens }),
            Reading::Prompt => Some(Observation::PromptReceived { agent }),
            Reading::Missed(reason) => Some(Observation::ReadingMissed { agent: Some(agent), reason }),
        }
    }

    fn memory(&mut self, thread: String) -> &mut Memory {
        let known = self.threads.extract_if(.., |(name, _)| *name == thread).next();
        if self.threads.len() == THREADS_REMEMBERED {
            self.threads.remove(0);
        }
        &mut self.threads.push_mut(known.unwrap_or((thread, Memory::default()))).1
    }
}
