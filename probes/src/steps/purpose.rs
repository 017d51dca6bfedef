//! Recognises the steps whose repetition means something special: waiting, polling and long edits.

use super::{Call, shell_command};
use loopwarden_model::Purpose;
use regex::Regex;
use std::sync::LazyLock;

/// A shorter edit may be meant to be applied many times, such as one that fixes the next occurrence of a name.
const LONG_EDIT: usize = 200;
/// Longer output is more likely a file or a log that happens to hold such a word.
const LONGEST_STATUS: usize = 16 << 10;

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static SLEEP: LazyLock<Regex> = LazyLock::new(|| compile(r"(?i-u)\bsleep\b|\b(?:wait|watch)\b"));
static PENDING: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r#"(?xi-u) (?: \b | _ ) (?: pending | queued | in[\x20_-]?progress | provisioning | (?:container)?creating | deploying ) \b
        | \b (?: still | process ) \x20 running | (?: status | state | phase ) ["':=>\x20]+ (?: running | building | starting | waiting )
        | \b waiting \x20 for \b"#,
    )
});
static EDIT_TOOL: LazyLock<Regex> = LazyLock::new(|| compile(r"(?i-u)edit|write|patch|replace|insert|append"));
static EDIT_COMMAND: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?-u)\A\s*(?:cd [[:graph:]]+ && )?(?:(?:edit|insert|apply_patch)\b|str_replace_editor (?:insert|str_replace)|cat [[:print:]]*>>|tee -a )",
    )
});

pub fn of(call: &Call) -> Option<Purpose> {
    let command = shell_command(&call.input).unwrap_or_default();
    // Codex types into a running program with `write_stdin`.
    let is_edit = EDIT_TOOL.is_match(&call.tool) && !call.tool.contains("stdin") || EDIT_COMMAND.is_match(&command);
    if is_edit && call.input.len() >= LONG_EDIT {
        Some(Purpose::LongEdit)
    } else if SLEEP.is_match(&command) || SLEEP.is_match(&call.tool.replace('_', " ")) {
        Some(Purpose::Sleep)
    } else {
        (call.output.len() <= LONGEST_STATUS && PENDING.is_match(&call.output)).then_some(Purpose::Poll)
    }
}
