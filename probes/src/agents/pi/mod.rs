//! The pi adapter. pi holds no file open, records no pid and erases its own arguments a moment after its start.
//!
//! Its conversation is named by `--session` or by our extension, or else it is searched for in pi's memory.

mod launch;
mod rows;

use super::accounts::{Variables, billing, folder, json};
use super::adapter::{Adapter, Profile, Reading};
use super::arguments::{has_option, take_options};
use super::dialogs::DialogLayout;
use super::hooks::HookSupport;
use super::memory_search::{self, Candidate, MemorySearch};
use super::past::{self, Archive, Stored};
use super::transcript::Transcript;
use crate::files::list;
use crate::json::text;
use crate::processes::Entry;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind};
use rows::Thread;
use std::ffi::OsString;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

const DEFAULT_RETRIES: u64 = 3;
/// A transcript's newest row is looked for in this many bytes at its end.
const END_READ: u64 = 1 << 20;

pub const PROFILE: Profile = Profile {
    kind: AgentKind::Pi,
    major_version: "0",
    is_program,
    is_one_shot,
    is_busy: |screen| screen.bottom_contains(4, " Working...") || screen.bottom_contains(4, " to cancel)"),
    // Only an extension opens one. The two lines of the footer stay below it.
    dialog: |screen| {
        let is_hint =
            |line: &&str| line.contains(" cancel") && (line.contains(" select ") || line.contains(" submit "));
        screen.bottom_lines(4).iter().any(is_hint).then(|| screen.dialog_text(&[]))
    },
    dialog_layout: DialogLayout {
        top: |lines| {
            lines.iter().enumerate().filter(|(_, line)| line.starts_with("───")).nth_back(1).map(|(row, _)| row)
        },
        allow_once: "Allow once",
        own_words: "Type your own answer",
    },
    hooks: HookSupport { attach: launch::attach, is_only_for_rules: false, answers_dialogs: false },
    prompt_signs: &[""],
    resume: launch::resume,
    read_ending: |_, _, _| {},
    archive: Archive {
        folders: |variables| vec![chosen_session_folder(variables).unwrap_or_else(|| home(variables).join("sessions"))],
        find: find_stored,
        read: past::read_lines::<Thread>,
    },
    route: launch::route,
    known_files: |variables| {
        ["auth.json", "settings.json", "models.json"].map(|name| home(variables).join(name)).into()
    },
    variable_prefix: "PI_",
    login_variables: &[],
    billing: |variables| {
        let logins = json(&home(variables).join("auth.json"));
        let providers: Vec<_> = logins.as_object()?.keys().map(String::as_str).collect();
        let account = format!("the provider of the chosen model: {}", providers.join(", "));
        billing(None, (!providers.is_empty()).then_some(account), false)
    },
    open: |process, since| Box::new(Pi::new(process, since)),
};

fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "PI_CODING_AGENT_DIR", ".pi/agent")
}

/// Many a small program is called `pi`, so the name counts only for an installed one, and only for a user of the agent.
fn is_program(program: &Path) -> bool {
    let is_installed = || {
        let folder = program.parent().and_then(Path::file_name);
        folder.is_none_or(|folder| ["bin", ".bin", "pi"].iter().any(|known| folder == *known))
    };
    program.ends_with("pi-coding-agent/dist/cli.js")
        || program.ends_with("pi") && is_installed() && home(&|name| std::env::var_os(name)).exists()
}

/// With its arguments erased, a pi that reads a pipe may be serving another program, and is not taken for one-shot.
fn is_one_shot(process: &Entry) -> bool {
    let mut arguments = process.arguments();
    match take_options(&mut arguments, &["--mode"]).pop().as_deref() {
        Some("rpc") => false,
        Some("json") => true,
        _ => has_option(&arguments, &["-p", "--print"]) || arguments.len() > 1 && process.is_redirected(0),
    }
}

fn chosen_session_folder(variables: Variables<'_>) -> Option<PathBuf> {
    let from_settings = || Some(json(&home(variables).join("settings.json"))["sessionDir"].as_str()?.into());
    let chosen = PathBuf::from(variables("PI_CODING_AGENT_SESSION_DIR").or_else(from_settings)?);
    Some(chosen.strip_prefix("~").map_or(chosen.clone(), |below| folder(variables, "HOME", "").join(below)))
}

/// Where a pi with these arguments keeps the conversations of `directory`.
fn session_folder(arguments: &[OsString], variables: Variables<'_>, directory: &Path) -> PathBuf {
    let given = take_options(&mut arguments.to_vec(), &["--session-dir"]).pop().map(PathBuf::from);
    let name = directory.to_string_lossy().trim_start_matches('/').replace(['/', '\\', ':'], "-");
    let default = || home(variables).join("sessions").join(format!("--{name}--"));
    directory.join(given.or_else(|| chosen_session_folder(variables)).unwrap_or_else(default))
}

/// A transcript is named `TIME_ID.jsonl`, and pi takes any start of the id.
fn file_of(folder: &Path, id: &str) -> Option<PathBuf> {
    list(folder).find(|file| file.file_name().is_some_and(|name| name.to_string_lossy().contains(&format!("_{id}"))))
}

fn find_stored(file: &Path, head: &str) -> Vec<Stored> {
    let id = past::text_field(head, "id").filter(|_| head.starts_with(r#"{"type":"session","#));
    let directory = past::text_field(head, "cwd").map(PathBuf::from);
    id.map(|id| Stored::in_file(id, file, false, directory)).into_iter().collect()
}

/// pi reads other conversations to list them, so the mark is the id of the newest row, which most likely came after that.
fn candidate(file: &Path) -> Option<Candidate> {
    let (header, mut opened) = (memory_search::header(file)?, std::fs::File::open(file).ok()?);
    opened.seek(SeekFrom::Start(opened.metadata().ok()?.len().saturating_sub(END_READ))).ok()?;
    let mut end = Vec::new();
    opened.read_to_end(&mut end).ok()?;
    let end = String::from_utf8_lossy(&end);
    let mark = past::text_field(end.lines().rfind(|row| row.starts_with(r#"{"type":"#))?, "id")?;
    Some(Candidate { conversation: text(&header["id"]), mark, began: text(&header["timestamp"]).parse().ok() })
}

struct Pi {
    since: Timestamp,
    is_one_shot: bool,
    has_ended: bool,
    /// How often pi tries a failed call again.
    retries: u64,
    folder: PathBuf,
    search: MemorySearch,
    /// The transcript that `--session` or our extension has named. pi writes it only after the first answer.
    named: Option<PathBuf>,
    transcript: Option<Transcript<Thread>>,
}

impl Pi {
    fn new(process: &Entry, since: Timestamp) -> Self {
        let (mut arguments, variables) = (process.arguments(), &|name: &str| process.variable(name));
        let directory = process.directory().unwrap_or_default();
        let folder = session_folder(&arguments, variables, &directory);
        let named = take_options(&mut arguments, &["--session"]).pop().and_then(|session| {
            if session.contains(['/', '.']) { Some(directory.join(session)) } else { file_of(&folder, &session) }
        });
        let retry = &json(&home(variables).join("settings.json"))["retry"];
        Self {
            since,
            is_one_shot: is_one_shot(process),
            has_ended: false,
            retries: if retry["enabled"] == false {
                0
            } else {
                retry["maxRetries"].as_u64().unwrap_or(DEFAULT_RETRIES)
            },
            folder,
            search: MemorySearch::new(process),
            named,
            transcript: None,
        }
    }

    /// Only an interface can move to another conversation, with `/new` or `/resume`.
    fn find_transcript(&mut self, process: Option<&Entry>) -> Option<PathBuf> {
        if self.named.is_some() {
            return self.named.take_if(|file| file.exists());
        }
        let may_move = self.transcript.is_none() || !self.is_one_shot;
        may_move.then(|| self.search.find(&self.folder, process, candidate)).flatten().map(|(file, _)| file)
    }
}

impl Adapter for Pi {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        self.has_ended = processes.is_empty();
        self.transcript.iter_mut().for_each(|transcript| transcript.read(readings));
        let found = self.find_transcript(processes.last().copied());
        if let Some(file) = found.filter(|file| self.transcript.as_ref().is_none_or(|known| known.path() != file)) {
            self.transcript.insert(Transcript::new(file, false, self.since)).read(readings);
        }
    }

    fn take_conversation(&mut self, _: String, transcript: PathBuf) {
        self.named = Some(transcript);
    }

    /// pi writes nothing as it tries again or gives up, so a headless one that is still there after an error is at work.
    fn activities(&self) -> Vec<Activity> {
        let Some(transcript) = &self.transcript else { return Vec::new() };
        let has_given_up = self.has_ended || !self.is_one_shot && transcript.rows.format.errors_in_a_row > self.retries;
        Vec::from_iter(transcript.activity().map(|activity| match activity {
            Activity::Retrying { error, .. } if has_given_up => Activity::IdleAfterError { error },
            Activity::IdleAfterError { error } if self.is_one_shot && !self.has_ended => {
                Activity::Retrying { error, is_throttled: false }
            }
            other => other,
        }))
    }

    fn is_behind(&self) -> bool {
        self.transcript.as_ref().is_some_and(Transcript::is_behind)
    }
}
