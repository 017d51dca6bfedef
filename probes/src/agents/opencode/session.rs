//! Reads one session from OpenCode's database, where a message has parts and both are updated in place.

use crate::agents::adapter::Reading;
use crate::agents::continuation::Continuations;
use crate::agents::hooks::without_hint;
use crate::agents::past::Sink;
use crate::json::{input_text, number, sum, text};
use crate::provider_errors::{classify, of_kind};
use crate::steps::{Call, RecentDigests};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{Activity, ModelCall, ProviderErrorKind, Tokens};
use rusqlite::{Connection, params};
use serde_json::Value;
use std::time::Duration;

/// A row may be committed this many milliseconds after its timestamp.
const COMMIT_LAG: i64 = 2000;
const BOOKKEEPING: [&str; 7] = ["agent", "file", "patch", "reasoning", "retry", "snapshot", "subtask"];
const DENIAL_MARKS: [&str; 2] = ["The user rejected permission", "The user has specified a rule"];

/// Each part comes with what it needs of its message.
const PARTS: &str = "SELECT part.id, part.time_updated, json_set(part.data, '$.role', message.data ->> 'role',
        '$.mode', message.data ->> 'mode', '$.model', message.data ->> 'modelID',
        '$.answered_in', coalesce((SELECT min(time_created) FROM part AS call
            WHERE call.message_id = message.id AND call.data ->> 'type' = 'tool'), part.time_created) - message.time_created)
    FROM part JOIN message ON message.id = message_id
    WHERE part.session_id = ? AND part.time_created >= ? AND part.time_updated >= ? ORDER BY part.id";
const FAILED_MESSAGES: &str = "SELECT id, time_updated, data -> 'error' FROM message
    WHERE session_id = ? AND time_created >= ? AND time_updated >= ? AND data ->> 'error' IS NOT NULL";
/// With its running call, or else one that was refused. A refusal that comes with feedback is worded otherwise.
const NEWEST_MESSAGE: &str = "SELECT data, coalesce(
        (SELECT data FROM part WHERE message_id = message.id AND data ->> '$.state.status' = 'running'),
        (SELECT data FROM part WHERE message_id = message.id AND data ->> '$.state.error' IN
            ('The user rejected permission to use this specific tool call.', 'The user dismissed this question')))
    FROM message WHERE session_id = ? AND time_created >= ? ORDER BY time_created DESC, id DESC LIMIT 1";

#[derive(Default)]
pub struct Session {
    pub id: String,
    pub title: String,
    pub is_sub_agent: Option<bool>,
    pub activity: Option<Activity>,
    /// The error of a call that is being retried. Only the log records it.
    pub retrying: Option<String>,
    /// Rows from before this millisecond are the history of a resumed conversation.
    since: i64,
    read_to: i64,
    /// The parts and errors that have been read in their final form.
    finished: RecentDigests,
    continuations: Continuations,
    /// The part that began the newest compaction, until the next prompt.
    compaction: Value,
}

impl Session {
    pub fn new(id: String, since: i64) -> Self {
        Self { id, since, read_to: since, ..Self::default() }
    }

    pub fn read(&mut self, database: &Connection, sink: Sink<'_>) -> Result<()> {
        if self.is_sub_agent.is_none() {
            let query = "SELECT parent_id IS NOT NULL, version, title FROM session WHERE id = ?";
            let (is_sub_agent, version, title) = database.query_row(query, [&self.id], |row| row.try_into())?;
            (self.is_sub_agent, self.title) = (Some(is_sub_agent), title);
            if !is_sub_agent {
                sink(None, Reading::Conversation { id: self.id.clone(), version });
            }
        }
        let updated_since = self.read_to - COMMIT_LAG;
        for query in [PARTS, FAILED_MESSAGES] {
            let mut statement = database.prepare_cached(query)?;
            let mut rows = statement.query(params![self.id, self.since, updated_since])?;
            while let Some(row) = rows.next()? {
                let (id, updated, data): (String, i64, String) = row.try_into()?;
                self.read_to = self.read_to.max(updated);
                let (at, value) = (Timestamp::from_millisecond(updated)?, serde_json::from_str(&data)?);
                let readings =
                    if query == PARTS { self.read_part(id, &value) } else { self.read_error(&id, &value, at) };
                for reading in readings {
                    sink(Some(at), reading);
                }
            }
        }
        let mut statement = database.prepare_cached(NEWEST_MESSAGE)?;
        if let Some(row) = statement.query(params![self.id, self.since])?.next()? {
            let (message, call): (String, Option<String>) = row.try_into()?;
            let call = call.map(|part| serde_json::from_str(&part)).transpose()?;
            self.activity = Some(self.activity_of(&serde_json::from_str(&message)?, call.as_ref()));
        }
        Ok(())
    }

    pub fn read_part(&mut self, id: String, part: &Value) -> Vec<Reading> {
        let kind = part["type"].as_str().unwrap_or_default();
        let is_final = match kind {
            "tool" => matches!(part["state"]["status"].as_str(), Some("completed" | "error")),
            "text" => part["role"] == "user" || part["time"]["end"].is_number(),
            _ => true,
        };
        if !is_final || !self.finished.insert_text(&id) {
            return Vec::new();
        }
        let is_summary = part["mode"] == "compaction";
        let mut readings = Vec::new();
        // These mean something only in the main conversation.
        let mut of_main = None;
        match kind {
            "text" if part["role"] == "user" => of_main = self.read_input(part),
            "text" | "step-start" if is_summary => {}
            "text" => {
                self.continuations.note_reply(&text(&part["text"]));
                of_main = Some(text(&part["text"])).filter(|said| !said.trim().is_empty()).map(Reading::Said);
            }
            "compaction" => self.compaction = part.clone(),
            "step-start" => readings.extend(self.continuations.note_call(None, &self.id)),
            "step-finish" => {
                let call = model_call(part);
                let context =
                    Reading::Context { model: call.model.clone(), used: call.tokens.input_tokens, limit: None };
                of_main = Some(if is_summary { Reading::Compacted { is_counted: true } } else { context });
                readings.push(Reading::Usage { id: Some(id), call });
            }
            "tool" => {
                self.continuations.expect_call();
                let call = finished_call(part);
                let is_denied = call.failed && DENIAL_MARKS.iter().any(|mark| call.output.starts_with(mark));
                readings.extend(Reading::step(Some(id), &self.id, call, is_denied));
            }
            kind if BOOKKEEPING.contains(&kind) => {}
            kind => readings.push(Reading::UnknownRow(kind.to_owned())),
        }
        readings.extend(of_main.filter(|_| self.is_sub_agent != Some(true)));
        readings
    }

    /// After a compaction OpenCode tells the model to go on, or repeats the prompt that did not fit.
    fn read_input(&mut self, part: &Value) -> Option<Reading> {
        let is_repeated = self.compaction.take()["overflow"] == true;
        if part["synthetic"] == true || is_repeated {
            self.continuations.note_cause("OpenCode", text(&part["text"]));
            return None;
        }
        self.continuations.expect_call();
        Some(Reading::Prompt(text(&part["text"])))
    }

    /// The log has this error's words, but only the message has its status and the provider's answer.
    fn read_error(&mut self, id: &str, error: &Value, at: Timestamp) -> Vec<Reading> {
        if error["name"] == "MessageAbortedError" || !self.finished.insert_text(id) {
            return Vec::new();
        }
        let (message, status) = (error_text(error), error["data"]["statusCode"].as_u64());
        let provider_error = match error["name"].as_str() {
            Some("ProviderAuthError") => of_kind(ProviderErrorKind::LoginLost, &message, at),
            Some("APIError" | "UnknownError") => {
                classify(status, &format!("{message} {}", text(&error["data"]["responseBody"])), at)
            }
            _ => None,
        };
        let is_invalid = error["name"] == "ContextOverflowError" || matches!(status, Some(400 | 413));
        let is_logged = self.retrying.as_ref().is_some_and(|logged| classify(None, logged, at) == provider_error);
        let readings = Reading::failure(message, provider_error, is_invalid && self.is_sub_agent == Some(false));
        readings.skip(is_logged.into()).collect()
    }

    /// `call` is the message's running or refused call.
    pub fn activity_of(&self, message: &Value, call: Option<&Value>) -> Activity {
        let is_refused = call.is_some_and(|part| part["state"]["status"] == "error");
        let open_call = call.filter(|_| !is_refused);
        let goes_on = message["mode"] == "compaction" && self.compaction["auto"] == true;
        match (message["error"]["name"].as_str(), message["finish"].as_str(), open_call) {
            (Some("MessageAbortedError"), ..) => Activity::Idle,
            (Some(_), ..) => Activity::IdleAfterError { error: error_text(&message["error"]) },
            (None, _, Some(part)) => Activity::RunningTool { call: call_of(part).title() },
            // A refusal ends the turn, although the message still says that it waits for its tools.
            (None, Some(_), None) if is_refused => Activity::Idle,
            (None, None | Some("tool-calls" | "unknown"), None) => Activity::Thinking,
            (None, Some(_), None) if goes_on => Activity::Thinking,
            (None, Some(_), None) => Activity::Idle,
        }
    }
}

fn error_text(error: &Value) -> String {
    text(error["data"].get("message").unwrap_or(&error["name"]))
}

fn model_call(part: &Value) -> ModelCall {
    let used = &part["tokens"];
    let tokens = Tokens {
        input_tokens: sum([&used["input"], &used["cache"]["read"], &used["cache"]["write"]]),
        cached_tokens: number(&used["cache"]["read"]),
        output_tokens: sum([&used["output"], &used["reasoning"]]),
    };
    ModelCall {
        tokens,
        cache_write_tokens: number(&used["cache"]["write"]),
        model: part["model"].as_str().map(str::to_owned),
        duration: part["answered_in"].as_u64().map(Duration::from_millis),
        ..ModelCall::default()
    }
}

fn call_of(part: &Value) -> Call {
    Call { tool: text(&part["tool"]), input: input_text(&part["state"]["input"]), ..Call::default() }
}

fn finished_call(part: &Value) -> Call {
    let state = &part["state"];
    Call {
        output: without_hint(&text(state.get("output").unwrap_or(&state["error"]))),
        failed: state["status"] == "error" || state["metadata"]["exit"].as_i64().is_some_and(|code| code != 0),
        duration: Duration::from_millis(number(&state["time"]["end"]).saturating_sub(number(&state["time"]["start"]))),
        ..call_of(part)
    }
}
