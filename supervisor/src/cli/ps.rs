//! `ps`: one line a run.

use super::print;
use crate::store::ledger::Ledger;
use crate::views::plain;
use anyhow::Result;
use clap::Args;
use loopwarden_model::RunReport;
use loopwarden_model::text::excerpt;

#[derive(Args)]
pub struct Options {
    /// Include ended runs
    #[arg(short, long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn list(options: &Options) -> Result<()> {
    let if_none = if options.all { "no runs yet" } else { "no live runs; --all adds the ended ones" };
    print(&Ledger::open()?.runs(options.all)?, options.json, if_none)
}

pub fn print(runs: &[RunReport], as_json: bool, if_none: &str) -> Result<()> {
    if as_json {
        return print::json(&runs);
    }
    print::headed_table_or(if_none, &["RUN", "TASK", "STATE", "FOR", "STARTED", "WHY"], runs.iter().map(row))
}

fn row(run: &RunReport) -> [String; 6] {
    let (state, since) = match run.outcome {
        Some(outcome) => (outcome.to_string(), run.started_at),
        None => (run.status.state.to_string(), run.status.state_since),
    };
    let (task, why) = (excerpt(&run.task, 40), excerpt(&run.status.state_reason, 70));
    [run.id.to_string(), task, state, plain::span(since, run.ended_at), plain::local_time(run.started_at), why]
}
