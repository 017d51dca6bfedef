//! Infers why a run failed from its last output and the state that it left, for failures after the trace has ended.

use super::access::{self, Need};
use super::{exhaustion, holders, refusal};
use crate::worktree;
use loopwarden_model::{Basis, Confidence, Finding, FindingKind};
use regex::Regex;
use std::path::Path;

/// Older lines are more likely about an error that the agent recovered from.
const LINES_READ: usize = 40;
const FROM_OUTPUT: &str = "according to the agent's last output";
const OUT_OF_MEMORY: [&str; 6] =
    ["out of memory", "cannot allocate memory", "memoryerror", "bad_alloc", "memory exhausted", "memory allocation of"];

type Explain = fn(&str, Basis) -> Finding;

fn capture(pattern: &str, text: &str) -> Option<Vec<String>> {
    let found = Regex::new(&format!("(?-u){pattern}")).ok()?.captures_iter(text).last()?;
    Some(found.iter().flatten().map(|group| group.as_str().to_owned()).collect())
}

fn contains_any(text: &str, phrases: &[&str]) -> bool {
    let text = text.to_lowercase();
    phrases.iter().any(|phrase| text.contains(phrase))
}

/// A passing test's name may mention any failure.
fn is_passing_test(line: &str) -> bool {
    line.trim_end().ends_with(" ok") || line.contains("PASS") || line.contains(['✓', '✔'])
}

pub fn line_about_login(output: &str) -> Option<&str> {
    let statuses = ["401 unauthorized", "error: 401", "status 401", "authentication_error", "unauthenticated"];
    let keys = ["token has expired", "invalid api key", "api key not valid"];
    let logins = ["run /login", "sign in again", "not logged in"];
    let phrases = [&statuses[..], &keys, &logins].concat();
    output.lines().rfind(|line| contains_any(line, &phrases) || line.starts_with("401 "))
}

pub fn lost_login(line: &str, basis: Basis) -> Finding {
    let summary = format!("the provider no longer accepts the agent's login: {}", crate::redact::quote(line, 200));
    Finding::new(FindingKind::LoginExpired, basis, summary)
        .fixed_by("log in again with the agent's own command, or renew its API key")
}

/// Returns the findings, least likely first.
pub fn examine(directory: &Path, output: &str) -> Vec<Finding> {
    let lines: Vec<&str> = output.lines().filter(|line| !line.trim().is_empty() && !is_passing_test(line)).collect();
    let output = lines[lines.len().saturating_sub(LINES_READ)..].join("\n");
    let inferred = Basis::Inferred;
    let home = std::env::var_os("HOME").map(Into::into);
    let places = [Some(directory.to_owned()), Some(std::env::temp_dir()), home].into_iter().flatten();
    let mut findings: Vec<_> =
        places.filter_map(|place| exhaustion::disk(&place, "the run may have failed to write", None)).collect();
    let lock = worktree::discover(directory).map(|repository| repository.git_dir.join("index.lock"));
    findings.extend(lock.and_then(|lock| holders::stale_lock(&lock, inferred)));
    findings.extend(line_about_login(&output).map(|line| lost_login(line, inferred).with(Confidence::Low)));
    let by_phrase: [(&[&str], Explain); 4] = [
        (&["too many open files"], exhaustion::descriptors),
        (&["number of file watchers", "inotify watch", "inotify instance", "file watch limit"], exhaustion::inotify),
        (&["out of pty", "forkpty", "openpty failed", "create pseudo-terminal"], exhaustion::terminals),
        (&OUT_OF_MEMORY, exhaustion::address_space),
    ];
    let mentioned = by_phrase.iter().filter(|(phrases, _)| contains_any(&output, phrases));
    findings.extend(mentioned.map(|(_, explain)| explain(FROM_OUTPUT, inferred)));
    if contains_any(&output, &["eaddrinuse", "address already in use", "is already in use"]) {
        let port = capture(r"(?i)(?:port[ :=]+|(?:localhost|\d+\.\d+\.\d+\.\d+'?|::\]?)(?::|, ))(\d{2,5})\b", &output);
        findings.extend(port.and_then(|groups| groups[1].parse().ok()).map(|port| holders::port(port, inferred)));
    }
    if contains_any(&output, &["error while loading shared libraries"]) {
        let named = capture(r"([!-~]+): error while loading shared libraries: ([!-9;-~]+)", &output);
        findings.extend(named.map(|groups| refusal::missing_library(&groups[1], &groups[2], inferred)));
    }
    if contains_any(&output, &["env: "]) {
        let named = capture(r"env: '?([\w.\\-]+)'?: No such file", &output.replace(['‘', '’'], "'"));
        findings.extend(named.map(|groups| {
            let summary = format!("a script needs the interpreter {}, which is not on PATH", groups[1]);
            let fix = if groups[1].ends_with("\\r") {
                "the script has Windows line ends: convert it, as `dos2unix` does"
            } else {
                "install it, or add its folder to PATH"
            };
            Finding::new(FindingKind::MissingInterpreter, inferred, summary).at(Path::new(&groups[1])).fixed_by(fix)
        }));
    }
    let denials = output.lines().filter(|line| contains_any(line, &["permission denied", "read-only file system"]));
    findings.extend(denials.filter_map(|line| explain_denial(directory, line)));
    findings
}

/// Explains the last path on the line to which access really is denied.
fn explain_denial(directory: &Path, line: &str) -> Option<Finding> {
    let words = line.split([' ', '\'', '"', '`', '‘', '’']).map(|word| word.trim_end_matches([':', ',']));
    let needs = [Need::Read, Need::Write { also_read: false }];
    let paths = words.filter(|word| word.contains('/') || directory.join(word).is_file());
    paths.rev().map(|word| directory.join(word)).find_map(|path| {
        let denial = needs.iter().find_map(|need| access::find_denial(&path, *need))?;
        let what = format!("the agent's last output has an error about {}", path.display());
        Some(denial.finding(Basis::Inferred, &what, false))
    })
}
