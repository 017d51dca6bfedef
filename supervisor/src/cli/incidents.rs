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
    if incidents.is_empty() {
        return print::line("no incidents");
    }
    let row = |incident: &IncidentReport| {
        let more = if incident.runs > 1 { format!(" +{}", incident.runs - 1) } else { String::new() };
        let task = excerpt(incident.task.as_deref().unwrap_or("-"), 30) + &more;
        let opened = plain::local_time(incident.opened_at);
        let summary = excerpt(&incident.summary, 100);
        [
            incident.id.clone(),
            task,
            incident.kind.to_string(),
            incident.tier.to_string(),
            incident.state.to_string(),
            opened,
            summary,
        ]
    };
    let heading = ["INCIDENT", "TASK", "KIND", "TIER", "STATE", "OPENED", "SUMMARY"].map(str::to_owned);
    print::table([heading].into_iter().chain(incidents.iter().map(row)))
}
