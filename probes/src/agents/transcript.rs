//! Follows a JSON Lines transcript, and tracks the turn and its open tool calls for an adapter.

use super::adapter::Reading;
use crate::files::list;
use crate::json::text;
use crate::steps::Call;
use crate::tail::Tail;
use jiff::Timestamp;
use loopwarden_model::{Activity, ModelCall, ProviderError};
use serde_json::Value;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Bounds the memory taken by calls that never get a result.
const MAX_OPEN_CALLS: usize = 64;

pub struct Transcript {
    tail: Tail,
    turn: Turn,
}

/// The state of the current turn.
#[derive(Default)]
pub struct Turn {
    phase: Option<Activity>,
    /// When the model was last given something to answer.
    asked_at: Option<Timestamp>,
    /// How long the model took to answer, kept until a usage row that comes after the tool has run.
    answered_in: Option<Duration>,
    open_calls: VecDeque<(String, Option<Timestamp>, Call)>,
}

/// One row, with what is needed to make steps of it.
pub struct Row<'a> {
    pub at: Option<Timestamp>,
    pub readings: &'a mut Vec<Reading>,
    thread: &'a Path,
    turn: &'a mut Turn,
}

impl Transcript {
    pub fn new(path: PathBuf) -> Self {
        Self { tail: Tail::new(path), turn: Turn::default() }
    }

    pub fn path(&self) -> &Path {
        &self.tail.path
    }

    pub fn is_behind(&self) -> bool {
        self.tail.is_behind()
    }

    pub fn activity(&self) -> Option<Activity> {
        let call = self.turn.open_calls.back().map(|(.., call)| Activity::RunningTool { call: call.title() });
        call.or_else(|| self.turn.phase.clone())
    }

    pub fn read(&mut self, readings: &mut Vec<Reading>, mut visit: impl FnMut(&Value, Row<'_>)) {
        let (thread, turn) = (self.tail.path.clone(), &mut self.turn);
        let miss = |turn: &mut Turn, readings: &mut Vec<Reading>, why: &str| {
            *turn = Turn { phase: Some(Activity::Unknown), ..Turn::default() };
            if !matches!(readings.last(), Some(Reading::Missed(_))) {
                readings.push(Reading::Missed(format!("{} {why}", thread.display())));
            }
        };
        let read = self.tail.read(|line| match line.bytes.map(serde_json::from_slice::<Value>) {
            Some(Ok(value)) if value.is_object() => {
                let at = value["timestamp"].as_str().and_then(|text| text.parse().ok());
                visit(&value, Row { at, readings, thread: &thread, turn });
            }
            Some(_) => miss(turn, readings, "has a line that is not a JSON object"),
            None => miss(turn, readings, "has a line too long to read"),
        });
        // Report an unreadable file once. If it comes back, it is read from its start.
        if let Some(error) = read.err().filter(|_| turn.phase != Some(Activity::Unknown)) {
            miss(turn, readings, &format!("cannot be read: {error}"));
        }
    }
}

impl Row<'_> {
    pub fn is_before(&self, moment: Timestamp) -> bool {
        self.at.is_some_and(|at| at < moment)
    }

    /// `is_last`: the agent will not retry.
    pub fn fail(&mut self, error: String, provider_error: Option<ProviderError>, is_last: bool) {
        self.readings.push(Reading::ApiError(error.clone(), provider_error));
        let is_throttled = provider_error.is_some_and(|provider_error| provider_error.kind.is_transient());
        let phase =
            if is_last { Activity::IdleAfterError { error } } else { Activity::Retrying { error, is_throttled } };
        self.enter(phase);
    }

    pub fn enter(&mut self, phase: Activity) {
        if phase.is_at_rest() {
            self.turn.open_calls.clear();
        }
        if !matches!(self.turn.phase, Some(Activity::Thinking)) && phase == Activity::Thinking {
            self.turn.asked_at = self.at;
        }
        self.turn.phase = Some(phase);
    }

    pub fn prompt(&mut self, text: String) {
        *self.turn = Turn { phase: Some(Activity::Thinking), asked_at: self.at, ..Turn::default() };
        self.readings.push(Reading::Prompt(text));
    }

    fn since(&self, earlier: Option<Timestamp>) -> Option<Duration> {
        self.at?.duration_since(earlier?).try_into().ok()
    }

    pub fn usage(&mut self, id: Option<String>, model: Option<&str>, call: ModelCall) {
        let duration = self.turn.answered_in.take().or_else(|| self.since(self.turn.asked_at));
        self.readings
            .push(Reading::Usage { id, call: ModelCall { model: model.map(str::to_owned), duration, ..call } });
    }

    /// Notes the model's response time, for transcripts that write usage after the tool calls.
    pub fn note_answer(&mut self) {
        self.turn.answered_in = self.since(self.turn.asked_at);
    }

    pub fn open_call(&mut self, id: &Value, tool: &Value, input: String) {
        if self.turn.open_calls.iter().any(|(open, ..)| id == open) {
            return;
        }
        if self.turn.open_calls.len() == MAX_OPEN_CALLS {
            self.turn.open_calls.pop_front();
        }
        self.turn.open_calls.push_back((text(id), self.at, Call { tool: text(tool), input, ..Call::default() }));
    }

    /// The call that this row answers, with the time that it took.
    pub fn close_call(&mut self, id: &Value) -> Option<Call> {
        (self.turn.phase, self.turn.asked_at) = (Some(Activity::Thinking), self.at);
        let position = self.turn.open_calls.iter().position(|(open, ..)| id == open)?;
        let (_, opened, call) = self.turn.open_calls.remove(position)?;
        Some(Call { duration: self.since(opened).unwrap_or_default(), ..call })
    }

    pub fn step(&mut self, id: &Value, call: Call) {
        let id = id.as_str().map(str::to_owned);
        self.readings.push(Reading::Step { id, thread: self.thread.display().to_string(), call });
    }
}

/// A conversation's transcript and its sub-agents'.
#[derive(Default)]
pub struct Transcripts(Vec<Transcript>);

impl Transcripts {
    pub fn of(main: PathBuf) -> Self {
        Self(vec![Transcript::new(main)])
    }

    pub fn main(&self) -> Option<&Path> {
        self.0.first().map(Transcript::path)
    }

    pub fn add_sub_agents(&mut self, folder: &Path) {
        for file in list(folder) {
            if file.extension() == Some("jsonl".as_ref()) && !self.0.iter().any(|known| known.path() == file) {
                self.0.push(Transcript::new(file));
            }
        }
    }

    /// Skips rows from before `since`. `visit` is also told whether the row is a sub-agent's.
    pub fn read(&mut self, readings: &mut Vec<Reading>, since: Timestamp, visit: fn(&Value, Row<'_>, bool)) {
        for (index, transcript) in self.0.iter_mut().enumerate() {
            transcript.read(readings, |value, row| {
                if !row.is_before(since) {
                    visit(value, row, index > 0);
                }
            });
        }
    }

    pub fn activities(&self) -> Vec<Activity> {
        let Some(main) = self.0.first().and_then(Transcript::activity) else { return Vec::new() };
        [main].into_iter().chain(self.0[1..].iter().filter_map(Transcript::activity)).collect()
    }

    pub fn is_behind(&self) -> bool {
        self.0.iter().any(Transcript::is_behind)
    }
}
