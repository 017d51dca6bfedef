//! Each event that has reached a loop, and what became of it.

use super::{Ledger, parsed, run_id, time};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::RunId;
use rusqlite::Params;
use serde::Serialize;
use std::time::Duration;

/// Longer than any sender repeats an event.
const KEPT_FOR: Duration = Duration::from_hours(30 * 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FiringState {
    Waiting,
    Started,
    Skipped,
    Missed,
    Failed,
}

/// Field names here are public interface.
#[derive(Serialize)]
pub struct Firing {
    pub event: String,
    pub at: Timestamp,
    pub state: FiringState,
    pub run: Option<RunId>,
    pub problem: Option<String>,
}

impl Ledger {
    fn select_firings(&self, clauses: &str, parameters: impl Params) -> Result<Vec<Firing>> {
        self.rows(&format!("SELECT * FROM firings WHERE name = ? {clauses}"), parameters, |row| {
            Ok(Firing {
                event: row.get("event")?,
                at: time(row, "at")?,
                state: parsed(row, "state")?,
                run: run_id(row, "run")?,
                problem: row.get("problem")?,
            })
        })
    }

    pub fn firing(&self, name: &str, event: &str) -> Result<Option<Firing>> {
        Ok(self.select_firings("AND event = ?", [name, event])?.pop())
    }

    /// Newest first.
    pub fn recent_firings(&self, name: &str) -> Result<Vec<Firing>> {
        self.select_firings("ORDER BY at DESC LIMIT 20", [name])
    }

    /// Oldest first.
    pub fn waiting_firings(&self, name: &str) -> Result<Vec<RunId>> {
        let waiting = self.select_firings("AND state = 'waiting' ORDER BY at", [name])?;
        Ok(waiting.into_iter().filter_map(|firing| firing.run).collect())
    }

    pub fn store_firing(&self, name: &str, event: &str, run: Option<&RunId>, state: FiringState) -> Result<()> {
        let now = Timestamp::now();
        let expire = "DELETE FROM firings WHERE name = ? AND at < ? AND state != 'waiting'";
        self.execute(expire, (name, (now - KEPT_FOR).as_microsecond()))?;
        let store = "INSERT OR IGNORE INTO firings (name, event, at, state, run) VALUES (?, ?, ?, ?, ?)";
        self.execute(store, (name, event, now.as_microsecond(), state.to_string(), run.map(RunId::as_str)))
    }

    pub fn finish_firing(&self, run: &RunId, problem: Option<&str>) -> Result<()> {
        let state = if problem.is_some() { FiringState::Failed } else { FiringState::Started };
        let update = "UPDATE firings SET state = ?, problem = ? WHERE run = ? AND state = 'waiting'";
        self.execute(update, (state.to_string(), problem, run.as_str()))
    }
}
