//! Runs one health check again and again, on a thread of its own.

use crate::keeper::events::{Event, Events};
use loopwarden_model::{CheckKind, Health, Observation};
use loopwarden_policies::{CheckTarget, HealthCheck};
use loopwarden_probes::health::{self, Checked};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

pub struct Checker {
    pub index: usize,
    pub check: HealthCheck,
    /// The variables that the agent has from us.
    pub variables: crate::keeper::process::spawn::Environment,
    /// Startup checks that have yet to pass. The other kinds wait for them.
    pub starting: Arc<AtomicUsize>,
}

impl Checker {
    fn check_once(&self) -> Checked {
        let timeout = self.check.timeout;
        match &self.check.target {
            CheckTarget::Command(script) => {
                let mut shell = crate::os::platform::own_command();
                crate::keeper::process::spawn::apply(
                    shell.args(["unblocked", "--", "sh", "-c", script]),
                    self.variables.clone(),
                );
                health::command(&mut shell, timeout)
            }
            CheckTarget::Http(url) => super::http_check::check(url, timeout),
            CheckTarget::Tcp(address) => health::tcp(address, timeout),
            CheckTarget::File(path, max_age) => health::file(path, *max_age),
        }
    }

    /// `wake` closes when the attempt ends. A message on it restarts the count after a pause, in which no result counted.
    pub fn keep_checking(&self, wake: &Receiver<()>, events: &Events) {
        let HealthCheck { kind, period, failure_threshold, success_threshold, .. } = self.check;
        let (mut due, mut last, mut repeats) = (Instant::now() + self.check.initial_delay, None, 0);
        loop {
            match wake.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(()) => (last, due) = (None, due.max(Instant::now() + period)),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    due = Instant::now() + period;
                    if kind != CheckKind::Startup && self.starting.load(Relaxed) > 0 {
                        continue;
                    }
                    let (result, reason) = self.check_once();
                    repeats = if last.replace(result) == Some(result) { repeats + 1 } else { 1 };
                    if repeats <= failure_threshold.max(success_threshold) {
                        events.send(Event::Observed(Observation::HealthChecked { check: self.index, result, reason }));
                    }
                    if kind == CheckKind::Startup && result == Health::Healthy && repeats == success_threshold {
                        self.starting.fetch_sub(1, Relaxed);
                        return;
                    }
                }
            }
        }
    }
}
