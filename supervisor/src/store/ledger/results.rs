//! One row for each ended run that SLOs count. Rows that are too old for any SLO's window are folded into tallies.

use super::{Audience, Ledger, cursors, metrics, time};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{AgentKind, Delivery, RunId};
use loopwarden_policies::Objective;
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Twice the longest window that a policy accepts.
const KEPT_FOR: Duration = Duration::from_hours(2 * 366 * 24);
/// The memo that holds the tallies. Without them the SLO counters would fall, which the dashboards would read as a burn.
const TALLIES: &str = "expired results";

/// A host that joins a cluster shares its results of this long ago.
const SHARED_FOR: Duration = Duration::from_hours(31 * 24);
const SHARED_COLUMNS: &str = "run, ended, agent, label, succeeded, rework, needed_a_person, took";

/// The values of `SHARED_COLUMNS`.
pub type ResultRow = (String, i64, String, String, bool, bool, bool, f64);

/// What an SLO needs to know of a run. Expired runs that agree in all of it share one tally.
#[derive(PartialEq, Serialize, Deserialize)]
struct TallyKey {
    audience: String,
    agent: AgentKind,
    label: String,
    has_succeeded: bool,
    is_rework: bool,
    needed_a_person: bool,
    /// Rounded up, which changes no verdict of an SLO whose `within` is in whole minutes.
    minutes: u64,
}

fn delivery(row: &Row<'_>) -> Result<Delivery> {
    let (agent, label) = metrics::group(row)?;
    Ok(Delivery {
        ended_at: time(row, "ended")?,
        agent,
        label,
        has_succeeded: row.get("succeeded")?,
        is_rework: row.get("rework")?,
        needed_a_person: row.get("needed_a_person")?,
        took: Duration::try_from_secs_f64(row.get("took")?)?,
    })
}

pub fn store(database: &Connection, run: &RunId, audience: &Audience, result: &Delivery) -> Result<()> {
    let Delivery { ended_at, agent, label, has_succeeded, is_rework, needed_a_person, took } = result;
    let (ended, agent, took) = (ended_at.as_microsecond(), agent.to_string(), took.as_secs_f64());
    let row = params![run.as_str(), audience.0, ended, agent, label, has_succeeded, is_rework, needed_a_person, took];
    Ok(database.prepare_cached("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(row).map(drop)?)
}

pub fn expire(database: &Connection) -> Result<()> {
    // Made here, so that a ledger from an earlier release gets it too.
    database.execute("CREATE INDEX IF NOT EXISTS results_by_end ON results (ended)", [])?;
    let mut tallies: Vec<(TallyKey, u32)> = cursors::read_memo(database, TALLIES)?;
    let mut delete = database.prepare_cached("DELETE FROM results WHERE ended < ? RETURNING *")?;
    let mut expired = delete.query([(Timestamp::now() - KEPT_FOR).as_microsecond()])?;
    while let Some(row) = expired.next()? {
        let Delivery { agent, label, has_succeeded, is_rework, needed_a_person, took, .. } = delivery(row)?;
        let minutes = u64::try_from(took.as_millis().div_ceil(60_000))?;
        let audience = row.get("audience")?;
        let key = TallyKey { audience, agent, label, has_succeeded, is_rework, needed_a_person, minutes };
        match tallies.iter_mut().find(|(known, _)| *known == key) {
            Some((_, runs)) => *runs += 1,
            None => tallies.push((key, 1)),
        }
    }
    cursors::write_memo(database, TALLIES, &tallies)
}

impl Ledger {
    /// The results within the longest window of these objectives, those of the cluster's other hosts included.
    pub fn recent_results(&self, objectives: &[Objective]) -> Result<Vec<Delivery>> {
        let longest = objectives.iter().map(|objective| objective.window).max().unwrap_or_default();
        let query = format!(
            "SELECT {SHARED_COLUMNS} FROM results WHERE ended > ?1
            UNION ALL SELECT * FROM cluster_results WHERE ended > ?1 AND run NOT IN (SELECT run FROM results)"
        );
        self.rows(&query, [(Timestamp::now() - longest).as_microsecond()], delivery)
    }

    /// A batch of the results that the cluster lacks, or has from before a person judged them.
    pub fn unshared_results(&self) -> Result<Vec<ResultRow>> {
        let query = format!(
            "SELECT {SHARED_COLUMNS} FROM results AS own WHERE ended > ? AND NOT EXISTS (
                SELECT 1 FROM cluster_results WHERE (run, succeeded, rework) = (own.run, own.succeeded, own.rework)) LIMIT 500"
        );
        self.rows(&query, [(Timestamp::now() - SHARED_FOR).as_microsecond()], |row| Ok(row.try_into()?))
    }

    pub fn store_cluster_results<'a>(&self, rows: impl Iterator<Item = &'a ResultRow>) -> Result<()> {
        let transaction = self.database.unchecked_transaction()?;
        transaction
            .execute("DELETE FROM cluster_results WHERE ended < ?", [(Timestamp::now() - KEPT_FOR).as_microsecond()])?;
        for row in rows {
            // A newer release may know more agents.
            let agent = row.2.parse::<AgentKind>().unwrap_or_default().to_string();
            let values = params![row.0, row.1, agent, row.3, row.4, row.5, row.6, row.7.max(0.0)];
            transaction
                .prepare_cached("REPLACE INTO cluster_results VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(values)?;
        }
        Ok(transaction.commit()?)
    }

    /// For each objective, how many runs have ever counted and how many of them were bad.
    pub fn lifetime_counts(&self, audience: &Audience, objectives: &[Objective]) -> Result<Vec<(u32, u32)>> {
        if objectives.is_empty() {
            return Ok(Vec::new());
        }
        let mut counts = vec![(0, 0); objectives.len()];
        let mut add = |result: &Delivery, times: u32| {
            for (objective, counts) in objectives.iter().zip(&mut counts) {
                let (runs, bad) = objective.count([result]);
                *counts = (counts.0 + runs * times, counts.1 + bad * times);
            }
        };
        let _snapshot = self.database.unchecked_transaction()?;
        let mut query = self.database.prepare_cached("SELECT * FROM results WHERE ? IN ('*', audience)")?;
        for result in query.query_and_then([&audience.0], delivery)? {
            add(&result?, 1);
        }
        for (key, runs) in self.memo::<Vec<(TallyKey, u32)>>(TALLIES)? {
            let TallyKey { agent, label, has_succeeded, is_rework, needed_a_person, .. } = key;
            if key.audience == audience.0 || *audience == Audience::everyone() {
                let took = Duration::from_mins(key.minutes);
                let result =
                    Delivery { agent, label, has_succeeded, is_rework, needed_a_person, took, ..Delivery::default() };
                add(&result, runs);
            }
        }
        Ok(counts)
    }
}
