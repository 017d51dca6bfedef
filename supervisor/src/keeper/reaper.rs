//! The first thread: it collects children, takes signals and reports both. It decides nothing.

use super::conductor::{Event, Events};
use super::tie::{Heard, Tie, Word};
use crate::signals::Arrival;
use anyhow::{Result, anyhow};
use loopwarden_probes::processes::own_pid;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signalfd::SignalFd;
use rustix::process::{WaitOptions, WaitStatus, wait};
use std::os::fd::AsFd;

/// Collects every child that has changed, and yields the changes of `wanted`.
pub fn collect(wanted: Option<i32>) -> impl Iterator<Item = WaitStatus> {
    // Helpers such as git belong to the threads that started them, which wait for them themselves.
    let own_only = WaitOptions::from_bits_retain(libc::__WNOTHREAD.cast_unsigned());
    let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED | own_only;
    let changes = std::iter::from_fn(move || wait(options).ok().flatten());
    changes.filter(move |(pid, _)| Some(pid.as_raw_pid()) == wanted).map(|(_, status)| status)
}

/// Runs `work` on another thread, and reaps until it returns.
pub fn reap_during<T: Send + 'static>(
    signals: &SignalFd,
    mut guard: Option<&Tie>,
    agent: Option<i32>,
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
        collect(agent).for_each(|status| events.send(Event::AgentChanged(status)));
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
        let _ = poll(&mut watched, PollTimeout::NONE);
        if watched[0].any() == Some(true) {
            return worker.join().map_err(|_| anyhow!("the keeper failed"));
        }
    }
}
