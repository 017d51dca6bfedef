//! The stored totals that metrics are made from.

use super::{Audience, Ledger, json, parsed};
use anyhow::Result;
use loopwarden_telemetry::metrics::{Group, Groups, Snapshot};
use rusqlite::{Connection, Row};

pub fn group(row: &Row<'_>) -> Result<Group> {
    Ok((parsed(row, "agent")?, row.get("label")?))
}

pub fn totals(database: &Connection, audience: &Audience) -> Result<Groups> {
    let mut query = database.prepare_cached("SELECT * FROM totals WHERE audience = ?")?;
    let groups = query.query_and_then([&audience.0], |row| Ok((group(row)?, json(row, "totals")?)))?;
    groups.collect::<Result<_>>().map(Groups)
}

pub fn store_totals(database: &Connection, audience: &Audience, groups: &Groups) -> Result<()> {
    let store = "INSERT INTO totals VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET totals = ?4 WHERE totals != ?4";
    for ((agent, label), totals) in &groups.0 {
        let json = serde_json::to_string(totals)?;
        database.prepare_cached(store)?.execute((&audience.0, agent.to_string(), label, json))?;
    }
    Ok(())
}

impl Ledger {
    pub fn snapshot(&self, audience: &Audience) -> Result<Snapshot> {
        // One transaction, so that a run which ends meanwhile is counted exactly once.
        let _snapshot = self.database.unchecked_transaction()?;
        let live = self.select("WHERE live AND ? IN ('*', audience) ORDER BY started", [&audience.0])?;
        let is_open = super::incidents::is_open_cause();
        let waiting =
            format!("SELECT agent, label FROM incidents AS own WHERE {is_open} AND tier = 3 AND ? IN ('*', audience)");
        Ok(Snapshot::new(totals(&self.database, audience)?, &live, &self.rows(&waiting, [&audience.0], group)?))
    }
}
