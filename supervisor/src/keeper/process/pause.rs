//! Freezes a run's processes and thaws them, leaving out what a sweep would spare.

use super::sparing::{Classifier, Disposition, Sparing};
use crate::os::signals;
use loopwarden_model::ProcessId;
use loopwarden_probes::processes::Tree;
use nix::sys::signal::Signal;

const MOST_ROUNDS: usize = 100;

/// The processes that we stopped, parents first, so that no shell sees its child stop.
#[derive(Default)]
pub struct Pause(Vec<ProcessId>);

impl Pause {
    pub fn begin(sparing: Sparing) -> Self {
        let (mut classifier, mut stopped) = (Classifier::new(sparing), Vec::new());
        // A process may fork just before it stops, so look again until nothing is new.
        for _ in 0..MOST_ROUNDS {
            let (tree, before) = (Tree::supervised(), stopped.len());
            for entry in &tree.entries {
                let is_new = classifier.disposition(entry, &tree) == Disposition::Ours
                    && !entry.is_stopped
                    && !stopped.contains(&entry.id);
                if is_new && signals::send(entry.id, Signal::SIGSTOP).is_ok() {
                    stopped.push(entry.id);
                }
            }
            if stopped.len() == before && !tree.in_flux {
                break;
            }
        }
        Self(stopped)
    }

    pub fn end(self) {
        for process in self.0.into_iter().rev() {
            let _ = signals::send(process, Signal::SIGCONT);
        }
    }
}
