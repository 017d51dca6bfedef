//! The thread that saves checkpoints, when asked and on a timer.

use crate::checkpoint::{Checkpointer, SaveTrigger};
use crate::keeper::Run;
use crate::keeper::events::{Event, Events, Work};
use loopwarden_model::{Observation, Repository};
use loopwarden_probes::worktree::Status;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

pub enum Request {
    Save(SaveTrigger),
    MoveTo(Repository),
    /// The run is closing, and a timed checkpoint that its exit cut short would leave its temporary folder behind.
    Stop,
}

/// Saves the work that is there before the agent starts, and keeps the checkpointer for the thread.
pub fn save_at_start(run: &mut Run, status: &anyhow::Result<Status>) {
    let Some(mut checkpointer) = Checkpointer::new(&run.opening, &run.policy.checkpoint, None) else { return };
    for observation in checkpointer.save_at_start(status) {
        run.recorder.observe(observation);
    }
    run.connections.checkpointer = Some(checkpointer);
}

pub fn run(mut checkpointer: Checkpointer, every: Option<Duration>, requests: &Receiver<Request>, events: &Events) {
    if checkpointer.is_overdue {
        events.report(save(&mut checkpointer, SaveTrigger::Routine));
    }
    loop {
        match requests.recv_timeout(every.unwrap_or(Duration::MAX)) {
            Ok(Request::Save(trigger)) => {
                events.report(save(&mut checkpointer, trigger));
                events.send(Event::Finished(Work::Checkpoint));
            }
            Ok(Request::MoveTo(repository)) => checkpointer.move_to(repository),
            Ok(Request::Stop) => return events.send(Event::Finished(Work::Checkpoint)),
            Err(RecvTimeoutError::Timeout) => events.report(save(&mut checkpointer, SaveTrigger::Timer)),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn save(checkpointer: &mut Checkpointer, trigger: SaveTrigger) -> Vec<Observation> {
    let saved = catch_unwind(AssertUnwindSafe(|| checkpointer.save(trigger)));
    saved.unwrap_or_else(|_| vec![Observation::CheckpointFailed { reason: "an internal error".to_owned() }])
}
