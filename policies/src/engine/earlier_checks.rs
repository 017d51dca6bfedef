//! Compares a verification with the starting state's, and with the run's earlier verifications.

use super::Engine;
use super::phase::{Phase, QueuedFor};
use loopwarden_model::text::{counted, excerpt};
use loopwarden_model::{Action, Cancellable, Mode, Verification};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct EarlierChecks {
    /// The run goes on from another run, whose agent made the starting state.
    follows_a_run: bool,
    failed_at_start: Vec<Verification>,
    /// The most tests that each command has run.
    most_tests: BTreeMap<String, u64>,
}

/// How a failure compares with the starting state.
#[derive(Clone, Copy, PartialEq)]
pub enum AtStart {
    /// Or it was not checked.
    Passed,
    FailedOtherwise,
    FailedAlike,
}

impl EarlierChecks {
    pub fn new(follows_a_run: bool) -> Self {
        Self { follows_a_run, ..Self::default() }
    }

    pub fn at_start(&self, failed: &Verification) -> AtStart {
        let Some(start) = self.failed_at_start.iter().find(|start| start.command == failed.command) else {
            return AtStart::Passed;
        };
        // The output of the same failures changes with every test that is added, and with every line that moves.
        let has_same_tests = start.tests.as_ref().zip(failed.tests.as_ref()).is_some_and(|(before, now)| {
            now.failed > 0 && (before.failed, before.failures_digest) == (now.failed, now.failures_digest)
        });
        if start.digest == failed.digest || has_same_tests { AtStart::FailedAlike } else { AtStart::FailedOtherwise }
    }

    /// Notes how many tests each command ran. Returns a description, if one passed with none or with far fewer than before.
    pub fn count_tests(&mut self, results: &[Verification]) -> Option<String> {
        let mut shortfall = None;
        for (result, ran) in results.iter().filter_map(|result| Some((result, result.tests?.ran))) {
            let most = self.most_tests.entry(result.command.clone()).or_default();
            let command = excerpt(&result.command, 100);
            if result.passed && ran == 0 {
                shortfall.get_or_insert(format!("`{command}` passed, and ran no tests"));
            } else if result.passed && 2 * ran <= *most && ran + 1 < *most {
                shortfall.get_or_insert(format!(
                    "`{command}` passed with {}, and had run {most} before",
                    counted(ran, "test")
                ));
            }
            *most = ran.max(*most);
        }
        shortfall
    }
}

impl Engine {
    /// Starts the first attempt, or before it the checks of the starting state.
    pub(super) fn leave_queue(&mut self) {
        let is_wanted = self.policy.verify.iter().any(|check| check.at_start);
        if is_wanted && self.mode == Mode::Enforce && !self.earlier_checks.follows_a_run {
            self.enter(Phase::Queued(QueuedFor::StartCheck));
            self.begin(Cancellable::Verification, Action::VerifyStart);
        } else {
            self.start_first_attempt();
        }
    }

    pub(super) fn on_start_verified(&mut self, results: &[Verification]) {
        if self.finish(Cancellable::Verification) {
            self.earlier_checks.count_tests(results);
            self.earlier_checks.failed_at_start = results.iter().filter(|result| !result.passed).cloned().collect();
            self.start_first_attempt();
        }
    }

    fn start_first_attempt(&mut self) {
        self.enter(Phase::Starting);
        self.actions.push(Action::StartFirstAttempt);
    }
}
