//! The Claude Code adapter. `sessions/<pid>.json` names each process's conversation, even when many share a directory.

mod background;
mod errors;
mod hooks;
pub mod rows;

use super::accounts::{Variables, billing, first_set, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::{drop_flags, has_option, insert, take_options};
use super::dialogs::DialogLayout;
use super::hooks::HookSupport;
use super::past::{self, Archive, Stored};
use super::routing::{ANTHROPIC, Router};
use super::transcript::{Transcripts, is_json_lines, name_starts_with};
use crate::files::{files_below, list, read_json};
use crate::json::text;
use crate::processes::{Entry, is_portable};
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind};
use rows::Thread;
use serde_json::Value;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub const PROFILE: Profile = Profile {
    kind: AgentKind::Claude,
    major_version: "2",
    is_program: |program| {
        let is_in = |folder| program.parent().is_some_and(|parent| parent.ends_with(folder));
        is_named(program, "claude") || is_named(program, "cli") && is_in("claude-code") || is_in("claude/versions")
    },
    is_one_shot,
    is_busy: |screen| screen.bottom_contains(3, "esc to interrupt"),
    dialog: |screen| {
        let is_open = screen.bottom_lines(1).concat().to_lowercase().contains("esc to cancel");
        let question = screen.bottom_lines(24).into_iter().rfind(|line| line.ends_with('?'));
        is_open.then(|| screen.dialog_text(question.as_slice()))
    },
    dialog_layout: DialogLayout {
        top: |lines| {
            // A question has a second rule, above its last choice.
            let first_choice = lines.iter().rposition(|line| line.contains(" 1. ")).unwrap_or(lines.len());
            lines[..first_choice].iter().rposition(|line| line.starts_with("───"))
        },
        allow_once: "Yes",
        own_words: "Type something",
    },
    hooks: HookSupport { attach: hooks::attach, is_only_for_rules: false, answers_dialogs: true },
    prompt_signs: &["❯", ">"],
    resume,
    read_ending: errors::read_ending,
    archive: Archive {
        folders: |variables| vec![home(variables).join("projects")],
        find: find_stored,
        read: past::read_lines::<Thread>,
    },
    route,
    known_files: |variables| {
        let home = home(variables);
        let state = folder(variables, "CLAUDE_CONFIG_DIR", "").join(".claude.json");
        vec![home.join(".credentials.json"), home.join("settings.json"), state]
    },
    variable_prefix: "CLAUDE_",
    login_variables: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"],
    billing: |variables| {
        let keys = ["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"];
        let has_login = json(&home(variables).join(".credentials.json"))["claudeAiOauth"].is_object()
            || variables("CLAUDE_CODE_OAUTH_TOKEN").is_some();
        billing(first_set(variables, &keys), has_login.then(|| "your Claude subscription".to_owned()), has_login)
    },
    open: |process, since| {
        let home = home(&|name| process.variable(name));
        Box::new(Claude { home, since, is_one_shot: is_one_shot(process), session: Value::Null, transcripts: None })
    },
};

fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "CLAUDE_CONFIG_DIR", ".claude")
}

fn is_one_shot(process: &Entry) -> bool {
    let arguments = process.arguments();
    has_option(&arguments, &["-p", "--print"]) && !has_option(&arguments, &["--input-format"])
}

fn is_sub_agent_file(file: &Path) -> bool {
    is_json_lines(file) && name_starts_with(file, "agent-")
}

/// A workflow's agents lie deepest, in `<id>/subagents/workflows/<run>/`.
fn sub_agent_files(main: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    files_below(&main.with_extension("").join("subagents"), 5).filter(|file| is_sub_agent_file(file))
}

fn find_stored(file: &Path, head: &str) -> Vec<Stored> {
    if !is_json_lines(file)
        || !["\"parentUuid\"", "\"leafUuid\"", "\"messageId\"", "\"sessionId\""].iter().any(|key| head.contains(key))
    {
        return Vec::new();
    }
    // Before 2.1 a sub-agent's file lay beside its conversation's, and only its rows name that conversation.
    let name = |path: &Path| Some(path.file_stem()?.to_string_lossy().into_owned());
    let parent =
        file.ancestors().find(|folder| folder.ends_with("subagents")).and_then(|folder| name(folder.parent()?));
    let is_sub_agent = is_sub_agent_file(file);
    let id = if is_sub_agent { parent.or_else(|| past::text_field(head, "sessionId")) } else { name(file) };
    let directory = past::text_field(head, "cwd").map(PathBuf::from);
    id.map(|id| Stored::in_file(id, file, is_sub_agent, directory)).into_iter().collect()
}

struct Claude {
    home: PathBuf,
    since: Timestamp,
    is_one_shot: bool,
    session: Value,
    transcripts: Option<Transcripts<Thread>>,
}

impl Claude {
    fn session(&self, process: &Entry) -> Option<Value> {
        let file = self.home.join(format!("sessions/{}.json", process.id.pid));
        let session: Value = read_json(&file)?;
        // A killed agent leaves its file behind for the next owner of the pid.
        let is_own = match session["procStart"].as_str() {
            // The portable back end does not know the start time in kernel ticks.
            _ if is_portable() => file.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default() <= process.age(),
            start => start.is_none_or(|start| start == process.id.start.to_string()),
        };
        is_own.then_some(session)
    }

    fn read_transcripts(&mut self, readings: &mut Vec<Reading>) {
        if let Some(id) = self.session["sessionId"].as_str().filter(|_| self.transcripts.is_none()) {
            let mut candidates = list(&self.home.join("projects")).map(|project| project.join(format!("{id}.jsonl")));
            self.transcripts = candidates.find(|file| file.exists()).map(|file| Transcripts::new(file, self.since));
        }
        if let Some(transcripts) = &mut self.transcripts {
            transcripts.read(sub_agent_files(transcripts.main.path()), readings);
        }
    }
}

impl Adapter for Claude {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        if let Some(session) = processes.iter().find_map(|process| self.session(process)) {
            // `/clear` and `/resume` move the same process to another conversation.
            if session["sessionId"] != self.session["sessionId"] {
                self.read_transcripts(readings);
                self.transcripts = None;
                let version = session["version"].as_str().map(str::to_owned);
                readings.push(Reading::Conversation { id: text(&session["sessionId"]), version });
            }
            self.session = session;
        }
        self.read_transcripts(readings);
    }

    /// The session file knows of dialogs, interruptions and hooks, which the transcript does not show.
    fn activities(&self) -> Vec<Activity> {
        let status = self.session["status"].as_str();
        if status == Some("waiting") {
            return vec![Activity::Dialog { text: text(&self.session["waitingFor"]) }];
        }
        let Some(transcripts) = &self.transcripts else { return Vec::new() };
        let Some(main) = transcripts.main.activity() else { return Vec::new() };
        let background = &transcripts.main.rows.format.background;
        let main = match (status, main) {
            (Some("idle" | "shell"), failed @ Activity::IdleAfterError { .. }) => return vec![failed],
            // `shell` is idle with a command in the background, which may be a server that never ends.
            (Some("idle" | "shell"), _) => return vec![Activity::Idle],
            (_, Activity::Idle) if self.is_one_shot => background.awaited().unwrap_or(Activity::Idle),
            // Only an interface keeps its status up to date. It is busy while a hook runs or a sub-agent works.
            (Some("busy"), Activity::Idle) if self.session["entrypoint"] == "cli" => {
                background.running_agent().unwrap_or(Activity::Thinking)
            }
            (_, main) => main,
        };
        [main].into_iter().chain(transcripts.sub_agent_activities()).collect()
    }

    fn unfinished_work(&self) -> Vec<String> {
        let Some(transcripts) = &self.transcripts else { return Vec::new() };
        let has_busy_agent = transcripts.sub_agent_activities().any(|activity| !activity.is_at_rest());
        transcripts.main.rows.format.background.unfinished(has_busy_agent, self.is_one_shot)
    }

    fn is_behind(&self) -> bool {
        self.transcripts.as_ref().is_some_and(Transcripts::is_behind)
    }
}

/// Claude Code takes the first of two prompts, so the old prompt can stay on the command line.
fn resume(arguments: &mut Vec<OsString>, conversation: Option<&str>, message: &str) -> Option<()> {
    if has_option(arguments, &["--no-session-persistence", "--input-format"]) {
        return None;
    }
    take_options(arguments, &["-r", "--resume", "--session-id", "--from-pr", "-w", "--worktree"]);
    drop_flags(arguments, &["-c", "--continue", "--fork-session"]);
    if let Some(conversation) = conversation {
        insert(arguments, 1, &["--resume", conversation]);
    }
    insert(arguments, 1, &[message]);
    Some(())
}

/// A base URL in any settings file beats the variable, and `--settings` beats them all.
fn route(router: &mut Router<'_>) {
    const VARIABLE: &str = "ANTHROPIC_BASE_URL";
    router.by_variable(ANTHROPIC, VARIABLE);
    let mut arguments = router.arguments.clone();
    let given = take_options(&mut arguments, &["--settings"]).pop();
    let mut given = given.map_or_else(
        || serde_json::json!({}),
        |given| serde_json::from_str(&given).unwrap_or_else(|_| json(given.as_ref())),
    );
    let user_file = home(router.variables).join("settings.json");
    let files = [".claude/settings.local.json".into(), ".claude/settings.json".into(), user_file];
    let url_in = |layer: &Value| layer["env"][VARIABLE].as_str().map(str::to_owned);
    let user_url = url_in(&given).or_else(|| files.iter().find_map(|file| url_in(&json(file))));
    let is_editable = given.is_object() && (given["env"].is_object() || given["env"].is_null());
    if user_url.is_some() && is_editable {
        given["env"][VARIABLE] = router.route(ANTHROPIC.name, ANTHROPIC, user_url).into();
        if let Some(file) = router.folder.as_ref().map(|folder| folder.join("settings.json"))
            && std::fs::write(&file, given.to_string()).is_ok()
        {
            arguments.splice(1..1, ["--settings".into(), file.into()]);
            router.arguments = arguments;
        }
    }
}
