//! Claude Code. It names its conversation in `sessions/<pid>.json`, so ten that share a directory are told apart.

use super::transcript::{Row, Transcript, content_text, input_text, number, text};
use super::{Adapter, Reading};
use crate::processes::Entry;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::Tokens;
use serde_json::Value;
use std::fs;
use std::path::PathBuf;

pub struct Claude {
    home: PathBuf,
    since: Timestamp,
    conversation: Option<String>,
    /// The conversation's own transcript, then its sub-agents'.
    transcripts: Vec<Transcript>,
}

impl Claude {
    pub fn new(process: &Entry, since: Timestamp) -> Self {
        let default = || PathBuf::from(process.variable("HOME").unwrap_or_default()).join(".claude");
        let home = process.variable("CLAUDE_CONFIG_DIR").map_or_else(default, PathBuf::from);
        Self { home, since, conversation: None, transcripts: Vec::new() }
    }

    fn session(&self, process: &Entry) -> Option<Value> {
        let file = self.home.join(format!("sessions/{}.json", process.id.pid));
        let session: Value = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
        // A killed agent leaves its file behind for the next owner of the pid.
        session["procStart"].as_str().is_none_or(|start| start == process.id.start.to_string()).then_some(session)
    }

    fn find_transcripts(&mut self) -> Option<()> {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        if self.transcripts.is_empty() {
            let name = format!("{}.jsonl", self.conversation.as_ref()?);
            let found = list(self.home.join("projects")).map(|project| project.join(&name)).find(|file| file.exists());
            self.transcripts.push(Transcript::new(found?));
        }
        for file in list(self.transcripts[0].path().with_extension("").join("subagents")) {
            if file.extension() == Some("jsonl".as_ref()) && !self.transcripts.iter().any(|known| known.path() == file)
            {
                self.transcripts.push(Transcript::new(file));
            }
        }
        Some(())
    }

    fn read_transcripts(&mut self, readings: &mut Vec<Reading>) {
        for transcript in &mut self.transcripts {
            transcript.read(readings, |row| {
                if !row.is_before(self.since) {
                    read_row(row);
                }
            });
        }
    }
}

impl Adapter for Claude {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        let session = processes.iter().find_map(|process| self.session(process)).unwrap_or_default();
        // `/clear` and `/resume` move the same process to another conversation.
        if let Some(id) = session["sessionId"].as_str().filter(|id| Some(*id) != self.conversation.as_deref()) {
            self.read_transcripts(readings);
            (self.conversation, self.transcripts) = (Some(id.to_owned()), Vec::new());
            readings.push(Reading::Conversation {
                id: id.to_owned(),
                version: session["version"].as_str().map(str::to_owned),
            });
        }
        if session["status"] != "idle" {
            self.find_transcripts();
        }
        self.read_transcripts(readings);
    }
}

fn read_row(mut row: Row<'_>) {
    let value = row.value.take();
    let message = &value["message"];
    let blocks = message["content"].as_array().map_or(&[][..], Vec::as_slice);
    if value["type"] == "assistant" {
        let usage = &message["usage"];
        if usage.is_object() && message["model"] != "<synthetic>" {
            let cached_tokens = number(&usage["cache_read_input_tokens"]);
            let uncached = number(&usage["input_tokens"]).saturating_add(number(&usage["cache_creation_input_tokens"]));
            let input_tokens = uncached.saturating_add(cached_tokens);
            let tokens = Tokens { input_tokens, cached_tokens, output_tokens: number(&usage["output_tokens"]) };
            // Each content block has a row of its own that repeats the message's usage.
            row.readings.push(Reading::Usage { id: Some(text(&message["id"])), tokens });
        }
        for block in blocks.iter().filter(|block| block["type"] == "tool_use") {
            row.open_call(&block["id"], &block["name"], input_text(&block["input"]));
        }
    } else if value["type"] == "user" {
        if message["content"].is_string()
            && value["isMeta"] != true
            && value["isSidechain"] != true
            && value["isCompactSummary"] != true
        {
            row.readings.push(Reading::Prompt);
        }
        for block in blocks.iter().filter(|block| block["type"] == "tool_result") {
            if let Some(call) = row.close_call(&block["tool_use_id"]) {
                let answered =
                    Call { output: content_text(&block["content"]), failed: block["is_error"] == true, ..call };
                row.step(&block["tool_use_id"], answered);
            }
        }
    }
}
