//! A live run's dealings with the fleet: it asks for its turns, follows directives, and tells what its provider said.

use crate::ipc::daemon::Connection;
use crate::keeper::event_loop::{Event, EventLoop};
use jiff::Timestamp;
use loopwarden_model::{Directive, Observation, RunMessage};
use std::time::{Duration, Instant};

/// The monotonic clock stops while the host sleeps, so a wait for a time of day looks at the wall this often.
const WALL_CLOCK_EVERY: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    NotBefore(Timestamp),
    AskedFor,
}

impl EventLoop {
    pub fn turn_is_due(&self) -> Option<Instant> {
        let Some(Turn::NotBefore(due)) = self.turn else { return None };
        Some(Instant::now() + WALL_CLOCK_EVERY.min(due.duration_since(Timestamp::now()).try_into().unwrap_or_default()))
    }

    pub fn ask_for_admission_if_due(&mut self) {
        if matches!(self.turn, Some(Turn::NotBefore(due)) if due <= Timestamp::now()) {
            self.turn = Some(Turn::AskedFor);
            match &self.run.connections.daemon_client {
                Some(daemon_client) => daemon_client.ask_for_admission(),
                None => self.follow(Directive::Go),
            }
        }
    }

    pub fn follow(&mut self, directive: Directive) {
        match directive {
            Directive::Budget { summary, is_spent } => {
                self.run.recorder.stderr.print(summary.clone());
                self.observe(Observation::BudgetReached { summary, is_spent, is_shared: true });
            }
            _ if self.turn != Some(Turn::AskedFor) => {}
            Directive::Go => {
                self.turn = None;
                self.observe(Observation::Admitted);
            }
            Directive::Wait(reason) if self.agent_process.is_none() => {
                self.observe(Observation::RunQueued { reason, process: crate::keeper::own_process() });
            }
            Directive::Refuse(cause) => self.observe(Observation::LaunchRefused(cause)),
            Directive::Wait(_) | Directive::Call { .. } => {}
        }
    }

    pub fn keep_in_touch(&self, connection: Option<Connection>) {
        let Some((daemon_client, events)) =
            self.run.connections.daemon_client.clone().zip(Some(self.workers.events.clone()))
        else {
            return;
        };
        let _ = std::thread::Builder::new()
            .spawn(move || daemon_client.run_forever(connection, |directive| events.send(Event::Directed(directive))));
    }

    /// What the fleet's breakers go by. A gateway tells of its own calls.
    pub fn tell_the_fleet(&mut self, observation: &Observation) {
        let Some(daemon_client) = &self.run.connections.daemon_client else { return };
        let is_relayed = self.gateway.is_some();
        let pass_on = |trouble: Option<_>| {
            daemon_client.remember_provider_answer(None, trouble.clone());
            daemon_client.send(RunMessage::ProviderAnswered(trouble));
        };
        match observation {
            Observation::TokensUsed { call, .. } if !call.is_relayed => pass_on(None),
            Observation::ApiFailed { error, trouble: Some(trouble), .. }
                if !is_relayed || !trouble.kind.is_passing() =>
            {
                pass_on(Some((*trouble, error.clone())));
            }
            Observation::QuotaRead(quota) => daemon_client.send(RunMessage::QuotaRead(quota.clone())),
            _ => {}
        }
        if matches!(observation, Observation::StepTaken { .. } | Observation::TokensUsed { .. })
            && !std::mem::replace(&mut self.has_progressed, true)
        {
            daemon_client.send(RunMessage::Progressed);
        }
    }
}
