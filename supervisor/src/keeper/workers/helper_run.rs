//! Runs a policy's command under a guard and keeper of its own, so that it is bounded and leaves nothing behind.

use crate::keeper::event_loop::{Event, EventLoop, Work};
use crate::keeper::process::spawn;
use crate::lock;
use crate::os::signals;
use anyhow::Result;
use loopwarden_model::text::rounded;
use loopwarden_model::{Ending, Observation, ProcessId, Verification};
use loopwarden_policies::Verify;
use loopwarden_probes::excerpts::{ends_of, shortened};
use loopwarden_probes::processes::Entry;
use loopwarden_probes::{redact, steps};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The run around it does these.
const LEFT_OUT: [&str; 3] = ["checkpoint.enabled=false", "trace.mode=off", "stall.quiet=off"];

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Running(ProcessId),
    Cancelled,
}

#[derive(Clone)]
pub struct HelperRun {
    state: Arc<Mutex<State>>,
    directory: PathBuf,
    variables: spawn::Environment,
    grace: Duration,
}

impl EventLoop {
    pub fn verify(&mut self) {
        let (checks, helper) = (self.run.policy.verify.clone(), self.new_helper());
        let scope = self.workers.scope.clone();
        self.workers.spawn(Work::HelperRun, move |events| {
            let results = super::scope::excusing(scope.as_ref(), || helper.verify(&checks));
            helper.is_wanted().then(|| events.send(Event::Observed(Observation::Verified { results })));
        });
    }

    pub fn ask_mediator(&mut self, incident: &str) {
        let (settings, helper, report) =
            (self.run.policy.mediator.clone(), self.new_helper(), self.run.recorder.report.clone());
        let Some(incident) = report.incidents.iter().find(|own| own.id == incident).cloned() else { return };
        self.workers.spawn(Work::HelperRun, move |events| {
            let mediation = super::mediator::ask(&helper, &settings, &report, &incident);
            helper.is_wanted().then(|| events.send(Event::Observed(Observation::MediatorAnswered(mediation))));
        });
    }

    /// There is one at a time.
    fn new_helper(&mut self) -> HelperRun {
        self.cancel_helper();
        let directory = self.run.moved_to().unwrap_or(&self.run.opening.directory).to_owned();
        let variables = spawn::environment(&self.run, self.run.recorder.report.attempts);
        self.helper
            .insert(HelperRun { state: Arc::default(), directory, variables, grace: self.run.policy.run.grace.0 })
            .clone()
    }

    pub fn cancel_helper(&mut self) {
        if let Some(helper) = self.helper.take()
            && let State::Running(guard) = std::mem::replace(&mut *lock(&helper.state), State::Cancelled)
        {
            // Its own command may ignore TERM, and its keeper answers its guard's death with a whole sweep.
            let _ = signals::send(guard, nix::sys::signal::Signal::SIGKILL);
        }
    }
}

impl HelperRun {
    pub fn is_wanted(&self) -> bool {
        !matches!(*lock(&self.state), State::Cancelled)
    }

    /// Returns how it failed, if it did, and its output, with its errors too if it has no input.
    pub fn run(
        &self,
        script: &str,
        input: Option<&[u8]>,
        timeout: Option<Duration>,
    ) -> Result<(Option<String>, Vec<u8>)> {
        let times = timeout.map(|timeout| ("deadline", timeout)).into_iter().chain([("grace", self.grace)]);
        let sets = times
            .map(|(key, time)| format!("run.{key}={}ms", time.as_millis().max(1)))
            .chain(LEFT_OUT.map(str::to_owned));
        let (reader, writer) = std::io::pipe()?;
        let stdin = loopwarden_probes::command::file_of(input.unwrap_or_default())?;
        let mut command = crate::os::platform::own_command();
        command.args(["run", "--errand"]).args(sets.map(|set| format!("--set={set}"))).args(["--", "sh", "-c", script]);
        spawn::apply(&mut command, self.variables.clone());
        let errors = if input.is_some() { Stdio::null() } else { writer.try_clone()?.into() };
        command.current_dir(&self.directory).process_group(0).stdin(stdin).stderr(errors).stdout(writer);
        let (began, mut state) = (Instant::now(), lock(&self.state));
        anyhow::ensure!(!matches!(*state, State::Cancelled), "the run has ended");
        let mut child = command.spawn()?;
        *state = Entry::read(child.id().cast_signed()).map_or(State::Idle, |guard| State::Running(guard.id));
        drop((state, command));
        let (output, status) = (ends_of(reader), child.wait()?);
        let failure = match (status.code(), timeout.filter(|timeout| began.elapsed() >= *timeout)) {
            (Some(0), _) => None,
            (_, Some(timeout)) => Some(format!("did not end within {}", rounded(timeout))),
            (Some(code), None) => Some(format!("exited with status {code}")),
            (None, None) => Some(Ending::Signal(signals::name(status.signal().unwrap_or_default())).to_string()),
        };
        Ok((failure, output))
    }

    /// In order, as far as the first that fails.
    pub fn verify(&self, checks: &[Verify]) -> Vec<Verification> {
        let mut results: Vec<Verification> = Vec::new();
        for check in checks {
            let began = Instant::now();
            let (failure, output) = self
                .run(&check.command, None, check.timeout())
                .unwrap_or_else(|error| (Some(format!("could not be run: {error:#}")), Vec::new()));
            let (command, output, passed) = (redact::text(&check.command), shortened(&output), failure.is_none());
            let (digest, ending) =
                (steps::digest(&format!("{command}\n{output}")), failure.unwrap_or_else(|| "passed".to_owned()));
            results.push(Verification { command, passed, ending, output, digest, duration: began.elapsed() });
            if !passed {
                break;
            }
        }
        results
    }
}
