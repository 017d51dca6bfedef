//! The thread that runs the probes, examines failures and types at the agent's prompt.
//!
//! `Watch` and `FailureAnalyzer` catch their own panics, so one broken probe does not end this thread.

use crate::ipc::control::Reply;
use crate::keeper::events::{Event, Events, Work};
use loopwarden_model::{AgentId, AttemptReview, Observation, Outcome, ProcessId, Verdict};
use loopwarden_probes::agents::SendError;
use loopwarden_probes::forensics::{FailedSyscall, FailureAnalyzer};
use loopwarden_probes::watch::Watch;
use loopwarden_probes::wire::Exchange;
use loopwarden_probes::{excerpts, steps};
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A wait that overruns by this much means that the host slept or was frozen, and is not the agent's silence.
const OVERSLEPT: Duration = Duration::from_secs(2);

pub enum Request {
    Look,
    Examine(FailedSyscall),
    Metered(Box<Exchange>),
    Send(PendingInput),
    /// The attempt is over. `needs_files`: what follows depends on whether it changed any file.
    Review {
        verdict: Verdict,
        needs_files: bool,
    },
    /// Another attempt has started.
    Follow(ProcessId, jiff::Timestamp),
    Finish,
}

/// A message that waits for an agent's prompt.
pub struct PendingInput {
    pub agent: Option<AgentId>,
    pub text: String,
    pub until: Instant,
    pub done: Box<dyn FnOnce(Reply) + Send>,
}

pub fn run(watch: Watch, analyzer: FailureAnalyzer, requests: &Receiver<Request>, events: &Events) {
    let mut probes = Probes { watch, analyzer, events, inputs: VecDeque::new(), last_look: Instant::now() };
    events.report(probes.analyzer.begin());
    loop {
        let pause = probes.watch.next_look_in();
        match requests.recv_timeout(pause.saturating_sub(probes.last_look.elapsed())) {
            Ok(Request::Examine(refusal)) => events.report(probes.analyzer.examine(&refusal)),
            Ok(Request::Metered(exchange)) => probes.read(|watch| watch.take_exchange(*exchange)),
            Ok(Request::Send(input)) => probes.inputs.push_back(input),
            Ok(Request::Follow(command, started)) => probes.watch.follow(command, started),
            Ok(Request::Look) => {
                probes.look(pause, |watch| watch.look(true));
                events.report([Observation::LookTaken]);
                events.send(Event::Finished(Work::Look));
            }
            Ok(Request::Review { verdict, needs_files }) => {
                probes.look(pause, Watch::read_agents_finally);
                events.send(Event::Reviewed(probes.review(&verdict, needs_files)));
                continue;
            }
            Ok(Request::Finish) => return probes.watch.finish(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        // This runs between requests too, since a busy gateway sends them without a break.
        if probes.last_look.elapsed() >= pause {
            probes.look(pause, |watch| watch.look(false));
            probes.type_next_input();
        }
    }
}

struct Probes<'a> {
    watch: Watch,
    analyzer: FailureAnalyzer,
    events: &'a Events,
    inputs: VecDeque<PendingInput>,
    last_look: Instant,
}

impl Probes<'_> {
    fn read(&mut self, read: impl FnOnce(&mut Watch) -> Vec<Observation>) {
        let observations = read(&mut self.watch);
        self.report(observations);
    }

    fn report(&mut self, observations: Vec<Observation>) {
        let findings = self.analyzer.follow(&observations);
        self.events.report(observations.into_iter().chain(findings));
    }

    fn look(&mut self, pause: Duration, read: impl FnOnce(&mut Watch) -> Vec<Observation>) {
        let observations = read(&mut self.watch);
        let duration = std::mem::replace(&mut self.last_look, Instant::now()).elapsed().saturating_sub(pause);
        self.events.report((duration > OVERSLEPT).then_some(Observation::TimeLost { duration }));
        self.report(observations);
        while self.watch.is_behind() {
            self.read(Watch::read_agents);
        }
    }

    /// Called just after a look, so that what is known of the agent is fresh.
    fn type_next_input(&mut self) {
        let Some(input) = self.inputs.pop_front() else { return };
        let sent = match self.watch.send(input.agent.as_ref(), &input.text) {
            Err(SendError::Transient(_)) if Instant::now() < input.until => return self.inputs.push_front(input),
            Err(SendError::Transient(why)) => Err(why.to_owned()),
            Err(SendError::Other(why)) => Err(why),
            Ok(()) => Ok(()),
        };
        (input.done)(sent);
    }

    fn review(&mut self, verdict: &Verdict, needs_files: bool) -> AttemptReview {
        for input in self.inputs.drain(..) {
            (input.done)(Err("the agent has ended".to_owned()));
        }
        self.events.report(self.watch.look_at_files_finally(needs_files));
        let (output, lines) =
            if verdict.outcome == Outcome::Done { Default::default() } else { self.watch.last_output() };
        let output = if output.is_empty() { lines.join("\n") } else { output };
        self.events.report(self.analyzer.conclude(verdict, &output));
        self.events.report((!lines.is_empty()).then_some(Observation::ScreenRecorded { lines }));
        let last_output = excerpts::shortened(output.as_bytes());
        AttemptReview { is_resumable: false, digest: steps::digest(last_output.redacted()), last_output }
    }
}
