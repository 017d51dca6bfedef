//! The index of all runs: SQLite, filled from the journals by whichever command needs it, and rebuilt if deleted.

mod cursors;
pub mod firings;
pub mod history;
pub mod incidents;
mod ingest;
mod metrics;
pub mod outbox;
pub mod overrides;
pub mod repair;
pub mod results;
pub mod spend;
mod superseded;

pub use superseded::project;

use super::home::{Folder, Home, create_private_folder, open_private};
use super::journal;
use crate::os::stderr::print_message;
use anyhow::{Result, bail};
use jiff::Timestamp;
use loopwarden_model::{Export, RunId, RunReport};
use rusqlite::{Connection, Params, Row, TransactionBehavior};
use std::str::FromStr;
use std::time::Duration;

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Ledger {
    pub home: Home,
    database: Connection,
}

/// Who a run's telemetry is for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Audience(String);

impl Audience {
    /// All audiences together.
    pub fn everyone() -> Self {
        Self("*".to_owned())
    }

    /// Runs that named no collector go to the daemon's own, if it has one.
    pub fn of(export: Option<&Export>) -> Self {
        Self(match export {
            None => String::new(),
            Some(Export::ByItself) => "itself".to_owned(),
            Some(Export::ByDaemon { target }) => target.clone(),
        })
    }

    pub fn name(&self) -> &str {
        &self.0
    }
}

/// A name matches no run or incident, or matches several.
#[derive(Debug)]
pub struct LookupError {
    message: String,
    /// The name, if nothing at all has it.
    pub unknown_name: Option<String>,
}

impl LookupError {
    fn new(message: String) -> Self {
        Self { message, unknown_name: None }
    }

    fn unknown(name: &str, message: String) -> Self {
        Self { message, unknown_name: Some(name.to_owned()) }
    }
}

impl std::fmt::Display for LookupError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

fn time(row: &Row<'_>, column: &str) -> Result<Timestamp> {
    Ok(Timestamp::from_microsecond(row.get(column)?)?)
}

fn run_id(row: &Row<'_>, column: &str) -> Result<Option<RunId>> {
    Ok(row.get_ref(column)?.as_str_or_null()?.and_then(RunId::parse))
}

fn parsed<T: FromStr<Err = strum::ParseError>>(row: &Row<'_>, column: &str) -> Result<T> {
    Ok(row.get_ref(column)?.as_str()?.parse()?)
}

fn json<T: serde::de::DeserializeOwned>(row: &Row<'_>, column: &str) -> Result<T> {
    Ok(serde_json::from_str(row.get_ref(column)?.as_str()?)?)
}

impl Ledger {
    /// Reads what is new in the journals. If the file cannot be used, builds the ledger in memory.
    pub fn open() -> Result<Self> {
        let home = Home::locate()?;
        // A command that only reads leaves no folder behind.
        if home.state.exists() {
            match Self::open_on_disk(&home) {
                Ok(ledger) => return Ok(ledger),
                Err(error) => print_message(format_args!("{error:#}; reading the journals instead")),
            }
        }
        let mut ledger = Self { home, database: Connection::open_in_memory()? };
        ledger.read_journals()?;
        Ok(ledger)
    }

    /// A ledger that has read no journal.
    pub fn empty_in_memory(home: &Home) -> Result<Self> {
        let database = Connection::open_in_memory()?;
        database.execute_batch(concat!(include_str!("schema.sql"), include_str!("additions.sql")))?;
        Ok(Self { home: home.clone(), database })
    }

    fn connect(home: &Home) -> Result<Self> {
        let path = home.ledger();
        // SQLite would create the file readable by all. Open it only if missing: closing any descriptor drops SQLite's locks.
        if !path.exists() {
            create_private_folder(&home.state)?;
            open_private(&path)?;
        }
        let database = Connection::open(&path)?;
        database.busy_timeout(BUSY_TIMEOUT)?;
        Ok(Self { home: home.clone(), database })
    }

    /// Never falls back on memory, so use this to store anything. A file that proves corrupt is rebuilt.
    pub fn open_on_disk(home: &Home) -> Result<Self> {
        let open = || {
            let mut ledger = Self::connect(home)?;
            ledger.catch_up()?;
            anyhow::Ok(ledger)
        };
        let repair_and_open = |error| {
            if repair::suggests_corruption(&error) && repair::rebuild_if_corrupt(home)? { open() } else { Err(error) }
        };
        open()
            .or_else(repair_and_open)
            .map_err(|error| anyhow::anyhow!("{} cannot be used ({error:#})", home.ledger().display()))
    }

    pub fn catch_up(&mut self) -> Result<()> {
        let is_in_memory = self.database.path().is_none_or(str::is_empty);
        // The state folder may have been made, or become usable, since.
        if is_in_memory
            && self.home.state.exists()
            && let Ok(on_disk) = Self::open_on_disk(&self.home)
        {
            *self = on_disk;
            return Ok(());
        }
        // Only the ledger on disk may remove the markers.
        for id in self.read_journals()?.into_iter().filter(|_| !is_in_memory) {
            let _ = std::fs::remove_file(self.home.path(Folder::Ended, &id));
        }
        if is_in_memory { Ok(()) } else { self.mark_unclosed_runs() }
    }

    /// A run whose last record was torn may have lost its marker as a live run, by which recovery finds it.
    fn mark_unclosed_runs(&self) -> Result<()> {
        for id in self.rows("SELECT id FROM runs WHERE live", [], |row| run_id(row, "id"))?.into_iter().flatten() {
            let path = self.home.journal(&id);
            if self.home.path(Folder::Live, &id).exists() || journal::is_held(&path) {
                continue;
            }
            if journal::has_lost_opening(&path) {
                self.forget(&[id])?;
            } else if !self.home.path(Folder::Ended, &id).exists() {
                let _ = self.home.create_folders().and_then(|()| self.home.mark_live(&id));
            }
        }
        Ok(())
    }

    /// Differs after any change, by this process or another.
    pub fn revision(&self) -> Result<(i64, u64)> {
        Ok((self.database.pragma_query_value(None, "data_version", |row| row.get(0))?, self.database.total_changes()))
    }

    fn execute(&self, statement: &str, parameters: impl Params) -> Result<()> {
        Ok(self.database.execute(statement, parameters).map(drop)?)
    }

    fn rows<T>(&self, query: &str, parameters: impl Params, read: impl Fn(&Row<'_>) -> Result<T>) -> Result<Vec<T>> {
        self.database.prepare_cached(query)?.query_and_then(parameters, read)?.collect()
    }

    fn read_report(&self, row: &Row<'_>) -> Result<RunReport> {
        let mut run = json::<RunReport>(row, "report")?.with_observed_round();
        self.apply_incident_states(&mut run)?;
        Ok(run)
    }

    fn select(&self, clauses: &str, parameters: impl Params) -> Result<Vec<RunReport>> {
        self.rows(&format!("SELECT report FROM runs {clauses}"), parameters, |row| self.read_report(row))
    }

    /// Newest first.
    pub fn runs(&self, with_ended: bool) -> Result<Vec<RunReport>> {
        self.select(if with_ended { "ORDER BY started DESC" } else { "WHERE live ORDER BY started DESC" }, [])
    }

    /// Live runs and the last `max_ended` that ended after `moment`, newest first.
    pub fn runs_since(&self, moment: Timestamp, max_ended: u32) -> Result<Vec<RunReport>> {
        let mut runs = self.runs(false)?;
        let ended = "WHERE NOT live AND touched > ? ORDER BY touched DESC LIMIT ?";
        runs.extend(self.select(ended, (moment.as_microsecond(), max_ended))?);
        runs.retain(|run| run.ended_at.is_none_or(|end| end > moment));
        runs.sort_by_key(|run| std::cmp::Reverse(run.started_at));
        Ok(runs)
    }

    /// Visits live runs, then those that ended after `moment`, latest first. Loads one ended run at a time.
    pub fn visit_since(&self, moment: Timestamp, mut visit: impl FnMut(RunReport)) -> Result<()> {
        let _snapshot = self.database.unchecked_transaction()?;
        self.runs(false)?.into_iter().for_each(&mut visit);
        let query = "SELECT report FROM runs WHERE NOT live AND touched > ? ORDER BY touched DESC";
        let mut ended = self.database.prepare_cached(query)?;
        for run in ended.query_and_then([moment.as_microsecond()], |row| self.read_report(row))? {
            let run = run?;
            if run.ended_at > Some(moment) {
                visit(run);
            }
        }
        Ok(())
    }

    /// Like [`Self::visit_since`], in the order in which the runs started.
    pub fn visit_in_order_since(
        &self,
        moment: Timestamp,
        mut visit: impl FnMut(RunReport) -> Result<()>,
    ) -> Result<()> {
        let query = "SELECT rowid, started FROM runs WHERE live
            UNION ALL SELECT rowid, started FROM runs WHERE NOT live AND touched > ? ORDER BY started";
        // Each run is read by a query of its own, since one long query would keep writers out.
        for place in self.rows(query, [moment.as_microsecond()], |row| Ok(row.get::<_, i64>(0)?))? {
            let run = self.select("WHERE rowid = ?", [place])?.pop();
            run.filter(|run| run.ended_at.is_none_or(|end| end > moment)).map_or(Ok(()), &mut visit)?;
        }
        Ok(())
    }

    /// Newest first. If `moment` is a run's start, these are the runs before that run, whatever the clock did between.
    pub fn runs_before(&self, moment: Timestamp, limit: u32) -> Result<Vec<RunReport>> {
        let of_run = "SELECT started FROM runs WHERE started >= ?1 AND report ->> '$.started_at' = ?2 ORDER BY started";
        let clauses = format!("WHERE started < coalesce(({of_run}), ?1) ORDER BY started DESC LIMIT ?3");
        self.select(&clauses, (moment.as_microsecond(), moment.to_string(), limit))
    }

    /// `last`, a task's name, a run's id or a unique prefix of one, in that order.
    pub fn find(&self, name: &str) -> Result<RunReport> {
        let (by_task, none) = if name == "last" {
            (self.select("ORDER BY started DESC LIMIT 1", [])?, "there are no runs yet".to_owned())
        } else {
            let none = format!("no task or run is called `{name}`; `loopwarden ps --all` lists them");
            (self.select("WHERE task = ? ORDER BY started DESC LIMIT 1", [name])?, none)
        };
        let by_id = || self.select("WHERE ?1 != '' AND id >= ?1 AND id < ?1 || '~' LIMIT 2", [name]);
        let mut runs = if by_task.is_empty() { by_id()? } else { by_task };
        if let [one, other] = &runs[..] {
            bail!(LookupError::new(format!("`{name}` could be {} or {}; type more of the id", one.id, other.id)));
        }
        runs.pop().ok_or_else(|| anyhow::Error::msg(LookupError::unknown(name, none)))
    }

    pub fn run(&self, id: &RunId) -> Result<Option<RunReport>> {
        Ok(self.select("WHERE id = ?", [id.as_str()])?.pop())
    }

    /// The run with this id, then the run that it follows, and so on, for as long as they can be read.
    pub fn runs_back_from(&self, id: Option<&RunId>) -> impl Iterator<Item = RunReport> {
        const MOST_FOLLOWED: usize = 20;
        let read = |id: Option<&RunId>| self.run(id?).ok()?;
        std::iter::successors(read(id), move |run| read(run.follows.as_ref())).take(MOST_FOLLOWED)
    }

    /// The newest run that `retry`, `reply` or `fail` started from this one.
    pub fn successor(&self, run: &RunReport) -> Result<Option<RunId>> {
        let query = "SELECT id FROM runs WHERE task = ?1 AND report ->> '$.follows' = ?2
            AND started >= (SELECT started FROM runs WHERE id = ?2) ORDER BY started DESC LIMIT 1";
        Ok(self.rows(query, (&run.task, run.id.as_str()), |row| run_id(row, "id"))?.pop().flatten())
    }

    /// Each ended run's id and the time of its last record, oldest first.
    pub fn ended_runs(&self) -> Result<Vec<(String, Timestamp)>> {
        let query = "SELECT id, touched FROM runs WHERE NOT live ORDER BY touched";
        self.rows(query, [], |row| Ok((row.get("id")?, time(row, "touched")?)))
    }

    /// The runs still count in metrics and SLOs.
    pub fn forget(&self, ids: &[RunId]) -> Result<()> {
        let transaction = rusqlite::Transaction::new_unchecked(&self.database, TransactionBehavior::Immediate)?;
        for statement in [
            "DELETE FROM acknowledgements WHERE incident IN (SELECT id FROM incidents WHERE run = ?)",
            "DELETE FROM incidents WHERE run = ?",
            "DELETE FROM runs WHERE id = ?",
        ] {
            let mut statement = transaction.prepare(statement)?;
            ids.iter().try_for_each(|id| statement.execute([id.as_str()]).map(drop))?;
        }
        Ok(transaction.commit()?)
    }
}
