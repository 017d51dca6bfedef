//! The first thread: it collects children, answers the trace, takes signals and reports them. It decides nothing.

use super::guard_channel::{GuardChannel, GuardMessage, Incoming};
use super::trace::Tracer;
use crate::keeper::event_loop::{Event, Events};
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

/// A traced tree can stop without end, and signals must get their turn.
const MOST_AT_ONCE: usize = 256;

/// How the conductor has a later attempt started by the first thread, whose children are the run's tree.
pub struct SpawnSender(Sender<(Command, TraceMode)>, PipeWriter);
pub struct SpawnReceiver(Receiver<(Command, TraceMode)>, PipeReader);

pub fn spawner() -> io::Result<(SpawnSender, SpawnReceiver)> {
    let ((sender, receiver), (bell, rope)) = (channel(), io::pipe()?);
    Ok((SpawnSender(sender, rope), SpawnReceiver(receiver, bell)))
}

impl SpawnSender {
    pub fn start(&self, command: Command, mode: TraceMode) {
        let _ = self.0.send((command, mode)).map(|()| (&self.1).write_all(&[0]));
    }
}

impl SpawnReceiver {
    /// Returns the new agent's pid, if one was ordered and has started.
    fn fill(&self, tracer: &mut Tracer, events: &Events) -> Option<i32> {
        let (mut command, mode) = self.0.try_recv().ok()?;
        let (_, at) = ((&self.1).read(&mut [0]), jiff::Timestamp::now());
        let started = command.spawn().and_then(|child| {
            processes::adopt(child.id().cast_signed()).ok_or_else(|| io::Error::other("/proc hides it"))
        });
        let pid = started
            .as_ref()
            .ok()
            .map(|agent| agent.pid)
            .inspect(|pid| tracer.attach_another(Pid::from_raw(*pid), mode));
        events.send(Event::StartedAgain(started.map(|agent| (agent, at))));
        pid
    }
}

/// Collects the children and tracees that have changed. The portable back end has only the one `child`.
pub fn collect(child: Option<i32>) -> impl Iterator<Item = (i32, WaitStatus)> {
    let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
    // Helpers such as git belong to the threads that started them, which wait for them themselves.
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

/// Runs `work` on another thread, and reaps until it returns.
pub fn reap_during<T: Send + 'static>(
    signals: &signals::Receiver,
    mut guard: Option<&GuardChannel>,
    (mut agent, mut tracer, spawn_requests): (Option<i32>, Tracer, Option<SpawnReceiver>),
    events: &Events,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (done, working) = io::pipe()?;
    let worker = std::thread::Builder::new().spawn(move || {
        let _closed_even_by_a_panic = working;
        work()
    })?;
    loop {
        while let Some(received) = signals.take() {
            if received.number != libc::SIGCHLD && !received.is_from(own_pid()) {
                events.send(Event::Signal(ReceivedSignal { from_kernel: false, ..received }));
            }
        }
        agent = spawn_requests.as_ref().and_then(|spawn_requests| spawn_requests.fill(&mut tracer, events)).or(agent);
        let mut collected = 0;
        for (pid, status) in collect(agent).take(MOST_AT_ONCE) {
            collected += 1;
            let is_tracing_only = tracer.take(Pid::from_raw(pid), status.as_raw());
            tracer.refusals.drain(..).for_each(|refusal| events.offer(Event::Refused(refusal)));
            if !is_tracing_only && Some(pid) == agent {
                events.send(Event::AgentChanged(status));
            }
        }
        tracer.keep_time();
        while let Some(channel) = guard {
            match channel.listen() {
                Incoming::GuardMessage(GuardMessage::Signal(received)) => events.send(Event::Signal(received)),
                Incoming::GuardMessage(_) => events.send(Event::GuardCaughtUp),
                Incoming::Gone => {
                    events.send(Event::GuardDied);
                    guard = None;
                }
                Incoming::Nothing => break,
            }
        }
        let sources = [
            Some(done.as_fd()),
            guard.map(GuardChannel::as_fd),
            spawn_requests.as_ref().map(|spawn_requests| spawn_requests.1.as_fd()),
        ];
        let due = if collected == MOST_AT_ONCE { Some(Instant::now()) } else { tracer.next_deadline() };
        let milliseconds = due.map(|due| due.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000));
        let timeout = milliseconds.and_then(|wait| PollTimeout::try_from(wait).ok()).unwrap_or(PollTimeout::NONE);
        if let [true, ..] = signals.wait(sources, timeout) {
            return worker.join().map_err(|_| anyhow!("the keeper failed"));
        }
    }
}
