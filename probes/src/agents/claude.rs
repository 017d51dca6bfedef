//! The Claude Code adapter. `sessions/<pid>.json` names each process's conversation, even when many share a directory.

use super::accounts::{Variables, billing, first_set, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::{drop_flags, has_option, insert, take_options};
use super::routing::{ANTHROPIC, Router};
use super::transcript::{Row, Transcripts};
use crate::files::{list, read_json};
use crate::json::{content_text, input_text, items, number, sum, text};
use crate::processes::{Entry, is_portable};
use crate::provider_errors::classify;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind, ModelCall, ProviderError, ProviderErrorKind, Tokens};
use serde_json::Value;
use std::ffi::OsString;
use std::path::PathBuf;

pub const PROFILE: Profile = Profile {
    kind: AgentKind::Claude,
    major_version: "2",
    is_program: |program| {
        let is_in = |folder| program.parent().is_some_and(|parent| parent.ends_with(folder));
        is_named(program, "claude") || is_named(program, "cli") && is_in("claude-code") || is_in("claude/versions")
    },
    is_one_shot: |arguments| has_option(arguments, &["-p", "--print"]) && !has_option(arguments, &["--input-format"]),
    is_busy: |screen| screen.bottom_contains(3, "esc to interrupt"),
    dialog: |screen| {
        let is_open = screen.bottom_lines(1).concat().to_lowercase().contains("esc to cancel");
        let question = screen.bottom_lines(24).into_iter().rfind(|line| line.ends_with('?'));
        is_open.then(|| screen.dialog_text(question.as_slice()))
    },
    prompt_signs: &["❯", ">"],
    resume,
    route,
    known_files: |variables| {
        let home = home(variables);
        let state = folder(variables, "CLAUDE_CONFIG_DIR", "").join(".claude.json");
        vec![home.join(".credentials.json"), home.join("settings.json"), state]
    },
    billing: |variables| {
        let keys = ["CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY"];
        let has_login = json(&home(variables).join(".credentials.json"))["claudeAiOauth"].is_object()
            || variables("CLAUDE_CODE_OAUTH_TOKEN").is_some();
        billing(first_set(variables, &keys), has_login.then(|| "your Claude subscription".to_owned()), has_login)
    },
    open: |process, since| {
        let home = home(&|name| process.variable(name));
        Box::new(Claude { home, since, session: Value::Null, transcripts: Transcripts::default() })
    },
};

fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "CLAUDE_CONFIG_DIR", ".claude")
}

struct Claude {
    home: PathBuf,
    since: Timestamp,
    session: Value,
    transcripts: Transcripts,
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
        if let Some(id) = self.session["sessionId"].as_str().filter(|_| self.transcripts.main().is_none()) {
            let mut candidates = list(&self.home.join("projects")).map(|project| project.join(format!("{id}.jsonl")));
            self.transcripts = candidates.find(|file| file.exists()).map(Transcripts::of).unwrap_or_default();
        }
        if let Some(main) = self.transcripts.main() {
            self.transcripts.add_sub_agents(&main.with_extension("").join("subagents"));
        }
        self.transcripts.read(readings, self.since, read_row);
    }
}

impl Adapter for Claude {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        if let Some(session) = processes.iter().find_map(|process| self.session(process)) {
            // `/clear` and `/resume` move the same process to another conversation.
            if session["sessionId"] != self.session["sessionId"] {
                self.read_transcripts(readings);
                self.transcripts = Transcripts::default();
                let version = session["version"].as_str().map(str::to_owned);
                readings.push(Reading::Conversation { id: text(&session["sessionId"]), version });
            }
            self.session = session;
        }
        self.read_transcripts(readings);
    }

    /// The session file knows of dialogs and interruptions, which the transcript does not show.
    fn activities(&self) -> Vec<Activity> {
        let mut activities = self.transcripts.activities();
        match (self.session["status"].as_str(), activities.first_mut()) {
            (Some("waiting"), _) => return vec![Activity::Dialog { text: text(&self.session["waitingFor"]) }],
            (Some("idle"), Some(main)) if !matches!(main, Activity::IdleAfterError { .. }) => *main = Activity::Idle,
            _ => {}
        }
        activities
    }

    fn is_behind(&self) -> bool {
        self.transcripts.is_behind()
    }
}

pub(super) fn read_row(value: &Value, mut row: Row<'_>, is_sub_agent: bool) {
    let message = &value["message"];
    let blocks = |kind: &'static str| items(&message["content"]).iter().filter(move |block| block["type"] == kind);
    match value["type"].as_str().unwrap_or_default() {
        "assistant" if value["isApiErrorMessage"] == true => {
            let error = content_text(&message["content"]);
            row.fail(error.clone(), provider_error(value, &error), true);
        }
        "assistant" => {
            let usage = &message["usage"];
            if usage.is_object() && message["model"] != "<synthetic>" {
                let (cached, written) = (&usage["cache_read_input_tokens"], &usage["cache_creation_input_tokens"]);
                let input_tokens = sum([&usage["input_tokens"], cached, written]);
                let output_tokens = number(&usage["output_tokens"]);
                // Each content block has a row of its own that repeats the message's usage.
                let tokens = Tokens { input_tokens, cached_tokens: number(cached), output_tokens };
                let call = ModelCall { tokens, cache_write_tokens: number(written), ..ModelCall::default() };
                row.usage(Some(text(&message["id"])), message["model"].as_str(), call);
            }
            let has_ended = matches!(message["stop_reason"].as_str(), Some("end_turn" | "stop_sequence" | "refusal"));
            row.enter(if has_ended { Activity::Idle } else { Activity::Thinking });
            for block in blocks("tool_use") {
                row.open_call(&block["id"], &block["name"], input_text(&block["input"]));
            }
        }
        "user" if blocks("tool_result").next().is_some() => {
            for block in blocks("tool_result") {
                if let Some(call) = row.close_call(&block["tool_use_id"]) {
                    let output = content_text(&block["content"]);
                    row.step(&block["tool_use_id"], Call { output, failed: block["is_error"] == true, ..call });
                }
            }
        }
        "user" if is_sub_agent || value["isMeta"] == true || value["isCompactSummary"] == true => {
            row.enter(Activity::Thinking);
        }
        "user" => row.prompt(content_text(&message["content"])),
        "system" if value["subtype"] == "api_error" => {
            let error = text(value["error"].get("formatted").unwrap_or(&value["error"]));
            row.fail(error.clone(), provider_error(value, &error), false);
        }
        _ => {}
    }
}

fn provider_error(row: &Value, error: &str) -> Option<ProviderError> {
    if row["quotaLimits"]["status"] == "rejected" {
        let until = row["quotaLimits"]["resetsAt"].as_i64().and_then(|second| Timestamp::from_second(second).ok());
        return Some(ProviderError { kind: ProviderErrorKind::QuotaSpent, until });
    }
    classify(row["apiErrorStatus"].as_u64().or(row["error"]["status"].as_u64()), error, Timestamp::now())
}

/// Claude Code takes the first of two prompts, so the old prompt can stay on the command line.
fn resume(arguments: &mut Vec<OsString>, conversation: &str, message: &str) -> Option<()> {
    if has_option(arguments, &["--no-session-persistence", "--input-format"]) {
        return None;
    }
    take_options(arguments, &["-r", "--resume", "--session-id", "--from-pr", "-w", "--worktree"]);
    drop_flags(arguments, &["-c", "--continue", "--fork-session"]);
    insert(arguments, 1, &[message, "--resume", conversation]);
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
