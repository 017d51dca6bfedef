//! Tracks the turn of one transcript and its open tool calls, and makes readings of what an adapter finds in a row.

use super::adapter::Reading;
use super::continuation::Continuations;
use crate::json::text;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, ModelCall, ProviderError};
use serde_json::Value;
use std::collections::VecDeque;
use std::time::Duration;

/// Bounds the memory taken by calls that never get a result.
const MAX_OPEN_CALLS: usize = 256;

#[derive(Default)]
pub struct Turn {
    phase: Option<Activity>,
    /// When the model was last given something to answer.
    asked_at: Option<Timestamp>,
    /// How long the model took to answer, kept until a usage row that comes after the tool has run.
    answered_in: Option<Duration>,
    open_calls: VecDeque<OpenCall>,
    continuations: Continuations,
}

struct OpenCall {
    id: String,
    at: Option<Timestamp>,
    call: Call,
    /// False once the call's turn is over. Its result may still be written later.
    is_running: bool,
}

impl Turn {
    pub fn activity(&self) -> Option<Activity> {
        let running = self.open_calls.iter().rfind(|open| open.is_running);
        running.map(|open| Activity::RunningTool { call: open.call.title() }).or_else(|| self.phase.clone())
    }

    pub fn is_unknown(&self) -> bool {
        self.phase == Some(Activity::Unknown)
    }

    /// A row was lost, and it may have said anything.
    pub fn turn_unknown(&mut self) {
        self.abandon_calls();
        self.continuations.expect_call();
        (self.phase, self.asked_at, self.answered_in) = (Some(Activity::Unknown), None, None);
    }

    fn abandon_calls(&mut self) {
        self.open_calls.iter_mut().for_each(|open| open.is_running = false);
    }
}

/// One row, with what is needed to make readings of it.
pub struct Row<'a> {
    pub at: Option<Timestamp>,
    /// The row was written before the attempt began, in a conversation that is now resumed.
    pub is_history: bool,
    pub is_sub_agent: bool,
    pub readings: &'a mut Vec<Reading>,
    pub thread: &'a str,
    pub turn: &'a mut Turn,
}

impl Row<'_> {
    /// The time from which a provider's "in five minutes" counts.
    pub fn time(&self) -> Timestamp {
        self.at.unwrap_or_else(Timestamp::now)
    }

    /// A call failed, and the CLI will try it again.
    pub fn retry(&mut self, error: String, provider_error: Option<ProviderError>) {
        self.readings.push(Reading::ApiError(error.clone(), provider_error));
        let is_throttled = provider_error.is_some_and(|provider_error| provider_error.kind.is_transient());
        self.enter(Activity::Retrying { error, is_throttled });
    }

    /// A call failed, and the turn with it. See [`Reading::failure`].
    pub fn fail(&mut self, error: String, provider_error: Option<ProviderError>, is_invalid: bool) {
        self.readings.extend(Reading::failure(error.clone(), provider_error, is_invalid && !self.is_sub_agent));
        self.enter(Activity::IdleAfterError { error });
    }

    pub fn enter(&mut self, phase: Activity) {
        if phase.is_at_rest() {
            self.turn.abandon_calls();
        }
        if !matches!(self.turn.phase, Some(Activity::Thinking)) && phase == Activity::Thinking {
            self.turn.asked_at = self.at;
        }
        self.turn.phase = Some(phase);
    }

    /// Adds a reading that means something only in the main conversation.
    pub fn report(&mut self, reading: Reading) {
        if !self.is_sub_agent {
            self.readings.push(reading);
        }
    }

    /// A person's prompt, or in a sub-agent's transcript its parent's.
    pub fn prompt(&mut self, text: String) {
        self.turn.abandon_calls();
        self.turn.continuations.expect_call();
        (self.turn.phase, self.turn.asked_at, self.turn.answered_in) = (Some(Activity::Thinking), self.at, None);
        self.report(Reading::Prompt(text));
    }

    /// Text that the CLI or a hook gave to the model in a person's place.
    pub fn inject(&mut self, source: &'static str, text: String) {
        self.turn.continuations.note_cause(source, text);
    }

    pub fn say(&mut self, text: String) {
        if !text.trim().is_empty() {
            self.turn.continuations.note_reply(&text);
            self.report(Reading::Said(text));
        }
    }

    fn since(&self, earlier: Option<Timestamp>) -> Option<Duration> {
        self.at?.duration_since(earlier?).try_into().ok()
    }

    /// `context_limit` is the size of the model's window, where the CLI tells it.
    pub fn usage(&mut self, id: Option<String>, call: ModelCall, context_limit: Option<u64>) {
        self.readings.extend(self.turn.continuations.note_call(id.as_deref(), self.thread));
        let context =
            Reading::Context { model: call.model.clone(), used: call.tokens.input_tokens, limit: context_limit };
        let duration = self.turn.answered_in.take().or_else(|| self.since(self.turn.asked_at));
        self.readings.push(Reading::Usage { id, call: ModelCall { duration, ..call } });
        self.report(context);
    }

    /// Notes the model's response time, for transcripts that write usage after the tool calls.
    pub fn note_answer(&mut self) {
        self.turn.answered_in = self.since(self.turn.asked_at);
    }

    pub fn open_call(&mut self, id: &Value, tool: &Value, input: String) {
        if self.turn.open_calls.iter().any(|open| *id == open.id) {
            return;
        }
        if self.turn.open_calls.len() == MAX_OPEN_CALLS {
            self.turn.open_calls.pop_front();
        }
        let call = Call { tool: text(tool), input, ..Call::default() };
        self.turn.open_calls.push_back(OpenCall { id: text(id), at: self.at, call, is_running: true });
    }

    /// The call that this row answers, with the time that it took.
    pub fn close_call(&mut self, id: &Value) -> Option<Call> {
        self.turn.continuations.expect_call();
        (self.turn.phase, self.turn.asked_at) = (Some(Activity::Thinking), self.at);
        let position = self.turn.open_calls.iter().position(|open| *id == open.id)?;
        let OpenCall { at, call, .. } = self.turn.open_calls.remove(position)?;
        Some(Call { duration: self.since(at).unwrap_or_default(), ..call })
    }

    pub fn step(&mut self, id: &Value, call: Call, is_denied: bool) {
        self.readings.extend(Reading::step(id.as_str().map(str::to_owned), self.thread, call, is_denied));
    }

    pub fn unknown(&mut self, kind: &str) {
        self.readings.push(Reading::UnknownRow(if kind.is_empty() { "no type" } else { kind }.to_owned()));
    }
}
