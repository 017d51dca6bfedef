//! The stored totals that metrics are made from.

use super::{Audience, Ledger, json, parsed};
use anyhow::Result;
use loopwarden_model::IncidentKind;
use loopwarden_telemetry::metrics::{Group, Groups, Origin, Snapshot, Waiting, catalog};
use rusqlite::{Connection, OptionalExtension, Row};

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

/// No journal holds such an incident, so reading the journals does not count it. `origin` is the run that met it.
pub fn count_fleet_incident(
    database: &Connection,
    origin: Option<&str>,
    (agent, label): &Group,
    kind: IncidentKind,
) -> Result<()> {
    let own = database.query_row("SELECT audience FROM runs WHERE id = ?", [origin], |row| row.get(0)).optional()?;
    for audience in [Audience(own.unwrap_or_default()), Audience::everyone()] {
        let mut groups = totals(database, &audience)?;
        groups.of(*agent, label).add(&catalog::INCIDENTS, &[&kind.to_string()], 1.0);
        store_totals(database, &audience, &groups)?;
    }
    Ok(())
}

impl Ledger {
    pub fn snapshot(&self, audience: &Audience, origin: &Origin) -> Result<Snapshot> {
        // One transaction, so that a run which ends meanwhile is counted exactly once.
        let _snapshot = self.database.unchecked_transaction()?;
        let live = self.select("WHERE live AND ? IN ('*', audience) ORDER BY started", [&audience.0])?;
        let is_open = super::incidents::is_open_cause();
        let query = format!(
            "SELECT * FROM incidents AS own WHERE {is_open} AND tier = 3 AND ? IN ('*', audience) ORDER BY reached DESC"
        );
        let waiting = self.rows(&query, [&audience.0], |row| {
            let run = super::run_id(row, "run")?.zip(row.get("task")?);
            Ok(Waiting { id: row.get("id")?, kind: parsed(row, "kind")?, run, group: group(row)? })
        })?;
        Ok(Snapshot::new(totals(&self.database, audience)?, &live, &waiting, origin))
    }

    /// When the oldest run that is stored began.
    pub fn oldest_start(&self) -> Result<Option<jiff::Timestamp>> {
        Ok(self.rows("SELECT started FROM runs ORDER BY started LIMIT 1", [], |row| super::time(row, "started"))?.pop())
    }
}
