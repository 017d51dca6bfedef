//! Decides when an agent may start or go on: by error budgets, the host's load and the fleet's answer.

use super::Engine;
use super::phase::{Attempt, FollowUp, Phase, QueuedFor};
use crate::WhenSpent;
use jiff::Timestamp;
use loopwarden_model::text::bytes;
use loopwarden_model::{Action, Cancellable, Cause, CauseKind, Ending, HostReading, Mode, SensitiveText, Slowdown};
use std::time::Duration;

const AFTER_RESET: &str = "The usage limit has been reset. Go on with the task from where you stopped.";

impl Engine {
    /// A run inside another is part of work that has already begun, so no SLO holds it back.
    pub(super) fn on_error_budget_spent(&mut self, slo: &str, summary: &str) {
        let objective = self.policy.slo.0.iter().find(|objective| objective.name == slo);
        let Some(objective) = objective.filter(|_| !self.has_parent) else { return };
        match objective.when_spent {
            WhenSpent::Slow(runs) => {
                let slowdown =
                    Slowdown { slo: slo.to_owned(), agent: objective.agent, label: objective.label.clone(), runs };
                self.actions.push(Action::SlowDown(slowdown));
            }
            WhenSpent::Freeze => self.refuse_launch(Cause::new(CauseKind::Frozen, summary)),
            WhenSpent::Warn => {}
        }
    }

    pub(super) fn refuse_launch(&mut self, cause: Cause) {
        let was_queued = matches!(self.phase, Phase::Queued(_));
        self.enforce(Action::StopRun { cause });
        if let (Phase::Closed(verdict), true) = (&mut self.phase, was_queued) {
            verdict.exit = Ending::REFUSED;
        }
    }

    pub(super) fn on_host_measured(&mut self, reading: HostReading) {
        let now = self.clock.now();
        let since = match self.phase {
            Phase::Queued(_) if self.mode != Mode::Enforce => return self.on_admitted(),
            Phase::Queued(QueuedFor::Launch) => now,
            Phase::Queued(QueuedFor::Host(since)) => since,
            Phase::Queued(QueuedFor::Fleet | QueuedFor::StartCheck)
            | Phase::Starting
            | Phase::Running
            | Phase::Settling(_)
            | Phase::FollowUp(..)
            | Phase::Closed(_) => return,
        };
        // A child run never waits, since its parent may be what saturates the host.
        let may_wait = !self.has_parent && self.policy.host.max_wait.0.is_none_or(|limit| now < since + limit);
        if let Some(reason) = self.saturation(reading).filter(|_| may_wait) {
            self.enter(Phase::Queued(QueuedFor::Host(since)));
            self.queue_reason = Some(reason.clone());
            self.actions.push(Action::AwaitHost { reason });
        } else {
            self.enter(Phase::Queued(QueuedFor::Fleet));
            self.await_admission(None, Duration::ZERO);
        }
    }

    fn saturation(&self, reading: HostReading) -> Option<String> {
        let limits = &self.policy.host;
        let memory = reading.memory.and_then(|(used, total)| {
            let limit = limits.memory.bytes(Some(total)).filter(|limit| used > *limit)?;
            Some(format!("{} of memory is in use, over host.memory of {}", bytes(used), bytes(limit)))
        });
        memory.or_else(|| {
            let limit = limits.load.0?;
            let load = reading.load_per_core.filter(|load| *load > f64::from(limit))?;
            Some(format!("the load is {load:.1} for each core, over host.load of {limit}"))
        })
    }

    pub(super) fn await_admission(&mut self, from: Option<Timestamp>, wait: Duration) {
        self.begin(Cancellable::Admission, Action::AwaitAdmission { from, wait });
    }

    /// Only a run with no agent shows as queued. An interface that waits keeps its own status.
    pub(super) fn on_queued(&mut self, reason: &str) {
        if self.phase.is_open() && !self.phase.is_agent_live() {
            self.queue_reason = Some(reason.to_owned());
        }
    }

    /// A paused run stays where it is, and `resume` calls this again.
    pub(super) fn on_admitted(&mut self) {
        match self.phase.clone() {
            _ if self.pause_request.is_some() => {}
            Phase::Queued(QueuedFor::Launch | QueuedFor::Host(_) | QueuedFor::Fleet) => self.leave_queue(),
            Phase::FollowUp(Attempt::Ended(_), FollowUp::Backoff(message)) => self.start_attempt(message, true),
            Phase::FollowUp(Attempt::Ended(_), FollowUp::Parked(_) | FollowUp::Frozen(_)) => {
                self.start_attempt(AFTER_RESET.into(), false);
                self.expect_work();
            }
            Phase::FollowUp(Attempt::Live, FollowUp::Backoff(text)) => {
                self.enter(Phase::Running);
                self.actions.push(Action::Send { agent: None, text });
                self.expect_work();
            }
            Phase::FollowUp(Attempt::Live, FollowUp::Parked(_)) => {
                self.enter(Phase::Running);
                for (name, agent) in self.agents.iter_mut().filter(|(_, agent)| agent.is_parked) {
                    agent.is_error_handled = true;
                    self.actions.push(Action::Send { agent: Some(name.clone()), text: AFTER_RESET.into() });
                }
                self.expect_work();
            }
            Phase::FollowUp(Attempt::Live, FollowUp::Frozen(_)) => self.enter(Phase::Running),
            Phase::FollowUp(_, FollowUp::Verifying | FollowUp::Mediating | FollowUp::HandedOver(_))
            | Phase::Queued(QueuedFor::StartCheck)
            | Phase::Starting
            | Phase::Running
            | Phase::Settling(_)
            | Phase::Closed(_) => {}
        }
    }

    fn start_attempt(&mut self, message: SensitiveText, is_retry: bool) {
        self.enter(Phase::Starting);
        self.actions.push(Action::StartAttempt { message, is_retry });
    }
}
