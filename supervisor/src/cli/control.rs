//! The commands that send a request to a live run, or wait for its end.

use super::{RunArgs, Target, print};
use crate::ipc::control::{self, Request};
use crate::store::journal;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result};
use loopwarden_model::{Ending, RunId, RunReport};
use std::io::BufReader;
use std::os::unix::net::UnixStream;

pub fn ask(target: &Target, request: &Request) -> Result<(RunId, BufReader<UnixStream>)> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&target.run)?;
    let stream = control::ask(&ledger.home, &run, request)?;
    Ok((run.id, stream))
}

/// Returns when the run is closed. Stopping a run that has ended is not an error.
pub fn stop(RunArgs { target, json }: &RunArgs) -> Result<()> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&target.run)?;
    let asked = control::ask(&ledger.home, &run, &Request::Stop);
    crate::recovery::close_lost_runs();
    if asked.is_err() && Ledger::open()?.find(run.id.as_str())?.is_live() {
        asked?;
    }
    let run = ended(&run.id)?;
    print::json_or_line(*json, &run, format!("run {} has ended: {}", run.id, run.status.state_reason))
}

pub fn wait(options: &RunArgs) -> Result<Ending> {
    let run = ended(&Ledger::open()?.find(&options.target.run)?.id.clone())?;
    if options.json {
        print::json(&run)?;
    }
    run.exit.context("the run's end could not be recorded")
}

pub fn ended(id: &RunId) -> Result<RunReport> {
    journal::wait_until_released(&crate::store::home::Home::locate()?.journal(id))?;
    crate::recovery::close_lost_runs();
    Ledger::open()?.find(id.as_str())
}
