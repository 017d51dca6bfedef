//! Tells redaction the values of a policy's secrets, and makes the form of a policy that may be stored.

use super::home::{Home, expand_tilde};
use super::journal;
use super::launch::Launch;
use loopwarden_model::RunId;
use loopwarden_policies::{Address, Loaded, Secret};
use loopwarden_probes::redact;
use serde::Deserialize;
use serde_json::Value;
use std::path::Path;

/// The last word of each policy key that takes a secret or an address.
const SECRET_KEYS: [&str; 6] = ["url", "token", "secret", "headers", "heartbeat", "webhook"];
const LARGEST_SECRET_FILE: u64 = 64 << 10;
const MAX_ENCLOSING_RUNS: usize = 16;

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Every string and table in the policy, with its JSON pointer. That includes `[[match]]` blocks that do not apply.
fn entries(pointer: String, value: &Value) -> Vec<(String, &Value)> {
    let child = |key: &str, value| entries(format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1")), value);
    let mut all: Vec<_> = match value {
        Value::Object(fields) => fields.iter().flat_map(|(key, field)| child(key, field)).collect(),
        Value::Array(items) => items.iter().enumerate().flat_map(|(at, item)| child(&at.to_string(), item)).collect(),
        Value::String(_) => Vec::new(),
        Value::Null | Value::Bool(_) | Value::Number(_) => return Vec::new(),
    };
    all.push((pointer, value));
    all
}

/// Reads only a regular file. Reading a pipe could block the start, or take the secret from its real reader.
fn add_file(path: &Path) {
    if path.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_SECRET_FILE)
        && let Ok(text) = std::fs::read_to_string(path)
    {
        redact::add_secret(text.trim_start_matches('\u{feff}'));
    }
}

/// From now on this process redacts the policy's secrets. A secret that cannot be read is reported where it is used.
pub fn register(policy: &Value, directory: &Path, variable: Variables<'_>) {
    for (pointer, value) in entries(String::new(), policy) {
        if !pointer.rsplit(['/', '.']).next().is_some_and(|key| SECRET_KEYS.contains(&key)) {
            continue;
        }
        match Address::deserialize(value) {
            Ok(Address::Plain(url)) => redact::add_address(&url),
            Ok(Address::Hidden(Secret::Variable(name))) => redact::add_secret(&variable(&name).unwrap_or_default()),
            Ok(Address::Hidden(Secret::File(path))) => add_file(&directory.join(expand_tilde(&path))),
            Err(_) => {}
        }
    }
}

/// Registers the API's token, and the secrets of a run and of the runs around it.
pub fn register_stored(home: &Home, run: Option<&RunId>, variable: Variables<'_>) {
    add_file(&home.token());
    let opening = |id: &RunId| journal::opening(&home.journal(id)).ok();
    let runs = std::iter::successors(run.and_then(opening), |inner| opening(inner.parent.as_ref()?));
    for run in runs.take(MAX_ENCLOSING_RUNS) {
        let policy = Launch::read(home, &run.id).map_or(run.policy, |launch| launch.policy);
        register(&policy, &run.directory.0, variable);
    }
}

/// The policy for a journal, which must still load. A secret may equal a word of the policy language, such as a header
/// whose value is `critical`, and there the word stays.
pub fn redacted(policy: &Value) -> Value {
    let mut stored = policy.clone();
    for (pointer, value) in entries(String::new(), policy) {
        let Some(original) = value.as_str() else { continue };
        let redacted = redact::text(original);
        if redacted == original {
            continue;
        }
        let mut changed = stored.clone();
        if let Some(place) = changed.pointer_mut(&pointer) {
            *place = redacted.into();
        }
        // A redacted URL is always valid, and loading a policy would slow the start.
        if original.contains("://") || Loaded::from_json("", &changed).is_ok() {
            stored = changed;
        }
    }
    stored
}
