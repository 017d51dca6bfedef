//! Reads new journal records into the ledger. A record's effects and the cursor past it are stored in one transaction, so
//! a killed process never counts a record twice.

use super::superseded::{self, SuccessfulRun};
use super::{Audience, Ledger, cursors, incidents, metrics, results, spend};
use crate::os::stderr::print_message;
use crate::store::home::{Folder, Home};
use crate::store::journal;
use anyhow::{Result, bail};
use loopwarden_model::{Entry, Observation, Outcome, Record, RunId, RunReport};
use loopwarden_telemetry::metrics::Groups;
use loopwarden_telemetry::notice::{Event, Notice};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use std::collections::BTreeMap;

pub(super) const FORMAT: u32 = 2;

impl Ledger {
    /// Returns the ended runs that have been read to their end.
    pub(super) fn read_journals(&mut self) -> Result<Vec<RunId>> {
        let transaction = self.database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        // Live before ended, so that a run which ends in between is on one list at least.
        let mut unread = self.home.list(Folder::Live);
        let mut ended = self.home.list(Folder::Ended);
        match transaction.pragma_query_value(None, "user_version", |row| row.get(0))? {
            // Format 1 held nothing that the journals do not.
            0 | 1 => {
                transaction.execute_batch(concat!("DROP TABLE IF EXISTS runs;", include_str!("schema.sql")))?;
                transaction.pragma_update(None, "user_version", FORMAT)?;
                unread = self.home.list(Folder::Runs);
            }
            FORMAT => unread.extend(ended.iter().cloned()),
            newer => bail!("it has ledger format {newer}, which needs a newer loopwarden"),
        }
        transaction.execute_batch(include_str!("additions.sql"))?;
        // Oldest first, so that events are announced in about the order in which they happened.
        unread.sort_by_cached_key(|id| self.home.journal(id).metadata().and_then(|found| found.modified()).ok());
        let mut ingest = Ingest { database: &transaction, totals: BTreeMap::new(), successes: BTreeMap::new() };
        for id in unread {
            if let Err(error) = ingest.read(&self.home, &id)?
                && self.home.journal(&id).exists()
            {
                print_message(format_args!("run {id} is left out: {error:#}"));
                ended.retain(|other| *other != id);
            }
        }
        for (audience, groups) in &ingest.totals {
            metrics::store_totals(&transaction, audience, groups)?;
        }
        for (task, successes) in &ingest.successes {
            superseded::resolve(&transaction, task, successes)?;
        }
        if !ended.is_empty() {
            results::expire(&transaction)?;
        }
        transaction.commit()?;
        Ok(ended)
    }
}

struct Ingest<'a> {
    database: &'a Connection,
    /// The totals of the audiences that have new records.
    totals: BTreeMap<Audience, Groups>,
    /// The runs whose successful end has just been read, by task.
    successes: BTreeMap<String, Vec<SuccessfulRun>>,
}

impl Ingest<'_> {
    /// The outer error is the database's. The inner error is the journal's, and skips only this run.
    fn read(&mut self, home: &Home, id: &RunId) -> Result<Result<()>> {
        let path = home.journal(id);
        let database = self.database;
        let length = path.metadata().map_or(0, |found| found.len().cast_signed());
        let query = "SELECT cursor, seq, audience, iif(cursor = ?, '', report) FROM runs WHERE id = ?";
        let stored =
            database.prepare_cached(query)?.query_row((length, id.as_str()), |row| row.try_into()).optional()?;
        let (cursor, counted, audience, report): (i64, i64, String, String) = stored.unwrap_or_default();
        if cursor == length {
            return Ok(Ok(()));
        }
        // A stored report that this release cannot parse is rebuilt, without counting its records again.
        let stored = serde_json::from_str::<RunReport>(&report).map(|report| (cursor.cast_unsigned(), report));
        let was_live = stored.as_ref().is_ok_and(|(_, report)| report.is_live());
        let is_continued = |(cursor, _): &(u64, _)| journal::continues_at(&path, *cursor, counted.cast_unsigned());
        let (start, mut report) = stored.ok().filter(is_continued).unwrap_or_default();
        let mut start_order = None;
        let mut is_recovery = false;
        let mut audience = Audience(audience);
        let mut last = None;
        let mut applied = Ok(());
        let read = journal::read_while(&path, start, |record| {
            if let Entry::Opened(opening) = &record.entry {
                audience = Audience::of(opening.export.as_ref());
                start_order = opening.start_order;
            }
            // Recovery reuses the numbers of any records that a power cut took after they were counted.
            is_recovery |= was_live && matches!(record.entry, Entry::Observed(Observation::RunLost));
            last = Some((record.seq.cast_signed(), record.at.as_microsecond()));
            if is_recovery || record.seq.cast_signed() > counted {
                applied = self.apply_record(&audience, &mut report, record);
            } else {
                report.absorb(record);
            }
            applied.is_ok()
        });
        applied?;
        if let Some((seq, touched)) = last.filter(|_| report.id == *id) {
            // After a failed read, the next one starts over.
            let cursor = read.as_ref().map_or(0, |end| end.cast_signed());
            let json = serde_json::to_string(&report)?;
            let store = "INSERT INTO runs (id, task, started, audience, touched, live, cursor, seq, report)
                VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)
                ON CONFLICT DO UPDATE SET touched = ?5, live = ?6, cursor = ?7, report = ?9,
                    seq = iif(?6 OR ?7 = 0, max(seq, ?8), ?8)";
            let started = start_order.unwrap_or(report.started_at.as_microsecond());
            let live = report.is_live();
            let row = params![id.as_str(), report.task, started, audience.0, touched, live, cursor, seq, json];
            database.prepare_cached(store)?.execute(row)?;
        }
        Ok(read.map(drop))
    }

    fn apply_record(&mut self, audience: &Audience, report: &mut RunReport, record: Record) -> Result<()> {
        for audience in [audience.clone(), Audience::everyone()] {
            if !self.totals.contains_key(&audience) {
                self.totals.insert(audience.clone(), metrics::totals(self.database, &audience)?);
            }
            self.totals.entry(audience).or_default().count(report, &record);
        }
        spend::add(self.database, report, &record)?;
        let notice = Notice::if_news(report, &record);
        let at = record.at;
        report.absorb(record);
        let Some(notice) = notice else { return Ok(()) };
        if changes_incidents_or_result(notice.event) {
            incidents::sync_from_report(self.database, audience, report, at)?;
            if let Some(result) = report.delivery() {
                results::store(self.database, &report.id, audience, &result)?;
            }
        }
        if notice.event == Event::RunEnded
            && report.outcome.is_some_and(Outcome::is_success)
            && report.doubts.is_empty()
        {
            self.successes.entry(report.task.clone()).or_default().push((&*report).into());
        }
        cursors::announce(self.database, Some(report), notice, at)
    }
}

fn changes_incidents_or_result(event: Event) -> bool {
    match event {
        Event::IncidentOpened
        | Event::IncidentMoved
        | Event::IncidentAnswered
        | Event::IncidentAcknowledged
        | Event::IncidentResolved
        | Event::FailureReported
        | Event::RunEnded => true,
        Event::RunStarted
        | Event::AttemptStarted
        | Event::StateChanged
        | Event::ModelCallFailed
        | Event::CheckpointSaved
        | Event::ProcessSwept
        | Event::VerificationEnded => false,
    }
}
