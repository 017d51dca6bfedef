//! The threads that read and save beside the conductor. Each may be slow or fail without holding up the run.

use super::conductor::{Event, Events, Task};
use crate::checkpoint::{Checkpointer, Occasion};
use loopwarden_model::{Observation, Outcome, Repository, Verdict};
use loopwarden_probes::forensics::{Examiner, Refusal};
use loopwarden_probes::watch::Watch;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A wait that overruns by this much was the host's sleep or a freeze, and not the agent's silence.
const OVERSLEPT: Duration = Duration::from_secs(2);

pub enum Request {
    Look,
    Examine(Refusal),
    /// The run is over.
    Conclude(Verdict),
}

/// Looks at the run until it is concluded, and thoroughly whenever asked.
pub fn watch(watch: Watch, examiner: Examiner, requests: &Receiver<Request>, events: &Events) {
    let report = |observations: Vec<Observation>| {
        for observation in observations {
            events.send(Event::Observed(observation));
        }
    };
    if catch_unwind(AssertUnwindSafe(|| keep_watch(watch, examiner, requests, report))).is_err() {
        let reason = "the probes failed, so nothing later was seen or judged".to_owned();
        report(vec![Observation::ReadingMissed { agent: None, reason }]);
    }
}

fn keep_watch(
    mut watch: Watch,
    mut examiner: Examiner,
    requests: &Receiver<Request>,
    report: impl Fn(Vec<Observation>),
) {
    report(examiner.begin());
    let mut last_look = Instant::now();
    let verdict = loop {
        let pause = watch.pause();
        let request = match requests.recv_timeout(pause.saturating_sub(last_look.elapsed())) {
            Ok(Request::Examine(refusal)) => {
                report(examiner.examine(&refusal));
                continue;
            }
            Err(RecvTimeoutError::Disconnected) => return,
            request => request.ok(),
        };
        let is_thorough = matches!(request, Some(Request::Look));
        let mut observations = if matches!(request, Some(Request::Conclude(_))) {
            watch.read_agents_finally()
        } else {
            watch.look(is_thorough)
        };
        let duration = std::mem::replace(&mut last_look, Instant::now()).elapsed().saturating_sub(pause);
        observations.splice(..0, (duration > OVERSLEPT).then_some(Observation::TimeLost { duration }));
        for observations in
            [observations].into_iter().chain(std::iter::from_fn(|| watch.is_behind().then(|| watch.read_agents())))
        {
            let findings = examiner.follow(&observations);
            report([observations, findings].concat());
        }
        match request {
            Some(Request::Conclude(verdict)) => break verdict,
            Some(_) => report(vec![Observation::LookTaken]),
            None => {}
        }
    };
    report(watch.finish());
    let (output, lines) = if verdict.outcome == Outcome::Done { Default::default() } else { watch.last_words() };
    report(examiner.conclude(&verdict, &if output.is_empty() { lines.join("\n") } else { output }));
    report((!lines.is_empty()).then_some(Observation::ScreenRecorded { lines }).into_iter().collect());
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
        for observation in news {
            events.send(Event::Observed(observation));
        }
        if request.is_some() {
            events.send(Event::Finished(Task::Checkpoint));
        }
    }
}
