//! `incidents` and `ack`.

use super::print;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::IncidentReport;
use crate::views::plain;
use anyhow::Result;
use clap::Args;
use loopwarden_model::text::excerpt;

#[derive(Args)]
pub struct Options {
    /// Include acknowledged and resolved incidents
    #[arg(short, long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct IncidentArgs {
    /// An incident's id, or a run for all of its incidents
    pub incident: String,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub fn list(options: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    crate::siblings::review(&ledger)?;
    show(&if options.all { ledger.incidents(true) } else { ledger.open_causes() }?, options.json)
}

pub fn acknowledge(subject: &IncidentArgs) -> Result<()> {
    show(&Ledger::open_on_disk(&Home::locate()?)?.acknowledge(&subject.incident)?, subject.json)
}

fn show(incidents: &[IncidentReport], as_json: bool) -> Result<()> {
    if as_json {
        return print::json(&incidents);
    }
    let row = |IncidentReport { id, task, kind, tier, state, opened_at, summary, runs, .. }: &IncidentReport| {
        let more = if *runs > 1 { format!(" +{}", runs - 1) } else { String::new() };
        let task = excerpt(task.as_deref().unwrap_or("-"), 30) + &more;
        let opened = plain::local_time(*opened_at);
        [id.clone(), task, kind.to_string(), tier.to_string(), state.to_string(), opened, excerpt(summary, 100)]
    };
    let heading = ["INCIDENT", "TASK", "KIND", "TIER", "STATE", "OPENED", "SUMMARY"];
    print::headed_table_or("no incidents", &heading, incidents.iter().map(row))
}
