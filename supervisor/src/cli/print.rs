//! Writes reports to standard output.

use crate::views::plain::aligned;
use anyhow::Result;
use loopwarden_model::text::printable;
use serde::Serialize;
use std::io::{Write, stdout};

pub fn json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn line(text: impl AsRef<str>) -> Result<()> {
    Ok(writeln!(stdout(), "{}", printable(text.as_ref()))?)
}

/// Prints `if_empty` if there are no rows.
pub fn table_or<Row: AsRef<[String]>>(if_empty: &str, rows: impl IntoIterator<Item = Row>) -> Result<()> {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_none() { line(if_empty) } else { table(rows) }
}

pub fn table<Row: AsRef<[String]>>(rows: impl IntoIterator<Item = Row>) -> Result<()> {
    Ok(stdout().write_all(aligned(rows)?.as_bytes())?)
}
