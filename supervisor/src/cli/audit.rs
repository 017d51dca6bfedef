//! `audit`: who answered, stopped or overrode what.

use super::print;
use crate::store::audit::{self, Entry};
use crate::store::home::Home;
use crate::views::plain;
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;

#[derive(Args)]
pub struct Options {
    /// A length of time, a time of day or a date
    #[arg(long, value_name = "T", default_value = "7d", value_parser = super::report::parse_since)]
    since: Timestamp,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn list(options: &Options) -> Result<()> {
    let entries = audit::read(&Home::locate()?, options.since)?;
    if options.json {
        return print::json(&entries);
    }
    let row = |Entry { at, by, action, subject, detail }| {
        [plain::local_time(at), by, action, subject, detail.unwrap_or_default()]
    };
    let heading = ["WHEN", "WHO", "DID", "TO", "DETAIL"];
    print::headed_table_or("nobody has acted in that time", &heading, entries.into_iter().map(row))
}
