//! `slo`: shows what is left of each error budget, and records overrides of a spent budget.

use super::policy_options::PolicyOptions;
use super::print;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::ledger::overrides::{Override, SloReport};
use crate::views::plain;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use loopwarden_model::text::rounded;
use loopwarden_policies::Period;
use loopwarden_probes::redact;
use std::time::Duration;

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Allow launches for a while although a budget is spent; your name and reason are recorded
    Override {
        /// The SLO's name
        name: String,
        /// Why the override is needed
        #[arg(long)]
        reason: String,
        /// For how long; 0s ends an override
        #[arg(long = "for", value_name = "TIME", default_value = "1h")]
        length: Period,
    },
}

pub fn execute(options: &Options) -> Result<()> {
    let objectives = options.policy.load()?.policy.slo.0;
    if let Some(Action::Override { name, reason, length }) = &options.action {
        let is_known = objectives.iter().any(|objective| objective.name == *name);
        ensure!(is_known, "this policy has no SLO called `{name}`; give the --policy that has it");
        ensure!(!reason.trim().is_empty(), "an override needs a reason");
        let at = Timestamp::now();
        let by = super::user();
        let record = Override { at, until: at + length.0, by, reason: redact::quote(reason, 500) };
        Ledger::open_on_disk(&Home::locate()?)?.record_override(name, &record)?;
    }
    let reports = Ledger::open()?.standings(&objectives)?;
    if options.json {
        return print::json(&reports);
    }
    let heading = ["SLO", "OBJECTIVE", "WINDOW", "RUNS", "BAD", "BUDGET LEFT", "BURN 1H", "6H", "3D", "STATE"];
    let rows = reports.iter().zip(&objectives).map(|(report, objective)| row(report, objective.min_runs));
    print::headed_table_or("this policy has no [[slo]] block; add one with `objective = \"90%\"`", &heading, rows)
}

fn row(SloReport { standing, overridden, overrides }: &SloReport, min_runs: u32) -> Vec<String> {
    let percent = |share: f64| format!("{}%", (share * 1e4).round() / 100.0);
    let alarm = standing.burn.iter().find(|burn| burn.firing).map(|burn| format!("burning: {}", burn.severity));
    let state = match overrides.first().filter(|_| *overridden) {
        Some(Override { until, by, reason, .. }) => {
            format!("overridden by {by} until {}: {reason}", plain::local_time(*until))
        }
        None if standing.spent => format!("spent: {}", standing.when_spent),
        None if standing.runs < min_runs => "too few runs".to_owned(),
        None => alarm.unwrap_or_else(|| "ok".to_owned()),
    };
    let window = rounded(Duration::from_secs(standing.window_seconds));
    let left = plain::or_dash(standing.budget_left.map(percent));
    let burn = standing.burn.iter().map(|burn| plain::or_dash(burn.rate.map(|rate| format!("{rate:.1}"))));
    let objective = percent(standing.objective);
    let figures = [standing.name.clone(), objective, window, standing.runs.to_string(), standing.bad.to_string(), left];
    figures.into_iter().chain(burn).chain([state]).collect()
}
