//! What the JSON Lines transcripts of all agents have in common.

use super::Reading;
use crate::steps::Call;
use crate::steps::format::text_of;
use crate::tail::Tail;
use jiff::Timestamp;
use serde_json::Value;
use std::collections::VecDeque;
use std::path::{Path, PathBuf};

/// Calls that never get a result, as when a turn is interrupted, are dropped past this many.
const OPEN_CALLS: usize = 256;

pub struct Transcript {
    tail: Tail,
    open_calls: VecDeque<(String, Option<Timestamp>, Call)>,
}

/// One row, with what is needed to make steps of it.
pub struct Row<'a> {
    pub value: Value,
    pub at: Option<Timestamp>,
    pub readings: &'a mut Vec<Reading>,
    thread: &'a Path,
    open_calls: &'a mut VecDeque<(String, Option<Timestamp>, Call)>,
}

impl Transcript {
    pub fn new(path: PathBuf) -> Self {
        Self { tail: Tail::new(path), open_calls: VecDeque::new() }
    }

    pub fn path(&self) -> &Path {
        &self.tail.path
    }

    pub fn read(&mut self, readings: &mut Vec<Reading>, mut visit: impl FnMut(Row<'_>)) {
        let thread = self.tail.path.clone();
        let mut missed = None;
        // A transcript that has vanished has nothing new; one that comes back is read from its start.
        let _ = self.tail.read(|line| {
            if let Some(Ok(value)) = line.bytes.map(serde_json::from_slice::<Value>) {
                let at = value["timestamp"].as_str().and_then(|text| text.parse().ok());
                visit(Row { value, at, readings, thread: &thread, open_calls: &mut self.open_calls });
            } else {
                let why = if line.bytes.is_some() { "is not JSON" } else { "is too long to read" };
                let reason =
                    missed.get_or_insert_with(|| format!("line {} of {} {why}", line.number, thread.display()));
                if !matches!(readings.last(), Some(Reading::Missed(_))) {
                    readings.push(Reading::Missed(reason.clone()));
                }
            }
        });
    }
}

impl Row<'_> {
    pub fn is_before(&self, moment: Timestamp) -> bool {
        self.at.is_some_and(|at| at < moment)
    }

    pub fn open_call(&mut self, id: &Value, tool: &Value, input: String) {
        if self.open_calls.len() == OPEN_CALLS {
            self.open_calls.pop_front();
        }
        self.open_calls.push_back((text(id), self.at, Call { tool: text(tool), input, ..Call::default() }));
    }

    /// The call that this row answers, with the time that it took.
    pub fn close_call(&mut self, id: &Value) -> Option<Call> {
        let position = self.open_calls.iter().position(|(open, ..)| id == open)?;
        let (_, opened, call) = self.open_calls.remove(position)?;
        let taken = self.at.zip(opened).and_then(|(at, opened)| at.duration_since(opened).try_into().ok());
        Some(Call { duration: taken.unwrap_or_default(), ..call })
    }

    pub fn step(&mut self, id: &Value, call: Call) {
        let id = id.as_str().map(str::to_owned);
        self.readings.push(Reading::Step { id, thread: self.thread.display().to_string(), call });
    }
}

pub fn text(value: &Value) -> String {
    text_of(value.clone())
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

/// Content is a string or a list of blocks. A block with no text, such as an image, counts by its JSON.
pub fn content_text(content: &Value) -> String {
    match content.as_array() {
        Some(blocks) => {
            blocks.iter().map(|block| text(block.get("text").unwrap_or(block))).collect::<Vec<_>>().join("\n")
        }
        None => text(content),
    }
}

/// A shell call by its command alone, since the model words the description afresh each time.
pub fn input_text(input: &Value) -> String {
    match input["command"].as_str() {
        Some(command) if input.as_object().is_some_and(|fields| fields.keys().all(|key| is_shell_field(key))) => {
            command.to_owned()
        }
        _ => text(input),
    }
}

fn is_shell_field(key: &str) -> bool {
    matches!(key, "command" | "description" | "timeout" | "run_in_background")
}
