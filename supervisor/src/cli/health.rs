//! `health`: a run's health as an exit status, for an exec probe.

use super::{RunArgs, print};
use crate::store::ledger::Ledger;
use anyhow::Result;
use clap::Args;
use loopwarden_model::{CheckKind, Ending, Health, State};
use serde_json::json;

const DETAILS: &str = "\
A run that has ended or is stalled is unhealthy. Kubernetes takes any status but 0 for a failure, so this liveness \
probe lets unknown pass:
sh -c 'loopwarden health last --kind liveness; [ $? != 1 ]'";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(flatten)]
    reporting: RunArgs,
    /// Count only the checks of one kind: startup, liveness or readiness
    #[arg(long)]
    kind: Option<CheckKind>,
}

pub fn report(options: &Options) -> Result<Ending> {
    let run = Ledger::open()?.find(&options.reporting.target.run)?;
    let checks: Vec<_> = run.checks.iter().filter(|check| options.kind.is_none_or(|kind| kind == check.kind)).collect();
    let own = match run.status.state {
        State::Ended | State::Stalled => Health::Unhealthy,
        State::Queued => Health::Unknown,
        State::Parked
        | State::Paused
        | State::NeedsHuman
        | State::Throttled
        | State::Verifying
        | State::Working
        | State::WaitingOnTool
        | State::WaitingOnModel
        | State::Idle
        | State::Unknown => Health::Healthy,
    };
    let health = checks.iter().map(|check| check.health).fold(own, Health::min);
    let state = format!("its state is {}: {}", run.status.state, run.status.state_reason);
    if options.reporting.json {
        print::json(&json!({ "id": run.id, "health": health, "state": run.status.state, "checks": checks }))?;
    } else {
        let lines = checks.iter().map(|check| {
            [format!("  {}", check.health), format!("{} check `{}`: {}", check.kind, check.name, check.reason)]
        });
        print::table([[health.to_string(), state]].into_iter().chain(lines))?;
    }
    Ok(Ending::Code(match health {
        Health::Healthy => 0,
        Health::Unhealthy => 1,
        Health::Unknown => 3,
    }))
}
