//! Lets the fuzzer reach the readers of transcripts and of ACP without a running agent.

use super::adapter::PROFILES;
use super::agent::AgentRegistry;
use super::past::Stored;
use super::{acp, opencode};
use loopwarden_model::ProcessId;
use serde_json::Value;
use std::path::Path;

/// Reads a file of JSON Lines as the transcript of each CLI.
pub fn read_transcript(file: &Path) {
    for profile in PROFILES {
        (profile.archive.read)(&Stored::in_file(String::new(), file, false, None), &mut |_, _| {});
    }
}

/// OpenCode keeps no transcript, so each row stands for a part and for a message.
pub fn read_opencode_rows(lines: &str) {
    let mut session = opencode::session::Session::default();
    for value in lines.lines().flat_map(serde_json::from_str::<Value>) {
        session.read_part(value.to_string(), &value);
        session.activity_of(&value, value.get("state").and(Some(&value)));
    }
}

pub fn read_acp(output: &str) {
    let (tap, mut registry) = (acp::Tap::default(), AgentRegistry::new(ProcessId { pid: 0, start: 0 }));
    tap.push(output.as_bytes());
    acp::Acp::new(tap).read(&mut [], &mut registry);
}
