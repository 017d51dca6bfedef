//! Finds the conversations that the CLIs have stored, and reads them with the same readers as a live run.

use super::accounts::Variables;
use super::adapter::{PROFILES, Profile, Reading};
use super::agent::{AgentFlags, AgentRegistry};
use super::transcript::{Format, Transcript};
use crate::files::files_below;
use crate::shell::CommandMatcher;
use crate::steps::Excerpts;
use jiff::Timestamp;
use loopwarden_model::{AgentKind, Observation, ProcessId};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// A file is recognised by this many bytes at its start. Codex's first row holds all its instructions.
const HEAD_LENGTH: u64 = 128 << 10;
const MAX_DEPTH: usize = 16;
/// The tools with which the CLIs start a sub-agent.
const DELEGATING_TOOLS: [&str; 6] = ["Agent", "Task", "Workflow", "spawn_agent", "task", "invoke_agent"];

/// Takes each reading, with the time of its row.
pub type Sink<'a> = &'a mut dyn FnMut(Option<Timestamp>, Reading);

/// Where and how one CLI keeps its conversations.
pub struct Archive {
    pub folders: fn(Variables<'_>) -> Vec<PathBuf>,
    /// The threads that a file holds, given its start. None if the file is not this CLI's.
    pub find: fn(&Path, &str) -> Vec<Stored>,
    pub read: fn(&Stored, Sink<'_>),
}

/// A conversation's main thread, or one of its sub-agents.
pub struct Stored {
    pub conversation: String,
    pub file: PathBuf,
    /// The thread's id, in a file that holds many.
    pub session: Option<String>,
    pub is_sub_agent: bool,
    pub directory: Option<PathBuf>,
    pub modified: Timestamp,
    pub bytes: u64,
}

impl Stored {
    pub fn in_file(conversation: String, file: &Path, is_sub_agent: bool, directory: Option<PathBuf>) -> Self {
        let metadata = file.metadata().ok();
        let modified =
            metadata.as_ref().and_then(|found| found.modified().ok()?.try_into().ok()).unwrap_or(Timestamp::MAX);
        let bytes = metadata.map_or(0, |found| found.len());
        Self { conversation, file: file.to_owned(), session: None, is_sub_agent, directory, modified, bytes }
    }
}

/// The first text under this name, in JSON that may be cut short.
pub fn text_field(json: &str, name: &str) -> Option<String> {
    let value = json.split_once(&format!("\"{name}\":"))?.1;
    serde_json::Deserializer::from_str(value).into_iter().next()?.ok()
}

pub fn read_lines<F: Format>(stored: &Stored, sink: Sink<'_>) {
    let mut transcript = Transcript::<F>::new(stored.file.clone(), stored.is_sub_agent, Timestamp::MIN).finished();
    loop {
        transcript.read_each(&mut Vec::new(), |at, readings| readings.drain(..).for_each(|reading| sink(at, reading)));
        if !transcript.is_behind() {
            break;
        }
    }
}

pub struct Conversation {
    profile: &'static Profile,
    /// The main thread comes first, unless its file is gone.
    threads: Vec<Stored>,
}

/// What happened in a conversation, as a live run would have seen it.
#[derive(Default)]
pub struct Past {
    /// In order of time.
    pub events: Vec<Event>,
    /// The conversation started a sub-agent, and no sub-agent's transcript is left.
    pub lacks_sub_agents: bool,
    /// How many rows of each kind were not understood.
    pub unknown_rows: BTreeMap<String, u64>,
}

pub struct Event {
    pub at: Timestamp,
    /// A digest of the call's or step's id. A fork copies its parent's rows, and the copies keep their ids.
    pub id: Option<u64>,
    pub observation: Observation,
}

/// What a search found.
#[derive(Default)]
pub struct Found {
    /// Least recently changed first.
    pub conversations: Vec<Conversation>,
    /// The files that could not be opened, each with the reason.
    pub unreadable: Vec<String>,
}

pub fn default_folders(variables: Variables<'_>) -> Vec<PathBuf> {
    PROFILES.iter().flat_map(|profile| (profile.archive.folders)(variables)).collect()
}

/// Looks through files and folders for conversations that were changed at `since` or later.
pub fn find(paths: &[PathBuf], since: Timestamp) -> Found {
    let may_hold_threads = |file: &PathBuf| match file.extension().and_then(|extension| extension.to_str()) {
        // A database's newest changes are in a second file, so its own time says nothing.
        Some("db") => true,
        Some("jsonl" | "json") => Stored::in_file(String::new(), file, false, None).modified >= since,
        _ => false,
    };
    let mut found = Found::default();
    let mut by_id = BTreeMap::new();
    // Claude Code keeps a conversation's sub-agents in a folder of the same name.
    let beside = paths.iter().filter(|path| path.is_file()).map(|file| file.with_extension(""));
    let files: BTreeSet<_> =
        paths.iter().cloned().chain(beside).flat_map(|path| files_below(&path, MAX_DEPTH)).collect();
    for file in files.into_iter().filter(may_hold_threads) {
        let mut head = Vec::new();
        if let Err(error) = File::open(&file).and_then(|opened| opened.take(HEAD_LENGTH).read_to_end(&mut head)) {
            found.unreadable.push(format!("{}: {error}", file.display()));
        }
        let head = String::from_utf8_lossy(&head);
        // Claude Code's rows have the least to be known by, so it is asked last.
        let mut claims = PROFILES.into_iter().rev().map(|profile| (profile, (profile.archive.find)(&file, &head)));
        let Some((profile, threads)) = claims.find(|(_, threads)| !threads.is_empty()) else { continue };
        for thread in threads.into_iter().filter(|thread| thread.modified >= since) {
            let key = (profile.kind, thread.conversation.clone());
            by_id.entry(key).or_insert(Conversation { profile, threads: Vec::new() }).threads.push(thread);
        }
    }
    found.conversations = by_id.into_values().collect();
    for conversation in &mut found.conversations {
        conversation.threads.sort_by_key(|thread| thread.is_sub_agent);
    }
    found.conversations.sort_by_key(|conversation| conversation.threads[0].modified);
    found
}

impl Conversation {
    pub fn kind(&self) -> AgentKind {
        self.profile.kind
    }

    pub fn main(&self) -> &Stored {
        &self.threads[0]
    }

    pub fn bytes(&self) -> u64 {
        self.threads.iter().map(|thread| thread.bytes).sum()
    }

    pub fn read(&self, command_matcher: Option<CommandMatcher>) -> Past {
        let command = ProcessId { pid: 0, start: 0 };
        let mut registry = AgentRegistry::new(command);
        registry.command_matcher = command_matcher;
        registry.excerpts = Excerpts::RepeatsAndFailures;
        let mut agent = registry.register(&self.kind().to_string(), self.kind(), Some(command), AgentFlags::default());
        registry.observations.clear();
        let mut past = Past::default();
        for thread in &self.threads {
            let mut last_at = None;
            (self.profile.archive.read)(thread, &mut |at, reading| {
                let id = match &reading {
                    Reading::Step { id, .. } | Reading::Usage { id, .. } => id.as_deref(),
                    _ => None,
                };
                let id = id.map(|id| xxhash_rust::xxh3::xxh3_64(id.as_bytes()));
                if let Reading::UnknownRow(kind) = &reading {
                    past.count_unknown(kind);
                } else if !matches!(reading, Reading::Said(_)) {
                    registry.take(&mut agent, reading);
                }
                // Observations wait for the first row that has a time.
                last_at = at.or(last_at);
                if let Some(at) = last_at {
                    past.events.extend(registry.observations.drain(..).map(|observation| Event {
                        at,
                        id,
                        observation,
                    }));
                }
            });
        }
        let delegates = |event: &Event| matches!(&event.observation, Observation::StepTaken { step, .. } if !step.failed && DELEGATING_TOOLS.contains(&&*step.tool));
        past.lacks_sub_agents = self.threads.len() == 1 && past.events.iter().any(delegates);
        let at = past.events.last().map_or(self.main().modified, |last| last.at);
        let rest = registry.observations.into_iter().chain(registry.panics.report(true, &[]));
        past.events.extend(rest.map(|observation| Event { at, id: None, observation }));
        past.events.sort_by_key(|event| event.at);
        past
    }
}

impl Past {
    /// Only so many kinds are told apart, since a file that is no transcript could have any number.
    fn count_unknown(&mut self, kind: &str) {
        const MAX_KINDS: usize = 100;
        let kind = crate::redact::quote(kind, 60);
        let has_room = self.unknown_rows.len() < MAX_KINDS || self.unknown_rows.contains_key(&kind);
        *self.unknown_rows.entry(if has_room { kind } else { "other".to_owned() }).or_default() += 1;
    }
}
