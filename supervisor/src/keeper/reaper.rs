//! The first thread: it collects children, answers the trace, takes signals and reports them. It decides nothing.

use super::conductor::{Event, Events};
use super::tie::{Heard, Tie, Word};
use super::trace::Tracer;
use crate::signals::Arrival;
use anyhow::{Result, anyhow};
use loopwarden_probes::processes::own_pid;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, wait};
use std::os::fd::AsFd;
use std::time::Instant;

/// A traced tree can stop without end, and signals must get their turn.
const MOST_AT_ONCE: usize = 256;

/// Collects the children and tracees that have changed.
pub fn collect() -> impl Iterator<Item = (i32, WaitStatus)> {
    // Helpers such as git belong to the threads that started them, which wait for them themselves.
    let own_only = WaitOptions::from_bits_retain((libc::__WNOTHREAD | libc::__WALL).cast_unsigned());
    let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED | own_only;
    std::iter::from_fn(move || wait(options).ok().flatten()).map(|(pid, status)| (pid.as_raw_pid(), status))
}

/// Runs `work` on another thread, and reaps until it returns.
pub fn reap_during<T: Send + 'static>(
    signals: &SignalFd,
    mut guard: Option<&Tie>,
    (agent, mut tracer): (Option<i32>, Tracer),
    events: &Events,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (done, working) = std::io::pipe()?;
    let worker = std::thread::Builder::new().spawn(move || {
        let _closed_even_by_a_panic = working;
        work()
    })?;
    loop {
        while let Ok(Some(info)) = signals.read_signal() {
            if info.ssi_signo.cast_signed() != libc::SIGCHLD && info.ssi_pid.cast_signed() != own_pid() {
                events.send(Event::Signal(Arrival { from_kernel: false, ..info.into() }));
            }
        }
        let mut collected = 0;
        for (pid, status) in collect().take(MOST_AT_ONCE) {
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
                Heard::Word(Word::Signal(arrival)) => events.send(Event::Signal(arrival)),
                Heard::Word(_) => events.send(Event::GuardCaughtUp),
                Heard::Gone => {
                    events.send(Event::GuardDied);
                    guard = None;
                }
                Heard::Nothing => break,
            }
        }
        let sources = [done.as_fd(), signals.as_fd()].into_iter().chain(guard.map(Tie::as_fd));
        let mut watched: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        let due = if collected == MOST_AT_ONCE { Some(Instant::now()) } else { tracer.next_deadline() };
        let milliseconds = due.map(|due| due.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000));
        let _ = poll(
            &mut watched,
            milliseconds.and_then(|wait| PollTimeout::try_from(wait).ok()).unwrap_or(PollTimeout::NONE),
        );
        if watched[0].any() == Some(true) {
            return worker.join().map_err(|_| anyhow!("the keeper failed"));
        }
    }
}
