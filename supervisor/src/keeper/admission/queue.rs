//! Holds a new run while the host is saturated, and then until the fleet lets it start.

use crate::ipc::control::{self, Request};
use crate::ipc::daemon::{Connection, KEEP_ALIVE_EVERY};
use crate::keeper::Run;
use crate::keeper::detach::Start;
use crate::keeper::io::control_socket;
use crate::keeper::workers::probe_setup::REFUSAL_TAKES;
use crate::os::signals::{self, ReceivedSignal, Receiver};
use loopwarden_model::text::{bytes, rounded};
use loopwarden_model::{Directive, Ending, Mode, Observation};
use loopwarden_policies::Policy;
use loopwarden_probes::host;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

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

/// Returns an ending if the run was refused, or told to end while it waited.
pub fn wait_for_admission(run: &mut Run, connection: &mut Option<Connection>) -> anyhow::Result<Option<Ending>> {
    let is_over = run.opening.mode == Mode::Enforce && {
        let signals = Receiver::new()?;
        wait_for_room(run, &signals).and_then(|()| wait_for_leave(run, &signals, connection)).is_none()
    };
    if is_over {
        let ending = run.close_unstarted();
        (ending == Ending::REFUSED).then(|| std::thread::sleep(REFUSAL_TAKES));
        return Ok(Some(ending));
    }
    run.connections.daemon_client.as_ref().inspect(|daemon_client| daemon_client.mark_admitted());
    Ok(None)
}

/// `None` if the run has ended. A child never waits for what its parent uses.
fn wait_for_room(run: &mut Run, signals: &Receiver) -> Option<()> {
    let Some(reason) = saturation(&run.policy).filter(|_| run.opening.parent.is_none()) else { return Some(()) };
    let (max_wait, began) = (run.policy.host.max_wait.0, Instant::now());
    announce(run, reason, max_wait);
    while max_wait.is_none_or(|limit| began.elapsed() < limit) && saturation(&run.policy).is_some() {
        rest(run, signals, None, fastrand::u16(LOOK_EVERY))?;
    }
    Some(())
}

/// `None` if the run has ended. With no daemon to be had, or one that has hung, it goes on.
fn wait_for_leave(run: &mut Run, signals: &Receiver, connection: &mut Option<Connection>) -> Option<()> {
    let Some(daemon_client) = run.connections.daemon_client.clone() else { return Some(()) };
    daemon_client.ask_for_admission();
    let mut give_up_at = Instant::now() + KEEP_ALIVE_EVERY;
    while let Some(open) = connection.as_mut().filter(|_| Instant::now() < give_up_at) {
        if open.buffer().is_empty() && !rest(run, signals, Some(open), LOOK_EVERY.start)? {
            continue;
        }
        give_up_at = Instant::now() + KEEP_ALIVE_EVERY * 3;
        match daemon_client.listen(open) {
            None => *connection = daemon_client.connect(&mut None).ok().map(|(connection, _)| connection),
            Some(Some(Directive::Go)) => return Some(()),
            Some(Some(Directive::Wait(reason))) => announce(run, reason, run.policy.admission.max_wait.0),
            Some(Some(Directive::Refuse(cause))) => {
                run.recorder.stderr.print(format!("the run was not started: {}", cause.summary));
                run.recorder.observe(Observation::LaunchRefused(cause));
                return None;
            }
            Some(_) => {}
        }
    }
    connection.is_some().then(|| run.recorder.stderr.print("the daemon does not answer; the run goes on".to_owned()));
    Some(())
}

fn announce(run: &mut Run, reason: String, max_wait: Option<Duration>) {
    if run.recorder.report.queued_as.is_none() {
        let at_most = max_wait.map(|limit| format!(", for {} at most", rounded(limit))).unwrap_or_default();
        run.recorder.stderr.print(format!("waiting to start{at_most}: {reason}"));
    }
    run.recorder.observe(Observation::RunQueued { reason, process: crate::keeper::own_process() });
    run.connections.launcher.take().map(|launcher| control::send(&launcher, &Start::Ok(())));
}

/// Takes commands and signals for a while. Returns whether the daemon has spoken, or `None` if the run has ended.
fn rest(run: &mut Run, signals: &Receiver, connection: Option<&Connection>, milliseconds: u16) -> Option<bool> {
    let sources =
        [run.connections.listener.as_ref().map(AsFd::as_fd), connection.map(|connection| connection.get_ref().as_fd())];
    let [has_client, has_word] = signals.wait(sources, milliseconds);
    let has_ended = take_signal(run, signals).is_some() || has_client && obey(run).is_some();
    (!has_ended).then_some(has_word)
}

/// `None` unless it ends the run.
fn obey(run: &mut Run) -> Option<()> {
    let (client, _) = run.connections.listener.as_ref()?.accept().ok()?;
    client.set_read_timeout(Some(control::ANSWER_WITHIN)).ok()?;
    let is_stop = matches!(control::receive(&mut BufReader::new(&client))?, Request::Stop);
    let by = control_socket::sender(&client);
    let _ = control::send(&client, &if is_stop { Ok(()) } else { Err("the run is queued, and has not started") });
    is_stop.then(|| drop(run.recorder.observe(Observation::StopRequested { by })))
}

/// `None` unless it ends the run.
fn take_signal(run: &mut Run, signals: &Receiver) -> Option<()> {
    let ReceivedSignal { number, sender, .. } =
        std::iter::from_fn(|| signals.take()).find(ReceivedSignal::asks_to_end)?;
    let signal = signals::name(number);
    run.recorder.observe(Observation::SignalReceived { signal: signal.clone(), sender });
    run.recorder.observe(Observation::AttemptEnded { ending: Ending::Signal(signal) });
    Some(())
}
