//! `audit`: who answered, stopped or overrode what.

use super::print;
use crate::store::audit::{self, Entry};
use crate::store::home::Home;
use crate::views::plain;
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;

const DETAILS: &str = "\
The log has each answer, acknowledgement, stop, pause, message, restore, override, lifted hold, breaker change, \
token change and edit of the policy of `serve`. It outlasts `prune`, and keeps the newest 16 to 32 MiB. Whoever can \
run commands as this user can edit it.

--json gives [{at, by, action, subject, detail}]. `by` is a command's user, a Telegram user's number or a token's \
name. A request may add its own `by`, which is taken on trust.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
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
