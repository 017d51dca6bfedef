//! `incidents` and `ack`.

use super::print;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::{IncidentReport, IncidentState};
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
    show(&Ledger::open_on_disk(&Home::locate()?)?.acknowledge(&subject.incident, &super::user())?, subject.json)
}

fn show(incidents: &[IncidentReport], as_json: bool) -> Result<()> {
    if as_json {
        return print::json(&incidents);
    }
    let row = |IncidentReport { id, task, kind, tier, state, opened_at, summary, runs, acknowledged_by, .. }: &IncidentReport| {
        let more = if *runs > 1 { format!(" +{}", runs - 1) } else { String::new() };
        let task = excerpt(task.as_deref().unwrap_or("-"), 30) + &more;
        let with = match tier {
            1 => "the agent",
            2 => "the mediator",
            _ => "you",
        };
        let opened = plain::local_time(*opened_at);
        let by = acknowledged_by.as_ref().filter(|_| *state == IncidentState::Acknowledged);
        let state = by.map_or_else(|| state.to_string(), |by| format!("{state} by {by}"));
        [id.clone(), task, kind.to_string(), with.to_owned(), state, opened, excerpt(summary, 100)]
    };
    let heading = ["INCIDENT", "TASK", "KIND", "WITH", "STATE", "OPENED", "SUMMARY"];
    print::headed_table_or("no incidents", &heading, incidents.iter().map(row))
}
