//! Who answered, stopped or overrode what. It is a file of its own, since the ledger may be rebuilt and runs are pruned.

use super::home::{Home, open_private};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_probes::redact;
use serde::{Deserialize, Serialize};
use std::io::Write;

const FILES: [&str; 2] = ["audit.old.jsonl", "audit.jsonl"];
/// A file of this size, about 80,000 entries, replaces the older file.
const LARGEST: u64 = 16 << 20;

/// Field names here are public interface.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub at: Timestamp,
    pub by: String,
    pub action: String,
    /// A run, an incident, an SLO, a breaker, a hold or a token.
    pub subject: String,
    pub detail: Option<String>,
}

/// What has been done stands even if it cannot be recorded, so a failure is only reported.
pub fn record(home: &Home, by: &str, action: &str, subject: &str, detail: Option<&str>) {
    let [by, action, subject] = [by, action, subject].map(|text| redact::quote(text, 200));
    tracing::info!(by, action, subject, "a person acted");
    let entry =
        Entry { at: Timestamp::now(), by, action, subject, detail: detail.map(|text| redact::quote(text, 300)) };
    let append = || {
        let [old, new] = FILES.map(|name| home.state.join(name));
        if new.metadata().is_ok_and(|found| found.len() > LARGEST) {
            std::fs::rename(&new, old)?;
        }
        // The line feed comes first, so that a line which a full disk cut short spoils no other.
        anyhow::Ok(open_private(&new)?.write_all(format!("\n{}", serde_json::to_string(&entry)?).as_bytes())?)
    };
    if let Err(error) = append() {
        crate::os::stderr::print_message(format_args!("this is missing from the audit log: {error:#}"));
    }
}

/// Oldest first.
pub fn read(home: &Home, since: Timestamp) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for path in FILES.map(|name| home.state.join(name)) {
        if path.try_exists()? {
            let text = std::fs::read(path)?;
            let parsed =
                text.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice::<Entry>(line).ok());
            entries.extend(parsed.filter(|entry| entry.at >= since));
        }
    }
    Ok(entries)
}
