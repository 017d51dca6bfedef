//! Decides whether a finding explains how an attempt ended. Programs are refused things all the time, and go on.

use loopwarden_model::{Confidence, Finding, FindingKind};
use regex::Regex;
use std::path::Path;
use std::sync::LazyLock;

/// How many of the output's last lines, besides the stated reason, can tie a finding to the end.
const LAST_LINES: usize = 5;

/// A complaint about a file or a program that leaves out the system's error.
static VAGUE_COMPLAINT: LazyLock<Regex> = LazyLock::new(|| {
    let failure = r"(cannot|can't|could not|couldn't|failed to|unable to|error)";
    let operation = r"(open|read|writ|load|creat|sav|start|run|access|exec|spawn|lock|listen|bind|init)";
    Regex::new(&format!("(?-u){failure} {operation}")).expect("the pattern is valid")
});

/// What a failed agent said as it ended, in lower case.
pub struct LastWords {
    reason: Option<String>,
    last_lines: String,
}

impl LastWords {
    pub fn new(reason: Option<&str>, output: &str) -> Self {
        let last_lines = output.lines().rev().filter(|line| !line.trim().is_empty()).take(LAST_LINES);
        let last_lines = last_lines.chain(reason).collect::<Vec<_>>().join("\n").to_lowercase();
        Self { reason: reason.map(str::to_lowercase), last_lines }
    }

    /// `was_survived`: the agent went on working after the finding was made.
    pub fn fit(&self, finding: &Finding, was_survived: bool) -> bool {
        let Some(phrases) = phrases(finding.kind).filter(|_| finding.confidence < Confidence::High) else {
            return true;
        };
        let name = finding.path.as_ref().and_then(|path| Path::new(path).file_name()?.to_str()).map(str::to_lowercase);
        let is_named = name.is_some_and(|name| {
            let is_separator = |letter: char| !letter.is_alphanumeric() && !"._-".contains(letter);
            name.len() > 2 && self.reason.iter().flat_map(|reason| reason.split(is_separator)).any(|word| word == name)
        });
        let is_mentioned = is_named || phrases.iter().any(|phrase| self.last_lines.contains(phrase));
        is_mentioned || !was_survived && self.reason.as_ref().is_none_or(|reason| VAGUE_COMPLAINT.is_match(reason))
    }
}

/// How programs word each fault. `None` for a fault that can cause an error in any words.
fn phrases(kind: FindingKind) -> Option<&'static [&'static str]> {
    use FindingKind as Kind;
    Some(match kind {
        Kind::PermissionDenied | Kind::ReadOnlyMount | Kind::NoexecMount | Kind::Sandbox => {
            &["permission", "denied", "not permitted", "read-only", "readonly", "eacces", "eperm", "erofs"]
        }
        Kind::NoDescriptors => &["open files", "emfile", "enfile", "descriptor"],
        Kind::NoInotify => &["watch", "inotify", "enospc", "emfile", "no space"],
        Kind::NoTerminals => &["pty", "terminal", "no space"],
        Kind::OutOfMemory => &["memory", "alloc", "enomem"],
        Kind::PortHeld => &["in use", "eaddrinuse"],
        Kind::StaleLock => &["lock", "another git process"],
        Kind::MissingInterpreter => &["not found", "no such file", "interpreter", "enoent"],
        Kind::MissingLibrary => &["shared librar", "shared object"],
        Kind::TruncatedFile => &["json", "config", "settings"],
        Kind::NoBlocks | Kind::NoInodes | Kind::FatalSignal | Kind::LoginExpired | Kind::Changed => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use loopwarden_model::Basis;

    #[test]
    fn a_denial_explains_an_end_unless_the_agent_outlived_it_or_gave_another_reason() {
        let denial = Finding::new(FindingKind::PermissionDenied, Basis::Observed, "").at("/app/keys.pem".as_ref());
        for (reason, was_survived, expected) in [
            (None, false, true),
            (None, true, false),
            (Some("KeyError: 'id'"), false, false),
            (Some("API Error: 400 no such model"), false, false),
            (Some("fatal: failed to load the settings"), false, true),
            (Some("fatal: failed to load the settings"), true, false),
            (Some("Permission denied"), true, true),
            (Some("error: keys.pem is needed"), true, true),
        ] {
            assert_eq!(LastWords::new(reason, "").fit(&denial, was_survived), expected, "{reason:?}");
        }
    }
}
