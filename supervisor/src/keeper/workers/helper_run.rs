//! Runs a verification or a mediator under a guard and keeper of its own, so that it is bounded and leaves nothing behind.

use crate::keeper::Run;
use crate::keeper::event_loop::EventLoop;
use crate::keeper::events::{Event, Work};
use crate::keeper::process::spawn;
use crate::lock;
use crate::os::signals;
use anyhow::Result;
use loopwarden_model::text::rounded;
use loopwarden_model::{Ending, Observation, ProcessId, TestCounts, Verification};
use loopwarden_policies::Verify;
use loopwarden_probes::excerpts::{ends_of, shortened};
use loopwarden_probes::processes::Entry;
use loopwarden_probes::test_counts::Counter;
use loopwarden_probes::{redact, steps};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The run that started the helper already does these.
const DISABLED: [&str; 3] = ["checkpoint.enabled=false", "trace.mode=off", "stall.quiet=off"];

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Running(ProcessId),
    /// With an agent at work, the files that change from now on may be that agent's.
    Cancelled {
        is_agent_live: bool,
    },
}

#[derive(Default)]
pub struct Finished {
    /// How the script failed, if it did.
    pub problem: Option<String>,
    pub output: Vec<u8>,
    tests: Option<TestCounts>,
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
        let helper = self.new_helper();
        let checks = self.run.policy.verify.clone();
        let scope = self.workers.scope.clone();
        let reviewer = self.reviewer();
        let is_agent_live = self.run.recorder.engine.is_agent_live();
        self.workers.spawn("verification", Work::HelperRun, move |events| {
            // The work of an attempt that has ended was reviewed as it settled.
            for observation in if is_agent_live { reviewer.review() } else { Vec::new() } {
                events.send(Event::HelperEnded(helper.clone(), observation));
            }
            let results = super::scope::excluding_changes(scope.as_ref(), || {
                let results = helper.verify(&checks);
                (results, !matches!(*lock(&helper.state), State::Cancelled { is_agent_live: true }))
            });
            let has_passed = results.iter().all(|result| result.passed);
            if !helper.is_cancelled() && (is_agent_live || !has_passed) {
                reviewer.note_verification(has_passed);
            }
            events.send(Event::HelperEnded(helper, Observation::Verified { results }));
        });
    }

    pub fn ask_mediator(&mut self, incident: &str) {
        let helper = self.new_helper();
        let settings = self.run.policy.mediator.clone();
        let report = self.run.recorder.report.clone();
        let Some(incident) = report.incidents.iter().find(|own| own.id == incident).cloned() else { return };
        self.workers.spawn("mediator", Work::HelperRun, move |events| {
            let mediation = super::mediator::ask(&helper, &settings, &report, &incident);
            events.send(Event::HelperEnded(helper, Observation::MediatorAnswered(mediation)));
        });
    }

    fn new_helper(&mut self) -> HelperRun {
        self.helper.insert(HelperRun::new(&self.run)).clone()
    }

    pub fn cancel_helper(&mut self) {
        if let Some(helper) = self.helper.take() {
            helper.cancel(self.run.recorder.engine.is_agent_live());
        }
    }
}

impl HelperRun {
    pub fn new(run: &Run) -> Self {
        let directory = run.moved_to().unwrap_or(&run.opening.directory).to_owned();
        let variables = spawn::environment(run, run.recorder.report.attempts);
        Self { state: Arc::default(), directory, variables, grace: run.policy.run.grace.0 }
    }

    pub fn cancel(&self, is_agent_live: bool) {
        if let State::Running(guard) = std::mem::replace(&mut *lock(&self.state), State::Cancelled { is_agent_live }) {
            // The helper's command may ignore TERM. Killing its guard makes its keeper sweep everything.
            let _ = signals::send(guard, nix::sys::signal::Signal::SIGKILL);
        }
    }

    pub fn is_cancelled(&self) -> bool {
        matches!(*lock(&self.state), State::Cancelled { .. })
    }

    /// A script with no input has its stderr included in its output.
    pub fn run(&self, script: &str, input: Option<&[u8]>, timeout: Option<Duration>) -> Result<Finished> {
        let times = timeout.map(|timeout| ("deadline", timeout)).into_iter().chain([("grace", self.grace)]);
        let sets = times
            .map(|(key, time)| format!("run.{key}={}ms", time.as_millis().max(1)))
            .chain(DISABLED.map(str::to_owned));
        let (reader, writer) = std::io::pipe()?;
        let stdin = loopwarden_probes::command::file_of(input.unwrap_or_default())?;
        let mut command = crate::os::platform::own_command();
        command.args(["run", "--errand"]).args(sets.map(|set| format!("--set={set}"))).args(["--", "sh", "-c", script]);
        spawn::apply(&mut command, self.variables.clone());
        let errors = if input.is_some() { Stdio::null() } else { writer.try_clone()?.into() };
        command.current_dir(&self.directory).process_group(0).stdin(stdin).stderr(errors).stdout(writer);
        let began = Instant::now();
        let mut state = lock(&self.state);
        anyhow::ensure!(!matches!(*state, State::Cancelled { .. }), "it was cancelled");
        let mut child = command.spawn()?;
        *state = Entry::read(child.id().cast_signed()).map_or(State::Idle, |guard| State::Running(guard.id));
        drop((state, command));
        let mut counter = Counter::new(reader);
        let output = ends_of(&mut counter);
        let status = child.wait()?;
        let problem = match (status.code(), timeout.filter(|timeout| began.elapsed() >= *timeout)) {
            (Some(0), _) => None,
            (_, Some(timeout)) => Some(format!("did not end within {}", rounded(timeout))),
            (Some(code), None) => Some(format!("exited with status {code}")),
            (None, None) => Some(Ending::Signal(signals::name(status.signal().unwrap_or_default())).to_string()),
        };
        Ok(Finished { problem, output, tests: counter.finish() })
    }

    /// Runs the checks in order, as far as the first that fails.
    pub fn verify(&self, checks: &[Verify]) -> Vec<Verification> {
        let mut results: Vec<Verification> = Vec::new();
        for check in checks {
            let began = Instant::now();
            let Finished { problem, output, tests } =
                self.run(&check.command, None, check.timeout()).unwrap_or_else(|error| Finished {
                    problem: Some(format!("could not be run: {error:#}")),
                    ..Finished::default()
                });
            let command = redact::text(&check.command);
            let output = shortened(&output);
            let digest = steps::digest(&format!("{command}\n{}", output.redacted()));
            let passed = problem.is_none();
            let ending = problem.unwrap_or_else(|| "passed".to_owned());
            results.push(Verification { command, passed, ending, output, digest, duration: began.elapsed(), tests });
            if !passed {
                break;
            }
        }
        results
    }
}
