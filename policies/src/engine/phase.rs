//! The states of a run's lifecycle, and the only function that changes the state.
//!
//! All that follows a claim or a failure is one variant, `FollowUp`. An interface stays alive throughout, and a signal
//! or a stop depends only on whether the agent is alive. A pause is no phase, since it must outlast changes of phase.

use super::Engine;
use loopwarden_model::{Action, Cancellable, SensitiveText, Verdict};
use std::time::Duration;

/// Where a run is. Nothing outside the engine keeps a copy of this.
#[derive(Clone, Debug)]
pub enum Phase {
    Queued(QueuedFor),
    /// The keeper has been told to start an attempt.
    Starting,
    Running,
    /// The attempt is over. The keeper sweeps its processes, saves its work and reads its last output.
    Settling(Settling),
    /// The run deals with the agent's claim of success, or with a failure.
    FollowUp(Attempt, FollowUp),
    Closed(Verdict),
}

#[derive(Clone, Copy, Debug)]
pub enum QueuedFor {
    /// The first reading of the host.
    Launch,
    /// The host has been saturated since this time.
    Host(Duration),
    Fleet,
    /// The checks of the starting state.
    StartCheck,
}

#[derive(Clone, Debug)]
pub struct Settling {
    /// How the attempt ended. A success is only the agent's claim.
    pub verdict: Verdict,
    pub next: AfterSettling,
    pub was_handed_over: bool,
}

#[derive(Clone, Debug)]
pub enum AfterSettling {
    /// Judge the attempt, and go on from there.
    Judge,
    /// Judge the attempt, but start nothing more. This holds the verdict of the signal or stop that ended the run.
    JudgeAndClose(Verdict),
    /// Close with the attempt's verdict as it is.
    Close,
}

/// An agent's interface stays alive through a follow-up. A headless agent has ended before it.
#[derive(Clone, Debug)]
pub enum Attempt {
    Live,
    Ended(Verdict),
}

#[derive(Clone, Debug)]
pub enum FollowUp {
    Verifying,
    /// The agent gets this message once the wait is over and the fleet admits the run.
    Backoff(SensitiveText),
    /// The run waits for a usage limit to reset, for this reason.
    Parked(String),
    /// Like `Parked`, but the agent was still at work, so its processes are frozen.
    Frozen(String),
    Mediating,
    /// The run waits for a person, at most until this time.
    HandedOver(Option<Duration>),
}

/// What the current phase has asked the keeper for, and must take back when it ends.
#[derive(Default)]
pub struct Started {
    pub work: Option<Cancellable>,
    /// The request for `work`, while a pause holds it back.
    pub held: Option<Action>,
    pub has_frozen: bool,
}

impl Phase {
    /// Whether timers and policy may still end the attempt or the run.
    pub fn is_open(&self) -> bool {
        match self {
            Self::Queued(_) | Self::Starting | Self::Running | Self::FollowUp(..) => true,
            Self::Settling(_) | Self::Closed(_) => false,
        }
    }

    pub fn is_agent_live(&self) -> bool {
        matches!(self, Self::Running | Self::FollowUp(Attempt::Live, _))
    }

    pub fn is_verifying(&self) -> bool {
        matches!(self, Self::FollowUp(_, FollowUp::Verifying))
    }

    pub fn is_handed_over(&self) -> bool {
        matches!(self, Self::FollowUp(_, FollowUp::HandedOver(_)))
    }

    /// The verdict of the attempt that has ended, while the run decides what follows.
    pub fn last_verdict(&mut self) -> Option<&mut Verdict> {
        match self {
            Self::Settling(Settling { verdict, .. }) | Self::FollowUp(Attempt::Ended(verdict), _) => Some(verdict),
            Self::Queued(_) | Self::Starting | Self::Running | Self::FollowUp(Attempt::Live, _) | Self::Closed(_) => {
                None
            }
        }
    }
}

impl Engine {
    /// Changes the phase, and cancels what the old phase had started.
    pub(super) fn enter(&mut self, phase: Phase) {
        let Started { work, has_frozen, .. } = std::mem::take(&mut self.started);
        if let Some(work) = work {
            self.verification.has_unverified_changes |= work == Cancellable::Verification;
            self.actions.push(Action::Cancel { work });
        }
        if has_frozen && self.pause_request.is_none() {
            self.actions.push(Action::Thaw);
        }
        self.queue_reason = None;
        self.phase = phase;
    }

    pub(super) fn follow_up(&mut self, follow_up: FollowUp) {
        let attempt = self.phase.last_verdict().map_or(Attempt::Live, |last| Attempt::Ended(last.clone()));
        self.enter(Phase::FollowUp(attempt, follow_up));
    }

    /// Ends a follow-up. A live agent goes on, and otherwise the run closes as its last attempt ended.
    pub(super) fn end_follow_up(&mut self) {
        match self.phase.last_verdict().cloned() {
            Some(verdict) => self.close(verdict),
            None => self.enter(Phase::Running),
        }
    }

    pub(super) fn close(&mut self, verdict: Verdict) {
        self.settle_doubts(&verdict);
        self.enter(Phase::Closed(verdict));
        self.actions.push(Action::Close);
    }

    /// Asks the keeper for work that lasts only as long as the current phase.
    pub(super) fn begin(&mut self, work: Cancellable, action: Action) {
        self.started.work = Some(work);
        if self.pause_request.is_some() && work != Cancellable::Admission {
            self.started.held = Some(action);
        } else {
            self.actions.push(action);
        }
    }

    /// Freezes the run's processes for as long as the current phase lasts.
    pub(super) fn freeze(&mut self, reason: String) {
        self.started.has_frozen = true;
        self.actions.push(Action::Freeze { reason });
    }

    /// Notes that this work has given its result. False if the current phase did not ask for it.
    pub(super) fn finish(&mut self, work: Cancellable) -> bool {
        self.started.work.take_if(|started| *started == work).is_some()
    }
}
