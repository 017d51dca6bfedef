//! Starts the threads that work beside the conductor, and counts what they still owe it.

mod health;
pub mod helper_run;
mod mediator;
pub mod probe_setup;
pub mod probes;
pub mod scope;

use crate::checkpoint::{Checkpointer, Occasion};
use crate::keeper::Run;
use crate::keeper::event_loop::{Event, Events, Work};
use crate::keeper::io::control_socket;
use crate::keeper::io::relay::Stream;
use crate::keeper::io::terminal::{Pty, Terminal};
use crate::keeper::process::reaper::SpawnSender;
use crate::keeper::process::spawn;
use crate::store::output_log::OutputLog;
use health::Checker;
use loopwarden_model::{CheckKind, Checkpoint};
use loopwarden_probes::changes::Changes;
use loopwarden_probes::forensics::Examiner;
use loopwarden_probes::screen::OwnTerminal;
use loopwarden_probes::watch::{Sample, Source, Watch};
use probes::{Request, Saving};
use std::fs::File;
use std::io::{self, IsTerminal, PipeWriter};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

/// Those that are waiting will see whatever a further request would.
const MOST_CHECKPOINTS_OWED: usize = 2;

pub struct Workers {
    pub events: Events,
    pub spawner: Option<SpawnSender>,
    pub scope: Option<Sender<scope::Request>>,
    pending: Vec<Work>,
    checkpoints: Option<Sender<Saving>>,
    pub watching: Sender<Request>,
    /// Until the watcher starts.
    for_watcher: Option<Receiver<Request>>,
    /// Dropping these tells the health checks and the relays to finish.
    checking: Vec<Sender<()>>,
    relaying: Option<(PipeWriter, Option<File>)>,
    log: Option<OutputLog>,
}

/// Reports a duty as finished however its thread ends.
struct FinishOnDrop(Events, Work);

impl Drop for FinishOnDrop {
    fn drop(&mut self) {
        self.0.send(Event::Finished(self.1));
    }
}

impl Workers {
    pub fn new(events: Events) -> Self {
        let (watching, for_watcher) = channel();
        Self {
            events,
            spawner: None,
            scope: None,
            pending: Vec::new(),
            checkpoints: None,
            watching,
            for_watcher: Some(for_watcher),
            checking: Vec::new(),
            relaying: None,
            log: None,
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

    pub fn spawn(&mut self, work: Work, body: impl FnOnce(&Events) + Send + 'static) {
        self.expect(work);
        let pending = FinishOnDrop(self.events.clone(), work);
        let _ = thread::Builder::new().spawn(move || {
            let pending = pending;
            body(&pending.0);
        });
    }

    pub fn start_checkpoints(&mut self, run: &Run, last: Option<Checkpoint>) {
        let Some(checkpointer) = Checkpointer::new(&run.opening, &run.policy.checkpoint, last) else { return };
        let ((sender, requests), events, every) = (channel(), self.events.clone(), run.policy.checkpoint.every.0);
        let saver = thread::Builder::new().spawn(move || probes::save(checkpointer, every, &requests, &events));
        self.checkpoints = saver.is_ok().then_some(sender);
    }

    /// Saves the old worktree a last time, and goes on with the one that the run now names.
    pub fn move_checkpoints(&mut self, run: &Run) {
        self.checkpoint(Occasion::Routine);
        self.scope
            .as_ref()
            .zip(run.opening.repository.as_ref())
            .map(|(scope, now)| scope.send(scope::Request::MoveTo(now.worktree.0.clone())));
        match (&self.checkpoints, run.opening.repository.clone()) {
            (Some(requests), Some(repository)) => drop(requests.send(Saving::MoveTo(repository))),
            _ => self.start_checkpoints(run, None),
        }
    }

    /// Asks for a checkpoint, and returns whether one is coming.
    pub fn checkpoint(&mut self, occasion: Occasion) -> bool {
        if self.pending.iter().filter(|pending| **pending == Work::Checkpoint).count() < MOST_CHECKPOINTS_OWED
            && self.checkpoints.as_ref().is_some_and(|requests| requests.send(Saving::Now(occasion)).is_ok())
        {
            self.expect(Work::Checkpoint);
        }
        self.is_busy_with(Work::Checkpoint)
    }

    pub fn start_watching(&mut self, watch: Watch, examiner: Examiner) {
        let Some(requests) = self.for_watcher.take() else { return };
        self.spawn(Work::Watcher, move |events| probes::watch(watch, examiner, &requests, events));
    }

    pub fn ask_watcher(&self, request: Request) {
        let _ = self.watching.send(request);
    }

    pub fn start_scope(&mut self, run: &Run, changes: Changes) {
        let ((sender, requests), events, policy) = (channel(), self.events.clone(), run.policy.clone());
        let watcher = thread::Builder::new().spawn(move || scope::watch(changes, &policy, &requests, &events));
        self.scope = watcher.is_ok().then_some(sender);
    }

    pub fn conclude_scope(&mut self) {
        if self.scope.as_ref().is_some_and(|scope| scope.send(scope::Request::Conclude).is_ok()) {
            self.expect(Work::Scope);
        }
    }

    pub fn start_checks(&mut self, run: &Run) {
        let starting =
            Arc::new(run.policy.health.iter().filter(|check| check.kind == CheckKind::Startup).count().into());
        for (index, check) in run.policy.health.iter().cloned().enumerate() {
            let checker = Checker {
                index,
                check,
                variables: spawn::environment(run, run.recorder.report.attempts),
                starting: Arc::clone(&starting),
            };
            let (checking, wake) = channel();
            self.checking.push(checking);
            self.spawn(Work::Check, move |events| checker.keep_checking(&wake, events));
        }
    }

    pub fn restart_checks(&self) {
        for checking in &self.checking {
            let _ = checking.send(());
        }
    }

    pub fn stop_checks(&mut self) {
        self.checking.clear();
    }

    /// Starts the relays, the log and the run's socket, and returns what the watcher can see through them.
    pub fn start_serving(
        &mut self,
        run: &mut Run,
        streams: Vec<Stream>,
        pty: Option<Pty>,
    ) -> io::Result<(Vec<Source>, Option<OwnTerminal>)> {
        let size = run.policy.run.log_size.0;
        if let Some(folder) = run.folder().filter(|_| size > 0 && !streams.is_empty()) {
            let log = self.log.insert(OutputLog::default()).clone();
            self.spawn(Work::Log, move |_| log.write_until_closed(&folder, size));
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
        let mut sources = Vec::new();
        for stream in streams {
            let (run_ended, log, terminal) = (run_ended.try_clone()?, self.log.clone(), terminal.clone());
            let sample = Sample::default();
            sources.push(Source::Relayed(sample.clone()));
            self.spawn(Work::Relay, move |events| {
                relay(stream, &run_ended, &OutputReaders { log, terminal, sample }, events);
            });
        }
        if let Some(listener) = run.connections.listener.take() {
            let events = self.events.clone();
            thread::Builder::new().spawn(move || control_socket::serve(&listener, &events, terminal.as_ref()))?;
        }
        Ok((sources, screen))
    }

    pub fn stop_relaying(&mut self) {
        if let Some((relaying, slave)) = self.relaying.take() {
            // In this order, or a relay would take our own hold on the terminal for a spared process's.
            drop(slave);
            drop(relaying);
        }
    }

    pub fn stop_logging(&self) {
        self.log.as_ref().inspect(|log| log.close());
    }
}

/// Who sees the output on its way.
struct OutputReaders {
    log: Option<OutputLog>,
    terminal: Option<Arc<Terminal>>,
    sample: Sample,
}

fn relay(mut stream: Stream, run_ended: &io::PipeReader, readers: &OutputReaders, events: &Events) {
    let listener = |output: &[u8]| {
        readers.log.as_ref().inspect(|log| log.push(output));
        readers.terminal.as_ref().inspect(|terminal| terminal.show(output));
        readers.sample.push(output);
    };
    if stream.relay(run_ended, listener).is_err() && readers.terminal.is_some() {
        events.send(Event::ConsoleLost);
        stream.destination = None;
        let _ = stream.relay(run_ended, listener);
    }
}
