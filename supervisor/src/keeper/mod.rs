//! Supervises one run, as two nested subreapers: the guard, which only waits, and the keeper, which does the work.
//!
//! Whichever of the two is killed, the other ends the run by the same closing routine.

mod admission;
mod detach;
mod event_loop;
pub mod io;
mod lifecycle;
mod process;
mod requests;
mod restart;
mod run;
pub mod watch;
mod workers;

pub use process::job_control::SCREEN_RESET;
pub use process::trace::Tracer;
pub use run::{Links, Run};

use crate::ipc::control;
use crate::os::{self, platform, signals};
use admission::{membership, objectives, queue};
use anyhow::{Context, Result};
use event_loop::Conductor;
use io::terminal::Pty;
use loopwarden_model::{Ending, Mode, Observation, ProcessId};
use loopwarden_probes::processes::{self, BACKGROUND_NAME, Entry, Tree, own_pid};
use process::guard_channel::Tie;
use process::{guard, guard_channel, job_control, reaper, spawn, trace};
use workers::probe_setup::Outlook;
use workers::scope;

fn own_process() -> ProcessId {
    Entry::read(own_pid()).map_or(ProcessId { pid: own_pid(), start: 0 }, |own| own.id)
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
    run.links.listener = run.folder().and_then(|folder| control::listen(&folder).ok());
    if run.policy.gateway.enabled {
        run.route();
    } else if run.policy.provider.has_limits() && run.opening.mode == Mode::Enforce && !run.opening.is_job {
        run.recorder.voice.say("the limits in [provider] do not hold this run: they need gateway.enabled".to_owned());
    }
    let mut line = membership::join(&mut run);
    if let Some(ending) = queue::wait_for_turn(&mut run, &mut line)? {
        return Ok(ending);
    }
    let scope = match scope::begin(&mut run, outlook.excluded.clone()) {
        Ok(scope) => scope,
        Err(error) => {
            run.recorder.voice.say(format!("{error:#}"));
            run.recorder.observe(Observation::StartFailed { reason: format!("{error:#}"), exit: Ending::REFUSED });
            return Ok(run.close_unstarted());
        }
    };
    run.mark_reflog();
    platform::take_in_orphans().context("cannot become a subreaper")?;
    let pty = run.wants_pty.then(Pty::open).transpose().context("cannot open a terminal")?;
    let origin = job_control::Origin::note();
    // A shell that execs us leaves us its own children.
    let strangers = Tree::supervised().entries.into_iter().map(|entry| entry.id).collect();
    processes::claim(run.opening.id.as_str());
    let (guards_end, keepers_end) = Tie::pair()?;
    if let Some(keeper) = os::fork().context("cannot start the keeper")? {
        let links = Links { reflog: run.links.reflog, ..Links::default() };
        drop((keepers_end, std::mem::replace(&mut run.links, links), line, scope));
        return guard::Guard { keeper, tie: guards_end, strangers, origin }.watch(run, pty);
    }
    drop(guards_end);
    platform::take_in_orphans()?;
    let (signals, (events, inbox), (orders, desk)) =
        (signals::Receiver::new()?, event_loop::channel(), reaper::orders()?);
    let mut tracer = trace::Tracer::default();
    let started = spawn::agent(&run, &origin, pty, &mut tracer);
    let mut conductor = Conductor::new(run, origin, (events.clone(), inbox), Some(keepers_end.clone()));
    let agent = started.as_ref().ok().map(|started| started.job.agent.pid);
    let ending = reaper::reap_during(&signals, Some(&keepers_end), (agent, tracer, Some(desk)), &events, move || {
        conductor.crew.orders = Some(orders);
        conductor.keep_in_touch(line);
        conductor.begin(started, outlook, scope);
        conductor.conduct()
    })?;
    keepers_end.send(&guard_channel::Tug::Finished(ending));
    Ok(Ending::Code(0))
}
