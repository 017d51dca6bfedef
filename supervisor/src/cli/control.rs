//! The commands that speak to a live run, or wait for its end.

use super::{Reporting, Target, print};
use crate::ledger::Ledger;
use crate::link::control::{self, Request};
use crate::link::home::Shelf;
use crate::link::journal;
use anyhow::{Context, Result, bail};
use loopwarden_model::{Ending, RunId, RunReport};
use std::io::BufReader;
use std::os::unix::net::UnixStream;

pub fn ask(target: &Target, request: &Request) -> Result<(RunId, BufReader<UnixStream>)> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&target.run)?;
    if let Some(cause) = run.cause {
        bail!("run {} has ended: {}", run.id, cause.summary);
    }
    let stream = control::ask(&ledger.home.path(Shelf::Runs, &run.id), request)?;
    Ok((run.id, stream))
}

/// Returns when the run is closed. Stopping a run that has ended is no mistake.
pub fn stop(target: &Target) -> Result<()> {
    let id = Ledger::open()?.find(&target.run)?.id;
    let asked = ask(&Target { run: id.to_string() }, &Request::Stop);
    if asked.is_err() && Ledger::open()?.find(id.as_str())?.is_live() {
        asked?;
    }
    print::table([[summary(&ended(&id)?)]])
}

pub fn wait(options: &Reporting) -> Result<Ending> {
    let run = ended(&Ledger::open()?.find(&options.target.run)?.id.clone())?;
    if options.json {
        print::json(&run)?;
    }
    run.exit.context("the run's end could not be recorded")
}

pub fn summary(run: &RunReport) -> String {
    format!("run {} has ended: {}", run.id, run.status.state_reason)
}

pub fn ended(id: &RunId) -> Result<RunReport> {
    journal::wait_until_released(&crate::link::home::Home::locate()?.journal(id))?;
    Ledger::open()?.find(id.as_str())
}
