//! The Gemini CLI adapter. Gemini holds no file open and records no pid, so we search its memory for its conversation.

use super::accounts::{Variables, billing, first_set, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::{has_option, insert, take_options};
use super::routing::{Router, Service};
use super::transcript::{Row, Transcripts};
use crate::files::list;
use crate::json::{content_text, input_text, items, number, sum, text};
use crate::processes::{Entry, is_portable, is_running};
use crate::provider_errors::classify;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind, ModelCall, Tokens};
use procfs_core::FromRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};
use regex::bytes::RegexSet;
use serde_json::Value;
use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

pub const PROFILE: Profile = Profile {
    kind: AgentKind::Gemini,
    major_version: "0",
    is_program: |program| is_named(program, "gemini") || program.ends_with("gemini-cli/dist/index.js"),
    is_one_shot: |arguments| has_option(arguments, &["-p", "--prompt"]),
    is_busy: |screen| screen.bottom_contains(8, "(esc to cancel"),
    dialog: |screen| {
        // The input box and the status line give way to a framed list with one choice marked.
        let is_framed = screen.lines.iter().rfind(|line| !line.trim().is_empty())?.trim_start().starts_with('╰');
        let is_open = is_framed && screen.bottom_lines(10).iter().any(|line| line.starts_with("● "));
        is_open.then(|| screen.dialog_text(&["? "]))
    },
    prompt_signs: &[">", "*"],
    resume: |arguments, conversation, message| {
        let option = if has_option(arguments, &["-p", "--prompt"]) { "--prompt" } else { "--prompt-interactive" };
        let replaced =
            ["-p", "--prompt", "-i", "--prompt-interactive", "-r", "--resume", "--session-id", "-w", "--worktree"];
        take_options(arguments, &replaced);
        insert(arguments, 1, &["--resume", conversation, option, message]);
        Some(())
    },
    route,
    known_files: |variables| ["oauth_creds.json", "settings.json"].map(|name| home(variables).join(name)).into(),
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
            transcripts: Transcripts::default(),
        })
    },
};

fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "GEMINI_CLI_HOME", "").join(".gemini")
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
    transcripts: Transcripts,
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
        if let Some(main) = self.transcripts.main() {
            self.transcripts.add_sub_agents(&main.with_file_name(&self.id));
        }
        self.transcripts.read(readings, self.since, read_row);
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
            (self.transcripts, self.id) = (Transcripts::of(file), id.clone());
            readings.push(Reading::Conversation { id, version: None });
        }
        self.read_transcripts(readings);
    }

    /// Only the main activity, since a sub-agent runs inside one of its parent's tool calls.
    fn activities(&self) -> Vec<Activity> {
        self.transcripts.activities().into_iter().take(1).collect()
    }

    fn is_behind(&self) -> bool {
        self.transcripts.is_behind()
    }
}

/// A message is written again, under the same id, each time that it gains something.
pub(super) fn read_row(value: &Value, mut row: Row<'_>, is_sub_agent: bool) {
    let content = content_text(&value["content"]);
    let is_tool_result = value["content"][0].get("functionResponse").is_some();
    match value["type"].as_str().unwrap_or_default() {
        "user" if content.starts_with("<session_context>") => {}
        "user" if is_sub_agent || is_tool_result || content.starts_with("System: ") => row.enter(Activity::Thinking),
        "user" => row.prompt(content),
        "gemini" => {
            if let Some(used) = value.get("tokens").filter(|used| used.is_object()) {
                let input_tokens = sum([&used["input"], &used["tool"]]);
                let output_tokens = sum([&used["output"], &used["thoughts"]]);
                let tokens = Tokens { input_tokens, cached_tokens: number(&used["cached"]), output_tokens };
                let call = ModelCall { tokens, ..ModelCall::default() };
                row.usage(Some(text(&value["id"])), value["model"].as_str(), call);
            }
            let calls = items(&value["toolCalls"]);
            if calls.is_empty() {
                row.enter(if content.is_empty() { Activity::Thinking } else { Activity::Idle });
            }
            for call in calls {
                read_call(call, &mut row);
            }
        }
        "error" => row.fail(content.clone(), classify(None, &content, Timestamp::now()), true),
        "info" if content.starts_with("Request cancelled") => row.enter(Activity::Idle),
        _ => {}
    }
}

fn read_call(call: &Value, row: &mut Row<'_>) {
    row.open_call(&call["id"], &call["name"], input_text(&call["args"]));
    if !matches!(call["status"].as_str(), Some("success" | "error" | "cancelled")) {
        return;
    }
    row.at = call["timestamp"].as_str().and_then(|text| text.parse().ok());
    let response = &call["result"][0]["functionResponse"]["response"];
    let wrapped = text(response.get("output").unwrap_or(response));
    let is_wrapping = |line: &str| line.ends_with("untrusted_context>") || line.starts_with("Process Group PGID: ");
    let lines: Vec<_> = wrapped.lines().filter(|line| !is_wrapping(line)).collect();
    // The status is `success` whatever the command's exit code.
    let failed = call["status"] != "success" || lines.last().is_some_and(|line| line.starts_with("Exit Code: "));
    let output = lines.join("\n").trim_start_matches("Output: ").to_owned();
    if let Some(asked) = row.close_call(&call["id"]) {
        row.step(&call["id"], Call { output, failed, ..asked });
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
