//! Finds out whether the ledger is corrupt, and if so sets a copy aside and rebuilds it from the journals.
//!
//! The file is emptied in place. Renaming it would leave other processes reading the old file, and sharing the name of its
//! rollback journal with the new one.

use super::ingest::FORMAT;
use super::{BUSY_TIMEOUT, Ledger};
use crate::os::stderr::print_message;
use crate::store::home::{Home, create_once, lock_file};
use anyhow::{Context, Result, bail};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};
use serde::de::IgnoredAny;
use std::collections::BTreeSet;

const TOPIC: &str = "corrupt ledger";

const JSON_COLUMNS: [(&str, &str); 5] =
    [("runs", "report"), ("totals", "totals"), ("events", "event"), ("memos", "memo"), ("outbox", "message")];

/// Copies what only the ledger holds from the corrupt copy, `old`. Each statement may fail by itself.
const SALVAGE: [&str; 8] = [
    "INSERT OR IGNORE INTO incidents SELECT * FROM old.incidents NOT INDEXED WHERE run IS NULL",
    "UPDATE incidents SET told = was.told, state = iif(incidents.state = 'resolved', 'resolved', was.state)
        FROM old.incidents AS was NOT INDEXED WHERE was.id = incidents.id",
    "INSERT OR IGNORE INTO outbox SELECT * FROM old.outbox NOT INDEXED",
    "INSERT OR IGNORE INTO overrides SELECT * FROM old.overrides",
    "INSERT OR IGNORE INTO memos SELECT * FROM old.memos NOT INDEXED",
    "INSERT OR IGNORE INTO firings SELECT * FROM old.firings NOT INDEXED",
    "INSERT OR IGNORE INTO results SELECT * FROM old.results",
    "UPDATE runs SET traces = was.traces, logs = was.logs FROM old.runs AS was NOT INDEXED WHERE was.id = runs.id",
];

/// A lost outbox must not swallow a waiting message. Receivers know a repeated one by its key.
const SEND_OPEN_AGAIN: &str =
    "UPDATE incidents SET told = state != 'open' WHERE id NOT IN (SELECT incident FROM outbox)
    AND (told OR state != 'open')";

/// Whether the error may come from the ledger's content, and not from a busy, full or forbidden file.
pub fn suggests_corruption(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| match cause.downcast_ref::<rusqlite::Error>() {
        Some(error) => error.sqlite_error_code().is_none_or(|code| {
            matches!(code, ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown)
        }),
        None => cause.is::<serde_json::Error>() || cause.is::<rusqlite::types::FromSqlError>(),
    })
}

/// Reads the whole ledger, changes nothing, and says what is corrupt. An error means that it could not be checked.
pub fn find_corruption(home: &Home) -> Result<Option<String>> {
    if !home.ledger().exists() {
        return Ok(None);
    }
    let database = Connection::open_with_flags(home.ledger(), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    database.busy_timeout(BUSY_TIMEOUT)?;
    corruption_in(&database)
}

fn corruption_in(database: &Connection) -> Result<Option<String>> {
    check(database).or_else(|error| if suggests_corruption(&error) { Ok(Some(error.to_string())) } else { Err(error) })
}

fn check(database: &Connection) -> Result<Option<String>> {
    let _snapshot = database.unchecked_transaction()?;
    let format: i64 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if format > FORMAT.into() {
        bail!("it has ledger format {format}, which needs a newer loopwarden");
    }
    let verdict: String = database.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
    if verdict != "ok" {
        return Ok(verdict.lines().last().map(str::to_owned));
    }
    let found = columns(database)?;
    if format < FORMAT.into() {
        // A new file has no tables, and format 1 had only `runs`.
        return Ok(found.iter().any(|column| column == "outbox.id").then(|| "its format number is gone".to_owned()));
    }
    let model = Connection::open_in_memory()?;
    model.execute_batch(include_str!("schema.sql"))?;
    if let Some(missing) = columns(&model)?.difference(&found).next() {
        return Ok(Some(format!("it has no column {missing}")));
    }
    // SQLite checks the structure of its pages, and not the values in them.
    for (table, column) in JSON_COLUMNS {
        let mut query = database.prepare(&format!("SELECT {column} FROM {table}"))?;
        query
            .query_and_then([], |row| super::json::<IgnoredAny>(row, column))?
            .try_for_each(|value| value.map(drop))?;
    }
    Ok(None)
}

fn columns(database: &Connection) -> Result<BTreeSet<String>> {
    let query = "SELECT t.name || '.' || c.name FROM sqlite_schema AS t, pragma_table_info(t.name) AS c";
    Ok(database.prepare(query)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}

/// Returns whether the ledger was corrupt, and is now rebuilt.
pub fn rebuild_if_corrupt(home: &Home) -> Result<bool> {
    let needs_repair = home.ledger_repair().exists() || find_corruption(home)?.is_some();
    if needs_repair {
        repair(home)?;
    }
    Ok(needs_repair)
}

/// The process that began a repair may have ended after it emptied the ledger, which then looks sound.
pub fn finish_interrupted(home: &Home) -> Result<()> {
    if home.ledger_repair().exists() { repair(home) } else { Ok(()) }
}

fn set_aside(home: &Home, corruption: &str) -> Result<()> {
    let copied = std::fs::copy(home.ledger(), home.corrupt_ledger()).map_err(anyhow::Error::from);
    if let Err(error) = copied.and_then(|_| create_once(&home.ledger_repair(), || Ok(corruption))) {
        let _ = std::fs::remove_file(home.corrupt_ledger());
        bail!("it is corrupt ({corruption}), and cannot be set aside: {error}");
    }
    Ok(())
}

fn repair(home: &Home) -> Result<()> {
    // Of several processes that find the same corruption, one repairs it.
    let _repairing = lock_file(&home.state.join("ledger.lock"))?;
    let found = find_corruption(home)?;
    let corruption = match (std::fs::read_to_string(home.ledger_repair()), &found) {
        (Ok(earlier), _) => earlier,
        (Err(_), Some(found)) => set_aside(home, found).map(|()| found.clone())?,
        (Err(_), None) => return Ok(()),
    };
    let mut ledger = Ledger::connect(home)?;
    if found.is_some() { ledger.empty_and_refill() } else { ledger.catch_up() }?;
    ledger.salvage()?;
    if corruption_in(&ledger.database)?.is_some() {
        ledger.empty_and_refill()?;
        ledger.execute(SEND_OPEN_AGAIN, [])?;
    }
    let summary = format!(
        "the ledger was corrupt ({corruption}), so it was set aside as {} and rebuilt from the journals; \
        acknowledgements may be lost, and messages repeated",
        home.corrupt_ledger().display()
    );
    print_message(&summary);
    ledger.clear(TOPIC)?;
    ledger.raise_storage_incident(TOPIC, &summary)?;
    Ok(std::fs::remove_file(home.ledger_repair())?)
}

impl Ledger {
    /// Keeps other connections out until this one closes, so that none sends again what was already sent.
    fn empty_and_refill(&mut self) -> Result<()> {
        self.database.set_db_config(DbConfig::SQLITE_DBCONFIG_RESET_DATABASE, true)?;
        self.database.execute_batch("PRAGMA locking_mode = EXCLUSIVE; VACUUM").context("it cannot be emptied")?;
        self.database.set_db_config(DbConfig::SQLITE_DBCONFIG_RESET_DATABASE, false)?;
        self.catch_up()
    }

    fn salvage(&self) -> Result<()> {
        let copy = self.home.corrupt_ledger();
        let is_attached = self.execute("ATTACH ? AS old", [copy.to_string_lossy()]).is_ok();
        let failures = SALVAGE.iter().filter(|statement| self.execute(statement, []).is_err()).count();
        if is_attached {
            self.execute("DETACH old", [])?;
        }
        if failures > 0 { self.execute(SEND_OPEN_AGAIN, []) } else { Ok(()) }
    }
}
