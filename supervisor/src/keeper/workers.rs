//! The threads that read and save beside the conductor. Each may be slow or fail without holding up the run.

use super::conductor::{Event, Events, Task};
use crate::checkpoint::{Checkpointer, Occasion};
use loopwarden_model::Observation;
use loopwarden_probes::agents::Agents;
use loopwarden_probes::processes::Tree;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

const FASTEST_LOOK: Duration = Duration::from_millis(50);
const SLOWEST_LOOK: Duration = Duration::from_secs(1);

/// Reads the agents often while they act and seldom while they rest, and a last time when `run_ended` closes.
pub fn watch(mut agents: Agents, run_ended: &Receiver<()>, events: &Events) {
    let mut last_news = Instant::now();
    loop {
        let pause = (last_news.elapsed() / 10).clamp(FASTEST_LOOK, SLOWEST_LOOK);
        let is_last = run_ended.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
        let mut observations = Vec::new();
        let has_failed =
            catch_unwind(AssertUnwindSafe(|| agents.read(&Tree::supervised(), &mut observations))).is_err();
        if has_failed {
            let reason = "the reader of agents' steps failed, and later steps are unknown".to_owned();
            observations.push(Observation::ReadingMissed { agent: None, reason });
        }
        if !observations.is_empty() {
            last_news = Instant::now();
        }
        for observation in observations {
            events.send(Event::Observed(observation));
        }
        if is_last || has_failed {
            return;
        }
    }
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
