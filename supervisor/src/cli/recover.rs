//! `recover`: starts again what a reboot or a crash lost.

use super::{FAILURE, SUCCESS, print};
use crate::restart::lost_runs::{self, DEFAULT_AGE, DEFAULT_GAP, Recovery};
use crate::store::home::Home;
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use loopwarden_model::Ending;
use loopwarden_policies::Period;

#[derive(Args)]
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
