//! The first thread: it collects children, answers the trace, takes signals and reports them. It decides nothing.

use super::guard_channel::{Heard, Tie, Tug};
use super::trace::Tracer;
use crate::keeper::event_loop::{Event, Events};
use crate::os::signals::{self, Arrival};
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
pub struct Orders(Sender<(Command, TraceMode)>, PipeWriter);
pub struct Desk(Receiver<(Command, TraceMode)>, PipeReader);

pub fn orders() -> io::Result<(Orders, Desk)> {
    let ((sender, receiver), (bell, rope)) = (channel(), io::pipe()?);
    Ok((Orders(sender, rope), Desk(receiver, bell)))
}

impl Orders {
    pub fn start(&self, command: Command, mode: TraceMode) {
        let _ = self.0.send((command, mode)).map(|()| (&self.1).write_all(&[0]));
    }
}

impl Desk {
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
    mut guard: Option<&Tie>,
    (mut agent, mut tracer, desk): (Option<i32>, Tracer, Option<Desk>),
    events: &Events,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (done, working) = io::pipe()?;
    let worker = std::thread::Builder::new().spawn(move || {
        let _closed_even_by_a_panic = working;
        work()
    })?;
    loop {
        while let Some(arrival) = signals.take() {
            if arrival.number != libc::SIGCHLD && !arrival.is_from(own_pid()) {
                events.send(Event::Signal(Arrival { from_kernel: false, ..arrival }));
            }
        }
        agent = desk.as_ref().and_then(|desk| desk.fill(&mut tracer, events)).or(agent);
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
        while let Some(tie) = guard {
            match tie.listen() {
                Heard::Tug(Tug::Signal(arrival)) => events.send(Event::Signal(arrival)),
                Heard::Tug(_) => events.send(Event::GuardCaughtUp),
                Heard::Gone => {
                    events.send(Event::GuardDied);
                    guard = None;
                }
                Heard::Nothing => break,
            }
        }
        let sources = [Some(done.as_fd()), guard.map(Tie::as_fd), desk.as_ref().map(|desk| desk.1.as_fd())];
        let due = if collected == MOST_AT_ONCE { Some(Instant::now()) } else { tracer.next_deadline() };
        let milliseconds = due.map(|due| due.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000));
        let timeout = milliseconds.and_then(|wait| PollTimeout::try_from(wait).ok()).unwrap_or(PollTimeout::NONE);
        if let [true, ..] = signals.wait(sources, timeout) {
            return worker.join().map_err(|_| anyhow!("the keeper failed"));
        }
    }
}
