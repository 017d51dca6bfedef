//! Formats tables and times as plain text. Control characters in cells are escaped.

use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::text::{printable, rounded};
use std::io::Write;
use tabwriter::TabWriter;

pub fn aligned<Row: AsRef<[String]>>(rows: impl IntoIterator<Item = Row>) -> Result<String> {
    let mut table = TabWriter::new(Vec::new()).minwidth(0);
    for row in rows {
        writeln!(table, "{}", row.as_ref().iter().map(|cell| printable(cell)).collect::<Vec<_>>().join("\t"))?;
    }
    Ok(String::from_utf8(table.into_inner()?)?)
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// The time from `start` to `end`, or to now.
pub fn span(start: Timestamp, end: Option<Timestamp>) -> String {
    rounded(end.unwrap_or_else(Timestamp::now).duration_since(start).try_into().unwrap_or_default())
}

pub fn local_time(at: Timestamp) -> String {
    at.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}
