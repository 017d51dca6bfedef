//! Lets the fuzzer reach the adapters' readers without a running agent.

use super::transcript::{Format, Transcript};
use super::turn::Row;
use super::{claude, codex, gemini, opencode};
use jiff::Timestamp;
use loopwarden_model::AgentKind;
use serde_json::Value;
use std::path::Path;

/// OpenCode keeps no transcript, so each row stands for a part and for a message.
impl Format for opencode::session::Session {
    fn read_row(&mut self, value: &Value, _: Row<'_>) {
        self.read_part(value.to_string(), value);
        self.activity_of(value, value.get("state").and(Some(value)));
    }
}

fn read_as<F: Format>(file: &Path) {
    let mut transcript = Transcript::<F>::new(file.to_owned(), false, Timestamp::MIN);
    transcript.read(&mut Vec::new());
    transcript.activity();
}

/// Reads a file of JSON Lines as that agent's transcript.
pub fn read(kind: AgentKind, file: &Path) {
    match kind {
        AgentKind::Claude => read_as::<claude::rows::Thread>(file),
        AgentKind::Gemini => read_as::<gemini::rows::Thread>(file),
        AgentKind::Codex => read_as::<codex::rows::Thread>(file),
        AgentKind::OpenCode | AgentKind::Custom => read_as::<opencode::session::Session>(file),
    }
}
