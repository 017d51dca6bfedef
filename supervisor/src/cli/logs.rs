//! `logs`: the output that a run kept, as plain text.

use super::{Target, print};
use crate::os::stderr::print_message;
use crate::store::home::Folder;
use crate::store::journal;
use crate::store::ledger::Ledger;
use crate::store::output_log::Reader;
use anyhow::Result;
use clap::Args;
use loopwarden_probes::escapes;
use std::time::Duration;

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Keep colours and other terminal control
    #[arg(long)]
    raw: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "follow")]
    json: bool,
}

pub fn print(options: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&options.target.run)?;
    if let Some(place) = &run.direct_output {
        print_message(format_args!("the output went straight to {place} and is not in the log; --pty would log it"));
    }
    let mut reader = Reader::new(&ledger.home.path(Folder::Runs, &run.id));
    loop {
        let is_last = !options.follow || !journal::is_held(&ledger.home.journal(&run.id));
        let output = reader.read()?;
        let output = if options.raw { output } else { escapes::strip(&output).into_owned() };
        if options.json {
            return print::json(&serde_json::json!({ "id": run.id, "output": String::from_utf8_lossy(&output) }));
        }
        print::raw(output)?;
        if is_last {
            return Ok(());
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}
