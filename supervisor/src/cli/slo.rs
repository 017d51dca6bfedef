//! `slo`: shows what is left of each error budget, and records overrides of a spent budget.

use super::policy_options::PolicyOptions;
use super::print;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::ledger::overrides::{Override, SloReport, SloState};
use crate::store::serve_policy;
use crate::views::plain;
use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use loopwarden_model::text::rounded;
use loopwarden_policies::{Objective, Period};
use loopwarden_probes::redact;
use std::collections::BTreeSet;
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

/// Those of `serve`, of the user's policy and of recent runs. With `--policy` or `--set`, only that policy's.
fn objectives(options: &PolicyOptions) -> Result<Vec<Objective>> {
    let own = options.load()?.policy.slo.0;
    if options.is_explicit() {
        return Ok(own);
    }
    let ledger = Ledger::open()?;
    let of_serve = serve_policy::read(&ledger.home)?.map(|loaded| loaded.policy.slo.0).unwrap_or_default();
    let (mut all, mut names) = ([of_serve, own, ledger.recent_objectives()?].concat(), BTreeSet::new());
    all.retain(|objective| names.insert(objective.name.clone()));
    Ok(all)
}

pub fn execute(options: &Options) -> Result<()> {
    let objectives = objectives(&options.policy)?;
    if let Some(Action::Override { name, reason, length }) = &options.action {
        let is_known = objectives.iter().any(|objective| objective.name == *name);
        ensure!(is_known, "there is no SLO called `{name}`; `loopwarden slo` lists them");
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
    let rows = reports.iter().map(row);
    print::headed_table_or(
        "neither this policy nor that of `serve` has an [[slo]] block; add one with `objective = \"90%\"`",
        &heading,
        rows,
    )
}

fn row(SloReport { standing, state, overrides, .. }: &SloReport) -> Vec<String> {
    let percent = |share: f64| format!("{}%", (share * 1e4).round() / 100.0);
    let severity = standing.burn.iter().find(|burn| burn.firing).map(|burn| burn.severity);
    let state = match state {
        SloState::Overridden => {
            let Override { until, by, reason, .. } = &overrides[0];
            format!("overridden by {by} until {}: {reason}", plain::local_time(*until))
        }
        SloState::Spent => format!("spent: {}", standing.when_spent),
        SloState::TooFewRuns => "too few runs".to_owned(),
        SloState::Burning => format!("burning: {}", severity.unwrap_or_default()),
        SloState::Ok => "ok".to_owned(),
    };
    let window = rounded(Duration::from_secs(standing.window_seconds));
    let left = plain::or_dash(standing.budget_left.map(percent));
    let burn = standing.burn.iter().map(|burn| plain::or_dash(burn.rate.map(|rate| format!("{rate:.1}"))));
    let objective = percent(standing.objective);
    let figures = [standing.name.clone(), objective, window, standing.runs.to_string(), standing.bad.to_string(), left];
    figures.into_iter().chain(burn).chain([state]).collect()
}
