//! A run's record: numbered JSON Lines, only ever appended to.
//!
//! Guard and keeper share one lock on the file, so a journal that is not locked has nobody left to write it.

use super::home::open_private;
use anyhow::{Result, bail};
use loopwarden_model::{Entry, JOURNAL_FORMAT, Opening, Record};
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

pub struct Writer {
    file: File,
    next_seq: u64,
    pub length: u64,
    /// The file may end in half a line, which must not swallow the next record.
    torn: bool,
}

impl Writer {
    /// Starts a journal and takes its lock.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = open_private(path)?;
        file.lock()?;
        Ok(Self { file, next_seq: 1, length: 0, torn: false })
    }

    /// Goes on where another writer left off, and returns the records so far.
    pub fn resume(path: &Path) -> Result<(Self, Vec<Record>)> {
        let mut records = Vec::new();
        let mut whole_lines = read(path, 0, |record| records.push(record))?;
        let mut file = open_private(path)?;
        // A last record that lacks only its line feed is whole once it has one.
        if file.metadata()?.len() > whole_lines && file.write_all(b"\n").is_ok() {
            whole_lines = read(path, whole_lines, |record| records.push(record))?;
        }
        let (next_seq, torn) = (records.last().map_or(1, |last| last.seq + 1), file.metadata()?.len() > whole_lines);
        Ok((Self { file, next_seq, length: whole_lines, torn }, records))
    }

    /// Appends the entries in one write. A record that cannot be written keeps its number, so the gap shows.
    pub fn append(
        &mut self,
        elapsed: Duration,
        entries: impl IntoIterator<Item = (jiff::Timestamp, Entry)>,
    ) -> io::Result<()> {
        let mut lines = if self.torn { b"\n".to_vec() } else { Vec::new() };
        for (at, entry) in entries {
            serde_json::to_writer(&mut lines, &Record { seq: self.next_seq, at, elapsed, entry })?;
            lines.push(b'\n');
            self.next_seq += 1;
        }
        self.length += lines.len() as u64;
        let written = self.file.write_all(&lines);
        self.torn = written.is_err();
        written
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

/// Visits the records from byte `cursor` on, skipping torn lines, and returns where the last whole line ends.
pub fn read(path: &Path, cursor: u64, mut visit: impl FnMut(Record)) -> Result<u64> {
    read_while(path, cursor, |record| {
        visit(record);
        true
    })
}

/// Like `read`, but stops after the first record for which `visit` returns false.
pub fn read_while(path: &Path, mut cursor: u64, mut visit: impl FnMut(Record) -> bool) -> Result<u64> {
    let mut file = BufReader::new(File::open(path)?);
    file.seek(SeekFrom::Start(cursor))?;
    let mut line = Vec::new();
    while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        if cursor == 0 {
            let first: serde_json::Value = serde_json::from_slice(&line).unwrap_or_default();
            let format = first["opened"]["format"].as_u64().unwrap_or_default();
            if format > u64::from(JOURNAL_FORMAT) {
                bail!("{} has journal format {format}, which needs a newer loopwarden", path.display());
            }
        }
        cursor += line.len() as u64;
        if serde_json::from_slice(&line).is_ok_and(|record| !visit(record)) {
            break;
        }
        line.clear();
    }
    Ok(cursor)
}

pub fn opening(path: &Path) -> Result<Opening> {
    let first = BufReader::new(File::open(path)?).lines().next().transpose()?.unwrap_or_default();
    match serde_json::from_str::<Record>(&first)?.entry {
        Entry::Opened(opening) => Ok(*opening),
        _ => bail!("{} has no first record", path.display()),
    }
}

/// Whether the journal or its first record is gone for good. A journal that merely cannot be read now has not lost it.
pub fn has_lost_opening(path: &Path) -> bool {
    let mut is_opened = false;
    let read = read_while(path, 0, |first| {
        is_opened = matches!(first.entry, Entry::Opened(_));
        false
    });
    read.map_or_else(|_| path.try_exists().is_ok_and(|exists| !exists), |_| !is_opened)
}

/// Whether record `seq` still ends at byte `cursor`. A power cut may have taken records that a reader had seen.
pub fn continues_at(path: &Path, cursor: u64, seq: u64) -> bool {
    let mut before = [0];
    let is_line_start =
        File::open(path).and_then(|file| file.read_exact_at(&mut before, cursor.saturating_sub(1))).is_ok()
            && before == *b"\n";
    let mut next = seq + 1;
    let read = read_while(path, cursor, |record| {
        next = record.seq;
        false
    });
    is_line_start && read.is_ok() && next == seq + 1
}

/// Whether the run's guard or keeper is alive. An error counts as alive, so that a live run is never taken for lost.
pub fn is_held(path: &Path) -> bool {
    match File::open(path) {
        Ok(file) => matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock | TryLockError::Error(_))),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

pub fn wait_until_released(path: &Path) -> io::Result<()> {
    File::open(path)?.lock_shared()
}
