//! The threads that read and save beside the conductor. Each may be slow or fail without holding up the run.

use super::conductor::{Event, Events, Task};
use crate::checkpoint::{Checkpointer, Occasion};
use loopwarden_model::Observation;
use loopwarden_probes::watch::Watch;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// A wait that overruns by this much was the host's sleep or a freeze, and not the agent's silence.
const OVERSLEPT: Duration = Duration::from_secs(2);

/// Looks at the run until `requests` closes, and thoroughly whenever asked.
pub fn watch(watch: Watch, requests: &Receiver<()>, events: &Events) {
    let report = |observations: Vec<Observation>| {
        for observation in observations {
            events.send(Event::Observed(observation));
        }
    };
    if catch_unwind(AssertUnwindSafe(|| keep_watch(watch, requests, report))).is_err() {
        let reason = "the probes failed, so nothing later was seen or judged".to_owned();
        report(vec![Observation::ReadingMissed { agent: None, reason }]);
    }
}

fn keep_watch(mut watch: Watch, requests: &Receiver<()>, report: impl Fn(Vec<Observation>)) {
    let mut last_look = Instant::now();
    loop {
        let pause = watch.pause();
        let request = requests.recv_timeout(pause);
        if request == Err(RecvTimeoutError::Disconnected) {
            break;
        }
        let mut observations = watch.look(request.is_ok());
        let duration = std::mem::replace(&mut last_look, Instant::now()).elapsed().saturating_sub(pause);
        observations.splice(..0, (duration > OVERSLEPT).then_some(Observation::TimeLost { duration }));
        report(observations);
        while watch.is_behind() {
            report(watch.read_agents());
        }
        report(request.map(|()| Observation::LookTaken).into_iter().collect());
    }
    report(watch.read_agents());
    while watch.is_behind() {
        report(watch.read_agents());
    }
    report(watch.finish());
}

/// Saves when asked, and unasked after each `every`.
pub fn save(mut checkpointer: Checkpointer, every: Option<Duration>, requests: &Receiver<Occasion>, events: &Events) {
    loop {
        let request = requests.recv_timeout(every.unwrap_or(Duration::MAX));
        if request == Err(RecvTimeoutError::Disconnected) {
            return;
        }
        let news = catch_unwind(AssertUnwindSafe(|| checkpointer.save(request.unwrap_or(Occasion::Routine))));
        let news =
            news.unwrap_or_else(|_| vec![Observation::CheckpointFailed { reason: "an internal error".to_owned() }]);
        for observation in news {
            events.send(Event::Observed(observation));
        }
        if request.is_ok() {
            events.send(Event::Finished(Task::Checkpoint));
        }
    }
}
