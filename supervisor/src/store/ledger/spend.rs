//! What shared budgets are measured against: this host's spend, and that of the cluster's other hosts.

use super::Ledger;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{Entry, Observation, Record, RunReport, Spend};
use loopwarden_policies::fleet::SpendQuery;
use rusqlite::Connection;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const SLOT_MICROS: i64 = 10_000_000;
const SPEND_KEPT: Duration = Duration::from_hours(93 * 24);

/// A slot's time, task, and total tokens, cost and calls. They are totals, so storing a row twice does no harm.
pub type SpendRow = (i64, String, i64, f64, i64);

pub fn add(database: &Connection, run: &RunReport, record: &Record) -> Result<()> {
    let Spend { tokens, cost, calls } = match &record.entry {
        Entry::Observed(Observation::TokensUsed { agent, call }) if run.own_agent(agent).is_some() => call.into(),
        Entry::Observed(Observation::CallUnmetered { .. }) if !run.is_inner() => Spend { calls: 1, ..Spend::default() },
        Entry::Closed(_) => {
            let mut forget = database.prepare_cached("DELETE FROM spend WHERE at < ?")?;
            return Ok(forget.execute([(record.at - SPEND_KEPT).as_microsecond()]).map(drop)?);
        }
        _ => return Ok(()),
    };
    let add = "INSERT INTO spend VALUES (?1, ?2, '', ?3, ?4, ?5, 0)
        ON CONFLICT DO UPDATE SET tokens = tokens + ?3, cost = cost + ?4, calls = calls + ?5";
    let slot = record.at.as_microsecond() / SLOT_MICROS * SLOT_MICROS;
    let row = (slot, &run.task, u32::try_from(tokens).unwrap_or(u32::MAX), cost, calls.cast_signed());
    Ok(database.prepare_cached(add)?.execute(row).map(drop)?)
}

impl Ledger {
    /// A window includes all of its first slot. Fleet spend not yet shared with the cluster counts `hosts` times, since
    /// unreachable hosts may be spending as much.
    pub fn spent(&self, spend_queries: BTreeSet<SpendQuery>, hosts: u32) -> Result<BTreeMap<SpendQuery, Spend>> {
        let query = "SELECT coalesce(sum(tokens * times), 0), total(cost * times), coalesce(sum(calls * times), 0)
            FROM (SELECT *, iif(?2 IS NULL AND shared != calls, ?3, 1) AS times FROM spend)
            WHERE at > ?1 AND (?2 IS NULL OR task = ?2)";
        let answer = |(task, window): SpendQuery| {
            let since = (Timestamp::now() - SPEND_KEPT.min(window)).as_microsecond() - SLOT_MICROS;
            let (tokens, cost, calls): (i64, f64, i64) =
                self.database.prepare_cached(query)?.query_row((since, &task, hosts), |row| row.try_into())?;
            Ok(((task, window), Spend { tokens: tokens.cast_unsigned(), cost, calls: calls.cast_unsigned() }))
        };
        spend_queries.into_iter().map(answer).collect()
    }

    /// The newest first, a batch at a time.
    pub fn unshared_spend(&self) -> Result<Vec<SpendRow>> {
        let query = "SELECT at, task, tokens, cost, calls FROM spend WHERE shared != calls ORDER BY at DESC LIMIT 500";
        self.rows(query, [], |row| Ok(row.try_into()?))
    }

    /// Stores the spend that the cluster has for each host. `None` is this host.
    pub fn store_shared_spend<'a>(
        &self,
        reports: impl IntoIterator<Item = (Option<&'a str>, &'a SpendRow)>,
    ) -> Result<()> {
        let transaction = self.database.unchecked_transaction()?;
        for (host, (at, task, tokens, cost, calls)) in reports {
            let store = "INSERT INTO spend VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6) ON CONFLICT DO UPDATE
                SET tokens = max(tokens, ?4), cost = max(cost, ?5), calls = max(calls, ?6), shared = max(shared, ?6)";
            transaction.prepare_cached(store)?.execute((at, task, host.unwrap_or_default(), tokens, cost, calls))?;
        }
        Ok(transaction.commit()?)
    }
}
