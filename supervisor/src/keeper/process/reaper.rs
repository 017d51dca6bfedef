//! The keeper's first thread. It collects children, answers the trace and takes signals, and never waits for another thread.

use super::guard_channel::{GuardChannel, GuardMessage, Incoming};
use super::trace::Tracer;
use crate::keeper::events::{Event, Events, Work};
use crate::os::signals::{self, ReceivedSignal};
use anyhow::{Result, anyhow};
use loopwarden_policies::TraceMode;
use loopwarden_probes::processes::{self, own_pid};
use nix::libc;
use nix::poll::PollTimeout;
use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, waitpid};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

/// A traced tree can stop without end, so signals are checked after this many stops.
const MOST_AT_ONCE: usize = 256;

/// Has the reaper start a later attempt. The pipe wakes the reaper from its `poll`.
pub struct SpawnSender(Sender<(Command, TraceMode)>, PipeWriter);

pub struct SpawnReceiver(Receiver<(Command, TraceMode)>, PipeReader);

pub fn spawn_channel() -> io::Result<(SpawnSender, SpawnReceiver)> {
    let (sender, receiver) = channel();
    let (woken, wake) = io::pipe()?;
    Ok((SpawnSender(sender, wake), SpawnReceiver(receiver, woken)))
}

impl SpawnSender {
    pub fn spawn(&self, command: Command, mode: TraceMode) {
        let _ = self.0.send((command, mode)).map(|()| (&self.1).write_all(&[0]));
    }
}

/// Collects the children and tracees that have changed. The portable back end has only the one `child`.
pub fn collect(child: Option<i32>) -> impl Iterator<Item = (i32, WaitStatus)> {
    let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
    // Programs such as git belong to the threads that started them, which wait for them themselves.
    let next = move || {
        #[cfg(target_os = "linux")]
        if !processes::is_portable() {
            let own_only = WaitOptions::from_bits_retain((libc::__WNOTHREAD | libc::__WALL).cast_unsigned());
            return rustix::process::wait(options | own_only).ok()?;
        }
        waitpid(Some(rustix::process::Pid::from_raw(child?)?), options).ok()?
    };
    std::iter::from_fn(next).map(|(pid, status)| (pid.as_raw_pid(), status))
}

#[derive(Default)]
pub struct Reaper {
    pub events: Events,
    pub guard: Option<GuardChannel>,
    pub agent: Option<i32>,
    pub tracer: Tracer,
    pub spawn_requests: Option<SpawnReceiver>,
}

impl Reaper {
    /// Runs the event loop on another thread, and reaps until that returns.
    pub fn run_beside<T: Send + 'static>(
        mut self,
        signals: &signals::Receiver,
        event_loop: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (done, working) = io::pipe()?;
        let thread = crate::keeper::spawn_thread("event loop", move || {
            let _closed_even_by_a_panic = working;
            event_loop()
        })?;
        loop {
            while let Some(signal) = signals.take() {
                if signal.number != libc::SIGCHLD && !signal.is_from(own_pid()) {
                    self.events.send_now(Event::Signal(ReceivedSignal { from_kernel: false, ..signal }));
                }
            }
            self.spawn_if_asked();
            let has_more = self.collect_children() == MOST_AT_ONCE;
            self.tracer.keep_time();
            self.read_from_guard();
            let guard = self.guard.as_ref().map(GuardChannel::as_fd);
            let sources = [Some(done.as_fd()), guard, self.spawn_requests.as_ref().map(|requests| requests.1.as_fd())];
            let due = if has_more { Some(Instant::now()) } else { self.tracer.next_deadline() };
            let milliseconds = due.map(|due| due.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000));
            let timeout = milliseconds.and_then(|wait| PollTimeout::try_from(wait).ok()).unwrap_or(PollTimeout::NONE);
            if let [true, ..] = signals.wait(sources, timeout) {
                return thread.join().map_err(|_| anyhow!("the keeper failed"));
            }
        }
    }

    fn spawn_if_asked(&mut self) {
        let Some(SpawnReceiver(requests, woken)) = &mut self.spawn_requests else { return };
        let Ok((mut command, mode)) = requests.try_recv() else { return };
        let _ = woken.read(&mut [0]);
        let at = jiff::Timestamp::now();
        let spawned = command.spawn().and_then(|child| {
            processes::adopt(child.id().cast_signed()).ok_or_else(|| io::Error::other("/proc hides it"))
        });
        if let Ok(agent) = &spawned {
            self.agent = Some(agent.pid);
            self.tracer.attach_another(Pid::from_raw(agent.pid), mode);
        }
        self.events.send_now(Event::Spawned(spawned.map(|agent| (agent, at))));
    }

    /// Returns how many changes of state were collected.
    fn collect_children(&mut self) -> usize {
        let mut collected = 0;
        for (pid, status) in collect(self.agent).take(MOST_AT_ONCE) {
            collected += 1;
            let is_tracing_only = self.tracer.take(Pid::from_raw(pid), status.as_raw());
            for refusal in self.tracer.refusals.drain(..) {
                self.events.send_now(Event::SystemCallRefused(refusal));
            }
            if !is_tracing_only && Some(pid) == self.agent {
                self.events.send_now(Event::AgentChanged(status));
            }
        }
        collected
    }

    fn read_from_guard(&mut self) {
        while let Some(guard) = &self.guard {
            self.events.send_now(match guard.listen() {
                Incoming::Message(GuardMessage::Signal(signal)) => Event::Signal(signal),
                Incoming::Message(_) => Event::Finished(Work::GuardCatchUp),
                Incoming::Gone => {
                    self.guard = None;
                    Event::GuardDied
                }
                Incoming::Nothing => return,
            });
        }
    }
}
