//! A started run's exchange with the fleet: it asks for admission, takes directives, and reports its provider's answers.

use crate::ipc::daemon::Connection;
use crate::keeper::event_loop::EventLoop;
use crate::keeper::events::Event;
use crate::keeper::{own_process, spawn_thread};
use jiff::Timestamp;
use loopwarden_model::{Directive, Observation, RunMessage};
use std::time::{Duration, Instant};

/// The monotonic clock stops while the host sleeps, so a wait for a time of day checks the wall clock this often.
const CHECK_WALL_CLOCK_EVERY: Duration = Duration::from_secs(20);

/// How far the keeper has got with an `AwaitAdmission`.
#[derive(Clone, Copy, PartialEq)]
pub enum AdmissionWait {
    Until(Timestamp),
    ForDaemon,
}

impl EventLoop {
    pub fn admission_timer(&self) -> Option<Instant> {
        let Some(AdmissionWait::Until(due)) = self.admission else { return None };
        let left = due.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        Some(Instant::now() + CHECK_WALL_CLOCK_EVERY.min(left))
    }

    pub fn ask_for_admission_if_due(&mut self) {
        if matches!(self.admission, Some(AdmissionWait::Until(due)) if due <= Timestamp::now()) {
            self.admission = Some(AdmissionWait::ForDaemon);
            match &self.run.connections.daemon_client {
                Some(daemon) => daemon.ask_for_admission(),
                None => self.take_directive(Directive::Go),
            }
        }
    }

    pub fn take_directive(&mut self, directive: Directive) {
        match directive {
            Directive::Budget { summary, is_spent } => {
                self.run.recorder.stderr.print(summary.clone());
                self.observe(Observation::BudgetReached { summary, is_spent, is_shared: true });
            }
            // This answers a wait that has been cancelled.
            _ if self.admission != Some(AdmissionWait::ForDaemon) => {}
            Directive::Go => {
                self.admission = None;
                self.observe(Observation::Admitted);
            }
            Directive::Wait(reason) => self.observe(Observation::RunQueued { reason, process: own_process() }),
            Directive::Refuse(cause) => self.observe(Observation::LaunchRefused(cause)),
            Directive::Call { .. } => {}
        }
    }

    pub fn listen_to_daemon(&self, connection: Option<Connection>) {
        let Some(daemon) = self.run.connections.daemon_client.clone() else { return };
        let events = self.workers.events.clone();
        let _ = spawn_thread("daemon client", move || {
            daemon.run_forever(connection, |directive| events.send(Event::Directed(directive)));
        });
    }

    /// Reports what the fleet's breakers go by. The gateway reports its own calls.
    pub fn tell_the_fleet(&mut self, observation: &Observation) {
        let Some(daemon) = &self.run.connections.daemon_client else { return };
        // A script may use several accounts, and the run counts under that of the agent which called a model last.
        if let Observation::AccountFound { agent, account } = observation
            && self.gateway.is_none()
            && self.run.policy.provider.account.0.is_none()
        {
            self.accounts.insert(agent.clone(), account.clone());
        } else if let Observation::AgentLeft { agent, .. } = observation {
            self.accounts.remove(agent);
        } else if let Observation::TokensUsed { agent, .. } | Observation::ApiFailed { agent, .. } = observation
            && let Some(account) = self.accounts.get(agent)
        {
            daemon.use_account(account);
        }
        let report_answer = |error: Option<_>| {
            daemon.remember_provider_answer(None, error.clone());
            daemon.send(RunMessage::ProviderAnswered(error));
        };
        if matches!(observation, Observation::TokensUsed { call, .. } if !call.is_relayed) {
            report_answer(None);
        } else if let Observation::ApiFailed { error: text, trouble: Some(error), .. } = observation
            && (self.gateway.is_none() || !error.kind.is_transient())
        {
            report_answer(Some((*error, text.clone())));
        } else if let Observation::QuotaRead(quota) = observation {
            daemon.send(RunMessage::QuotaRead(quota.clone()));
        }
        let is_progress = matches!(observation, Observation::StepTaken { .. } | Observation::TokensUsed { .. });
        if is_progress && !std::mem::replace(&mut self.has_progressed, true) {
            daemon.send(RunMessage::Progressed);
        }
    }
}
