//! Writes reports to standard output.

use crate::views::plain::aligned;
use anyhow::Result;
use serde::Serialize;
use std::io::{Write, stdout};

pub fn json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

pub fn table<Row: AsRef<[String]>>(rows: impl IntoIterator<Item = Row>) -> Result<()> {
    Ok(stdout().write_all(aligned(rows)?.as_bytes())?)
}
