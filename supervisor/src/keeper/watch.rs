//! Observes a process that someone else started. It is not our descendant, so it is never signalled or typed into.

use super::Run;
use super::admission::membership;
use super::event_loop::EventLoop;
use super::events::Events;
use super::process::job_control::Origin;
use super::workers::probe_setup::{self, ProbeSetup};
use crate::checkpoint::SaveTrigger;
use crate::ipc::control;
use crate::os::signals::Receiver;
use anyhow::{Context, Result};
use loopwarden_model::{Ending, Observation};
use loopwarden_probes::processes::{self, Entry, own_pid};

const CHECK_EVERY_MS: u16 = 250;
pub const ONLY_WATCHED: &str = "the process is only watched: nothing is stopped, retried, verified or typed";
const LIMITS: [&str; 4] = [
    ONLY_WATCHED,
    "nothing is swept, and processes that leave its tree are not seen",
    "its exit status, its signals and its start are not seen",
    "its output is not logged, and its screen is seen only in tmux",
];

pub fn watch(mut run: Run, target: &Entry) -> Result<Ending> {
    run.connections.listener = Some(control::listen(&run.folder().context("the run has no record")?)?);
    let connection = membership::join(&mut run);
    let process = target.id;
    run.recorder
        .stderr
        .print(format!("watching pid {} as run {}; Ctrl-C ends only the watching", process.pid, run.opening.id));
    super::workers::changes::record_start(&mut run, &[]);
    run.recorder.observe(Observation::AttemptStarted { process, guard: own_pid(), keeper: own_pid() });
    for reason in LIMITS.map(str::to_owned) {
        run.recorder.stderr.print(reason.clone());
        run.recorder.observe(Observation::ReadingMissed { agent: None, reason });
    }
    run.mark_reflog();
    let probes =
        ProbeSetup::new(&run).watch(&run, process, jiff::Timestamp::now() - target.age(), Vec::new(), None, None);

    let (events, signals) = (Events::default(), Receiver::new()?);
    let mut keeper = EventLoop::new(run, Origin::note(), events.clone(), None);
    keeper.workers.start_io(&mut keeper.run, Vec::new(), None)?;
    keeper.workers.start_probes(probes.from_outside(), probe_setup::analyzer(&keeper.run));
    keeper.workers.start_checkpoints(&keeper.run, None);
    keeper.workers.checkpoint(SaveTrigger::Routine);
    keeper.listen_to_daemon(connection);
    super::spawn_thread("watched process", move || {
        while processes::is_running(process) && !signals.take().is_some_and(|signal| signal.asks_to_end()) {
            signals.wait([], CHECK_EVERY_MS);
        }
        events.report([Observation::WatchEnded { has_ended: !processes::is_running(process) }]);
    })?;
    Ok(keeper.run_to_close())
}
