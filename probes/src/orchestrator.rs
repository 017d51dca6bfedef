//! Reads the sessions of Agent Orchestrator, from its files (first generation) or its daemon (second).

use crate::agents;
use crate::files::{self, read_json};
use crate::processes::{self, Entry};
use crate::steps::short_digest;
use anyhow::{Context, Result};
use jiff::Timestamp;
use loopwarden_model::{AgentKind, Repository, Session};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

const ENDED_STATUSES: [&str; 6] = ["killed", "terminated", "done", "cleanup", "errored", "merged"];
/// A session is listed before its agent has started.
const START_TIMEOUT: Duration = Duration::from_mins(1);

/// The session that these variables belong to.
pub fn session(variable: &dyn Fn(&str) -> Option<String>) -> Option<Session> {
    let quoted = |name: &str| variable(name).map(|value| crate::redact::quote(&value, 60));
    let name = quoted("AO_SESSION").or_else(|| quoted("AO_SESSION_ID"))?;
    Some(Session { name, project: quoted("AO_PROJECT_ID"), issue: quoted("AO_ISSUE_ID") })
}

/// Session names are reused, so the task is also named by its issue, or else by the worktree that was made for it.
pub fn task(session: &Session, directory: &Path, repository: Option<&Repository>) -> String {
    let Some(issue) = &session.issue else {
        let mark = repository.map_or(directory.to_owned(), |repository| repository.worktree.join(".git"));
        let found = mark.metadata().ok();
        let made = found.and_then(|found| found.created().ok().or(found.modified().ok().filter(|_| found.is_file())));
        return format!("{}@{}", session.name, short_digest(format!("{} {made:?}", mark.display()).as_bytes()));
    };
    format!("{}#{}", session.name, issue.trim_start_matches('#'))
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionState {
    Supervised,
    /// The session's agent runs without loopwarden.
    Bypassed,
    /// The session has no live agent.
    Ghost,
    Starting,
}

/// Field names here are public interface.
#[derive(serde::Serialize)]
pub struct Listed {
    pub session: String,
    pub state: SessionState,
    pub pid: Option<i32>,
    pub run: Option<String>,
}

struct Record {
    name: String,
    fields: Value,
    /// The folder of a first-generation record. It tells apart sessions with the same name in two projects.
    folder: Option<PathBuf>,
}

/// Each file holds `key=value` lines or, in later versions, JSON.
fn stored_sessions(home: &Path) -> impl Iterator<Item = Record> {
    let root = home.join(".agent-orchestrator");
    let folders = files::list(&root).chain(files::list(&root.join("projects"))).map(|project| project.join("sessions"));
    folders.flat_map(|folder| files::list(&folder)).filter_map(|file| {
        let (text, name) = (fs::read_to_string(&file).ok()?, file.file_name()?.to_str()?);
        let pairs = || text.lines().filter_map(|line| line.split_once('=')).collect();
        let (name, fields): (_, Value) = match name.strip_suffix(".json") {
            Some(name) => (name, serde_json::from_str(&text).ok()?),
            None => (name, pairs()),
        };
        let is_session = !name.contains('.') && fields.get("worktree").is_some();
        is_session.then(|| Record { name: name.to_owned(), fields, folder: file.parent().map(Into::into) })
    })
}

/// Fetches the body of a URL within a timeout. This crate has no HTTP client of its own.
type HttpGet = fn(&str, Duration) -> Result<Vec<u8>>;
fn daemon_sessions(home: &Path, get: HttpGet) -> Result<Vec<Record>> {
    let running: Value = read_json(&home.join(".ao/running.json")).unwrap_or_default();
    let daemon = running["pid"].as_i64().and_then(|pid| Entry::read(pid.try_into().ok()?));
    let Some(port) = running["port"].as_u64().filter(|_| daemon.is_some()) else { return Ok(Vec::new()) };
    let body = get(&format!("http://127.0.0.1:{port}/api/v1/sessions"), Duration::from_secs(3))?;
    let answer: Value = serde_json::from_slice(&body)?;
    let record =
        |fields: &Value| Some(Record { name: fields["id"].as_str()?.to_owned(), fields: fields.clone(), folder: None });
    Ok(answer["sessions"].as_array().into_iter().flatten().filter_map(record).collect())
}

impl Record {
    /// A session in chat mode has a process only while it answers.
    fn should_have_an_agent(&self) -> bool {
        let fields = &self.fields;
        fields["isTerminated"] != true
            && fields["mode"] != "chat"
            && !ENDED_STATUSES.iter().any(|ended| fields["status"] == *ended)
    }

    fn is_run_by(&self, process: &Entry) -> bool {
        let program = process.program();
        let harness = self.fields["agent"].as_str().or(self.fields["harness"].as_str());
        let folders = self.folder.as_ref().zip(process.variable("AO_DATA_DIR"));
        let is_elsewhere =
            folders.is_some_and(|(ours, theirs)| ours.canonicalize().ok() != fs::canonicalize(theirs).ok());
        let is_named =
            |harness: &str| program.file_name().is_some_and(|name| name.to_string_lossy().starts_with(harness));
        !is_elsewhere && (agents::kind_of(&program) != AgentKind::Custom || harness.is_some_and(is_named))
    }
}

/// A stored status goes stale, so each session is checked against the live processes.
pub fn list(home: &Path, get: HttpGet) -> Result<Vec<Listed>> {
    let daemon_sessions =
        daemon_sessions(home, get).context("cannot get the sessions from Agent Orchestrator's daemon")?;
    let records: Vec<_> = stored_sessions(home).chain(daemon_sessions).filter(Record::should_have_an_agent).collect();
    let member = |process: Entry| Some((session(&|name| process.variable(name)?.into_string().ok())?.name, process));
    let live = processes::all().take_while(|_| !records.is_empty()).filter(|process| !process.is_zombie);
    let members: Vec<_> = live.filter_map(member).collect();
    let judge = |record: &Record| {
        let member = members.iter().find(|(name, process)| *name == record.name && record.is_run_by(process));
        let agent = member.map(|(_, process)| process);
        let run = agent.and_then(|agent| agent.variable("LOOPWARDEN_RUN")?.into_string().ok());
        let time = |key: &str| record.fields[key].as_str()?.parse::<Timestamp>().ok();
        let began = time("restoredAt").or_else(|| time("createdAt"));
        let state = match (agent, &run) {
            (Some(_), Some(_)) => SessionState::Supervised,
            (Some(_), None) => SessionState::Bypassed,
            (None, _) if began.is_some_and(|began| Timestamp::now() < began + START_TIMEOUT) => SessionState::Starting,
            (None, _) => SessionState::Ghost,
        };
        Listed { session: crate::redact::quote(&record.name, 60), state, pid: agent.map(|agent| agent.id.pid), run }
    };
    let mut listed: Vec<_> = records.iter().map(judge).collect();
    listed.sort_by(|one, other| one.session.cmp(&other.session));
    Ok(listed)
}
