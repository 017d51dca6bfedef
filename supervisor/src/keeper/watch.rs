//! Observes a process that someone else started. It is no descendant of ours, so it is never signalled or typed into.

use super::Run;
use super::admission::membership;
use super::event_loop::{self, Event, Work};
use super::io::control_socket;
use super::workers::Workers;
use super::workers::probe_setup::{self, ProbeSetup};
use super::workers::probes::Request;
use crate::checkpoint::Occasion;
use crate::ipc::control;
use crate::os::signals::Receiver;
use anyhow::{Context, Result};
use loopwarden_model::{Action, Ending, Observation};
use loopwarden_probes::processes::{self, Entry, own_pid};
use std::time::Duration;

const LOOK_EVERY: Duration = Duration::from_millis(250);
const LIMITS: [&str; 4] = [
    "it is only watched: nothing is stopped, retried, verified or typed",
    "nothing is swept, and processes that leave its tree are not seen",
    "its exit status, its signals and its start are not seen",
    "its output is not logged, and its screen is seen only in tmux",
];

pub fn watch(mut run: Run, target: &Entry) -> Result<Ending> {
    let folder = run.folder().context("the run has no record")?;
    let (listener, signals) = (control::listen(&folder)?, Receiver::new()?);
    let ((events, inbox), connection) = (event_loop::channel(), membership::join(&mut run));
    let (mut workers, started) = (Workers::new(events.clone()), jiff::Timestamp::now() - target.age());
    run.recorder
        .stderr
        .print(format!("watching pid {} as run {}; Ctrl-C ends only the watching", target.id.pid, run.opening.id));
    run.recorder.observe(Observation::AttemptStarted { process: target.id, guard: own_pid(), keeper: own_pid() });
    for reason in LIMITS.map(str::to_owned) {
        run.recorder.stderr.print(reason.clone());
        run.recorder.observe(Observation::ReadingMissed { agent: None, reason });
    }
    let watch = ProbeSetup::new(&run).watch(&run, target.id, started, Vec::new(), None, None);
    workers.start_watching(watch.from_outside(), probe_setup::examiner(&run));
    workers.start_checkpoints(&run, None);
    run.mark_reflog();
    std::thread::spawn(move || control_socket::serve(&listener, &events, None));
    run.connections
        .daemon_client
        .clone()
        .map(|daemon_client| std::thread::spawn(move || daemon_client.run_forever(connection, drop)));
    let mut end = None;
    while end.is_none() || workers.is_busy_with(Work::Watcher) || workers.is_busy_with(Work::Checkpoint) {
        let mut is_left = signals.take().is_some_and(|received| received.asks_to_end());
        let actions = match inbox.recv_timeout(LOOK_EVERY) {
            Ok(Event::Observed(observation)) => {
                if let Observation::WorktreeEntered(repository) = &observation {
                    run.enter_worktree(repository);
                    workers.move_checkpoints(&run);
                }
                run.recorder.observe(observation)
            }
            Ok(Event::Finished(work)) => {
                workers.finished(work);
                continue;
            }
            Ok(Event::Command { request, client, .. }) => {
                is_left |= matches!(request, control::Request::Stop);
                let _ = control::send(&client, &if is_left { Ok(()) } else { Err(LIMITS[0]) });
                run.recorder.advance()
            }
            _ => run.recorder.advance(),
        };
        for action in actions {
            match action {
                Action::Look => workers.ask_watcher(Request::Look),
                Action::OpenIncident(incident) => run.recorder.stderr.print(incident.summary),
                _ => {}
            }
        }
        let has_ended = !processes::is_running(target.id);
        if end.is_none() && (is_left || has_ended) {
            end = Some(Observation::WatchEnded { has_ended });
            workers.checkpoint(Occasion::Routine);
            workers.ask_watcher(Request::Look);
            workers.ask_watcher(Request::Finish);
        }
    }
    run.read_branch();
    end.map(|end| run.recorder.observe(end));
    run.recorder.stderr.print(run.recorder.verdict().cause.summary);
    Ok(run.close())
}
