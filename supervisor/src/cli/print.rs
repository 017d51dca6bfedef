//! Writes reports to standard output.

use crate::views::plain::aligned;
use anyhow::Result;
use loopwarden_model::text::printable;
use serde::Serialize;
use std::io::{self, BufWriter, Write, stdout};

/// Writes the bytes as they are, and at once.
pub fn raw(bytes: impl AsRef<[u8]>) -> Result<()> {
    Ok(stdout().write_all(bytes.as_ref()).and_then(|()| stdout().flush())?)
}

pub fn json(value: &impl Serialize) -> Result<()> {
    let mut output = BufWriter::new(stdout().lock());
    serde_json::to_writer_pretty(&mut output, value).map_err(io::Error::from)?;
    Ok(output.write_all(b"\n").and_then(|()| output.flush())?)
}

pub fn line(text: impl AsRef<str>) -> Result<()> {
    raw(printable(text.as_ref()) + "\n")
}

pub fn json_or_line(as_json: bool, value: &impl Serialize, text: impl AsRef<str>) -> Result<()> {
    if as_json { json(value) } else { line(text) }
}

pub fn table<Row: AsRef<[String]>>(rows: impl IntoIterator<Item = Row>) -> Result<()> {
    raw(aligned(rows)?)
}

pub fn table_or<Row: AsRef<[String]>>(if_empty: &str, rows: impl IntoIterator<Item = Row>) -> Result<()> {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() { line(if_empty) } else { table(rows) }
}

pub fn headed_table_or(
    if_empty: &str,
    heading: &[&str],
    rows: impl IntoIterator<Item: Into<Vec<String>>>,
) -> Result<()> {
    let rows: Vec<Vec<String>> = rows.into_iter().map(Into::into).collect();
    let heading = heading.iter().map(ToString::to_string).collect();
    if rows.is_empty() { line(if_empty) } else { table([heading].into_iter().chain(rows)) }
}
