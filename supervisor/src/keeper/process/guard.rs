//! The process that the launcher sees. It passes signals on, stops when the agent stops, and ends as the agent ended.

use super::guard_channel::{GuardChannel, GuardMessage, Incoming};
use super::job_control::Origin;
use super::reaper::{self, Reaper};
use super::spawn;
use crate::keeper::Run;
use crate::keeper::event_loop::EventLoop;
use crate::keeper::io::terminal::Pty;
use crate::os::console::{self, RawMode};
use crate::os::signals::{self, ReceivedSignal, Receiver};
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
    pub channel: GuardChannel,
    /// Children that this process had before the run.
    pub foreign: Vec<ProcessId>,
    pub origin: Origin,
}

/// Under `--pty`, the user's terminal, which shows the agent's terminal.
struct UserTerminal {
    master: File,
    raw: Option<RawMode>,
}

impl Guard {
    pub fn watch(self, run: Run, pty: Option<Pty>) -> Result<Ending> {
        let signals = Receiver::new()?;
        let pty = pty.filter(|_| !run.opening.detached);
        let mut terminal = pty.map(|pty| UserTerminal { raw: RawMode::enter(), master: pty.feed_from_stdin() });
        spawn::release_descriptors(terminal.is_some());
        let (mut finished, mut keeper_ended) = (None, None);
        let keeper_ended = loop {
            self.pass_on_signals(&signals, terminal.as_mut());
            keeper_ended = keeper_ended.or_else(|| {
                reaper::collect(Some(self.keeper.as_raw()))
                    .filter(|(pid, _)| *pid == self.keeper.as_raw())
                    .filter_map(|(_, status)| signals::ending(status))
                    .last()
            });
            let channel = match (self.channel.listen(), keeper_ended.clone()) {
                (Incoming::Message(message), _) => {
                    finished = self.answer(message, &signals, terminal.as_mut()).or(finished);
                    continue;
                }
                (Incoming::Nothing | Incoming::Gone, Some(ending)) => break ending,
                (Incoming::Nothing, None) => Some(self.channel.as_fd()),
                (Incoming::Gone, None) => None,
            };
            signals.wait([channel], PollTimeout::NONE);
        };
        drop(terminal);
        finished.map_or_else(|| self.take_over(run, keeper_ended, &signals), Ok)
    }

    fn pass_on_signals(&self, signals: &Receiver, mut terminal: Option<&mut UserTerminal>) {
        while let Some(received) = signals.take() {
            if let (Some(terminal), SIGWINCH | SIGCONT) = (&mut terminal, received.number) {
                terminal.raw = terminal.raw.take().or_else(RawMode::enter);
                if let Some(size) = console::size() {
                    console::resize(&terminal.master, size);
                }
            }
            let is_from_us = [Pid::this(), self.keeper].iter().any(|pid| received.is_from(pid.as_raw()));
            if received.number != SIGCHLD && !is_from_us {
                self.channel.send(&GuardMessage::Signal(received));
            }
        }
    }

    /// Returns the run's ending, if the message carries it.
    fn answer(&self, message: GuardMessage, signals: &Receiver, terminal: Option<&mut UserTerminal>) -> Option<Ending> {
        match message {
            GuardMessage::Finished(ending) => return Some(ending),
            GuardMessage::CatchUp => {
                self.pass_on_signals(signals, terminal);
                self.channel.send(&GuardMessage::CatchUp);
            }
            GuardMessage::Suspend { agent, signal, whole_group } => {
                if let Some(terminal) = terminal {
                    terminal.raw = None;
                }
                if suspend(signals, agent, Signal::try_from(signal).ok()?, whole_group) {
                    // Either we were continued, or the kernel ignored the stop because no shell could undo it.
                    self.channel.send(&GuardMessage::Signal(ReceivedSignal::CONTINUE));
                }
                let _ = kill(Pid::this(), Signal::SIGCONT);
            }
            GuardMessage::Signal(_) => {}
        }
        None
    }

    /// Settles and closes the run after the keeper has died.
    fn take_over(self, mut run: Run, keeper_ended: Ending, signals: &Receiver) -> Result<Ending> {
        let (mut agent, mut checkpoint) = (None, None);
        if let Some(mut resumed) = run.recorder.home().and_then(|home| Recorder::resume(home, &run.opening.id).ok()) {
            if let Some(verdict) = resumed.verdict.as_ref() {
                return Ok(verdict.exit.clone());
            }
            (agent, checkpoint) = (resumed.agent_process, resumed.last_checkpoint);
            if run.opening.repository != resumed.opening.repository {
                // How far the keeper had read that worktree's reflog is not known.
                run.opening.repository = resumed.opening.repository;
                run.connections.reflog =
                    run.opening.repository.as_ref().map_or(0, loopwarden_probes::commits::reflog_offset);
            }
            resumed.recorder.keep_time_of(&run.recorder);
            // The old recorder holds the journal's lock, which must last until this process ends.
            std::mem::forget(std::mem::replace(&mut run.recorder, resumed.recorder));
        }
        if let Some(agent) = agent.filter(|agent| processes::is_running(*agent)) {
            processes::adopt(agent.pid);
        }
        let reaper = Reaper::default();
        let mut keeper = EventLoop::new(run, self.origin, reaper.events.clone(), None);
        (keeper.sparing.agent, keeper.sparing.foreign) = (agent, self.foreign);
        reaper.run_beside(signals, move || {
            keeper.workers.start_checkpoints(&keeper.run, checkpoint);
            keeper.supervisor_died(Role::Keeper, Some(keeper_ended));
            keeper.run_to_close()
        })
    }
}

/// Stops this process while the agent is stopped, and returns whether it tried to.
fn suspend(signals: &Receiver, agent: ProcessId, signal: Signal, whole_group: bool) -> bool {
    // The signal waits, blocked, while we check. A CONT from the keeper in between discards it, so neither is missed.
    let _ = kill(if whole_group { Pid::from_raw(0) } else { Pid::this() }, signal);
    let is_stopped = Entry::find(agent).is_some_and(|entry| entry.is_stopped);
    if is_stopped {
        signals.deliver(signal);
    }
    is_stopped
}
