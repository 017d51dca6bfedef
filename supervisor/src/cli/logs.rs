//! `logs`: the output that a run kept, as plain text.

use super::{Target, print};
use crate::os::stderr::print_message;
use crate::store::home::Folder;
use crate::store::journal;
use crate::store::ledger::Ledger;
use crate::store::output_log::Reader;
use crate::views::output::{self, Renderer};
use anyhow::Result;
use clap::Args;
use std::time::{Duration, Instant};

pub const FOLLOW_EVERY: Duration = Duration::from_millis(100);
/// Text that the program may still redraw is printed once it has rested this long.
const REST: Duration = Duration::from_millis(500);

const DETAILS: &str = "\
The output is redacted. A line that is redrawn, such as a progress bar, is printed as it was last drawn. A \
full-screen program is played on a virtual screen whose size is guessed, and what it draws over is kept, so a few \
stale status lines remain. --follow prints a line that may still change once it has rested for up to a second.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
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
        let pane = run.pane.as_ref().map(|pane| format!(", which is {pane},")).unwrap_or_default();
        print_message(format_args!(
            "the output went straight to {place}{pane} and is not in the log; --pty would log it"
        ));
    }
    let mut reader = Reader::new(&ledger.home.path(Folder::Runs, &run.id));
    let (mut renderer, mut paused_at) = (Renderer::default(), Instant::now());
    loop {
        let is_last = !options.follow || !journal::is_held(&ledger.home.journal(&run.id));
        let output = reader.read()?;
        if options.json {
            let text =
                if options.raw { String::from_utf8_lossy(&output).into_owned() } else { output::readable(&output) };
            return print::json(&serde_json::json!({ "id": run.id, "output": text }));
        }
        print::raw(if options.raw { output } else { renderer.push(&output) })?;
        if is_last {
            return print::raw(renderer.finish());
        }
        if paused_at.elapsed() >= REST {
            paused_at = Instant::now();
            print::raw(renderer.pause())?;
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}
