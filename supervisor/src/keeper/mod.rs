//! Supervises one run, as two nested subreapers: the guard, which only waits, and the keeper, which does the work.
//!
//! Whichever of the two is killed, the other settles and closes the run by the same steps.

mod admission;
mod attempts;
mod conversation;
mod detach;
mod event_loop;
mod events;
pub mod io;
mod process;
mod requests;
mod run;
mod settle;
mod signals;
pub mod watch;
mod workers;

pub use conversation::Conversation;
pub use process::job_control::SCREEN_RESET;
pub use process::trace::Tracer;
pub use run::{Connections, Run};

use crate::ipc::control;
use crate::ipc::daemon::Connection;
use crate::os::signals::Receiver;
use crate::os::{self, platform};
use admission::queue::{self, Waiting};
use admission::{history, membership};
use anyhow::{Context, Result};
use event_loop::EventLoop;
use events::Events;
use io::terminal::Pty;
use loopwarden_model::{Ending, Mode, Observation, ProcessId};
use loopwarden_policies::TraceMode;
use loopwarden_probes::processes::{self, Entry, Tree, own_pid};
use process::guard::Guard;
use process::guard_channel::{GuardChannel, GuardMessage};
use process::job_control::Origin;
use process::reaper::{self, Reaper};
use process::spawn;
use std::thread::JoinHandle;
use workers::probe_setup::ProbeSetup;
use workers::{checkpoints, scope, work_review};

fn own_process() -> ProcessId {
    Entry::read(own_pid()).map_or(ProcessId { pid: own_pid(), start: 0 }, |own| own.id)
}

fn spawn_thread<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<JoinHandle<T>> {
    std::thread::Builder::new().name(name.to_owned()).spawn(body)
}

/// Returns, in the guard, how the launcher should see the run end.
pub fn launch(mut run: Run) -> Result<Ending> {
    #[cfg(target_env = "gnu")]
    os::glibc::use_one_arena();
    let mut setup = ProbeSetup::new(&run);
    if let Some(ending) =
        history::check_task(&mut run, &mut setup.workspace).or_else(|| history::check_error_budgets(&mut run))
    {
        return Ok(ending);
    }
    if run.opening.detached { detach::detach(run, setup) } else { supervise(run, setup) }
}

fn supervise(mut run: Run, setup: ProbeSetup) -> Result<Ending> {
    run.connections.listener = run.folder().and_then(|folder| control::listen(&folder).ok());
    if run.policy.gateway.enabled {
        run.route_through_gateway();
    } else if run.policy.provider.has_limits() && run.opening.mode == Mode::Enforce && !run.opening.is_job {
        run.recorder
            .stderr
            .print("the limits in [provider] are not enforced for this run; set gateway.enabled".to_owned());
    }
    run.attach_hooks();
    let mut connection = membership::join(&mut run);
    if let Some(ending) = queue::wait_for_admission(&mut run, &mut connection)? {
        return Ok(ending);
    }
    let scope = match scope::record_start(&mut run, setup.excluded.clone()) {
        Ok(scope) => scope,
        Err(error) => {
            run.recorder.stderr.print(format!("{error:#}"));
            queue::observe(&mut run, Observation::StartFailed { reason: format!("{error:#}"), exit: Ending::REFUSED });
            return Ok(run.close_unstarted());
        }
    };
    let status = work_review::status_at_start(&run);
    if let Some(status) = &status {
        if scope.is_none() {
            checkpoints::save_at_start(&mut run, status);
        }
        run.connections.reviewed_states = work_review::record_start(&mut run, status, setup.excluded.clone());
    }
    // Reading the worktree may have taken long, and a signal from that time must keep the agent from starting.
    let has_read = scope.is_some() || status.is_some();
    if has_read && queue::take_signals(&mut run, &Receiver::new()?) == Some(Waiting::Closed) {
        return Ok(run.close_unstarted());
    }
    fork_keeper(run, setup, scope, connection)
}

fn fork_keeper(
    mut run: Run,
    setup: ProbeSetup,
    scope: Option<scope::Start>,
    connection: Option<Connection>,
) -> Result<Ending> {
    run.mark_reflog();
    workers::changes::record_start(&mut run, &setup.excluded);
    platform::become_subreaper().context("cannot become a subreaper")?;
    let pty = run.wants_pty.then(Pty::open).transpose().context("cannot open a terminal")?;
    let origin = Origin::note();
    // A shell that execs us leaves us its own children.
    let foreign = Tree::supervised().entries.into_iter().map(|entry| entry.id).collect();
    processes::claim(run.opening.id.as_str());
    let (guards_end, keepers_end) = GuardChannel::pair()?;
    if let Some(keeper) = os::fork().context("cannot start the keeper")? {
        run.connections = Connections { reflog: run.connections.reflog, ..Connections::default() };
        drop((keepers_end, connection, scope));
        return Guard { keeper, channel: guards_end, foreign, origin }.watch(run, pty);
    }
    drop(guards_end);
    platform::become_subreaper()?;
    let signals = Receiver::new()?;
    let (spawner, spawn_requests) = reaper::spawn_channel()?;
    let mut reaper =
        Reaper { guard: Some(keepers_end.clone()), spawn_requests: Some(spawn_requests), ..Reaper::default() };
    run.connections.has_skipped_trace =
        run.policy.trace.mode == TraceMode::Startup && run.good_start().is_some_and(|start| start.still_holds());
    let started = spawn::first_attempt(&run, &origin, pty, &mut reaper.tracer);
    reaper.agent = started.as_ref().ok().map(|started| started.agent.id.pid);
    let mut keeper = EventLoop::new(run, origin, Events::clone(&reaper.events), Some(keepers_end.clone()));
    keeper.workers.spawner = Some(spawner);
    let ending = reaper.run_beside(&signals, move || {
        keeper.listen_to_daemon(connection);
        keeper.take_first_start(started, setup, scope);
        keeper.run_to_close()
    })?;
    keepers_end.send(&GuardMessage::Finished(ending));
    Ok(Ending::Code(0))
}
