//! The queue on which every other thread reports to the event loop.

use super::io::hooks::Hook;
use super::workers::helper_run::HelperRun;
use crate::ipc::control::Request;
use crate::lock;
use crate::os::signals::ReceivedSignal;
use loopwarden_model::{AttemptReview, Directive, Observation, Process, ProcessId, RequestId};
use loopwarden_probes::forensics::FailedSyscall;
use rustix::process::WaitStatus;
use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

/// Worker threads wait while the queue is this long.
const MOST_WAITING: usize = 256;

pub enum Event {
    Observed(Observation),
    Signal(ReceivedSignal),
    AgentChanged(WaitStatus),
    /// The reaper has started a later attempt, at this time.
    Spawned(std::io::Result<(ProcessId, jiff::Timestamp)>),
    SystemCallRefused(FailedSyscall),
    GuardDied,
    Directed(Directive),
    /// With the first prompt that the wrapped command got in this run.
    Reviewed(AttemptReview, Option<String>),
    /// A verification's or a mediator's result, which counts only if the helper run has not been cancelled.
    HelperEnded(HelperRun, Observation),
    Command {
        request: Request,
        by: Option<Process>,
        client: UnixStream,
    },
    HookCalled(Box<Hook>),
    /// The hook of a call that may have been held has exited.
    HookEnded(RequestId),
    /// Under `--pty`, nobody reads the output any more.
    ConsoleLost,
    Finished(Work),
}

/// Work on another thread or process that the event loop may wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Changes,
    Checkpoint,
    HealthCheck,
    Probes,
    Look,
    Relay,
    Log,
    /// The guard is passing on the signals that it has received so far.
    GuardCatchUp,
    Scope,
    Review,
    HelperRun,
    Spawn,
}

#[derive(Default)]
struct Queue {
    events: Mutex<VecDeque<Event>>,
    has_events: Condvar,
    has_room: Condvar,
}

#[derive(Clone, Default)]
pub struct Events(Arc<Queue>);

impl Events {
    /// Waits while the queue is full.
    pub fn send(&self, event: Event) {
        drop(self.0.has_room.wait_while(lock(&self.0.events), |events| events.len() >= MOST_WAITING));
        self.send_now(event);
    }

    pub fn report(&self, observations: impl IntoIterator<Item = Observation>) {
        for observation in observations {
            self.send(Event::Observed(observation));
        }
    }

    /// Never waits, so the reaper and the event loop itself may call it.
    ///
    /// A full queue stays bounded: it drops refused system calls and repeats of a signal, as the kernel does, and
    /// keeps only the newest stop or continuation of the agent.
    pub fn send_now(&self, event: Event) {
        let mut events = lock(&self.0.events);
        if events.len() >= MOST_WAITING {
            let is_repeat = |waiting: &Event| matches!((waiting, &event), (Event::Signal(old), Event::Signal(new)) if old.number == new.number);
            if matches!(event, Event::SystemCallRefused(_)) || events.iter().any(is_repeat) {
                return;
            }
            if matches!(event, Event::AgentChanged(_)) {
                events.retain(
                    |old| !matches!(old, Event::AgentChanged(status) if status.stopped() || status.continued()),
                );
            }
        }
        events.push_back(event);
        self.0.has_events.notify_one();
    }

    pub fn receive(&self, timeout: Duration) -> Option<Event> {
        let waited = self.0.has_events.wait_timeout_while(lock(&self.0.events), timeout, |events| events.is_empty());
        self.0.has_room.notify_one();
        waited.ok()?.0.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_takes_each_kind_of_signal_without_waiting_or_growing() {
        let events = Events::default();
        events.report(vec![Observation::LookTaken; MOST_WAITING]);
        for number in [10, 10, 15].into_iter().cycle().take(9000) {
            events.send_now(Event::Signal(ReceivedSignal { number, sender: None, from_kernel: false }));
        }
        let late = std::iter::from_fn(|| events.receive(Duration::ZERO)).skip(MOST_WAITING);
        let numbers: Vec<_> =
            late.map(|event| if let Event::Signal(signal) = event { signal.number } else { 0 }).collect();
        assert_eq!(numbers, [10, 15]);
    }
}
