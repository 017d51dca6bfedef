//! The process that the launcher sees. It passes signals on, stops when the agent stops, and ends as the agent ended.

use super::guard_channel::{Heard, Tie, Tug};
use super::job_control::Origin;
use super::{reaper, spawn};
use crate::keeper::Run;
use crate::keeper::event_loop::{self, Conductor};
use crate::keeper::io::terminal::Pty;
use crate::os::console::{self, RawMode};
use crate::os::signals::{self, Arrival, Receiver};
use crate::store::recorder::Recorder;
use anyhow::Result;
use loopwarden_model::{Ending, ProcessId, Role};
use loopwarden_probes::processes::{self, Entry};
use nix::libc::{SIGCHLD, SIGCONT, SIGWINCH};
use nix::poll::PollTimeout;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::File;
use std::os::fd::AsFd;

pub struct Guard {
    pub keeper: Pid,
    pub tie: Tie,
    /// Children that this process had before the run.
    pub strangers: Vec<ProcessId>,
    pub origin: Origin,
}

/// Under `--pty`, the user's terminal as a window on the agent's.
struct Window {
    master: File,
    raw: Option<RawMode>,
}

impl Guard {
    pub fn watch(self, run: Run, pty: Option<Pty>) -> Result<Ending> {
        let signals = Receiver::new()?;
        let pty = pty.filter(|_| !run.opening.detached);
        let mut window = pty.map(|pty| Window { raw: RawMode::enter(), master: pty.feed_from_stdin() });
        spawn::let_go_of_descriptors(window.is_some());
        let (mut finished, mut keeper_ended) = (None, None);
        let keeper_ended = loop {
            self.pass_on_signals(&signals, window.as_mut());
            keeper_ended = keeper_ended.or_else(|| {
                reaper::collect(Some(self.keeper.as_raw()))
                    .filter(|(pid, _)| *pid == self.keeper.as_raw())
                    .filter_map(|(_, status)| signals::ending(status))
                    .last()
            });
            let tie = match (self.tie.listen(), keeper_ended.clone()) {
                (Heard::Tug(tug), _) => {
                    finished = self.answer(tug, &signals, window.as_mut()).or(finished);
                    continue;
                }
                (Heard::Nothing | Heard::Gone, Some(ending)) => break ending,
                (Heard::Nothing, None) => Some(self.tie.as_fd()),
                (Heard::Gone, None) => None,
            };
            signals.wait([tie], PollTimeout::NONE);
        };
        drop(window);
        finished.map_or_else(|| self.take_over(run, keeper_ended, &signals), Ok)
    }

    fn pass_on_signals(&self, signals: &Receiver, mut window: Option<&mut Window>) {
        while let Some(arrival) = signals.take() {
            if let (Some(window), SIGWINCH | SIGCONT) = (&mut window, arrival.number) {
                window.raw = window.raw.take().or_else(RawMode::enter);
                console::size().inspect(|size| console::resize(&window.master, *size));
            }
            let is_own_doing = [Pid::this(), self.keeper].iter().any(|pid| arrival.is_from(pid.as_raw()));
            if arrival.number != SIGCHLD && !is_own_doing {
                self.tie.send(&Tug::Signal(arrival));
            }
        }
    }

    /// Returns the run's ending, if that is the tug.
    fn answer(&self, tug: Tug, signals: &Receiver, mut window: Option<&mut Window>) -> Option<Ending> {
        match tug {
            Tug::Finished(ending) => return Some(ending),
            Tug::CatchUp => {
                self.pass_on_signals(signals, window);
                self.tie.send(&Tug::CatchUp);
            }
            Tug::Suspend { agent, signal, whole_group } => {
                window.as_mut().map(|window| window.raw.take());
                if suspend(signals, agent, Signal::try_from(signal).ok()?, whole_group) {
                    // Either we were continued, or the kernel ignored the stop because no shell could undo it.
                    self.tie.send(&Tug::Signal(Arrival { number: SIGCONT, sender: None, from_kernel: false }));
                }
                let _ = kill(Pid::this(), Signal::SIGCONT);
            }
            Tug::Signal(_) => {}
        }
        None
    }

    fn take_over(self, mut run: Run, keeper_ended: Ending, signals: &Receiver) -> Result<Ending> {
        let (mut agent, mut checkpoint) = (None, None);
        if let Some(mut resumed) = run.recorder.home().and_then(|home| Recorder::resume(home, &run.opening.id).ok()) {
            if let Some(verdict) = resumed.verdict.as_ref() {
                return Ok(verdict.exit.clone());
            }
            (agent, checkpoint) = (resumed.agent_process, resumed.last_checkpoint);
            if run.opening.repository != resumed.opening.repository {
                // Where the keeper stood in that worktree's reflog is not known.
                run.opening.repository = resumed.opening.repository;
                run.links.reflog = run.opening.repository.as_ref().map_or(0, loopwarden_probes::commits::mark);
            }
            resumed.recorder.keep_time_of(&run.recorder);
            // The old recorder holds the journal's lock, which must last until this process ends.
            std::mem::forget(std::mem::replace(&mut run.recorder, resumed.recorder));
        }
        agent.filter(|agent| processes::is_running(*agent)).map(|agent| processes::adopt(agent.pid));
        let (events, inbox) = event_loop::channel();
        let mut conductor = Conductor::new(run, self.origin, (events.clone(), inbox), None);
        (conductor.sparing.agent, conductor.sparing.strangers) = (agent, self.strangers);
        reaper::reap_during(signals, None, (None, super::trace::Tracer::default(), None), &events, move || {
            conductor.crew.start_checkpoints(&conductor.run, checkpoint);
            conductor.supervisor_died(Role::Keeper, Some(keeper_ended));
            conductor.conduct()
        })
    }
}

/// Stops this process while the agent is stopped, and returns whether it tried to.
fn suspend(signals: &Receiver, agent: ProcessId, signal: Signal, whole_group: bool) -> bool {
    // The signal waits, blocked, while we check. A CONT from the keeper in between discards it, so neither is missed.
    let _ = kill(if whole_group { Pid::from_raw(0) } else { Pid::this() }, signal);
    let is_stopped = Entry::find(agent).is_some_and(|entry| entry.is_stopped);
    if is_stopped {
        signals.suffer(signal);
    }
    is_stopped
}
