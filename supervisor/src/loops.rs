//! Starts a run for each firing of a loop. The run's id is stored before it starts, so no firing starts twice.

use crate::store::home::{Home, create_private_folder, expand_tilde, lock_file, open_private};
use crate::store::ledger::Ledger;
use crate::store::ledger::firings::{Firing, FiringState};
use crate::store::task_lock::TaskLock;
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use loopwarden_model::{AgentKind, IncidentKind, RunId, default_label};
use loopwarden_policies::{Loop, Overlap};
use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

pub const LARGEST_PAYLOAD: usize = 5 << 20;
const MAX_PENDING: usize = 100;

/// Holds the lock that lets only one process start loops at a time.
pub struct Starter<'a> {
    ledger: &'a Ledger,
    /// The options that give a run the policy which defines the loops.
    policy_arguments: &'a [String],
    _lock: File,
}

impl<'a> Starter<'a> {
    pub fn new(ledger: &'a Ledger, policy_arguments: &'a [String]) -> Result<Self> {
        create_private_folder(&ledger.home.payloads())?;
        let lock = lock_file(&ledger.home.state.join("loops.lock"))?;
        Ok(Self { ledger, policy_arguments, _lock: lock })
    }

    /// Returns what has become of the event, and whether it had come before.
    pub fn fire(&self, definition: &Loop, event: &str, payload: Option<&[u8]>) -> Result<(Firing, bool)> {
        let name = &definition.name.0;
        let ledger = self.ledger;
        if let Some(earlier) = ledger.firing(name, event)? {
            return Ok((earlier, true));
        }
        let run = RunId::from_random(fastrand::u64(..));
        let waiting = ledger.waiting_firings(name)?.len();
        ensure!(waiting < MAX_PENDING, "{MAX_PENDING} firings of `{name}` are waiting already");
        let is_skipped = definition.overlap == Overlap::Skip && (waiting > 0 || TaskLock::is_taken(&ledger.home, name));
        if let Some(payload) = payload.filter(|_| !is_skipped) {
            open_private(&ledger.home.payloads().join(run.as_str()))?.write_all(payload)?;
        }
        let state = if is_skipped { FiringState::Skipped } else { FiringState::Waiting };
        ledger.store_firing(name, event, (!is_skipped).then_some(&run), state)?;
        self.start_next(definition)?;
        Ok((ledger.firing(name, event)?.context("the firing was not stored")?, false))
    }

    /// Fires the loop if its schedule has come due, and starts its next waiting firing.
    pub fn fire_if_due(&self, definition: &Loop, now: Timestamp) -> Result<()> {
        let name = &definition.name.0;
        let ledger = self.ledger;
        // A new or changed schedule has missed nothing.
        let memo = format!("loop {name}");
        let written = definition.cron.as_ref().map(|cron| cron.1.clone());
        let (known, since): (Option<String>, Timestamp) = ledger.memo(&memo)?;
        if known != written {
            ledger.store_memo(&memo, &(written, now))?;
        } else if let Some((at, is_wanted)) = definition.due(since, now) {
            if is_wanted {
                self.fire(definition, &format!("cron {at}"), None)?;
            } else {
                ledger.store_firing(name, &format!("cron {at}"), None, FiringState::Missed)?;
            }
            ledger.store_memo(&memo, &(written, at))?;
        }
        self.start_next(definition)
    }

    fn start_next(&self, definition: &Loop) -> Result<()> {
        let name = &definition.name.0;
        let home = &self.ledger.home;
        let Some(run) = self.ledger.waiting_firings(name)?.into_iter().next() else { return Ok(()) };
        let started = if home.journal(&run).exists() {
            Ok(())
        } else if TaskLock::is_taken(home, name) {
            return Ok(());
        } else {
            self.start(definition, home, &run)
        };
        let _ = fs::remove_file(home.payloads().join(run.as_str()));
        let topic = format!("loop {name}");
        let problem = started.err().map(|error| format!("{error:#}"));
        match &problem {
            Some(why) => {
                let summary = format!("the loop {name} could not start: {why}");
                let group = (AgentKind::Custom, default_label());
                self.ledger.raise(&topic, IncidentKind::Trigger, None, group, &summary)?;
            }
            None => self.ledger.clear(&topic)?,
        }
        self.ledger.finish_firing(&run, problem.as_deref())
    }

    fn start(&self, definition: &Loop, home: &Home, run: &RunId) -> Result<()> {
        let directory = expand_tilde(&definition.directory);
        ensure!(directory.is_dir(), "{} is not a folder", directory.display());
        let mut command = crate::os::platform::own_command();
        command.args(["run", "--detach", "--firing", run.as_str()]).arg(format!("--task={}", definition.name.0));
        command.args(self.policy_arguments).arg("--").args(definition.words());
        command.current_dir(directory).stdin(Stdio::null());
        home.pass_to(&mut command);
        let output = command.output()?;
        ensure!(output.status.success(), "{}", crate::os::stderr::message_from_stderr(&output.stderr));
        Ok(())
    }
}
