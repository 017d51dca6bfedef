//! Follows the JSON Lines transcripts of a conversation, and gives each row to the reader of its CLI's format.

use super::adapter::Reading;
use super::turn::{Row, Turn};
use crate::json::{Field, chosen_fields};
use crate::tail::Tail;
use jiff::Timestamp;
use loopwarden_model::Activity;
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A row may hold an image or a PDF, and providers take requests of up to about this size.
const LONGEST_ROW: u64 = 64 << 20;

/// Reads the rows of one transcript, and keeps what it must remember between them.
pub trait Format: Default {
    fn read_row(&mut self, value: &Value, row: Row<'_>);

    /// Whether `read_row` has a use for a row's field of this name.
    fn field(_name: &str) -> Field {
        Field::Read
    }
}

pub struct Transcript<F> {
    tail: Tail,
    pub rows: Rows<F>,
}

/// What has been made of a transcript's rows so far.
pub struct Rows<F> {
    pub format: F,
    turn: Turn,
    thread: String,
    is_sub_agent: bool,
    /// Rows from before this are the history of a resumed conversation.
    since: Timestamp,
}

impl<F: Format> Rows<F> {
    pub fn new(path: &Path, is_sub_agent: bool, since: Timestamp) -> Self {
        Self { format: F::default(), turn: Turn::default(), thread: path.display().to_string(), is_sub_agent, since }
    }

    /// Returns the row's time. `None` stands for a line that is too long.
    pub fn read_line(&mut self, line: Option<&[u8]>, readings: &mut Vec<Reading>) -> Option<Timestamp> {
        match line.map(|line| chosen_fields(line, F::field)) {
            Some(Some(value)) => return self.read_row(&value, readings),
            Some(None) => self.miss("has a line that is not a JSON object", readings),
            None => self.miss("has a line too long to read", readings),
        }
        None
    }

    pub fn read_row(&mut self, value: &Value, readings: &mut Vec<Reading>) -> Option<Timestamp> {
        let at = value["timestamp"].as_str().and_then(|text| text.parse().ok());
        let is_history = at.is_some_and(|at| at < self.since);
        let (thread, turn) = (&self.thread, &mut self.turn);
        self.format.read_row(value, Row { at, is_history, is_sub_agent: self.is_sub_agent, readings, thread, turn });
        at
    }

    fn miss(&mut self, why: &str, readings: &mut Vec<Reading>) {
        self.turn.turn_unknown();
        if !matches!(readings.last(), Some(Reading::Missed(_))) {
            readings.push(Reading::Missed(format!("{} {why}", self.thread)));
        }
    }
}

impl<F: Format> Transcript<F> {
    pub fn new(path: PathBuf, is_sub_agent: bool, since: Timestamp) -> Self {
        Self { rows: Rows::new(&path, is_sub_agent, since), tail: Tail::with_longest_line(path, LONGEST_ROW) }
    }

    /// For a file that nobody writes any more, whose last line needs no line end.
    pub fn finished(mut self) -> Self {
        self.tail.is_finished = true;
        self
    }

    pub fn path(&self) -> &Path {
        &self.tail.path
    }

    pub fn is_behind(&self) -> bool {
        self.tail.is_behind()
    }

    pub fn activity(&self) -> Option<Activity> {
        self.rows.turn.activity()
    }

    pub fn read(&mut self, readings: &mut Vec<Reading>) {
        self.read_each(readings, |_, _| {});
    }

    /// Calls `after_row` with each row's time, and the readings so far.
    pub fn read_each(
        &mut self,
        readings: &mut Vec<Reading>,
        mut after_row: impl FnMut(Option<Timestamp>, &mut Vec<Reading>),
    ) {
        let read = self.tail.read(|line| after_row(self.rows.read_line(line.bytes, readings), readings));
        // Report an unreadable file once. If it comes back, it is read from its start.
        if let Some(error) = read.err().filter(|_| !self.rows.turn.is_unknown()) {
            self.rows.miss(&format!("cannot be read: {error}"), readings);
            after_row(None, readings);
        }
    }
}

/// A conversation's transcript and its sub-agents'.
pub struct Transcripts<F> {
    pub main: Transcript<F>,
    pub sub_agents: BTreeMap<PathBuf, Transcript<F>>,
}

impl<F: Format> Transcripts<F> {
    pub fn new(main: PathBuf, since: Timestamp) -> Self {
        Self { main: Transcript::new(main, false, since), sub_agents: BTreeMap::new() }
    }

    pub fn read(&mut self, sub_agent_files: impl IntoIterator<Item = PathBuf>, readings: &mut Vec<Reading>) {
        self.main.read(readings);
        for file in sub_agent_files {
            let open = |file: &PathBuf| Transcript::new(file.clone(), true, self.main.rows.since);
            self.sub_agents.entry(file).or_insert_with_key(open);
        }
        self.sub_agents.values_mut().for_each(|transcript| transcript.read(readings));
    }

    pub fn sub_agent_activities(&self) -> impl Iterator<Item = Activity> {
        self.sub_agents.values().filter_map(Transcript::activity)
    }

    pub fn is_behind(&self) -> bool {
        self.main.is_behind() || self.sub_agents.values().any(Transcript::is_behind)
    }
}

pub fn is_json_lines(file: &Path) -> bool {
    file.extension() == Some("jsonl".as_ref())
}

pub fn name_starts_with(file: &Path, start: &str) -> bool {
    file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}
