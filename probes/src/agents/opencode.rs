//! The OpenCode adapter. All OpenCode processes share one log and one SQLite database.
//!
//! A process's offset in the log is the end of the last line that it wrote, and that line holds its `run` id.

use super::accounts::{Variables, billing, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::{drop_flags, has_option, insert, position, take_options};
use super::routing::{ANTHROPIC, OPENAI, Router, Service};
use crate::command;
use crate::json::{input_text, number, sum, text};
use crate::processes::Entry;
use crate::provider_errors::classify;
use crate::steps::Call;
use crate::tail::Tail;
use anyhow::Result;
use loopwarden_model::{Activity, AgentKind, ModelCall, Tokens};
use rusqlite::{Connection, OpenFlags, params};
use serde_json::Value;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub const PROFILE: Profile = Profile {
    kind: AgentKind::OpenCode,
    major_version: "1",
    is_program: |program| is_named(program, "opencode"),
    is_one_shot: |arguments| {
        has_option(arguments, &["run"]) && !has_option(arguments, &["--attach", "--interactive", "-i"])
    },
    is_busy: |screen| screen.bottom_contains(2, "esc interrupt"),
    dialog: |screen| {
        let is_open = screen.bottom_contains(2, "enter confirm") || screen.bottom_contains(2, "esc dismiss");
        is_open.then(|| screen.dialog_text(&["△ "]))
    },
    prompt_signs: &["┃"],
    resume: |arguments, conversation, message| {
        take_options(arguments, &["-s", "--session", "--prompt", "--command"]);
        drop_flags(arguments, &["-c", "--continue", "--fork"]);
        // The old prompt's words look like option values, so they stay and follow the new message.
        match position(arguments, &["run"]) {
            Some(run) => insert(arguments, run + 1, &[message, "--session", conversation]),
            None => insert(arguments, 1, &["--session", conversation, "--prompt", message]),
        }
        Some(())
    },
    route,
    known_files: |variables| vec![logins(variables)],
    billing: |variables| {
        let describe = |(provider, login): (&String, &Value)| {
            format!("{provider} by {}", if login["type"] == "oauth" { "login" } else { "API key" })
        };
        let accounts: Vec<_> = json(&logins(variables)).as_object()?.iter().map(describe).collect();
        billing(None, Some(format!("the provider of the chosen model: {}", accounts.join(", "))), false)
    },
    open: |_, since| Box::new(OpenCode { since: since.as_millisecond(), ..OpenCode::default() }),
};

fn logins(variables: Variables<'_>) -> PathBuf {
    folder(variables, "XDG_DATA_HOME", ".local/share").join("opencode/auth.json")
}

/// How many bytes before a process's last log line we start reading.
const LOG_LOOKBACK: u64 = 256 << 10;
/// A row may be committed this many milliseconds after its timestamp.
const COMMIT_LAG: i64 = 2000;
const CONFIG_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct OpenCode {
    since: i64,
    /// The log, and the `run` id on this process's lines.
    log: Option<(Tail, String)>,
    database: Option<Connection>,
    revision: Option<i64>,
    sessions: Vec<Session>,
}

#[derive(Default)]
pub(super) struct Session {
    id: String,
    is_sub_agent: Option<bool>,
    read_to: i64,
    last_prompt: String,
    activity: Option<Activity>,
    /// The error of a call that is being retried. Only the log records it.
    retrying: Option<String>,
}

fn open_log(process: &Entry, descriptor: i32, path: &Path) -> Option<(Tail, String)> {
    let end = process.position(descriptor)?;
    let start = end.saturating_sub(LOG_LOOKBACK);
    let mut written = vec![0; usize::try_from(end - start).ok()?];
    File::open(path).ok()?.read_exact_at(&mut written, start).ok()?;
    let run = field(String::from_utf8_lossy(&written).lines().next_back()?, "run")?.to_owned();
    Some((Tail::from_offset(path.to_owned(), start), run))
}

fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

impl OpenCode {
    fn find_files(&mut self, process: &Entry) {
        for (descriptor, path) in process.descriptors() {
            let is_in = |folder| path.parent().is_some_and(|parent| parent.ends_with(folder));
            if self.log.is_none() && is_in("opencode/log") {
                self.log = open_log(process, descriptor, &path);
            } else if self.database.is_none() && is_in("opencode") && path.extension() == Some("db".as_ref()) {
                self.database = Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY).ok();
            }
        }
    }

    fn read_log(&mut self, readings: &mut Vec<Reading>) {
        let Some((log, run)) = &mut self.log else { return };
        let _ = log.read(|line| {
            let line = String::from_utf8_lossy(line.bytes.unwrap_or_default());
            let Some(id) = field(&line, "session.id").filter(|_| field(&line, "run") == Some(run)) else { return };
            if !self.sessions.iter().any(|session| session.id == id) {
                self.sessions.push(Session { id: id.to_owned(), read_to: self.since, ..Session::default() });
                self.revision = None;
            }
            let Some(session) = self.sessions.iter_mut().find(|session| session.id == id) else { return };
            if line.contains(" message=\"stream error\" ") && field(&line, "small") == Some("false") {
                let error = line.split_once("error.error=").map_or("", |(_, error)| error.trim_matches('"'));
                session.retrying = Some(error.to_owned());
                readings.push(Reading::ApiError(error.to_owned(), classify(None, error, jiff::Timestamp::now())));
            } else if matches!(field(&line, "message"), Some("stream" | "loop")) {
                session.retrying = None;
            }
        });
    }

    fn read_database(&mut self, readings: &mut Vec<Reading>) -> Result<()> {
        let Some(database) = &self.database else { return Ok(()) };
        let revision = Some(database.pragma_query_value(None, "data_version", |row| row.get(0))?);
        if std::mem::replace(&mut self.revision, revision) != revision {
            self.sessions.iter_mut().try_for_each(|session| session.read(database, self.since, readings))?;
        }
        Ok(())
    }
}

impl Session {
    fn rows(&self, database: &Connection, query: &str, after: i64) -> Result<Vec<(String, i64, Value)>> {
        let mut statement = database.prepare_cached(query)?;
        let rows = statement
            .query_map(params![self.id, after], |row| Ok((row.get(0)?, row.get(1)?, row.get::<_, String>(2)?)))?;
        rows.map(|row| row.map_err(Into::into).and_then(|(id, at, data)| Ok((id, at, serde_json::from_str(&data)?))))
            .collect()
    }

    fn read(&mut self, database: &Connection, since: i64, readings: &mut Vec<Reading>) -> Result<()> {
        if self.is_sub_agent.is_none() {
            let query = "SELECT parent_id IS NOT NULL, version FROM session WHERE id = ?";
            let (is_sub_agent, version) =
                database.query_row(query, [&self.id], |row| Ok((row.get(0)?, row.get(1)?)))?;
            self.is_sub_agent = Some(is_sub_agent);
            readings.extend((!is_sub_agent).then(|| Reading::Conversation { id: self.id.clone(), version }));
        }
        let parts = format!(
            "SELECT part.id, part.time_updated, json_set(part.data, '$.role', message.data ->> 'role',
                 '$.model', message.data ->> 'modelID', '$.answered_in', coalesce((SELECT min(time_created) FROM part AS call
                     WHERE call.message_id = message.id AND call.data ->> 'type' = 'tool'), part.time_created) - message.time_created)
             FROM part JOIN message ON message.id = message_id
             WHERE part.session_id = ? AND part.time_updated >= ? AND part.time_created >= {since} ORDER BY part.id"
        );
        for (id, updated, part) in self.rows(database, &parts, self.read_to - COMMIT_LAG)? {
            self.read_to = self.read_to.max(updated);
            let is_prompt = part["role"] == "user" && part["type"] == "text" && self.is_sub_agent == Some(false);
            if is_prompt && id > self.last_prompt {
                self.last_prompt = id;
                readings.push(Reading::Prompt(text(&part["text"])));
            } else {
                readings.extend(self.reading(id, &part));
            }
        }
        let newest = "SELECT id, time_created, data FROM message WHERE session_id = ? AND time_created >= ? ORDER BY time_created DESC, id DESC LIMIT 1";
        let Some((message_id, _, message)) = self.rows(database, newest, since)?.pop() else { return Ok(()) };
        let open = "SELECT data FROM part WHERE message_id = ? AND data ->> '$.state.status' = 'running'";
        let call = database.prepare_cached(open)?.query_row([message_id], |row| row.get::<_, String>(0)).ok();
        self.activity = Some(activity(&message, call.and_then(|part| serde_json::from_str(&part).ok()).as_ref()));
        Ok(())
    }

    pub(super) fn reading(&self, id: String, part: &Value) -> Option<Reading> {
        let (used, state) = (&part["tokens"], &part["state"]);
        if part["type"] == "step-finish" {
            let tokens = Tokens {
                input_tokens: sum([&used["input"], &used["cache"]["read"], &used["cache"]["write"]]),
                cached_tokens: number(&used["cache"]["read"]),
                output_tokens: sum([&used["output"], &used["reasoning"]]),
            };
            let call = ModelCall {
                tokens,
                cache_write_tokens: number(&used["cache"]["write"]),
                model: part["model"].as_str().map(str::to_owned),
                duration: part["answered_in"].as_u64().map(Duration::from_millis),
                ..ModelCall::default()
            };
            return Some(Reading::Usage { id: Some(id), call });
        }
        let has_ended = part["type"] == "tool" && matches!(state["status"].as_str(), Some("completed" | "error"));
        let duration =
            Duration::from_millis(number(&state["time"]["end"]).saturating_sub(number(&state["time"]["start"])));
        let failed = state["status"] == "error" || state["metadata"]["exit"].as_i64().is_some_and(|code| code != 0);
        let call =
            || Call { output: text(state.get("output").unwrap_or(&state["error"])), failed, duration, ..call_of(part) };
        has_ended.then(|| Reading::Step { id: Some(id), thread: self.id.clone(), call: call() })
    }
}

fn call_of(part: &Value) -> Call {
    Call { tool: text(&part["tool"]), input: input_text(&part["state"]["input"]), ..Call::default() }
}

pub(super) fn activity(message: &Value, open_call: Option<&Value>) -> Activity {
    let error = &message["error"];
    match (error["name"].as_str(), message["finish"].as_str(), open_call) {
        (Some("MessageAbortedError"), ..) => Activity::Idle,
        (Some(_), ..) => {
            Activity::IdleAfterError { error: text(error["data"].get("message").unwrap_or(&error["name"])) }
        }
        (None, _, Some(part)) => Activity::RunningTool { call: call_of(part).title() },
        (None, None | Some("tool-calls" | "unknown"), None) => Activity::Thinking,
        (None, Some(_), None) => Activity::Idle,
    }
}

impl Adapter for OpenCode {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        if self.log.is_none() || self.database.is_none() {
            for process in processes {
                self.find_files(process);
            }
        }
        self.read_log(readings);
        if let Err(error) = self.read_database(readings) {
            self.sessions.iter_mut().for_each(|session| session.activity = Some(Activity::Unknown));
            readings.push(Reading::Missed(format!("OpenCode's database cannot be read: {error}")));
        }
    }

    fn activities(&self) -> Vec<Activity> {
        let activity = |session: &Session| match (session.activity.clone()?, session.retrying.clone()) {
            (Activity::Thinking, Some(error)) => {
                let is_throttled = classify(None, &error, jiff::Timestamp::now())
                    .is_some_and(|provider_error| provider_error.kind.is_transient());
                Some(Activity::Retrying { error, is_throttled })
            }
            (activity, _) => Some(activity),
        };
        let of =
            |is_sub_agent| self.sessions.iter().rev().filter(move |session| session.is_sub_agent == Some(is_sub_agent));
        of(false).chain(of(true)).filter_map(activity).collect()
    }

    fn is_behind(&self) -> bool {
        self.log.as_ref().is_some_and(|(log, _)| log.is_behind())
    }
}

/// The config has many layers, so we ask OpenCode for the merged result. Providers without a base URL use variables.
fn route(router: &mut Router<'_>) {
    const CONTENT: &str = "OPENCODE_CONFIG_CONTENT";
    router.by_variable(Service { default: "https://api.anthropic.com/v1", ..ANTHROPIC }, "ANTHROPIC_BASE_URL");
    let ask = || {
        let mut debug = Command::new(&router.arguments[0]);
        let answer = command::output(debug.args(["debug", "config"]), b"", Instant::now() + CONFIG_TIMEOUT).ok()?;
        let parse = |text: String| serde_json::from_str(&text).ok().filter(Value::is_object);
        let content = router.variable(CONTENT).map_or(Some(Value::Null), parse)?;
        Some((serde_json::from_slice::<Value>(&answer).ok()?, content))
    };
    let Some((config, mut content)) = (!router.is_dry()).then(ask).flatten() else { return };
    let chosen = config["model"].as_str().and_then(|model| model.split('/').next());
    let mut providers: Vec<_> = config["provider"].as_object().into_iter().flatten().enumerate().collect();
    providers.sort_by_key(|(_, (name, _))| Some(name.as_str()) == chosen);
    for (number, (name, provider)) in providers {
        if let Some(user_url) = provider["options"]["baseURL"].as_str() {
            content["provider"][name]["options"]["baseURL"] =
                router.route(&format!("opencode-{number}"), OPENAI, Some(user_url.to_owned())).into();
            router.set(CONTENT, content.to_string());
        }
    }
}
