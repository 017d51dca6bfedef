//! Starts the threads that work beside the event loop, and counts the work that they have yet to finish.
//!
//! These are plain threads. They are few, they mostly do blocking reads, and the guard must fork before any exists, so
//! an async runtime would only add start-up time.

pub mod changes;
pub mod checkpoints;
mod health;
pub mod helper_run;
mod http_check;
mod mediator;
pub mod probe_setup;
pub mod probes;
pub mod scope;
pub mod work_review;

use crate::checkpoint::{Checkpointer, SaveTrigger};
use crate::keeper::Run;
use crate::keeper::events::{Event, Events, Work};
use crate::keeper::io::control_socket;
use crate::keeper::io::hooks::CallReader;
use crate::keeper::io::relay::{AgentOutput, Stream};
use crate::keeper::io::terminal::{Pty, Terminal};
use crate::keeper::process::reaper::SpawnSender;
use crate::keeper::process::spawn;
use crate::keeper::spawn_thread;
use crate::store::output_log::OutputLog;
use health::Checker;
use loopwarden_model::{CheckKind, Checkpoint};
use loopwarden_probes::agents::acp;
use loopwarden_probes::changes::Changes;
use loopwarden_probes::forensics::FailureAnalyzer;
use loopwarden_probes::screen::OwnTerminal;
use loopwarden_probes::watch::{Sample, Source, Watch};
use probes::Request;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, PipeWriter};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};

/// A checkpoint that is still waiting will save all that a further request would.
const MOST_CHECKPOINTS_PENDING: usize = 2;

pub struct Workers {
    pub events: Events,
    pub spawner: Option<SpawnSender>,
    pub scope: Option<Sender<scope::Request>>,
    pending: Vec<Work>,
    checkpoints: Option<Sender<checkpoints::Request>>,
    pub probes: Sender<Request>,
    /// Held here until the probes' thread starts.
    probe_requests: Option<Receiver<Request>>,
    /// Dropping these tells the health checks and the relays to finish.
    health_checks: Vec<Sender<()>>,
    relaying: Option<(PipeWriter, Option<File>)>,
    /// Weak, so that a relay that ends closes its pipe.
    outputs: Vec<Weak<AgentOutput>>,
    log: Option<OutputLog>,
    terminal: Option<Arc<Terminal>>,
}

/// Reports work as finished however its thread ends.
struct FinishOnDrop(Events, Work);

impl Drop for FinishOnDrop {
    fn drop(&mut self) {
        self.0.send(Event::Finished(self.1));
    }
}

impl Workers {
    pub fn new(events: Events) -> Self {
        let (probes, probe_requests) = channel();
        Self {
            events,
            spawner: None,
            scope: None,
            pending: Vec::new(),
            checkpoints: None,
            probes,
            probe_requests: Some(probe_requests),
            health_checks: Vec::new(),
            relaying: None,
            outputs: Vec::new(),
            log: None,
            terminal: None,
        }
    }

    pub fn expect(&mut self, work: Work) {
        self.pending.push(work);
    }

    pub fn finished(&mut self, work: Work) {
        self.pending.extract_if(.., |pending| *pending == work).next();
    }

    pub fn is_busy_with(&self, work: Work) -> bool {
        self.pending.contains(&work)
    }

    pub fn spawn(&mut self, name: &str, work: Work, body: impl FnOnce(&Events) + Send + 'static) {
        self.expect(work);
        let pending = FinishOnDrop(self.events.clone(), work);
        let _ = spawn_thread(name, move || {
            let pending = pending;
            body(&pending.0);
        });
    }

    pub fn start_checkpoints(&mut self, run: &Run, last: Option<Checkpoint>) {
        if let Some(checkpointer) = Checkpointer::new(&run.opening, &run.policy.checkpoint, last) {
            self.continue_checkpoints(run, checkpointer);
        }
    }

    pub fn continue_checkpoints(&mut self, run: &Run, checkpointer: Checkpointer) {
        let (sender, requests) = channel();
        let events = self.events.clone();
        let every = run.policy.checkpoint.every.0;
        let thread = spawn_thread("checkpoints", move || checkpoints::run(checkpointer, every, &requests, &events));
        self.checkpoints = thread.is_ok().then_some(sender);
    }

    /// Saves the old worktree a last time, and goes on in the run's new worktree.
    pub fn move_to_worktree(&mut self, run: &Run) {
        self.checkpoint(SaveTrigger::Routine);
        if let Some((scope, repository)) = self.scope.as_ref().zip(run.opening.repository.as_ref()) {
            let _ = scope.send(scope::Request::MoveTo(repository.worktree.0.clone()));
        }
        match (&self.checkpoints, run.opening.repository.clone()) {
            (Some(requests), Some(repository)) => drop(requests.send(checkpoints::Request::MoveTo(repository))),
            _ => self.start_checkpoints(run, None),
        }
    }

    /// Asks for a checkpoint, and returns whether one is coming.
    pub fn checkpoint(&mut self, trigger: SaveTrigger) -> bool {
        if self.pending.iter().filter(|pending| **pending == Work::Checkpoint).count() < MOST_CHECKPOINTS_PENDING
            && self
                .checkpoints
                .as_ref()
                .is_some_and(|requests| requests.send(checkpoints::Request::Save(trigger)).is_ok())
        {
            self.expect(Work::Checkpoint);
        }
        self.is_busy_with(Work::Checkpoint)
    }

    pub fn stop_checkpoints(&mut self) {
        if self.checkpoints.take().is_some_and(|requests| requests.send(checkpoints::Request::Stop).is_ok()) {
            self.expect(Work::Checkpoint);
        }
    }

    pub fn start_probes(&mut self, watch: Watch, analyzer: FailureAnalyzer) {
        let Some(requests) = self.probe_requests.take() else { return };
        self.spawn("probes", Work::Probes, move |events| probes::run(watch, analyzer, &requests, events));
    }

    pub fn ask_probes(&self, request: Request) {
        let _ = self.probes.send(request);
    }

    pub fn look(&mut self) {
        self.expect(Work::Look);
        self.ask_probes(Request::Look);
    }

    /// Whether a person is attached to the agent's terminal.
    pub fn has_viewer(&self) -> bool {
        self.terminal.as_ref().is_some_and(|terminal| terminal.has_viewer())
    }

    pub fn start_scope(&mut self, run: &Run, changes: Changes) {
        let (sender, requests) = channel();
        let reader = scope::Reader {
            changes,
            policy: run.policy.clone(),
            events: self.events.clone(),
            reported: BTreeMap::new(),
            inventory: run.inventory(),
        };
        self.scope = spawn_thread("scope", move || reader.run(&requests)).is_ok().then_some(sender);
    }

    pub fn read_scope_finally(&mut self) {
        if self.scope.as_ref().is_some_and(|scope| scope.send(scope::Request::ReadFinally).is_ok()) {
            self.expect(Work::Scope);
        }
    }

    pub fn start_health_checks(&mut self, run: &Run) {
        let starting =
            Arc::new(run.policy.health.iter().filter(|check| check.kind == CheckKind::Startup).count().into());
        for (index, check) in run.policy.health.iter().cloned().enumerate() {
            let checker = Checker {
                index,
                check,
                variables: spawn::environment(run, run.recorder.report.attempts),
                starting: Arc::clone(&starting),
            };
            let (sender, wake) = channel();
            self.health_checks.push(sender);
            self.spawn("health check", Work::HealthCheck, move |events| checker.keep_checking(&wake, events));
        }
    }

    pub fn restart_health_checks(&self) {
        for check in &self.health_checks {
            let _ = check.send(());
        }
    }

    pub fn stop_health_checks(&mut self) {
        self.health_checks.clear();
    }

    /// Starts the relays, the log and the run's socket, and returns what the probes can see through them.
    pub fn start_io(
        &mut self,
        run: &mut Run,
        streams: Vec<Stream>,
        pty: Option<Pty>,
    ) -> io::Result<(Vec<Source>, Option<OwnTerminal>)> {
        let size = run.policy.run.log_size.0;
        if let Some(folder) = run.folder().filter(|_| size > 0 && !streams.is_empty()) {
            let log = self.log.insert(OutputLog::default()).clone();
            self.spawn("output log", Work::Log, move |_| log.write_until_closed(&folder, size));
        }
        let has_console = streams.iter().any(|stream| stream.destination.as_ref().is_some_and(File::is_terminal));
        // We hold the slave side, so that the output does not end if the agent closes it for a while.
        let (terminal, slave) = pty.map(|pty| (Arc::new(Terminal::new(pty.master, has_console)), pty.slave)).unzip();
        let (run_ended, relaying) = io::pipe()?;
        let device = slave.as_ref().map(nix::unistd::ttyname).transpose()?;
        let own = |(device, terminal): (_, Arc<Terminal>)| {
            io::Result::Ok(OwnTerminal {
                device,
                keyboard: terminal.keyboard()?,
                read: Box::new(move || terminal.screen()),
            })
        };
        let screen = device.zip(terminal.clone()).map(own).transpose()?;
        self.relaying = Some((relaying, slave));
        self.terminal.clone_from(&terminal);
        self.outputs = streams.iter().map(|stream| Arc::downgrade(&stream.source)).collect();
        let mut sources = Vec::new();
        for stream in streams {
            let (run_ended, log, terminal) = (run_ended.try_clone()?, self.log.clone(), terminal.clone());
            let sample = Sample::default();
            sources.push(if stream.is_errors {
                Source::Errors(sample.clone())
            } else {
                Source::Relayed(sample.clone())
            });
            let acp = (!stream.is_errors).then(|| run.connections.acp.clone());
            self.spawn("relay", Work::Relay, move |events| {
                relay(stream, &run_ended, &OutputReaders { log, terminal, sample, acp }, events);
            });
        }
        if let Some(listener) = run.connections.listener.take() {
            let events = self.events.clone();
            let calls = run.recorder.report.hooks.is_some().then(|| Arc::new(CallReader::new(run)));
            let serve = move || control_socket::serve(&listener, &events, terminal.as_ref(), calls.as_ref());
            spawn_thread("control socket", serve)?;
        }
        Ok((sources, screen))
    }

    /// Whether the probes can see all that the agent has written.
    pub fn is_output_drained(&self) -> bool {
        self.outputs.iter().filter_map(Weak::upgrade).all(|output| output.is_drained())
    }

    pub fn stop_relaying(&mut self) {
        if let Some((relaying, slave)) = self.relaying.take() {
            // The slave side closes first, or a relay would think that a spared process still holds the terminal.
            drop(slave);
            drop(relaying);
        }
    }

    pub fn stop_logging(&self) {
        if let Some(log) = &self.log {
            log.close();
        }
    }
}

/// Everything that gets a copy of the agent's output.
struct OutputReaders {
    log: Option<OutputLog>,
    terminal: Option<Arc<Terminal>>,
    sample: Sample,
    acp: Option<acp::Tap>,
}

fn relay(mut stream: Stream, run_ended: &io::PipeReader, readers: &OutputReaders, events: &Events) {
    let listener = |output: &[u8]| {
        if let Some(log) = &readers.log {
            log.push(output);
        }
        if let Some(terminal) = &readers.terminal {
            terminal.show(output);
        }
        if let Some(acp) = &readers.acp {
            acp.push(output);
        }
        readers.sample.push(output);
    };
    if stream.relay(run_ended, listener).is_err() && readers.terminal.is_some() {
        events.send(Event::ConsoleLost);
        stream.destination = None;
        let _ = stream.relay(run_ended, listener);
    }
}
