//! The fleet engine: decides which runs may start and which model calls may go. It does no I/O and reads no clock.

mod admission;
mod breakers;
mod budgets;
mod calls;
mod capacity;
mod cluster;
#[cfg(test)]
mod property_tests;
mod rate_limit;
#[cfg(test)]
mod tests;

pub use breakers::{BreakerReport, BreakerState, Breakers};
pub use budgets::{SpendQuery, SpentBudget};
pub use capacity::Capacity;
pub use cluster::HostState;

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
    /// The facts of the topic's open incident have changed.
    Update {
        topic: String,
        kind: IncidentKind,
        summary: String,
    },
    Clear(String),
}

/// The state that must survive a restart of the daemon.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StoredState {
    pub breakers: Breakers,
    /// The breakers as this host last stored them in the cluster.
    pub agreed: Breakers,
    other_hosts: u32,
    /// Quota readings by account, each with its expiry.
    quotas: BTreeMap<String, Vec<(Quota, Timestamp)>>,
    /// Topics with an open incident, and when each is cleared unless it is raised again.
    raised: BTreeMap<String, Timestamp>,
    pub spent_budgets: Vec<SpentBudget>,
}

struct ConnectedRun {
    member: Member,
    policy: Policy,
    is_admitted: bool,
    waiting: Option<admission::Waiting>,
    budget: budgets::BudgetStatus,
}

#[derive(Default)]
pub struct Fleet {
    /// The daemon's own policy, which binds every run.
    pub own_policy: Option<Policy>,
    pub memory: StoredState,
    /// Runs that the previous daemon admitted have yet to reconnect, so every concurrency limit counts as full.
    pub awaits_reconnects: bool,
    now: Timestamp,
    runs: BTreeMap<RunId, ConnectedRun>,
    /// Runs that have left since the last reading of spend, which may show that they spent a shared budget.
    departed: Vec<ConnectedRun>,
    cluster: Option<cluster::Cluster>,
    launches: rate_limit::RateLimit,
    next_release: Timestamp,
    providers: BTreeMap<String, calls::Provider>,
    spent: BTreeMap<SpendQuery, Spend>,
    effects: Vec<Effect>,
}

impl Fleet {
    /// Adds a run. `is_admitted` means that its agent is already running, under an earlier daemon or none.
    pub fn add_run(&mut self, member: Member, policy: Policy, is_admitted: bool) {
        self.remove_run(&member.run);
        let budget = budgets::BudgetStatus::default();
        self.runs.insert(member.run.clone(), ConnectedRun { member, policy, is_admitted, waiting: None, budget });
    }

    /// Removes a run, and frees its slot, its calls and its role as a probe.
    pub fn remove_run(&mut self, run: &RunId) {
        let has_budget = self.runs.get(run).is_some_and(|entry| self.has_shared_budget(entry));
        self.departed.extend(self.runs.remove(run).filter(|_| has_budget));
        self.providers.values_mut().for_each(|provider| provider.forget(run));
        self.memory.breakers.forget_probe(run);
    }

    pub fn handle_message(&mut self, now: Timestamp, run: &RunId, message: RunMessage) -> Vec<Effect> {
        self.now = now;
        let Some(entry) = self.runs.get_mut(run) else { return Vec::new() };
        match message {
            RunMessage::WantsAdmission => {
                let since = if entry.is_admitted { now } else { entry.member.launched_at };
                entry.waiting = Some(admission::Waiting { since, obstacle: None });
            }
            RunMessage::Progressed => self.memory.breakers.close(&breakers::of_command(&entry.member), now),
            RunMessage::UsesAccount(account) => entry.member.account = account,
            RunMessage::ProviderAnswered(refusal) => {
                let account = entry.member.account.clone();
                self.record_provider_result(run, &account, refusal);
            }
            RunMessage::ProviderErrorRecalled { account, said } => {
                self.record_provider_result(run, &account, Some(said));
            }
            RunMessage::QuotaRead(quota) => self.record_quota(run, quota),
            RunMessage::Finished(RunResult::Succeeded) => {
                for name in [breakers::of_task(&entry.member), breakers::of_command(&entry.member)] {
                    self.memory.breakers.close(&name, now);
                }
            }
            RunMessage::Finished(RunResult::Failed { why, at_start }) => self.record_failure(run, &why, at_start),
            RunMessage::WantsCall { call, account, estimate } => {
                self.providers.entry(account).or_default().enqueue(run.clone(), call, estimate);
                return self.flush();
            }
            RunMessage::CallAnswered { call, trouble } => {
                self.record_response(run, call, trouble);
                return self.flush();
            }
            RunMessage::CallEnded { call, used } => {
                self.end_call(run, call, used);
                return self.flush();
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
        self.flush()
    }

    fn flush(&mut self) -> Vec<Effect> {
        self.admit_calls();
        std::mem::take(&mut self.effects)
    }

    /// `None` when nothing is waiting; advancing once a second is then enough.
    pub fn next_deadline(&self) -> Option<Timestamp> {
        let is_waiting = self.runs.values().any(|entry| entry.waiting.is_some())
            || self.providers.values().any(calls::Provider::has_waiting);
        is_waiting.then(|| self.now + RECHECK_EVERY)
    }

    /// Whether the daemon is needed with no runs: an incident will clear soon, or a breaker was tripped by hand.
    pub fn has_pending_work(&self) -> bool {
        self.memory.raised.values().any(|until| *until < self.now + Duration::from_mins(15))
            || self.memory.breakers.has_manual_trip()
    }

    /// The run's policy and the daemon's.
    fn policies<'a>(&'a self, entry: &'a ConnectedRun) -> impl Iterator<Item = &'a Policy> {
        [&entry.policy].into_iter().chain(&self.own_policy)
    }

    /// The values that a group's policies give one limit. Empty if neither this run nor the daemon sets the limit.
    fn group_limits<T>(
        &self,
        entry: &ConnectedRun,
        in_group: impl Fn(&Member) -> bool,
        pick: impl Fn(&Policy) -> Option<T>,
    ) -> impl Iterator<Item = T> {
        let is_bound = self.policies(entry).any(|policy| pick(policy).is_some());
        let peers = self
            .runs
            .values()
            .take_while(move |_| is_bound)
            .filter(move |peer| in_group(&peer.member))
            .map(|peer| &peer.policy);
        peers.chain(&self.own_policy).filter_map(pick)
    }

    /// Like [`Self::raise`], for an incident whose facts have changed if it is open already.
    fn raise_or_update(&mut self, run: &RunId, topic: &str, kind: IncidentKind, summary: &str, until: Timestamp) {
        if self.memory.raised.contains_key(topic) {
            self.effects.push(Effect::Update { topic: topic.to_owned(), kind, summary: summary.to_owned() });
        }
        self.raise(run, topic, kind, summary, until);
    }

    /// Keeps the topic's incident open until `until`.
    fn raise(&mut self, run: &RunId, topic: &str, kind: IncidentKind, summary: &str, until: Timestamp) {
        if self.memory.raised.insert(topic.to_owned(), until).is_none() {
            let group =
                self.runs.get(run).map(|entry| (entry.member.agent, entry.member.label.clone())).unwrap_or_default();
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
