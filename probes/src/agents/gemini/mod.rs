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
use super::memory_search::{self, Candidate, MemorySearch};
use super::past::{self, Archive, Sink, Stored};
use super::routing::{Router, Service};
use super::transcript::{Rows, Transcripts, is_json_lines};
use crate::files::list;
use crate::json::{items, text};
use crate::processes::Entry;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind, ProcessId};
use rows::Thread;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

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
    variable_prefix: "GEMINI_",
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
            search: MemorySearch::new(process),
            launcher: None,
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

struct Gemini {
    home: PathBuf,
    directory: PathBuf,
    since: Timestamp,
    search: MemorySearch,
    /// The process that only starts a worker with a larger heap. The launcher has no conversation, and ends last.
    launcher: Option<ProcessId>,
    id: String,
    from_hook: Option<(PathBuf, String)>,
    transcripts: Option<Transcripts<Thread>>,
}

/// Gemini reads other conversations to tidy them up, but builds the path of the plans only for its own.
fn candidate(file: &Path) -> Option<Candidate> {
    let header = memory_search::header(file)?;
    let (conversation, began) = (text(&header["sessionId"]), text(&header["startTime"]).parse().ok());
    Some(Candidate { mark: format!("/{conversation}/plans"), conversation, began })
}

impl Gemini {
    fn find_conversation(&mut self, process: Option<&Entry>) -> Option<(PathBuf, String)> {
        if let Some((file, id)) = &self.from_hook {
            return (*id != self.id && file.exists()).then(|| (file.clone(), id.clone()));
        }
        let projects = json(&self.home.join("projects.json"));
        let project = projects["projects"][self.directory.to_str()?].as_str()?;
        self.search.find(&self.home.join("tmp").join(project).join("chats"), process, candidate)
    }

    fn read_transcripts(&mut self, readings: &mut Vec<Reading>) {
        if let Some(transcripts) = &mut self.transcripts {
            let sub_agents = list(&transcripts.main.path().with_file_name(&self.id));
            transcripts.read(sub_agents.filter(|file| is_json_lines(file)), readings);
        }
    }
}

impl Adapter for Gemini {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        if let [launcher, _, ..] = processes {
            self.launcher = Some(launcher.id);
        }
        let worker = processes.last().copied().filter(|process| Some(process.id) != self.launcher);
        if let Some((file, id)) = self.find_conversation(worker) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::watch_tests::Script;
    use serde_json::json;
    use std::fs;

    #[test]
    fn a_conversation_is_found_after_the_worker_has_exited_and_before_the_launcher_has() {
        let scripts = [Script::start("gemini"), Script::start("gemini")];
        let [launcher, worker] = scripts.each_ref().map(|script| script.tree().entries.remove(0));
        let (mut gemini, mut readings) = ((PROFILE.open)(&launcher, Timestamp::UNIX_EPOCH), Vec::new());
        gemini.read(&[&launcher, &worker], &mut readings);

        let (home, directory) = (home(&|name| launcher.variable(name)), launcher.directory().unwrap());
        fs::create_dir_all(home.join("tmp/work/chats")).unwrap();
        let projects = json!({ "projects": { directory.to_str().unwrap(): "work" } });
        fs::write(home.join("projects.json"), projects.to_string()).unwrap();
        let transcript = fs::File::create(home.join("tmp/work/chats/session.jsonl")).unwrap();
        serde_json::to_writer(&transcript, &json!({ "sessionId": "one", "startTime": Timestamp::now() })).unwrap();
        // The clock that stamps a file is coarser than the one that dates the process.
        transcript.set_modified(std::time::SystemTime::now()).unwrap();
        gemini.read(&[&launcher], &mut readings);
        assert!(matches!(&readings[..], [Reading::Conversation { id, .. }] if id == "one"));
    }
}
