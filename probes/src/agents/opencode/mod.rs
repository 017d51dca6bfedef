//! The OpenCode adapter. All OpenCode processes share one log and one SQLite database.
//!
//! A process's offset in the log is the end of the last line that it wrote, and that line holds its `run` id.

mod hooks;
pub mod session;

use super::accounts::{Variables, billing, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::{drop_flags, has_option, insert, position, take_options};
use super::dialogs::DialogLayout;
use super::hooks::HookSupport;
use super::past::{Archive, Sink, Stored};
use super::routing::{ANTHROPIC, OPENAI, Router, Service};
use crate::command;
use crate::processes::Entry;
use crate::provider_errors::classify;
use crate::tail::Tail;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind};
use rusqlite::{Connection, OpenFlags};
use serde_json::Value;
use session::Session;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

const CONTENT: &str = "OPENCODE_CONFIG_CONTENT";

pub const PROFILE: Profile = Profile {
    kind: AgentKind::OpenCode,
    major_version: "1",
    is_program: |program| is_named(program, "opencode"),
    is_one_shot: |process| {
        let arguments = process.arguments();
        has_option(&arguments, &["run"]) && !has_option(&arguments, &["--attach", "--interactive", "-i"])
    },
    is_busy: |screen| screen.bottom_contains(2, "esc interrupt"),
    dialog: |screen| {
        let is_open = screen.bottom_contains(2, "enter confirm") || screen.bottom_contains(2, "esc dismiss");
        is_open.then(|| screen.dialog_text(&["△ "]))
    },
    dialog_layout: DialogLayout {
        top: |lines| {
            let is_framed = |line: &String| line.trim_start().starts_with('┃');
            Some(lines[..lines.iter().rposition(is_framed)?].iter().rposition(|line| !is_framed(line))? + 1)
        },
        allow_once: "Allow once",
        own_words: "Type your own answer",
    },
    hooks: HookSupport { attach: hooks::attach, is_only_for_rules: false, answers_dialogs: true },
    prompt_signs: &["┃"],
    resume: |arguments, conversation, message| {
        take_options(arguments, &["-s", "--session", "--prompt", "--command"]);
        drop_flags(arguments, &["-c", "--continue", "--fork"]);
        // The old prompt's words look like option values, so they stay and follow the new message.
        let (place, prompt) = match position(arguments, &["run"]) {
            Some(run) => (run + 1, &[message][..]),
            None => (1, &["--prompt", message][..]),
        };
        if let Some(conversation) = conversation {
            insert(arguments, place, &["--session", conversation]);
        }
        insert(arguments, place, prompt);
        Some(())
    },
    read_ending: |_, _, _| {},
    archive: Archive { folders: |variables| vec![data_folder(variables)], find: find_stored, read: read_stored },
    route,
    known_files: |variables| vec![logins(variables)],
    variable_prefix: "OPENCODE_",
    login_variables: &[],
    billing: |variables| {
        let describe = |(provider, login): (&String, &Value)| {
            format!("{provider} by {}", if login["type"] == "oauth" { "login" } else { "API key" })
        };
        let accounts: Vec<_> = json(&logins(variables)).as_object()?.iter().map(describe).collect();
        billing(None, Some(format!("the provider of the chosen model: {}", accounts.join(", "))), false)
    },
    open: |_, since| Box::new(OpenCode { since: since.as_millisecond(), ..OpenCode::default() }),
};

fn data_folder(variables: Variables<'_>) -> PathBuf {
    folder(variables, "XDG_DATA_HOME", ".local/share").join("opencode")
}

fn logins(variables: Variables<'_>) -> PathBuf {
    data_folder(variables).join("auth.json")
}

fn open_database(file: &Path) -> rusqlite::Result<Connection> {
    Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)
}

/// Each session is listed under the conversation that it descends from.
fn find_stored(file: &Path, head: &str) -> Vec<Stored> {
    let query = "WITH RECURSIVE tree (id, root) AS (SELECT id, id FROM session WHERE parent_id IS NULL
            UNION SELECT session.id, root FROM session JOIN tree ON parent_id = tree.id)
        SELECT root, id, directory, time_updated FROM tree JOIN session USING (id)";
    let stored = |row: &rusqlite::Row<'_>| {
        let (conversation, session, directory, updated): (String, String, String, i64) = row.try_into()?;
        Ok(Stored {
            is_sub_agent: conversation != session,
            conversation,
            file: file.to_owned(),
            session: Some(session),
            directory: Some(directory.into()),
            modified: Timestamp::from_millisecond(updated).unwrap_or_default(),
            bytes: 0,
        })
    };
    let find = || open_database(file)?.prepare(query)?.query_map([], stored)?.collect::<rusqlite::Result<_>>();
    if head.starts_with("SQLite format 3") { find().unwrap_or_default() } else { Vec::new() }
}

fn read_stored(stored: &Stored, sink: Sink<'_>) {
    let mut session = Session::new(stored.session.clone().unwrap_or_default(), 0);
    let read = open_database(&stored.file).map_err(Into::into).and_then(|database| session.read(&database, sink));
    if let Err(error) = read {
        sink(None, unreadable(&error));
    }
}

fn unreadable(error: &anyhow::Error) -> Reading {
    Reading::Missed(format!("OpenCode's database cannot be read: {error}"))
}

/// How many bytes before a process's last log line we start reading.
const LOG_LOOKBACK: u64 = 256 << 10;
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

/// The log may name a sub-agent only after the database holds its end, and its parent's next steps.
fn add_sub_agents(sessions: &mut Vec<Session>, database: &Connection, since: i64) -> Result<()> {
    let mut query = database
        .prepare_cached("SELECT id FROM session WHERE parent_id = ? AND time_created >= ? ORDER BY time_created")?;
    let mut place = 0;
    while let Some(parent) = sessions.get(place).map(|session| session.id.clone()) {
        for id in query.query_map((parent, since), |row| row.get::<_, String>(0))? {
            let id = id?;
            if sessions.iter().all(|session| session.id != id) {
                sessions.push(Session::new(id, since));
            }
        }
        place += 1;
    }
    Ok(())
}

impl OpenCode {
    fn find_files(&mut self, process: &Entry) {
        for (descriptor, path) in process.descriptors() {
            let is_in = |folder| path.parent().is_some_and(|parent| parent.ends_with(folder));
            if self.log.is_none() && is_in("opencode/log") {
                self.log = open_log(process, descriptor, &path);
            } else if self.database.is_none() && is_in("opencode") && path.extension() == Some("db".as_ref()) {
                self.database = open_database(&path).ok();
            }
        }
    }

    fn read_log(&mut self, readings: &mut Vec<Reading>) {
        let Some((log, run)) = &mut self.log else { return };
        let _ = log.read(|line| {
            let line = String::from_utf8_lossy(line.bytes.unwrap_or_default());
            let Some(id) = field(&line, "session.id").filter(|_| field(&line, "run") == Some(run)) else { return };
            if !self.sessions.iter().any(|session| session.id == id) {
                self.sessions.push(Session::new(id.to_owned(), self.since));
                self.revision = None;
            }
            let Some(session) = self.sessions.iter_mut().find(|session| session.id == id) else { return };
            if line.contains(" message=\"stream error\" ") && field(&line, "small") == Some("false") {
                let error = line.split_once("error.error=").map_or("", |(_, error)| error.trim_matches('"'));
                session.retrying = Some(error.to_owned());
                readings.push(Reading::ApiError(error.to_owned(), classify(None, error, Timestamp::now())));
            } else if matches!(field(&line, "message"), Some("stream" | "loop")) {
                session.retrying = None;
            }
        });
    }

    fn read_database(&mut self, readings: &mut Vec<Reading>) -> Result<()> {
        // OpenCode dies if it finds a reader's lock while it sets up its database. It logs a session only after that.
        let Some(database) = self.database.as_ref().filter(|_| !self.sessions.is_empty()) else { return Ok(()) };
        let revision = Some(database.pragma_query_value(None, "data_version", |row| row.get(0))?);
        if std::mem::replace(&mut self.revision, revision) != revision {
            let _snapshot = database.unchecked_transaction()?;
            add_sub_agents(&mut self.sessions, database, self.since)?;
            // Sub-agents first, since what their parent does next follows from how they ended.
            for session in self.sessions.iter_mut().rev() {
                session.read(database, &mut |_, reading| readings.push(reading))?;
            }
        }
        Ok(())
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
            readings.push(unreadable(&error));
        }
    }

    fn activities(&self) -> Vec<Activity> {
        let activity = |session: &Session| match (session.activity.clone()?, session.retrying.clone()) {
            (Activity::Thinking, Some(error)) => {
                let is_throttled = classify(None, &error, Timestamp::now())
                    .is_some_and(|provider_error| provider_error.kind.is_transient());
                Some(Activity::Retrying { error, is_throttled })
            }
            (activity, _) => Some(activity),
        };
        let of =
            |is_sub_agent| self.sessions.iter().rev().filter(move |session| session.is_sub_agent == Some(is_sub_agent));
        of(false).chain(of(true)).filter_map(activity).collect()
    }

    fn unfinished_work(&self) -> Vec<String> {
        let is_busy = |session: &&Session| session.activity.as_ref().is_some_and(|activity| !activity.is_at_rest());
        let sub_agents = self.sessions.iter().filter(|session| session.is_sub_agent == Some(true));
        sub_agents.filter(is_busy).map(|session| format!("the sub-agent `{}`", session.title)).collect()
    }

    fn is_behind(&self) -> bool {
        self.log.as_ref().is_some_and(|(log, _)| log.is_behind())
    }
}

/// The config has many layers, so we ask OpenCode for the merged result. Providers without a base URL use variables.
fn route(router: &mut Router<'_>) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sub_agents_are_found_before_the_log_names_them() {
        let database = Connection::open_in_memory().unwrap();
        let rows = "('old', 'main', 1), ('child', 'main', 6), ('grandchild', 'child', 7), ('foreign', 'other', 8)";
        let fill = format!("CREATE TABLE session (id, parent_id, time_created); INSERT INTO session VALUES {rows}");
        database.execute_batch(&fill).unwrap();
        let mut sessions = vec![Session::new("main".to_owned(), 5)];
        for _ in 0..2 {
            add_sub_agents(&mut sessions, &database, 5).unwrap();
            assert_eq!(sessions.iter().map(|session| &session.id).collect::<Vec<_>>(), ["main", "child", "grandchild"]);
        }
    }

    #[test]
    fn the_database_is_not_locked_before_a_session_is_logged() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let writer = Connection::open(&file).unwrap();
        writer.execute_batch("BEGIN EXCLUSIVE").unwrap();
        let reader = open_database(file.path()).unwrap();
        reader.busy_timeout(Duration::ZERO).unwrap();
        let mut opencode = OpenCode { database: Some(reader), ..OpenCode::default() };
        opencode.read_database(&mut Vec::new()).unwrap();
        opencode.sessions.push(Session::new("one".to_owned(), 0));
        assert!(opencode.read_database(&mut Vec::new()).unwrap_err().to_string().contains("locked"));
    }
}
