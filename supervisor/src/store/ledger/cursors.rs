//! How far the event stream and the collectors have read, and the memos that outlive a daemon.

use super::{Audience, Ledger, json};
use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::{RunId, RunReport};
use loopwarden_telemetry::notice::Notice;
use loopwarden_telemetry::otlp::Signal;
use rusqlite::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use std::time::Duration;

const EVENTS_KEPT: i64 = 10_000;
/// Telemetry of a run that has been silent this long is not sent any more.
const MAX_EXPORT_AGE: SignedDuration = SignedDuration::from_hours(24);

pub(super) fn announce(database: &Connection, run: Option<&RunReport>, notice: Notice, at: Timestamp) -> Result<()> {
    let mut event = notice.facts;
    (event["event"], event["at"], event["summary"]) =
        (json!(notice.event.to_string()), json!(at), json!(notice.summary));
    if let Some(run) = run {
        (event["run"], event["task"]) = (json!(run.id), json!(run.task));
    }
    let id = database.prepare_cached("INSERT INTO events (event) VALUES (?)")?.insert([event.to_string()])?;
    Ok(database.prepare_cached("DELETE FROM events WHERE id <= ?")?.execute([id - EVENTS_KEPT]).map(drop)?)
}

impl Ledger {
    pub fn last_event(&self) -> Result<i64> {
        Ok(self.database.query_row("SELECT coalesce(max(id), 0) FROM events", [], |row| row.get(0))?)
    }

    pub fn events_after(&self, id: i64) -> Result<Vec<(i64, serde_json::Value)>> {
        let query = "SELECT * FROM events WHERE id > ? ORDER BY id LIMIT 500";
        self.rows(query, [id], |row| Ok((row.get("id")?, json(row, "event")?)))
    }

    /// Runs with records not yet sent as `signal`, each with the number of the last record that was sent.
    pub fn unsent(&self, audience: &Audience, signal: Signal) -> Result<Vec<(RunId, u64)>> {
        let query = format!(
            "SELECT id, {signal} FROM runs WHERE {signal} < seq AND audience = ? AND touched > ? ORDER BY touched LIMIT 100"
        );
        self.rows(&query, (&audience.0, (Timestamp::now() - MAX_EXPORT_AGE).as_microsecond()), |row| {
            Ok((super::run_id(row, "id")?.context("not a run's id")?, row.get::<_, i64>(1)?.cast_unsigned()))
        })
    }

    pub fn mark_sent(&mut self, signal: Signal, reached: &[(RunId, u64)]) -> Result<()> {
        let transaction = self.database.transaction()?;
        let update = format!("UPDATE runs SET {signal} = ? WHERE id = ?");
        for (id, seq) in reached {
            let seq = i64::try_from(*seq).unwrap_or(i64::MAX);
            transaction.prepare_cached(&update)?.execute((seq, id.as_str()))?;
        }
        Ok(transaction.commit()?)
    }

    /// A value that changes when a run of the audience starts or ends, and how long the audience has had no live run.
    pub fn run_activity(&self, audience: &Audience) -> Result<((i64, i64), Duration)> {
        let query = "SELECT (SELECT count(*) FROM runs WHERE live AND audience = ?1), coalesce(max(touched), 0)
            FROM runs WHERE audience = ?1 AND NOT live";
        let (live, ended) = self.database.prepare_cached(query)?.query_row([&audience.0], |row| row.try_into())?;
        let quiet_for = Timestamp::now().duration_since(Timestamp::from_microsecond(ended)?).unsigned_abs();
        Ok(((live, ended), if live > 0 { Duration::ZERO } else { quiet_for }))
    }

    pub fn memo<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        read_memo(&self.database, name)
    }

    pub fn store_memo(&self, name: &str, memo: &impl Serialize) -> Result<()> {
        write_memo(&self.database, name, memo)
    }
}

pub(super) fn read_memo<T: DeserializeOwned + Default>(database: &Connection, name: &str) -> Result<T> {
    let mut query = database.prepare_cached("SELECT memo FROM memos WHERE name = ?")?;
    query.query([name])?.next()?.map_or_else(|| Ok(T::default()), |row| json(row, "memo"))
}

pub(super) fn write_memo(database: &Connection, name: &str, memo: &impl Serialize) -> Result<()> {
    Ok(database.execute("REPLACE INTO memos VALUES (?, ?)", (name, serde_json::to_string(memo)?)).map(drop)?)
}
