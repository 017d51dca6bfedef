//! The Gemini CLI adapter. Gemini holds no file open and records no pid, so unless a hook names its conversation,
//! we search its memory for that.

mod errors;
pub(super) mod home;
pub mod rows;

use super::accounts::{Variables, billing, first_set, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::{has_option, insert, take_options};
use super::dialogs::DialogLayout;
use super::hooks::HookSupport;
use super::past::{self, Archive, Sink, Stored};
use super::routing::{Router, Service};
use super::transcript::{Rows, Transcripts, is_json_lines};
use crate::files::list;
use crate::json::{items, text};
use crate::processes::{Entry, is_portable, is_running};
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind};
use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};
use regex::bytes::RegexSet;
use rows::Thread;
use serde_json::Value;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

pub const PROFILE: Profile = Profile {
    kind: AgentKind::Gemini,
    major_version: "0",
    is_program: |program| is_named(program, "gemini") || program.ends_with("gemini-cli/dist/index.js"),
    is_one_shot,
    is_busy: |screen| screen.bottom_contains(8, "(esc to cancel"),
    dialog: |screen| {
        // The input box and the status line give way to a framed list with one choice marked.
        let is_framed = screen.lines.iter().rfind(|line| !line.trim().is_empty())?.trim_start().starts_with('╰');
        let is_open = is_framed
            && screen.bottom_lines(10).iter().any(|line| line.starts_with("● ") || line.starts_with("Enter to submit"));
        is_open.then(|| screen.dialog_text(&["? "]))
    },
    dialog_layout: DialogLayout {
        top: |lines| lines.iter().rposition(|line| line.starts_with('╭')),
        allow_once: "Allow once",
        own_words: "Enter a custom value",
    },
    hooks: HookSupport { attach: home::attach, is_only_for_rules: true, answers_dialogs: false },
    prompt_signs: &[">", "*"],
    resume,
    read_ending: errors::read_ending,
    archive: Archive { folders: |variables| vec![home(variables).join("tmp")], find: find_stored, read: read_stored },
    route,
    known_files: |variables| ["oauth_creds.json", "settings.json"].map(|name| home(variables).join(name)).into(),
    login_variables: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
    billing: |variables| match login_kind(variables).as_deref() {
        Some("oauth-personal") => billing(None, Some("your Google account's plan".to_owned()), true),
        Some("vertex-ai") => billing(None, Some("your Google Cloud project, by use".to_owned()), false),
        _ => billing(first_set(variables, &["GEMINI_API_KEY"]), None, false),
    },
    open: |process, since| {
        Box::new(Gemini {
            home: home(&|name| process.variable(name)),
            directory: process.directory().unwrap_or_default(),
            since,
            process_start: SystemTime::now() - process.age(),
            tries: HashMap::new(),
            next_try: Instant::now(),
            id: String::new(),
            from_hook: None,
            transcripts: None,
        })
    },
};

fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "GEMINI_CLI_HOME", "").join(".gemini")
}

/// Gemini is also headless in CI and without a terminal, unless it serves an editor or runs one of its own commands.
fn is_one_shot(process: &Entry) -> bool {
    let arguments = process.arguments();
    let serves = ["--acp", "--experimental-acp", "mcp", "extensions", "skills", "hooks", "gemma", "models"];
    let is_in_ci =
        ["CI", "GITHUB_ACTIONS"].iter().any(|name| process.variable(name).is_some_and(|value| value == "true"));
    let has_no_interface = is_in_ci || process.is_redirected(0) || process.is_redirected(1);
    has_option(&arguments, &["-p", "--prompt"]) || has_no_interface && !has_option(&arguments, &serves)
}

/// Gemini refuses `--prompt` beside a bare prompt, and `--prompt-interactive` with no terminal. It takes a bare prompt
/// in both modes, and adds the old one's words to it.
#[expect(clippy::unnecessary_wraps, reason = "other CLIs cannot always be resumed")]
fn resume(arguments: &mut Vec<OsString>, conversation: Option<&str>, message: &str) -> Option<()> {
    let prompts = [["-p", "--prompt"], ["-i", "--prompt-interactive"]];
    let option = prompts.iter().find(|names| has_option(arguments, &names[..])).map(|[_, long]| *long);
    take_options(arguments, prompts.as_flattened());
    take_options(arguments, &["-r", "--resume", "--session-id", "--session-file", "-w", "--worktree"]);
    let resumed = conversation.into_iter().flat_map(|id| ["--resume", id]);
    insert(arguments, 1, &option.into_iter().chain([message]).chain(resumed).collect::<Vec<_>>());
    Some(())
}

/// A sub-agent's file lies in a folder that is named after its parent's conversation.
fn find_stored(file: &Path, head: &str) -> Vec<Stored> {
    let Some(id) = past::text_field(head, "sessionId").filter(|_| past::text_field(head, "projectHash").is_some())
    else {
        return Vec::new();
    };
    let is_sub_agent = past::text_field(head, "kind").is_some_and(|kind| kind == "subagent");
    let parent = file.parent().and_then(Path::file_name).filter(|name| is_sub_agent && *name != "chats");
    let project = file.ancestors().find(|folder| folder.ends_with("chats")).and_then(Path::parent);
    let directory = project.and_then(|project| std::fs::read_to_string(project.join(".project_root")).ok());
    let id = parent.map_or(id, |name| name.to_string_lossy().into_owned());
    vec![Stored::in_file(id, file, is_sub_agent, directory.map(|directory| directory.trim().into()))]
}

/// Older versions keep a conversation as one JSON document.
fn read_stored(stored: &Stored, sink: Sink<'_>) {
    if is_json_lines(&stored.file) {
        return past::read_lines::<Thread>(stored, sink);
    }
    let mut rows = Rows::<Thread>::new(&stored.file, stored.is_sub_agent, Timestamp::MIN);
    let document = json(&stored.file);
    if document.is_null() {
        sink(None, Reading::Missed(format!("{} is not JSON", stored.file.display())));
    }
    for message in items(&document["messages"]) {
        let mut readings = Vec::new();
        let at = rows.read_row(message, &mut readings);
        for reading in readings {
            sink(at, reading);
        }
    }
}

/// A memory search takes a few tenths of a second, so each conversation is searched for at most this many times.
const TRIES: u8 = 3;
const TRY_EVERY: Duration = Duration::from_secs(2);
const CHUNK: usize = 1 << 20;
const OVERLAP: usize = 128;

struct Gemini {
    home: PathBuf,
    directory: PathBuf,
    since: Timestamp,
    process_start: SystemTime,
    /// For each transcript: how many searches failed to find it, and its length at the last search.
    tries: HashMap<PathBuf, (u8, u64)>,
    next_try: Instant,
    id: String,
    from_hook: Option<(PathBuf, String)>,
    transcripts: Option<Transcripts<Thread>>,
}

impl Gemini {
    /// This project's transcripts that were written since the process began, each with its header.
    fn candidates(&self) -> Option<Vec<(PathBuf, u64, Value)>> {
        let projects = json(&self.home.join("projects.json"));
        let chats = self.home.join("tmp").join(projects["projects"][self.directory.to_str()?].as_str()?).join("chats");
        let candidate = |file: PathBuf| {
            let is_recent = |found: &Metadata| found.modified().is_ok_and(|at| at >= self.process_start);
            let found = file.metadata().ok().filter(|found| found.is_file() && is_recent(found))?;
            let is_settled =
                self.tries.get(&file).is_some_and(|(tries, length)| *tries >= TRIES || *length == found.len());
            let opened = File::open(&file).ok().filter(|_| !is_settled)?;
            let header = BufReader::new(opened.take(CHUNK as u64)).lines().next()?.ok()?;
            Some((file, found.len(), serde_json::from_str(&header).ok()?))
        };
        Some(list(&chats).filter_map(candidate).collect())
    }

    fn find_conversation(&mut self, process: Option<&Entry>) -> Option<(PathBuf, String)> {
        if let Some((file, id)) = &self.from_hook {
            return (*id != self.id && file.exists()).then(|| (file.clone(), id.clone()));
        }
        let mut candidates = self.candidates().filter(|candidates| !candidates.is_empty())?;
        let is_untried = candidates.iter().any(|(file, ..)| !self.tries.contains_key(file));
        if !is_untried && process.is_some() && Instant::now() < self.next_try {
            return None;
        }
        // Gemini reads other conversations to tidy them up, but builds this path only for its own.
        let marks =
            candidates.iter().map(|(.., header)| regex::escape(&format!("/{}/plans", text(&header["sessionId"]))));
        let marks = RegexSet::new(marks).ok()?;
        let index = match process.and_then(|process| search_memory(process, &marks)) {
            Some(found) => found,
            // Memory cannot be searched. If exactly one conversation began after the process did, take that one.
            None if self.id.is_empty() && process.is_none_or(|process| is_portable() || !is_running(process.id)) => {
                let began = |header: &Value| {
                    header["startTime"].as_str()?.parse::<Timestamp>().ok().and_then(|at| SystemTime::try_from(at).ok())
                };
                (candidates.len() == 1 && began(&candidates[0].2)? >= self.process_start).then_some(0)
            }
            None => None,
        };
        self.next_try = Instant::now() + TRY_EVERY;
        for (position, (file, length, _)) in candidates.iter().enumerate() {
            let tries =
                if Some(position) == index { TRIES } else { self.tries.get(file).map_or(0, |(tries, _)| *tries) + 1 };
            self.tries.insert(file.clone(), (tries, *length));
        }
        let (file, _, header) = candidates.swap_remove(index?);
        Some((file, text(&header["sessionId"])))
    }

    fn read_transcripts(&mut self, readings: &mut Vec<Reading>) {
        if let Some(transcripts) = &mut self.transcripts {
            let sub_agents = list(&transcripts.main.path().with_file_name(&self.id));
            transcripts.read(sub_agents.filter(|file| is_json_lines(file)), readings);
        }
    }
}

/// The index of the first mark found in the heap. `None` when the heap cannot be read. No memory is kept.
#[expect(clippy::option_option, reason = "unreadable is not the same as absent")]
fn search_memory(process: &Entry, marks: &RegexSet) -> Option<Option<usize>> {
    let memory = File::open(process.detail("mem")?).ok()?;
    let regions = MemoryMaps::from_file(process.detail("maps")?).ok()?.into_iter();
    let heaps = regions.filter(|region| {
        region.perms.contains(MMPermissions::WRITE) && matches!(region.pathname, MMapPath::Heap | MMapPath::Anonymous)
    });
    let mut chunk = vec![0; CHUNK];
    for (start, end) in heaps.map(|region| region.address) {
        for address in (start..end).step_by(CHUNK - OVERLAP) {
            let wanted = usize::try_from(end - address).map_or(CHUNK, |rest| rest.min(CHUNK));
            let length = memory.read_at(&mut chunk[..wanted], address).unwrap_or(0);
            if marks.is_match(&chunk[..length]) {
                return Some(marks.matches(&chunk[..length]).iter().next());
            }
        }
    }
    is_running(process.id).then_some(None)
}

impl Adapter for Gemini {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        // The first process only starts the second with more memory.
        if let Some((file, id)) = self.find_conversation(processes.last().copied()) {
            self.read_transcripts(readings);
            (self.transcripts, self.id) = (Some(Transcripts::new(file, self.since)), id.clone());
            readings.push(Reading::Conversation { id, version: None });
        }
        self.read_transcripts(readings);
    }

    fn take_conversation(&mut self, id: String, transcript: PathBuf) {
        self.from_hook = Some((transcript, id));
    }

    /// Only the main activity, since a sub-agent runs inside one of its parent's tool calls.
    fn activities(&self) -> Vec<Activity> {
        self.transcripts.iter().filter_map(|transcripts| transcripts.main.activity()).collect()
    }

    fn is_behind(&self) -> bool {
        self.transcripts.as_ref().is_some_and(Transcripts::is_behind)
    }
}

fn route(router: &mut Router<'_>) {
    let (default, variable) = match login_kind(router.variables).as_deref() {
        Some("oauth-personal") => ("https://cloudcode-pa.googleapis.com", "CODE_ASSIST_ENDPOINT"),
        // With no kind of login chosen, it takes a base URL for one, and then refuses that.
        Some("vertex-ai") | None => {
            return router.add_gap("Gemini is routed only with an API key or a Google login chosen in its settings");
        }
        Some(_) => ("https://generativelanguage.googleapis.com", "GOOGLE_GEMINI_BASE_URL"),
    };
    let credentials = &["GEMINI_API_KEY", "GEMINI_CLI_HOME"];
    router.by_variable(Service { name: "gemini", default, credentials }, variable);
}

fn login_kind(variables: Variables<'_>) -> Option<String> {
    json(&home(variables).join("settings.json"))["security"]["auth"]["selectedType"].as_str().map(str::to_owned)
}
