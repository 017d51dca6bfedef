//! The index of all runs: SQLite, filled from the journals by whichever command needs it, and rebuilt if deleted.

pub mod lost;

use crate::link::home::{Home, Shelf, open_private};
use crate::link::journal;
use crate::voice::say;
use anyhow::{Context, Result, bail};
use loopwarden_model::{RunId, RunReport};
use rusqlite::{Connection, OptionalExtension, Params, TransactionBehavior, params};
use std::time::Duration;

const FORMAT: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE runs (
        id TEXT PRIMARY KEY, task TEXT NOT NULL, started INTEGER NOT NULL, live INTEGER NOT NULL,
        cursor INTEGER NOT NULL, report TEXT NOT NULL
    );
    CREATE INDEX runs_by_task ON runs (task, started);
    CREATE INDEX runs_by_start ON runs (started);
    CREATE INDEX live_runs ON runs (started) WHERE live;";

pub struct Ledger {
    pub home: Home,
    database: Connection,
}

impl Ledger {
    /// Closes lost runs and reads what the journals have gained.
    pub fn open() -> Result<Self> {
        let home = Home::locate()?;
        lost::close_all(&home);
        let path = home.state.join("ledger.sqlite");
        let on_disk = || {
            // Made here, since SQLite would let everyone read it.
            open_private(&path)?;
            let mut ledger = Self { home: home.clone(), database: Connection::open(&path)? };
            for id in ledger.catch_up()? {
                let _ = std::fs::remove_file(home.path(Shelf::Ended, &id));
            }
            anyhow::Ok(ledger)
        };
        on_disk().or_else(|error| {
            if home.state.exists() {
                say(format_args!("{} cannot be used ({error:#}); reading the journals instead", path.display()));
            }
            let mut ledger = Self { home, database: Connection::open_in_memory()? };
            ledger.catch_up()?;
            Ok(ledger)
        })
    }

    /// Returns the ended runs that are now stored whole.
    fn catch_up(&mut self) -> Result<Vec<RunId>> {
        self.database.busy_timeout(Duration::from_secs(30))?;
        let transaction = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Live before ended, so that a run which ends in between is on one list at least.
        let mut unread = self.home.list(Shelf::Live);
        let mut ended = self.home.list(Shelf::Ended);
        match transaction.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => {
                transaction.execute_batch(SCHEMA)?;
                transaction.pragma_update(None, "user_version", FORMAT)?;
                unread = self.home.list(Shelf::Runs);
            }
            FORMAT => unread.extend(ended.iter().cloned()),
            newer => bail!("it has ledger format {newer}, which needs a newer loopwarden"),
        }
        for id in unread {
            let stored = transaction
                .prepare_cached("SELECT cursor, report FROM runs WHERE id = ?")?
                .query_row([id.as_str()], |row| Ok((row.get::<_, i64>(0)?.cast_unsigned(), row.get::<_, String>(1)?)))
                .optional()?;
            let stored = stored.and_then(|(cursor, report)| Some((cursor, serde_json::from_str(&report).ok()?)));
            let (cursor, mut report): (u64, RunReport) = stored.unwrap_or_default();
            match journal::read(&self.home.journal(&id), cursor, |record| report.absorb(record)) {
                Ok(end) if end > cursor && report.id == id => {
                    let (started, json) = (report.started_at.as_microsecond(), serde_json::to_string(&report)?);
                    let row = params![id.as_str(), report.task, started, report.is_live(), end.cast_signed(), json];
                    transaction.prepare_cached("REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?)")?.execute(row)?;
                }
                Err(error) if self.home.journal(&id).exists() => {
                    say(format_args!("run {id} is left out: {error:#}"));
                    ended.retain(|other| *other != id);
                }
                Ok(_) | Err(_) => {}
            }
        }
        transaction.commit()?;
        Ok(ended)
    }

    fn select(&self, clauses: &str, parameters: impl Params) -> Result<Vec<RunReport>> {
        let mut statement = self.database.prepare(&format!("SELECT report FROM runs {clauses}"))?;
        let rows = statement.query_map(parameters, |row| row.get::<_, String>(0))?;
        rows.map(|report| Ok(serde_json::from_str::<RunReport>(&report?)?.with_observed_round())).collect()
    }

    /// Newest first.
    pub fn runs(&self, with_ended: bool) -> Result<Vec<RunReport>> {
        self.select(if with_ended { "ORDER BY started DESC" } else { "WHERE live ORDER BY started DESC" }, [])
    }

    /// `last`, a task's name, a run's id or a unique prefix of one, in that order.
    pub fn find(&self, name: &str) -> Result<RunReport> {
        if name == "last" {
            return self.select("ORDER BY started DESC LIMIT 1", [])?.pop().context("there are no runs yet");
        }
        if let Some(run) = self.select("WHERE task = ? ORDER BY started DESC LIMIT 1", [name])?.pop() {
            return Ok(run);
        }
        let mut runs = self.select("WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' LIMIT 2", [name])?;
        if let [one, other] = &runs[..] {
            bail!("`{name}` could be {} or {}; type more of the id", one.id, other.id);
        }
        runs.pop().with_context(|| format!("no task or run is called `{name}`; `loopwarden ps --all` lists them"))
    }
}
