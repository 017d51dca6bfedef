//! Runs the `[[verify]]` commands that check the starting state, while the run still takes signals and commands.

use crate::keeper::workers::helper_run::HelperRun;
use crate::keeper::{Run, spawn_thread};
use loopwarden_model::Verification;
use std::thread::JoinHandle;

/// Its thread is joined before the keeper is forked.
pub struct StartCheck {
    helper: HelperRun,
    thread: Option<JoinHandle<Vec<Verification>>>,
}

impl StartCheck {
    pub fn begin(run: &Run) -> Self {
        let helper = HelperRun::new(run);
        let checks: Vec<_> = run.policy.verify.iter().filter(|check| check.at_start).cloned().collect();
        let worker = helper.clone();
        // Each is run by itself, since one that fails says nothing of the next.
        let thread =
            spawn_thread("start check", move || checks.chunks(1).flat_map(|check| worker.verify(check)).collect());
        Self { helper, thread: thread.ok() }
    }

    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Ends a check that is still running, and waits until it has been swept.
    pub fn finish(self) -> Vec<Verification> {
        if self.is_running() {
            self.helper.cancel(false);
        }
        self.thread.and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}
