//! What shared budgets are measured against: this host's spend, and that of the cluster's other hosts.

use super::Ledger;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{Entry, Observation, Record, RunReport, Spend};
use loopwarden_policies::fleet::{SpendQuery, SpentBudget};
use rusqlite::Connection;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

const SLOT_MICROS: i64 = 10_000_000;
const SPEND_KEPT: Duration = Duration::from_hours(93 * 24);
/// The memo that holds, for a task or for the fleet, when a person last had its budgets start afresh.
const RESETS: &str = "budget resets";

type Resets = Vec<(Option<String>, Timestamp)>;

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
    /// The slots after this time count. A window includes all of its first slot, and a reset none of its own.
    fn counted_after(&self, task: Option<&String>, window: Duration) -> Result<i64> {
        let start = (Timestamp::now() - SPEND_KEPT.min(window)).as_microsecond() - SLOT_MICROS;
        let reset = self.memo::<Resets>(RESETS)?.into_iter().find(|(owner, _)| owner.as_ref() == task);
        Ok(reset.map_or(start, |(_, at)| start.max(at.as_microsecond())))
    }

    /// The budgets of this task, or of the fleet, no longer count what has been spent so far.
    pub fn reset_budgets(&self, task: Option<String>) -> Result<()> {
        let mut resets: Resets = self.memo(RESETS)?;
        resets.retain(|(owner, at)| *owner != task && *at > Timestamp::now() - SPEND_KEPT);
        resets.push((task, Timestamp::now()));
        self.store_memo(RESETS, &resets)
    }

    /// When enough spend will have left the budget's window. `None` if it has already.
    pub fn budget_frees_at(
        &self,
        SpentBudget { query: (task, window), ceiling, .. }: &SpentBudget,
    ) -> Result<Option<Timestamp>> {
        let query =
            "SELECT at, tokens, cost, calls FROM spend WHERE at > ?1 AND (?2 IS NULL OR task = ?2) ORDER BY at DESC";
        let mut query = self.database.prepare_cached(query)?;
        let mut newer = Spend::default();
        for slot in query.query_map((self.counted_after(task.as_ref(), *window)?, task), |row| row.try_into())? {
            let (at, tokens, cost, calls): (i64, i64, f64, i64) = slot?;
            newer = newer + Spend { tokens: tokens.cast_unsigned(), cost, calls: calls.cast_unsigned() };
            if ceiling.is_reached(newer) {
                return Ok(Some(Timestamp::from_microsecond(at + SLOT_MICROS)? + *window));
            }
        }
        Ok(None)
    }

    /// This host's tokens in each slot after `moment`.
    pub fn tokens_since(&self, moment: Timestamp) -> Result<Vec<(Timestamp, u64)>> {
        let query = "SELECT at, sum(tokens) AS tokens FROM spend WHERE at > ? AND host = '' GROUP BY at";
        self.rows(query, [moment.as_microsecond()], |row| {
            Ok((super::time(row, "at")?, row.get::<_, i64>("tokens")?.cast_unsigned()))
        })
    }

    /// Fleet spend not yet shared with the cluster counts `hosts` times, since unreachable hosts may be spending as much.
    pub fn spent(&self, spend_queries: BTreeSet<SpendQuery>, hosts: u32) -> Result<BTreeMap<SpendQuery, Spend>> {
        let query = "SELECT coalesce(sum(tokens * times), 0), total(cost * times), coalesce(sum(calls * times), 0)
            FROM (SELECT *, iif(?2 IS NULL AND shared != calls, ?3, 1) AS times FROM spend)
            WHERE at > ?1 AND (?2 IS NULL OR task = ?2)";
        let answer = |(task, window): SpendQuery| {
            let since = self.counted_after(task.as_ref(), window)?;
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
