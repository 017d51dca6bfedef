//! The threads that read and save beside the conductor. Each may be slow or fail without holding up the run.

use crate::checkpoint::{Checkpointer, Occasion};
use crate::ipc::control::Reply;
use crate::keeper::event_loop::{Event, Events, Work};
use loopwarden_model::{AgentId, AttemptReview, Observation, Outcome, ProcessId, Repository, Verdict};
use loopwarden_probes::agents::SendError;
use loopwarden_probes::forensics::{Examiner, Refusal};
use loopwarden_probes::steps;
use loopwarden_probes::watch::Watch;
use loopwarden_probes::wire::Exchange;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A wait that overruns by this much was the host's sleep or a freeze, and not the agent's silence.
const OVERSLEPT: Duration = Duration::from_secs(2);

pub enum Request {
    Look,
    Examine(Refusal),
    Metered(Box<Exchange>),
    Send(PendingInput),
    /// The attempt is over, with this verdict so far. The flag: what follows depends on whether it changed any file.
    Review(Verdict, bool),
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

/// Looks at the run until it is finished, and thoroughly whenever asked.
pub fn watch(watch: Watch, examiner: Examiner, requests: &Receiver<Request>, events: &Events) {
    let watcher = Watcher { watch, examiner, events, inputs: VecDeque::new(), last_look: Instant::now() };
    if catch_unwind(AssertUnwindSafe(|| watcher.keep(requests))).is_err() {
        let reason = "the probes failed, so nothing later was seen or judged".to_owned();
        events.report([Observation::ReadingMissed { agent: None, reason }]);
    }
}

struct Watcher<'a> {
    watch: Watch,
    examiner: Examiner,
    events: &'a Events,
    inputs: VecDeque<PendingInput>,
    last_look: Instant,
}

impl Watcher<'_> {
    fn keep(mut self, requests: &Receiver<Request>) {
        self.events.report(self.examiner.begin());
        loop {
            let pause = self.watch.pause();
            match requests.recv_timeout(pause.saturating_sub(self.last_look.elapsed())) {
                Ok(Request::Examine(refusal)) => self.events.report(self.examiner.examine(&refusal)),
                Ok(Request::Metered(exchange)) => {
                    let observations = self.watch.take_exchange(*exchange);
                    self.report(observations);
                }
                Ok(Request::Send(input)) => self.inputs.push_back(input),
                Ok(Request::Follow(command, started)) => self.watch.follow(command, started),
                Ok(Request::Look) => {
                    self.look(pause, |watch| watch.look(true));
                    self.events.report([Observation::LookTaken]);
                    self.events.send(Event::Finished(Work::Look));
                }
                Ok(Request::Review(verdict, needs_files)) => {
                    self.look(pause, Watch::read_agents_finally);
                    self.review(&verdict, needs_files);
                    continue;
                }
                Ok(Request::Finish) => return self.watch.finish(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            // Also between requests, of which a busy gateway brings an endless line.
            if self.last_look.elapsed() >= pause {
                self.look(pause, |watch| watch.look(false));
                self.deliver();
            }
        }
    }

    fn report(&mut self, observations: Vec<Observation>) {
        let findings = self.examiner.follow(&observations);
        self.events.report(observations.into_iter().chain(findings));
    }

    fn look(&mut self, pause: Duration, read: impl FnOnce(&mut Watch) -> Vec<Observation>) {
        let observations = read(&mut self.watch);
        let duration = std::mem::replace(&mut self.last_look, Instant::now()).elapsed().saturating_sub(pause);
        self.events.report((duration > OVERSLEPT).then_some(Observation::TimeLost { duration }));
        self.report(observations);
        while self.watch.is_behind() {
            let observations = self.watch.read_agents();
            self.report(observations);
        }
    }

    /// Only just after a look, so that what is known of the agent is fresh.
    fn deliver(&mut self) {
        let Some(input) = self.inputs.pop_front() else { return };
        let sent = match self.watch.send(input.agent.as_ref(), &input.text) {
            Err(SendError::Passing(_)) if Instant::now() < input.until => return self.inputs.push_front(input),
            Err(SendError::Passing(why)) => Err(why.to_owned()),
            Err(SendError::Other(why)) => Err(why),
            Ok(()) => Ok(()),
        };
        (input.done)(sent);
    }

    fn review(&mut self, verdict: &Verdict, needs_files: bool) {
        self.inputs.drain(..).for_each(|input| (input.done)(Err("the agent has ended".to_owned())));
        self.events.report(self.watch.look_at_files_finally(needs_files));
        let (output, lines) =
            if verdict.outcome == Outcome::Done { Default::default() } else { self.watch.last_words() };
        let output = if output.is_empty() { lines.join("\n") } else { output };
        self.events.report(self.examiner.conclude(verdict, &output));
        self.events.report((!lines.is_empty()).then_some(Observation::ScreenRecorded { lines }));
        let last_words = loopwarden_probes::excerpts::shortened(output.as_bytes());
        self.events.send(Event::Reviewed(AttemptReview {
            is_resumable: false,
            digest: steps::digest(&last_words),
            last_words,
        }));
    }
}

pub enum Saving {
    Now(Occasion),
    MoveTo(Repository),
}

/// Saves when asked, and unasked after each `every`.
pub fn save(mut checkpointer: Checkpointer, every: Option<Duration>, requests: &Receiver<Saving>, events: &Events) {
    loop {
        let request = match requests.recv_timeout(every.unwrap_or(Duration::MAX)) {
            Ok(Saving::Now(occasion)) => Some(occasion),
            Ok(Saving::MoveTo(repository)) => {
                checkpointer.move_to(repository);
                continue;
            }
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        let news = catch_unwind(AssertUnwindSafe(|| checkpointer.save(request.unwrap_or(Occasion::Routine))));
        let news =
            news.unwrap_or_else(|_| vec![Observation::CheckpointFailed { reason: "an internal error".to_owned() }]);
        events.report(news);
        if request.is_some() {
            events.send(Event::Finished(Work::Checkpoint));
        }
    }
}
