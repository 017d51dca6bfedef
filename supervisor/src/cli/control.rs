//! The commands that send a request to a live run, or wait for its end.

use super::selection::Selection;
use super::{RunArgs, Target, print};
use crate::ipc::control::{self, Request};
use crate::store::home::{Home, open_private};
use crate::store::journal;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result};
use clap::Args;
use loopwarden_model::{Ending, Mode, Observation, Outcome, RunId, RunReport, State};
use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::thread::ScopedJoinHandle;

pub fn ask(target: &Target, request: &Request) -> Result<(RunId, BufReader<UnixStream>)> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&target.run)?;
    let stream = control::ask(&ledger.home, &run, request)?;
    Ok((run.id, stream))
}

#[derive(Args)]
pub struct StopOptions {
    #[command(flatten)]
    pub selection: Selection,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Returns when the runs are closed. Stopping a run that has ended is not an error.
pub fn stop(selection: &Selection, json: bool) -> Result<Ending> {
    let ledger = Ledger::open()?;
    let runs = selection.find(&ledger, || ledger.runs(false))?;
    // All are asked at once, so that their grace periods overlap, and a keeper that hangs delays no other.
    let (home, by) = (&ledger.home, super::remote_user());
    let asked: Vec<_> = std::thread::scope(|scope| {
        let asking = runs.iter().map(|run| scope.spawn(|| control::ask_for(by.as_deref(), home, run, &Request::Stop)));
        asking.collect::<Vec<_>>().into_iter().flat_map(ScopedJoinHandle::join).collect()
    });
    crate::recovery::close_lost_runs();
    let (mut asked, mut closed) = (asked.into_iter(), Vec::new());
    let ending = selection.for_each(&runs, |run| {
        match asked.next() {
            Some(Ok(())) => super::record(home, "stop", run.id.as_str(), Some(&run.task)),
            Some(Err(error)) if Ledger::open()?.find(run.id.as_str())?.is_live() => return Err(error),
            // `recover` must not bring back what a person has stopped.
            Some(Err(_)) | None if run.outcome == Some(Outcome::Lost) => {
                crate::answers::append(
                    home,
                    run,
                    Observation::StopRequested { by: None, person: Some(super::user()) },
                )?;
            }
            Some(Err(_)) | None => {}
        }
        let run = closed.push_mut(ended(&run.id)?);
        if json {
            Ok(())
        } else {
            print::line(format!("run {} of task {} has ended: {}", run.id, run.task, run.status.state_reason))
        }
    })?;
    if json { selection.print_json(&closed).map(|()| ending) } else { Ok(ending) }
}

pub fn pause(selection: &Selection) -> Result<Ending> {
    // The hold comes first, so that no run starts between the listing and the hold.
    if selection.all {
        let home = Home::locate()?;
        home.create_folders()?;
        open_private(&home.pause_marker())?;
        super::record(&home, "pause", "new runs", None);
        print::line("new runs wait until `loopwarden resume --all`")?;
    }
    send_to_each(selection, &Request::Pause, "pause")
}

pub fn resume(selection: &Selection) -> Result<Ending> {
    let home = Home::locate()?;
    if selection.all && home.pause_marker().exists() {
        std::fs::remove_file(home.pause_marker())?;
        super::record(&home, "resume", "new runs", None);
        print::line("new runs may start")?;
    }
    send_to_each(selection, &Request::Resume, "resume")
}

fn send_to_each(selection: &Selection, request: &Request, verb: &str) -> Result<Ending> {
    let ledger = Ledger::open()?;
    let is_paused = |run: &RunReport| run.status.state == State::Paused;
    let is_ours = |run: &RunReport| {
        run.mode != Mode::WatchOnly && run.attempts > 0 && is_paused(run) == matches!(request, Request::Resume)
    };
    let runs = selection.find(&ledger, || Ok(ledger.runs(false)?.into_iter().filter(is_ours).collect()))?;
    selection.for_each(&runs, |run| {
        control::ask_for(super::remote_user().as_deref(), &ledger.home, run, request)?;
        super::record(&ledger.home, verb, run.id.as_str(), Some(&run.task));
        if selection.runs.len() == 1 { Ok(()) } else { print::line(format!("{} is {verb}d", run.task)) }
    })
}

pub fn wait(options: &RunArgs) -> Result<Ending> {
    let run = ended(&Ledger::open()?.find(&options.target.run)?.id.clone())?;
    if options.json {
        print::json(&run)?;
    }
    run.exit.context("the run's end could not be recorded")
}

pub fn ended(id: &RunId) -> Result<RunReport> {
    journal::wait_until_released(&Home::locate()?.journal(id))?;
    crate::recovery::close_lost_runs();
    Ledger::open()?.find(id.as_str())
}
