//! Holds a new run while the host is saturated.

use super::detach::Start;
use super::{Run, commands};
use crate::link::control::{self, Request};
use crate::signals::{self, Arrival};
use loopwarden_model::text::{bytes, rounded};
use loopwarden_model::{Ending, Mode, Observation};
use loopwarden_policies::Policy;
use loopwarden_probes::host;
use loopwarden_probes::processes::{Entry, own_pid};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signalfd::SignalFd;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::time::Instant;

/// In milliseconds. Spread out, so that a crowd of waiting runs does not all start on one good reading.
const LOOK_EVERY: std::ops::Range<u16> = 1000..5000;

fn saturation(policy: &Policy) -> Option<String> {
    let memory = || {
        policy.host.memory.bytes(Some(u64::MAX))?;
        let memory = host::memory()?;
        let limit = policy.host.memory.bytes(Some(memory.total)).filter(|limit| memory.used > *limit)?;
        Some(format!("{} of memory is in use, over host.memory of {}", bytes(memory.used), bytes(limit)))
    };
    let load = || {
        let limit = policy.host.load.0?;
        let load = host::load_per_core().filter(|load| *load > f64::from(limit))?;
        Some(format!("the load is {load:.1} for each core, over host.load of {limit}"))
    };
    memory().or_else(load)
}

/// Returns an ending if the run was told to end while it waited. A child never waits for what its parent uses.
pub fn wait_for_room(run: &mut Run) -> anyhow::Result<Option<Ending>> {
    let may_wait = run.opening.mode == Mode::Enforce && run.opening.parent.is_none();
    let Some((reason, own)) = may_wait.then(|| saturation(&run.policy).zip(Entry::read(own_pid()))).flatten() else {
        return Ok(None);
    };
    let (signals, max_wait, began) = (signals::receiver()?, run.policy.host.max_wait.0, Instant::now());
    let at_most = max_wait.map(|limit| format!(", for {} at most", rounded(limit))).unwrap_or_default();
    run.recorder.voice.say(format!("waiting to start{at_most}: {reason}"));
    run.recorder.observe(Observation::RunQueued { reason, process: own.id });
    run.launcher.take().map(|launcher| control::send(&launcher, &Start::Ok(())));
    while max_wait.is_none_or(|limit| began.elapsed() < limit) && saturation(&run.policy).is_some() {
        let sources = [signals.as_fd()].into_iter().chain(run.listener.as_ref().map(AsFd::as_fd));
        let mut watched: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        let _ = poll(&mut watched, fastrand::u16(LOOK_EVERY));
        let has_client = watched.get(1).is_some_and(|listener| listener.any() == Some(true));
        if has_client && obey(run).is_some() || take_signal(run, &signals).is_some() {
            return Ok(Some(run.close()));
        }
    }
    Ok(None)
}

/// `None` unless it ends the run.
fn obey(run: &mut Run) -> Option<()> {
    let (client, _) = run.listener.as_ref()?.accept().ok()?;
    client.set_read_timeout(Some(control::ANSWER_WITHIN)).ok()?;
    let is_stop = matches!(control::receive(&mut BufReader::new(&client))?, Request::Stop);
    let by = commands::sender(&client);
    let _ = control::send(&client, &if is_stop { Ok(()) } else { Err("the run is queued, and has not started") });
    is_stop.then(|| drop(run.recorder.observe(Observation::StopRequested { by })))
}

/// `None` unless it ends the run.
fn take_signal(run: &mut Run, signals: &SignalFd) -> Option<()> {
    let Arrival { number, sender, .. } = signals.read_signal().ok()??.into();
    let signal = Some(signals::name(number)).filter(loopwarden_model::Signal::asks_to_end)?;
    run.recorder.observe(Observation::SignalReceived { signal: signal.clone(), sender });
    run.recorder.observe(Observation::AttemptEnded { ending: Ending::Signal(signal) });
    Some(())
}
