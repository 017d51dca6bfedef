//! Starts attempts: the first with the run's workers, and later ones in the same conversation where that is possible.

use super::Run;
use super::admission::membership;
use super::event_loop::{EventLoop, Step, Wait};
use super::events::Work;
use super::process::job_control::{AgentGroup, AgentProcess};
use super::process::spawn::{self, SpawnError, Started};
use super::settle::{LOOK_WITHIN, wait_for_helper};
use super::workers::probe_setup::{self, ProbeSetup};
use super::workers::probes::Request;
use super::workers::scope::Start;
use crate::gateway::{Callbacks, Gateway};
use crate::notify::Message;
use crate::os::{self, Placement};
use crate::store::home::{FEEDBACK_JSON, FEEDBACK_TEXT};
use loopwarden_model::{Ending, Mode, Observation, ProcessId};
use loopwarden_probes::processes::{is_portable, own_pid};
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::process::Command;

/// What a verification changed is not the agent's work, so the next attempt waits until all of that has been seen.
pub const START_AGAIN: &[Step] = &[
    wait_for_helper,
    |keeper| {
        keeper.workers.ask_probes(Request::AwaitAttempt);
        keeper.workers.look();
        let is_looking =
            |keeper: &EventLoop| [Work::Look, Work::Probes].iter().all(|work| keeper.workers.is_busy_with(*work));
        Wait::as_long_as(is_looking).at_most(LOOK_WITHIN)
    },
    |keeper| {
        keeper.spawn_next_attempt();
        Wait::none()
    },
];

impl EventLoop {
    pub fn take_first_start(&mut self, started: Result<Started, SpawnError>, setup: ProbeSetup, scope: Option<Start>) {
        match started {
            Ok(started) => {
                self.start_workers(started, setup, scope);
                self.run.answer_launcher(&Ok(()));
            }
            Err(SpawnError { reason, exit, finding }) => {
                self.run.recorder.stderr.print(reason.clone());
                if let Some(finding) = finding {
                    self.observe(Observation::FindingMade(*finding));
                }
                self.observe(Observation::StartFailed { reason: reason.clone(), exit: exit.clone() });
                self.run.answer_launcher(&Err((reason, exit)));
            }
        }
    }

    fn start_workers(&mut self, started: Started, setup: ProbeSetup, scope: Option<Start>) {
        let Started { agent, streams, pty, kept, at, untraced } = started;
        let (output, terminal) = self.workers.start_io(&mut self.run, streams, pty).unwrap_or_else(|error| {
            self.run.recorder.stderr.print(format!("the agent's output or the run's socket is cut off: {error}"));
            Default::default()
        });
        let process = agent.id;
        self.streams = kept;
        self.attempt_started(agent);
        if let Some(terminal) = self.origin.terminal().filter(|_| !self.run.wants_pty) {
            let _ = super::io::hang_up::watch(terminal, self.workers.events.clone());
        }
        self.start_gateway();
        let relayed = self.gateway.as_ref().map(|gateway| gateway.relayed.clone());
        let watch = setup.watch(&self.run, process, at, output, terminal, relayed);
        self.workers.start_probes(watch, probe_setup::analyzer(&self.run));
        if let Some(errno) = untraced {
            let why = if is_portable() { "the portable back end".to_owned() } else { errno.to_string() };
            let reason = format!("the start could not be traced ({why}), so findings are only inferred");
            self.observe(Observation::ReadingMissed { agent: None, reason });
        }
        self.run.start_senders();
        if let Some(checkpointer) = self.run.connections.checkpointer.take() {
            self.workers.continue_checkpoints(&self.run, checkpointer);
        } else {
            self.workers.start_checkpoints(&self.run, scope.as_ref().and_then(|scope| scope.checkpoint.clone()));
        }
        if let Some(scope) = scope {
            self.workers.start_scope(&self.run, scope.changes);
        }
    }

    fn start_gateway(&mut self) {
        if self.run.connections.gateway.is_none() {
            return;
        }
        // The member's account comes from the gateway's plan, so it is read before the plan is taken.
        let member = membership::member(&self.run);
        let Some(plan) = self.run.connections.gateway.take() else { return };
        let (events, probes) = (self.workers.events.clone(), self.workers.probes.clone());
        let callbacks = Callbacks {
            observe: Box::new(move |observation| events.report([observation])),
            metered: Box::new(move |exchange| drop(probes.send(Request::Metered(Box::new(exchange))))),
        };
        let is_enforcing = self.run.opening.mode == Mode::Enforce;
        let daemon = self.run.connections.daemon_client.clone();
        match Gateway::start(plan, self.run.policy.clone(), member, is_enforcing, daemon, callbacks) {
            Ok(gateway) => self.gateway = Some(gateway),
            Err(error) => self.run.recorder.stderr.print(format!("the gateway cannot serve: {error:#}")),
        }
    }

    fn attempt_started(&mut self, agent: AgentProcess) {
        self.sparing.agent = Some(agent.id);
        self.observe(Observation::AttemptStarted {
            process: agent.id,
            guard: self.origin.guard.pid,
            keeper: own_pid(),
        });
        self.agent = Some(agent);
        self.workers.start_health_checks(&self.run);
    }

    /// The reaper does the spawning, because only that thread's children count as the run's tree.
    fn spawn_next_attempt(&mut self) {
        self.is_hurried = false;
        self.run.end_idle_time();
        match (self.next_command(), &self.workers.spawner) {
            (Ok(command), Some(spawner)) => {
                spawner.spawn(command, self.run.policy.trace.mode);
                self.workers.expect(Work::Spawn);
            }
            (command, _) => self.take_spawned(command.and(Err(io::Error::other("the keeper has died")))),
        }
    }

    fn next_command(&mut self) -> io::Result<Command> {
        let (message, resumed) = self.run.next_launch(self.message.original());
        let (run, message) = (&self.run, &message);
        let mut command =
            spawn::command(run, resumed.as_ref().unwrap_or(&run.arguments), run.recorder.report.attempts + 1);
        command.envs(run.write_feedback(message));
        // An agent that moved to another worktree has its conversation there.
        if let Some(worktree) = run.moved_to().filter(|_| resumed.is_some()) {
            command.current_dir(worktree);
        }
        let streams = self.streams.as_mut().ok_or_else(|| io::Error::other("its input and output were not kept"))?;
        streams.connect(&mut command, resumed.is_some())?;
        let terminal = if run.wants_pty { Some(streams.output()) } else { self.origin.held_terminal() };
        self.next_group = match terminal {
            Some(_) if run.wants_pty => AgentGroup::OwnTerminal,
            Some(_) => AgentGroup::Foreground,
            None => AgentGroup::WithLauncher,
        };
        let placement =
            terminal.map_or(Placement::Join(self.origin.group), |terminal| Placement::Lead(terminal.as_fd()));
        os::start_as_inherited(&mut command, run.inherited, placement, true);
        Ok(command)
    }

    pub fn take_spawned(&mut self, spawned: io::Result<(ProcessId, jiff::Timestamp)>) {
        self.workers.finished(Work::Spawn);
        match spawned {
            Ok((process, at)) => {
                self.workers.ask_probes(Request::Follow(process, at));
                self.attempt_started(AgentProcess::new(process, self.next_group));
            }
            Err(error) => {
                let reason = format!("cannot start {} again: {error}", self.run.arguments[0].display());
                self.run.recorder.stderr.print(reason.clone());
                self.observe(Observation::StartFailed { reason, exit: Ending::REFUSED });
            }
        }
    }
}

impl Run {
    /// Writes why the agent is started again, as text and as JSON, and returns the variables that name the files.
    pub(super) fn write_feedback(&self, text: &str) -> Vec<(&'static str, OsString)> {
        let report = &self.recorder.report;
        let message = report.incidents.last().map(|incident| Message::of_run(report, incident, "retry", true));
        let json =
            message.and_then(|message| serde_json::to_string(&Message { text: text.to_owned(), ..message }).ok());
        let write = |(variable, name, content): (_, &str, Option<String>)| {
            let file = self.folder()?.join(name);
            std::fs::write(&file, content? + "\n").ok().map(|()| (variable, file.into()))
        };
        let files = [
            ("LOOPWARDEN_FEEDBACK", FEEDBACK_TEXT, Some(text.to_owned())),
            ("LOOPWARDEN_MESSAGE", FEEDBACK_JSON, json),
        ];
        files.into_iter().filter_map(write).collect()
    }
}
