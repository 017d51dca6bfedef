//! Lets the fuzzer reach the adapters' readers without a running agent.

use super::transcript::Transcript;
use super::{claude, codex, gemini, opencode};
use jiff::Timestamp;
use loopwarden_model::AgentKind;
use std::path::Path;

/// Reads a file of JSON Lines as that agent's transcript.
pub fn read(kind: AgentKind, file: &Path) {
    let mut transcript = Transcript::new(file.to_owned());
    let mut thread = codex::Thread::default();
    transcript.read(&mut Vec::new(), |value, row| match kind {
        AgentKind::Claude => claude::read_row(value, row, false),
        AgentKind::Gemini => gemini::read_row(value, row, false),
        AgentKind::Codex => thread.read_row(value, row, Timestamp::MIN),
        AgentKind::OpenCode | AgentKind::Custom => {
            row.readings.extend(opencode::Session::default().reading(String::new(), value));
            opencode::activity(value, value.get("state").and(Some(value)));
        }
    });
    transcript.activity();
}
