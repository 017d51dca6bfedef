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
pub use run::{Connections, Run};

use crate::ipc::control;
use crate::os::{self, platform, signals};
use admission::{membership, objectives, queue};
use anyhow::{Context, Result};
use event_loop::EventLoop;
use io::terminal::Pty;
use loopwarden_model::{Ending, Mode, Observation, ProcessId};
use loopwarden_probes::processes::{self, BACKGROUND_NAME, Entry, Tree, own_pid};
use process::guard_channel::GuardChannel;
use process::{guard, guard_channel, job_control, reaper, spawn, trace};
use workers::probe_setup::ProbeSetup;
use workers::scope;

fn own_process() -> ProcessId {
    Entry::read(own_pid()).map_or(ProcessId { pid: own_pid(), start: 0 }, |own| own.id)
}

/// Returns, in the guard, how the launcher should see the run end.
pub fn launch(mut run: Run) -> Result<Ending> {
    let mut probe_setup = ProbeSetup::new(&run);
    if let Some(ending) = probe_setup.refuse_a_stalled_task(&mut run).or_else(|| objectives::heed(&mut run)) {
        return Ok(ending);
    }
    if run.opening.detached { detach::detach(run, probe_setup) } else { supervise(run, probe_setup) }
}

fn supervise(mut run: Run, probe_setup: ProbeSetup) -> Result<Ending> {
    run.connections.listener = run.folder().and_then(|folder| control::listen(&folder).ok());
    if run.policy.gateway.enabled {
        run.route();
    } else if run.policy.provider.has_limits() && run.opening.mode == Mode::Enforce && !run.opening.is_job {
        run.recorder
            .stderr
            .print("the limits in [provider] do not hold this run: they need gateway.enabled".to_owned());
    }
    let mut connection = membership::join(&mut run);
    if let Some(ending) = queue::wait_for_admission(&mut run, &mut connection)? {
        return Ok(ending);
    }
    let scope = match scope::begin(&mut run, probe_setup.excluded.clone()) {
        Ok(scope) => scope,
        Err(error) => {
            run.recorder.stderr.print(format!("{error:#}"));
            run.recorder.observe(Observation::StartFailed { reason: format!("{error:#}"), exit: Ending::REFUSED });
            return Ok(run.close_unstarted());
        }
    };
    run.mark_reflog();
    platform::become_subreaper().context("cannot become a subreaper")?;
    let pty = run.wants_pty.then(Pty::open).transpose().context("cannot open a terminal")?;
    let origin = job_control::Origin::note();
    // A shell that execs us leaves us its own children.
    let foreign = Tree::supervised().entries.into_iter().map(|entry| entry.id).collect();
    processes::claim(run.opening.id.as_str());
    let (guards_end, keepers_end) = GuardChannel::pair()?;
    if let Some(keeper) = os::fork().context("cannot start the keeper")? {
        let connections = Connections { reflog: run.connections.reflog, ..Connections::default() };
        drop((keepers_end, std::mem::replace(&mut run.connections, connections), connection, scope));
        return guard::Guard { keeper, channel: guards_end, foreign, origin }.watch(run, pty);
    }
    drop(guards_end);
    platform::become_subreaper()?;
    let (signals, (events, inbox), (spawner, spawn_requests)) =
        (signals::Receiver::new()?, event_loop::channel(), reaper::spawner()?);
    let mut tracer = trace::Tracer::default();
    let started = spawn::agent(&run, &origin, pty, &mut tracer);
    let mut event_loop = EventLoop::new(run, origin, (events.clone(), inbox), Some(keepers_end.clone()));
    let agent = started.as_ref().ok().map(|started| started.agent_process.agent.pid);
    let ending =
        reaper::reap_during(&signals, Some(&keepers_end), (agent, tracer, Some(spawn_requests)), &events, move || {
            event_loop.workers.spawner = Some(spawner);
            event_loop.keep_in_touch(connection);
            event_loop.begin(started, probe_setup, scope);
            event_loop.conduct()
        })?;
    keepers_end.send(&guard_channel::GuardMessage::Finished(ending));
    Ok(Ending::Code(0))
}
