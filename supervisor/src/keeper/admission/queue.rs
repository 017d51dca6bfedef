//! Carries out the engine's actions before the first attempt, while the run waits for the host and the fleet.
//!
//! The event loop cannot do this: it needs threads, and the guard and the agent must be forked before any exists.

use super::start_check::StartCheck;
use crate::ipc::control;
use crate::ipc::daemon::{Connection, KEEP_ALIVE_EVERY};
use crate::ipc::framing;
use crate::keeper::io::control_socket;
use crate::keeper::{Run, own_process, requests};
use crate::os::signals::Receiver;
use loopwarden_model::text::rounded;
use loopwarden_model::{Action, AttemptReview, Directive, Ending, HostReading, Mode, Observation};
use loopwarden_policies::Policy;
use loopwarden_probes::host;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// A shell loop that ignores our exit status would otherwise fill the disk with refused runs.
pub const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// Spread out, so that many waiting runs do not all start on one good reading.
const MEASURE_EVERY_MS: std::ops::Range<u16> = 1000..5000;

/// What the engine has last asked for.
#[derive(PartialEq)]
pub enum Waiting {
    ForHost(String),
    ForFleet,
    ForStartCheck,
    ToStart,
    Closed,
}

/// Tells the engine, and returns what it asks for, if that has changed.
pub fn observe(run: &mut Run, observation: Observation) -> Option<Waiting> {
    run.recorder.observe(observation);
    let mut waiting = None;
    while let Some(action) = run.next_action() {
        match action {
            Action::SlowDown(slowdown) => run.connections.slowdowns.push(slowdown),
            Action::AwaitHost { reason } => waiting = Some(Waiting::ForHost(reason)),
            Action::AwaitAdmission { .. } => waiting = Some(Waiting::ForFleet),
            Action::VerifyStart => waiting = Some(Waiting::ForStartCheck),
            Action::StartFirstAttempt => waiting = Some(Waiting::ToStart),
            // Nothing has been started, so there is nothing to settle.
            Action::Settle { .. } => run.recorder.observe(Observation::AttemptSettled(AttemptReview::default())),
            Action::Close => waiting = Some(Waiting::Closed),
            Action::Cancel { .. } | Action::StopRun { .. } | Action::Withhold { .. } | Action::SetStatus { .. }
            | Action::OpenIncident(_) | Action::MoveIncident { .. } | Action::ResolveIncident { .. } | Action::SetDoubts { .. }
            // These need an agent.
            | Action::StartAttempt { .. } | Action::Send { .. } | Action::Verify | Action::AskMediator { .. }
            | Action::Freeze { .. } | Action::Thaw | Action::Look | Action::ReviewWork | Action::SetHealth { .. }
            | Action::StopProcess { .. } | Action::StopTool { .. } | Action::AllowCall { .. } | Action::RefuseCall { .. }
            | Action::HoldCall { .. } | Action::GiveHint { .. } | Action::CreditHint => {}
        }
    }
    waiting
}

/// Returns an ending if the run was refused, or told to end while it waited.
pub fn wait_for_admission(run: &mut Run, connection: &mut Option<Connection>) -> anyhow::Result<Option<Ending>> {
    let mut queue = Queue { run, connection, signals: Receiver::new()? };
    let mut waiting = queue.wait_while_fleet_is_paused().unwrap_or_else(|| queue.measure_host());
    loop {
        waiting = match waiting {
            Waiting::ForHost(reason) => queue.wait_for_host(reason),
            Waiting::ForFleet => queue.wait_for_fleet(),
            Waiting::ForStartCheck => queue.check_start(),
            // The fleet may have been paused while this run waited for something else.
            Waiting::ToStart => match queue.wait_while_fleet_is_paused() {
                Some(closed) => closed,
                None => break,
            },
            Waiting::Closed => {
                let ending = run.close_unstarted();
                if ending == Ending::REFUSED {
                    std::thread::sleep(REFUSAL_DELAY);
                }
                return Ok(Some(ending));
            }
        };
    }
    if let Some(daemon) = &run.connections.daemon_client {
        daemon.mark_admitted();
    }
    Ok(None)
}

/// Tells the engine of the signals that have arrived, and returns what it then asks for.
pub fn take_signals(run: &mut Run, signals: &Receiver) -> Option<Waiting> {
    let observations = std::iter::from_fn(|| signals.take()).filter_map(|signal| signal.observation());
    observations.into_iter().find_map(|observation| observe(run, observation))
}

fn read_host(policy: &Policy) -> HostReading {
    let memory = policy.host.memory.bytes(Some(u64::MAX)).and_then(|_| host::memory());
    HostReading {
        memory: memory.map(|memory| (memory.used, memory.total)),
        load_per_core: policy.host.load.0.and_then(|_| host::load_per_core()),
    }
}

struct Queue<'a> {
    run: &'a mut Run,
    connection: &'a mut Option<Connection>,
    signals: Receiver,
}

impl Queue<'_> {
    /// For an observation that the engine always answers.
    fn decide(&mut self, observation: Observation) -> Waiting {
        observe(self.run, observation).unwrap_or(Waiting::Closed)
    }

    /// Returns the run's end, if that comes first. A run inside another is part of work that has begun.
    fn wait_while_fleet_is_paused(&mut self) -> Option<Waiting> {
        let is_new_work =
            self.run.opening.mode == Mode::Enforce && (self.run.opening.parent.is_none() || self.run.opening.detached);
        let marker = self.run.recorder.home()?.pause_marker();
        if !is_new_work || self.run.opening.is_job || !marker.exists() {
            return None;
        }
        self.announce("all runs are paused, until `loopwarden resume --all`".to_owned(), None);
        // Runs that were held together do not all start in the same instant.
        while marker.exists() {
            if let Err(closed) = self.serve(false, fastrand::u16(MEASURE_EVERY_MS)) {
                return Some(closed);
            }
        }
        None
    }

    fn measure_host(&mut self) -> Waiting {
        self.decide(Observation::HostMeasured(read_host(&self.run.policy)))
    }

    fn wait_for_host(&mut self, reason: String) -> Waiting {
        if self.run.recorder.report.queued_as.is_none() {
            self.announce(reason, self.run.policy.host.max_wait.0);
        }
        self.serve(false, fastrand::u16(MEASURE_EVERY_MS)).err().unwrap_or_else(|| self.measure_host())
    }

    /// If there is no daemon, or it has hung, the run is admitted.
    fn wait_for_fleet(&mut self) -> Waiting {
        let Some(daemon) = self.run.connections.daemon_client.clone() else {
            return self.decide(Observation::Admitted);
        };
        daemon.ask_for_admission();
        let mut give_up_at = Instant::now() + KEEP_ALIVE_EVERY;
        while let Some(connection) = self.connection.as_ref().filter(|_| Instant::now() < give_up_at) {
            if connection.buffer().is_empty() {
                match self.serve(true, MEASURE_EVERY_MS.start) {
                    Ok(true) => {}
                    Ok(false) => continue,
                    Err(closed) => return closed,
                }
            }
            give_up_at = Instant::now() + KEEP_ALIVE_EVERY * 3;
            match self.connection.as_mut().and_then(|connection| daemon.listen(connection)) {
                None => *self.connection = daemon.connect(&mut None).ok().map(|(connection, _)| connection),
                Some(Some(Directive::Go)) => return self.decide(Observation::Admitted),
                Some(Some(Directive::Wait(reason))) => self.announce(reason, self.run.policy.admission.max_wait.0),
                Some(Some(Directive::Refuse(cause))) => {
                    self.run.recorder.stderr.print(format!("the run was not started: {}", cause.summary));
                    return self.decide(Observation::LaunchRefused(cause));
                }
                Some(None | Some(Directive::Call { .. } | Directive::Budget { .. })) => {}
            }
        }
        if self.connection.is_some() {
            self.run.recorder.stderr.print("the daemon does not answer; the run goes on".to_owned());
        }
        self.decide(Observation::Admitted)
    }

    fn check_start(&mut self) -> Waiting {
        if let Some(daemon) = &self.run.connections.daemon_client {
            daemon.mark_admitted();
        }
        observe(
            self.run,
            Observation::RunQueued { reason: "checking the starting state".to_owned(), process: own_process() },
        );
        self.run.answer_launcher(&Ok(()));
        let check = StartCheck::begin(self.run);
        let mut served = Ok(false);
        while check.is_running() && served.is_ok() {
            served = self.serve(false, 20);
        }
        let results = check.finish();
        for failed in results.iter().filter(|result| !result.passed && served.is_ok()) {
            self.run
                .recorder
                .stderr
                .print(format!("`{}` already fails before the agent starts: it {}", failed.command, failed.ending));
        }
        served.err().unwrap_or_else(|| self.decide(Observation::StartVerified { results }))
    }

    fn announce(&mut self, reason: String, max_wait: Option<Duration>) {
        if self.run.recorder.report.queued_as.is_none() {
            let at_most = max_wait.map(|limit| format!(", for {} at most", rounded(limit))).unwrap_or_default();
            self.run.recorder.stderr.print(format!("waiting to start{at_most}: {reason}"));
        }
        observe(self.run, Observation::RunQueued { reason, process: own_process() });
        self.run.answer_launcher(&Ok(()));
    }

    /// Takes commands and signals for a while. Returns whether the daemon has sent something, or the run's end.
    fn serve(&mut self, listens_to_daemon: bool, milliseconds: u16) -> Result<bool, Waiting> {
        let daemon =
            self.connection.as_ref().filter(|_| listens_to_daemon).map(|connection| connection.get_ref().as_fd());
        let sources = [self.run.connections.listener.as_ref().map(AsFd::as_fd), daemon];
        let [has_client, has_message] = self.signals.wait(sources, milliseconds);
        let end = take_signals(self.run, &self.signals).or_else(|| if has_client { self.take_command() } else { None });
        end.map_or(Ok(has_message), Err)
    }

    fn take_command(&mut self) -> Option<Waiting> {
        let (client, _) = self.run.connections.listener.as_ref()?.accept().ok()?;
        client.set_read_timeout(Some(control::ANSWER_WITHIN)).ok()?;
        let request = framing::receive(&mut BufReader::new(&client))?;
        let command =
            requests::observation_of(&request, control_socket::sender(&client)).ok_or("the run has not started");
        let command = command.and_then(|command| self.run.recorder.engine.refusal(&command).map_or(Ok(command), Err));
        let _ = framing::send(&client, &command.as_ref().map(drop));
        observe(self.run, command.ok()?)
    }
}
