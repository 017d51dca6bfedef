//! `recover`: starts again what a reboot or a crash lost.

use super::{FAILURE, SUCCESS, print};
use crate::restart::lost_runs::{self, DEFAULT_AGE, DEFAULT_GAP, Recovery};
use crate::store::home::Home;
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use loopwarden_model::Ending;
use loopwarden_policies::Period;

const DETAILS: &str = "\
This starts the runs that were found lost, and those that the service manager ended with TERM in the 15 minutes \
before this boot. An agent CLI goes on in its conversation, and any other command runs again from its start. A run \
is left alone if:
- a person had stopped or paused it, or it was waiting for their decision;
- a later run has taken over its task;
- it was lost three times in a row, since it may be what brings the machine down;
- its agent is still running.

--json gives [{run, task, started, result}].";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    /// Only runs that were found lost since then [default: 24h]
    #[arg(long, value_name = "T", value_parser = super::report::parse_since)]
    since: Option<Timestamp>,
    /// The time between two starts [default: 10s]
    #[arg(long, value_name = "TIME")]
    gap: Option<Period>,
    /// List the runs, and start none
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn recover(options: &Options) -> Result<Ending> {
    let since = options.since.unwrap_or_else(|| Timestamp::now() - DEFAULT_AGE);
    let gap = (!options.dry_run).then(|| options.gap.map_or(DEFAULT_GAP, |gap| gap.0));
    let mut all = Vec::new();
    lost_runs::recover(&Home::locate()?, since, gap, |recovery| {
        for line in recovery.result.lines().filter(|_| !options.json) {
            // A reader that has gone is no reason to leave the other runs lost.
            let _ = print::line(format!("{}: {line}", recovery.task));
        }
        all.push(recovery);
    })?;
    if options.json || all.is_empty() {
        print::json_or_line(options.json, &all, "no run was lost")?;
    }
    Ok(if all.iter().any(|Recovery { has_failed, .. }| *has_failed) { FAILURE } else { SUCCESS })
}
