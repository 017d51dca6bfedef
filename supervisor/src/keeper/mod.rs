//! Supervises one run, as two nested subreapers: the guard, which only waits, and the keeper, which does the work.
//!
//! Whichever of the two is killed, the other ends the run by the same closing routine.

mod checks;
mod commands;
mod conductor;
mod crew;
mod detach;
mod guard;
mod job;
mod liaison;
mod lifecycle;
mod objectives;
mod outlook;
mod pause;
mod queue;
mod reaper;
pub mod relay;
mod sparing;
mod start;
mod sweep;
mod terminal;
mod tie;
mod trace;
mod workers;

pub use job::SCREEN_RESET;

use crate::bundle::Bundle;
use crate::export::courier::Courier;
use crate::link::control;
use crate::link::home::Shelf;
use crate::link::recorder::Recorder;
use crate::link::task_lock::TaskLock;
use crate::{os, signals};
use anyhow::{Context, Result};
use conductor::Conductor;
use loopwarden_model::{Ending, Export, Opening};
use loopwarden_policies::Policy;
use loopwarden_probes::processes::{BACKGROUND_NAME, Tree};
use loopwarden_telemetry::otlp::Target;
use nix::sys::prctl::set_child_subreaper;
use outlook::Outlook;
use std::ffi::OsString;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use terminal::Pty;
use tie::Tie;

/// A run whose record is open and whose agent has yet to start.
pub struct Run {
    pub opening: Opening,
    pub policy: Policy,
    pub recorder: Recorder,
    pub arguments: Vec<OsString>,
    pub inherited: os::InheritedSignals,
    pub task_lock: Option<TaskLock>,
    /// The folder for the sockets of the run's own tmux.
    pub private_tmux: Option<PathBuf>,
    pub wants_pty: bool,
    pub artifacts: Option<PathBuf>,
    /// The user named the task.
    pub is_named: bool,
    /// Where `--detach` waits to hear whether the agent started.
    pub launcher: Option<UnixStream>,
    pub listener: Option<UnixListener>,
    pub otlp: Option<Target>,
    pub courier: Option<Courier>,
}

impl Run {
    fn start_courier(&mut self) {
        if let Some(home) = self.recorder.home().filter(|_| self.opening.export == Some(Export::ByItself))
            && let Some(target) = self.otlp.take()
        {
            self.courier =
                Some(Courier::start(home.clone(), self.opening.id.clone(), target, self.policy.slo.0.clone()));
        }
    }

    /// Frees the task, writes the last record, leaves the artifacts and delivers the telemetry.
    fn close(&mut self) -> Ending {
        self.task_lock.as_ref().inspect(|lock| lock.release());
        // Still there only if nothing used it.
        self.private_tmux.as_ref().map(std::fs::remove_dir);
        self.recorder.close();
        if let Some(folder) = &self.artifacts {
            let home = self.recorder.home().context("the run has no record");
            if let Err(error) = home.and_then(|home| Bundle::gather(home, &self.opening.id)?.leave_artifacts(folder)) {
                self.recorder.voice.say(format!("the artifacts are not complete: {error:#}"));
            }
        }
        self.start_courier();
        self.courier.take().and_then(Courier::finish).into_iter().for_each(|problem| self.recorder.voice.say(problem));
        self.recorder.verdict().exit
    }
}

/// Returns, in the guard, how the launcher should see the run end.
pub fn launch(mut run: Run) -> Result<Ending> {
    let mut outlook = Outlook::new(&run);
    if let Some(ending) = outlook.refuse_a_stalled_task(&mut run).or_else(|| objectives::heed(&mut run)) {
        return Ok(ending);
    }
    if run.opening.detached { detach::detach(run, outlook) } else { supervise(run, outlook) }
}

fn supervise(mut run: Run, outlook: Outlook) -> Result<Ending> {
    run.listener = run.recorder.home().and_then(|home| control::listen(&home.path(Shelf::Runs, &run.opening.id)).ok());
    let liaison = liaison::Liaison::open(&mut run);
    if let Some(ending) = queue::wait_for_room(&mut run)? {
        return Ok(ending);
    }
    set_child_subreaper(true).context("cannot become a subreaper")?;
    let pty = run.wants_pty.then(Pty::open).transpose().context("cannot open a terminal")?;
    let origin = job::Origin::note();
    // A shell that execs us leaves us its own children.
    let strangers = Tree::supervised().entries.into_iter().map(|entry| entry.id).collect();
    let (guards_end, keepers_end) = Tie::pair()?;
    if let Some(keeper) = os::fork().context("cannot start the keeper")? {
        drop((keepers_end, run.launcher.take(), run.listener.take(), liaison));
        return guard::Guard { keeper, tie: guards_end, strangers, origin }.watch(run, pty);
    }
    drop(guards_end);
    set_child_subreaper(true)?;
    let (signals, (events, inbox)) = (signals::receiver()?, conductor::channel());
    let mut tracer = trace::Tracer::default();
    let started = start::agent(&run, &origin, pty, &mut tracer);
    let mut conductor = Conductor::new(run, origin, (events.clone(), inbox), Some(keepers_end.clone()));
    let agent = started.as_ref().ok().map(|started| started.job.agent.pid);
    let ending = reaper::reap_during(&signals, Some(&keepers_end), (agent, tracer), &events, move || {
        liaison.map(|liaison| std::thread::Builder::new().spawn(move || liaison.keep()));
        conductor.begin(started, outlook);
        conductor.conduct()
    })?;
    keepers_end.send(&tie::Word::Finished(ending));
    Ok(Ending::Code(0))
}
