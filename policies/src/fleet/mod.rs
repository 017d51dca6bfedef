//! The fleet engine: decides which runs may start and which model calls may go. It does no I/O and reads no clock.

mod admission;
mod breakers;
mod budgets;
mod calls;
mod cluster;
mod pace;
#[cfg(test)]
mod property_tests;
#[cfg(test)]
mod tests;

pub use breakers::{BreakerReport, Breakers};
pub use budgets::Question;
pub use cluster::Presence;

use crate::Policy;
use jiff::Timestamp;
use loopwarden_model::{AgentKind, Directive, IncidentKind, Member, Quota, RunId, RunMessage, RunResult, Spend};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// How often the engine asks to be advanced while a run or a call is waiting.
const RECHECK_EVERY: Duration = Duration::from_millis(25);

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Tell(RunId, Directive),
    /// Open an incident for this topic.
    Raise {
        topic: String,
        kind: IncidentKind,
        run: RunId,
        group: (AgentKind, String),
        summary: String,
    },
    Clear(String),
}

/// The state that must survive a restart of the daemon.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub breakers: Breakers,
    /// The breakers as this host last stored them in the cluster.
    pub agreed: Breakers,
    other_hosts: u32,
    /// Quota readings by account, each with its expiry.
    quotas: BTreeMap<String, Vec<(Quota, Timestamp)>>,
    /// Topics with an open incident, and when each is cleared unless it is raised again.
    raised: BTreeMap<String, Timestamp>,
}

struct Guest {
    member: Member,
    policy: Policy,
    is_admitted: bool,
    /// `Some` while the run waits for admission.
    waiting: Option<(Timestamp, Option<String>)>,
    budget: budgets::Standing,
}

#[derive(Default)]
pub struct Fleet {
    /// The daemon's own policy, which binds every run.
    pub own_policy: Option<Policy>,
    pub memory: Memory,
    /// Runs that the previous daemon admitted have yet to reconnect, so every concurrency limit counts as full.
    pub is_incomplete: bool,
    now: Timestamp,
    guests: BTreeMap<RunId, Guest>,
    cluster: Option<cluster::Cluster>,
    launches: pace::Pace,
    next_release: Timestamp,
    providers: BTreeMap<String, calls::Provider>,
    spent: BTreeMap<Question, Spend>,
    effects: Vec<Effect>,
}

impl Fleet {
    /// Adds a run. `is_admitted` means that its agent is already running, under an earlier daemon or none.
    pub fn arrive(&mut self, member: Member, policy: Policy, is_admitted: bool) {
        self.leave(&member.run);
        let budget = budgets::Standing::default();
        self.guests.insert(member.run.clone(), Guest { member, policy, is_admitted, waiting: None, budget });
    }

    /// Removes a run, and frees its slot, its calls and its role as a probe.
    pub fn leave(&mut self, run: &RunId) {
        self.guests.remove(run);
        self.providers.values_mut().for_each(|provider| provider.forget(run));
        self.memory.breakers.forget_probe(run);
    }

    pub fn hear(&mut self, now: Timestamp, run: &RunId, word: RunMessage) -> Vec<Effect> {
        self.now = now;
        let Some(guest) = self.guests.get_mut(run) else { return Vec::new() };
        match word {
            RunMessage::WantsAdmission => {
                guest.waiting = Some((if guest.is_admitted { now } else { guest.member.launched_at }, None));
            }
            RunMessage::Progressed => self.memory.breakers.close(&breakers::of_command(&guest.member), now),
            RunMessage::ProviderAnswered(said) => {
                let account = guest.member.account.clone();
                self.judge_provider(run, &account, said);
            }
            RunMessage::ProviderErrorRecalled { account, said } => self.judge_provider(run, &account, Some(said)),
            RunMessage::QuotaRead(quota) => self.note_quota(run, quota),
            RunMessage::Finished(RunResult::Succeeded) => {
                for name in [breakers::of_task(&guest.member), breakers::of_command(&guest.member)] {
                    self.memory.breakers.close(&name, now);
                }
            }
            RunMessage::Finished(RunResult::Failed { why, at_start }) => self.judge_failure(run, &why, at_start),
            RunMessage::WantsCall { call, account, estimate } => {
                self.providers.entry(account).or_default().enqueue(run.clone(), call, estimate);
                return self.finish_calls();
            }
            RunMessage::CallAnswered { call, trouble } => {
                self.note_answer(run, call, trouble);
                return self.finish_calls();
            }
            RunMessage::CallEnded { call, used } => {
                self.settle(run, call, used);
                return self.finish_calls();
            }
        }
        self.advance(now)
    }

    pub fn advance(&mut self, now: Timestamp) -> Vec<Effect> {
        self.now = now;
        self.review_breakers();
        self.review_quotas();
        let passed = self.memory.raised.extract_if(.., |_, until| *until <= now);
        self.effects.extend(passed.map(|(topic, _)| Effect::Clear(topic)));
        self.admit();
        self.finish_calls()
    }

    fn finish_calls(&mut self) -> Vec<Effect> {
        self.grant_calls();
        std::mem::take(&mut self.effects)
    }

    /// `None` when nothing is waiting; advancing once a second is then enough.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let is_waiting = self.guests.values().any(|guest| guest.waiting.is_some())
            || self.providers.values().any(calls::Provider::has_waiting);
        is_waiting.then(|| self.now + RECHECK_EVERY)
    }

    /// Whether the daemon is needed with no runs: an incident will clear soon, or a breaker was tripped by hand.
    pub fn has_business(&self) -> bool {
        self.memory.raised.values().any(|until| *until < self.now + Duration::from_mins(15))
            || self.memory.breakers.has_one_tripped_by_hand()
    }

    /// The run's policy and the daemon's.
    fn policies<'a>(&'a self, guest: &'a Guest) -> impl Iterator<Item = &'a Policy> {
        [&guest.policy].into_iter().chain(&self.own_policy)
    }

    /// The values that a group's policies give one limit. Empty if neither this run nor the daemon sets the limit.
    fn asked<T>(
        &self,
        guest: &Guest,
        in_group: impl Fn(&Member) -> bool,
        pick: impl Fn(&Policy) -> Option<T>,
    ) -> impl Iterator<Item = T> {
        let is_bound = self.policies(guest).any(|policy| pick(policy).is_some());
        let peers =
            self.guests.values().filter(move |peer| is_bound && in_group(&peer.member)).map(|peer| &peer.policy);
        peers.chain(&self.own_policy).filter_map(pick)
    }

    /// Keeps the topic's incident open until `until`.
    fn raise(&mut self, run: &RunId, topic: &str, kind: IncidentKind, summary: &str, until: Timestamp) {
        if self.memory.raised.insert(topic.to_owned(), until).is_none() {
            let group =
                self.guests.get(run).map(|guest| (guest.member.agent, guest.member.label.clone())).unwrap_or_default();
            self.effects.push(Effect::Raise {
                topic: topic.to_owned(),
                kind,
                run: run.clone(),
                group,
                summary: summary.to_owned(),
            });
        }
    }
}
