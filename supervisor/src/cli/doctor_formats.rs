//! The part of `doctor` that reads each CLI's newest conversations, to see whether its format has moved on.

use super::doctor::{Check, Status, failed, passed};
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::Observation;
use loopwarden_model::text::counted;
use loopwarden_probes::agents::PROFILES;
use loopwarden_probes::agents::past::{self, Conversation};
use std::collections::BTreeMap;

const RECENT: SignedDuration = SignedDuration::from_hours(14 * 24);
const CONVERSATIONS_READ: usize = 5;
const KINDS_NAMED: usize = 5;

pub fn checks() -> Vec<Check> {
    let found = past::find(&past::default_folders(&|name| std::env::var_os(name)), Timestamp::now() - RECENT);
    let check = |kind| {
        let of_kind = found.conversations.iter().rev().filter(|conversation| conversation.kind() == kind);
        let newest: Vec<_> = of_kind.take(CONVERSATIONS_READ).collect();
        (!newest.is_empty()).then(|| check(&format!("{kind} format"), &newest))
    };
    PROFILES.iter().filter_map(|profile| check(profile.kind)).collect()
}

/// CLIs add rows of bookkeeping all the time. That is worth a warning only once such rows outnumber the model calls.
fn check(name: &str, conversations: &[&Conversation]) -> Check {
    let mut unknown = BTreeMap::<String, u64>::new();
    let mut calls = 0;
    for past in conversations.iter().map(|conversation| conversation.read(None)) {
        for (kind, rows) in past.unknown_rows {
            *unknown.entry(kind).or_default() += rows;
        }
        calls += past.events.iter().filter(|event| matches!(event.observation, Observation::TokensUsed { .. })).count()
            as u64;
    }
    let read = format!("its newest {}", counted(conversations.len(), "conversation"));
    let rows: u64 = unknown.values().sum();
    if rows == 0 {
        return passed(name, format!("every row of {read} is understood"));
    }
    let mut kinds: Vec<_> = unknown.into_iter().collect();
    kinds.sort_by_key(|(_, rows)| std::cmp::Reverse(*rows));
    let kinds: Vec<_> = kinds.iter().take(KINDS_NAMED).map(|(kind, rows)| format!("{kind} ({rows})")).collect();
    let summary = format!(
        "{read} had {} and {} of unknown kinds: {}",
        counted(calls, "model call"),
        counted(rows, "row"),
        kinds.join(", ")
    );
    if rows < calls {
        return passed(name, summary);
    }
    let fix = "upgrade loopwarden; until then it may miss steps and tokens, and `loopwarden scan` shows what it reads";
    failed(Status::Warning, name, format!("the format may have moved on: {summary}"), fix)
}
