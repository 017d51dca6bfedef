//! The thread that runs the probes, examines failures, types at the agent's prompt and passes answers to its dialogs.
//!
//! `Watch` and `FailureAnalyzer` catch their own panics, so one broken probe does not end this thread.

use crate::ipc::control::Reply;
use crate::keeper::events::{Event, Events, Work};
use loopwarden_model::{AgentId, Answer, AttemptReview, Observation, Outcome, ProcessId, RequestId, Verdict};
use loopwarden_probes::agents::{HookNews, SendError};
use loopwarden_probes::forensics::{FailedSyscall, FailureAnalyzer};
use loopwarden_probes::watch::Watch;
use loopwarden_probes::wire::Exchange;
use loopwarden_probes::{excerpts, steps};
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A wait that overruns by this much means that the host slept or was frozen, and is not the agent's silence.
const OVERSLEPT: Duration = Duration::from_secs(2);
const DIALOG_CLOSES_WITHIN: Duration = Duration::from_secs(15);
const DIALOG_LOOK_EVERY: Duration = Duration::from_millis(100);
/// How long the words of a denial wait for the prompt.
const PROMPT_WITHIN: Duration = Duration::from_secs(20);

pub enum Request {
    Look,
    /// Stops the routine looks until `Follow`, so that the next attempt's first steps are not taken for the last one's.
    AwaitAttempt,
    Examine(FailedSyscall),
    Metered(Box<Exchange>),
    Send(PendingInput),
    Answer(Box<PendingAnswer>),
    Screen(Box<dyn FnOnce(Option<String>) + Send>),
    /// With the hook's ancestors.
    Hook(Box<HookNews>, Vec<i32>),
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
    /// A dialog that was just answered may stay on the screen for a moment.
    pub follows_answer: bool,
    pub done: Box<dyn FnOnce(Reply) + Send>,
}

/// A person's answer to a dialog.
pub struct PendingAnswer {
    pub request: RequestId,
    pub answer: Answer,
    /// What to record once the dialog has taken it.
    pub answered: Observation,
    pub done: Box<dyn FnOnce(Reply) + Send>,
}

pub fn run(watch: Watch, analyzer: FailureAnalyzer, requests: &Receiver<Request>, events: &Events) {
    let mut probes = Probes {
        watch,
        analyzer,
        events,
        requests,
        postponed: VecDeque::new(),
        inputs: VecDeque::new(),
        last_look: Instant::now(),
    };
    let mut is_between_attempts = false;
    events.report(probes.analyzer.begin());
    loop {
        let pause = probes.watch.next_look_in();
        let next = || requests.recv_timeout(pause.saturating_sub(probes.last_look.elapsed()));
        match probes.postponed.pop_front().map_or_else(next, Ok) {
            Ok(Request::Examine(refusal)) => events.report(probes.analyzer.examine(&refusal)),
            Ok(Request::Metered(exchange)) => probes.read(|watch| watch.take_exchange(*exchange)),
            Ok(Request::Send(input)) => probes.inputs.push_back(input),
            Ok(Request::Answer(pending)) => probes.answer(*pending),
            Ok(Request::Screen(done)) => done(probes.watch.screen_text()),
            Ok(Request::Hook(news, callers)) => probes.read(|watch| watch.take_hook_news(*news, &callers)),
            Ok(Request::AwaitAttempt) => is_between_attempts = true,
            Ok(Request::Follow(command, started)) => {
                is_between_attempts = false;
                probes.watch.follow(command, started);
            }
            Ok(Request::Look) => {
                probes.look(pause, |watch| watch.look(true));
                events.report([Observation::LookTaken]);
                events.send(Event::Finished(Work::Look));
            }
            Ok(Request::Review { verdict, needs_files }) => {
                probes.look(pause, Watch::read_agents_finally);
                events.send(Event::Reviewed(probes.review(&verdict, needs_files), probes.watch.task()));
                continue;
            }
            Ok(Request::Finish) => return probes.watch.finish(),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        // This runs between requests too, since a busy gateway sends them without a break.
        if probes.last_look.elapsed() >= pause {
            probes.look(pause, |watch| if is_between_attempts { Vec::new() } else { watch.look(false) });
            probes.type_next_input();
        }
    }
}

struct Probes<'a> {
    watch: Watch,
    analyzer: FailureAnalyzer,
    events: &'a Events,
    requests: &'a Receiver<Request>,
    /// The requests that came while an answer waited for its dialog to close.
    postponed: VecDeque<Request>,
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
        let has_time = Instant::now() < input.until;
        let sent = match self.watch.send(input.agent.as_ref(), &input.text) {
            Err(SendError::Transient(_)) if has_time => return self.inputs.push_front(input),
            Err(SendError::DialogOpen) if has_time && input.follows_answer => return self.inputs.push_front(input),
            Err(SendError::DialogOpen) => {
                Err("a dialog is open; answer it first, with `approve`, `reject` or `reply`".to_owned())
            }
            Err(SendError::Transient(why)) => Err(why.to_owned()),
            Err(SendError::Other(why)) => Err(why),
            Ok(()) => Ok(()),
        };
        (input.done)(sent);
    }

    fn answer(&mut self, PendingAnswer { request, answer, answered, done }: PendingAnswer) {
        self.look(DIALOG_LOOK_EVERY + self.watch.next_look_in(), Watch::read_dialogs);
        let Some(agent) = self.watch.asker(request) else {
            return done(Err("that request no longer waits for an answer".to_owned()));
        };
        let words = match self.watch.answer(&agent, &answer) {
            Ok(words) => words,
            Err(why) => return done(Err(why)),
        };
        let until = Instant::now() + DIALOG_CLOSES_WITHIN;
        while self.watch.asker(request).is_some() {
            if Instant::now() > until {
                return done(Err("the answer was given, but the dialog is still open".to_owned()));
            }
            std::thread::sleep(DIALOG_LOOK_EVERY);
            self.take_hook_news();
            self.look(DIALOG_LOOK_EVERY, Watch::read_dialogs);
        }
        self.events.report([answered]);
        let Some(text) = words.map(str::to_owned) else { return done(Ok(())) };
        let explain = |why| format!("the request was denied, but the agent has not got your words: {why}");
        let done = Box::new(move |sent: Reply| done(sent.map_err(explain)));
        self.inputs.push_front(PendingInput {
            agent: Some(agent),
            text,
            until: Instant::now() + PROMPT_WITHIN,
            follows_answer: true,
            done,
        });
    }

    /// A hook may be all that tells of a dialog's end.
    fn take_hook_news(&mut self) {
        for request in self.requests.try_iter() {
            match request {
                Request::Hook(news, callers) => self.read(|watch| watch.take_hook_news(*news, &callers)),
                other => self.postponed.push_back(other),
            }
        }
    }

    fn review(&mut self, verdict: &Verdict, needs_files: bool) -> AttemptReview {
        for input in self.inputs.drain(..) {
            (input.done)(Err("the agent has ended".to_owned()));
        }
        self.events.report(self.watch.look_at_files_finally(needs_files));
        let (output, lines) = if verdict.outcome == Outcome::Done {
            self.events.report(self.watch.unfinished_turn());
            self.watch.forget_last_output();
            Default::default()
        } else {
            self.watch.last_output()
        };
        let text = if output.all.is_empty() { lines.join("\n") } else { output.all.clone() };
        if verdict.outcome == Outcome::Failed {
            self.read(|watch| watch.read_ending(&verdict.exit, &text));
        }
        let stated_reason = self.analyzer.stated_reason(verdict, &output, &lines);
        self.events.report(self.analyzer.conclude(verdict, &text, stated_reason.as_deref()));
        self.events.report((!lines.is_empty()).then_some(Observation::ScreenRecorded { lines }));
        let last_output = excerpts::shortened(text.as_bytes());
        AttemptReview {
            digest: steps::digest(last_output.redacted()),
            last_output,
            stated_reason,
            ..AttemptReview::default()
        }
    }
}
