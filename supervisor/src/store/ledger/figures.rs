//! What metrics and objectives are made from.

use super::{Audience, Ledger, json, time};
use anyhow::Result;
use loopwarden_model::{Delivery, RunId};
use loopwarden_telemetry::metrics::{Group, Groups, Snapshot};
use rusqlite::{Connection, Row, params};
use std::time::Duration;

fn group(row: &Row<'_>) -> Result<Group> {
    Ok((row.get_ref("agent")?.as_str()?.parse()?, row.get("label")?))
}

pub fn totals(database: &Connection, audience: &Audience) -> Result<Groups> {
    let mut query = database.prepare_cached("SELECT * FROM totals WHERE audience = ?")?;
    let groups = query.query_and_then([&audience.0], |row| Ok((group(row)?, json(row, "totals")?)))?;
    groups.collect::<Result<_>>().map(Groups)
}

pub fn store_totals(database: &Connection, audience: &Audience, groups: &Groups) -> Result<()> {
    let store = "INSERT INTO totals VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET totals = ?4 WHERE totals != ?4";
    for ((agent, label), totals) in &groups.0 {
        database.prepare_cached(store)?.execute((
            &audience.0,
            agent.to_string(),
            label,
            serde_json::to_string(totals)?,
        ))?;
    }
    Ok(())
}

pub fn store_result(database: &Connection, run: &RunId, audience: &Audience, result: &Delivery) -> Result<()> {
    let Delivery { ended_at, agent, label, has_succeeded, is_rework, needed_a_person, took } = result;
    let (ended, agent, took) = (ended_at.as_microsecond(), agent.to_string(), took.as_secs_f64());
    let row = params![run.as_str(), audience.0, ended, agent, label, has_succeeded, is_rework, needed_a_person, took];
    Ok(database.prepare_cached("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(row).map(drop)?)
}

impl Ledger {
    pub fn snapshot(&self, audience: &Audience) -> Result<Snapshot> {
        // One view, so that a run which ends meanwhile is not both live and ended, or neither.
        let _view = self.database.unchecked_transaction()?;
        let live = self.select("WHERE live AND ? IN ('*', audience) ORDER BY started", [&audience.0])?;
        let is_open = super::incidents::is_open_cause();
        let waiting =
            format!("SELECT agent, label FROM incidents AS own WHERE {is_open} AND tier = 3 AND ? IN ('*', audience)");
        Ok(Snapshot::new(totals(&self.database, audience)?, &live, &self.rows(&waiting, [&audience.0], group)?))
    }

    pub fn results(&self, audience: &Audience) -> Result<Vec<Delivery>> {
        self.rows("SELECT * FROM results WHERE ? IN ('*', audience)", [&audience.0], |row| {
            let (agent, label) = group(row)?;
            Ok(Delivery {
                ended_at: time(row, "ended")?,
                agent,
                label,
                has_succeeded: row.get("succeeded")?,
                is_rework: row.get("rework")?,
                needed_a_person: row.get("needed_a_person")?,
                took: Duration::try_from_secs_f64(row.get("took")?)?,
            })
        })
    }
}
