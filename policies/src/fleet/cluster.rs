//! State shared between hosts. To sync, a host takes the cluster lock, reads the others' state, decides, and writes its own.

use super::rate_limit::RateLimit;
use super::{Breakers, ConnectedRun, Effect, Fleet};
use crate::settings::units::Rate;
use jiff::Timestamp;
use loopwarden_model::{IncidentKind, Member, Spend};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// A host that has not synced for this long continues within its own share of each limit.
const CUT_OFF_AFTER: Duration = Duration::from_secs(3);
/// The runs and calls of a host that has been silent this long no longer count.
const FORGOTTEN_AFTER: Duration = Duration::from_mins(1);
const TOPIC: &str = "cluster";

/// What one host has admitted, as stored in Valkey.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct HostState {
    at: Timestamp,
    #[serde(rename = "placed")]
    admitted: Vec<Member>,
    calls: Vec<CallUsage>,
    launches: RateLimit,
    requests: BTreeMap<String, RateLimit>,
}

impl HostState {
    pub fn is_forgotten(&self, now: Timestamp) -> bool {
        self.at + FORGOTTEN_AFTER < now
    }
}

/// A call's estimate while it is in flight, and its real usage afterwards.
#[derive(Clone, Serialize, Deserialize)]
pub struct CallUsage {
    pub account: String,
    pub task: String,
    pub spend: Spend,
    pub ended_at: Option<Timestamp>,
}

impl CallUsage {
    pub fn counts_after(&self, since: Timestamp) -> bool {
        self.ended_at.is_none_or(|at| at > since)
    }
}

pub struct Cluster {
    last_sync: Timestamp,
    /// By host name. `Some` only while this host holds the cluster lock.
    others: Option<BTreeMap<String, HostState>>,
}

impl Fleet {
    pub fn join_cluster(&mut self, now: Timestamp) {
        self.cluster.get_or_insert(Cluster { last_sync: now, others: None });
    }

    /// Call with the cluster lock held. `breakers` is `None` if the cluster has stored none. Returns the state to store.
    pub fn sync_with_cluster(
        &mut self,
        now: Timestamp,
        host: &str,
        mut hosts: BTreeMap<String, HostState>,
        breakers: Option<Breakers>,
    ) -> (Vec<Effect>, HostState, Breakers) {
        hosts.retain(|_, state| !state.is_forgotten(now));
        for state in hosts.values() {
            self.launches = self.launches.max(state.launches);
            for (account, limit) in &state.requests {
                let provider = self.providers.entry(account.clone()).or_default();
                provider.requests = provider.requests.max(*limit);
            }
        }
        let mut admitted = hosts.remove(host).map(|earlier| earlier.admitted).unwrap_or_default();
        // The previous daemon's runs keep their slots until they have had time to reconnect.
        admitted.retain(|member| self.awaits_reconnects && !self.runs.contains_key(&member.run));
        if let Some(theirs) = breakers {
            self.memory.breakers.merge(&self.memory.agreed, &theirs);
        }
        self.memory.other_hosts = hosts.len().try_into().unwrap_or_default();
        self.memory.raised.entry(TOPIC.to_owned()).and_modify(|until| *until = now);
        self.cluster = Some(Cluster { last_sync: now, others: Some(hosts) });
        let effects = self.advance(now);
        self.cluster = Some(Cluster { last_sync: now, others: None });
        admitted.extend(self.runs.values().filter(|entry| entry.is_admitted).map(|entry| entry.member.clone()));
        let requests = self.providers.iter().map(|(account, provider)| (account.clone(), provider.requests)).collect();
        let state = HostState { at: now, admitted, calls: self.own_usage(), launches: self.launches, requests };
        (effects, state, self.memory.breakers.clone())
    }

    /// Records a failed sync, and opens an incident once the host is cut off.
    pub fn record_failed_sync(&mut self, now: Timestamp, why: &str) -> Vec<Effect> {
        self.now = now;
        if self.is_cut_off() && (self.own_policy.is_some() || !self.runs.is_empty()) {
            let run = self.runs.keys().next().cloned().unwrap_or_default();
            let share = self.limit_divisor();
            let summary =
                format!("Valkey cannot be used ({why}), so this host goes on with 1/{share} of each shared limit");
            self.raise(&run, TOPIC, IncidentKind::Cluster, &summary, now + FORGOTTEN_AFTER);
        }
        self.advance(now)
    }

    fn is_cut_off(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| self.now > cluster.last_sync + CUT_OFF_AFTER)
    }

    /// Whether a run or a call may be admitted now.
    pub(super) fn may_admit(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.others.is_some()) || self.is_cut_off()
    }

    /// Among how many hosts each limit is divided.
    pub fn limit_divisor(&self) -> u32 {
        if self.is_cut_off() { self.memory.other_hosts + 1 } else { 1 }
    }

    pub(super) fn share_of(&self, limit: u32) -> u32 {
        (limit / self.limit_divisor()).max(1)
    }

    /// This host's share of the slowest rate.
    pub(super) fn rate_of(&self, rates: impl Iterator<Item = Rate>) -> Option<Rate> {
        let Rate { count, period } = Rate::slowest(rates)?;
        let longer = Rate { count, period: period.saturating_mul(self.limit_divisor()) };
        Some((count.get() / self.limit_divisor()).try_into().map_or(longer, |count| Rate { count, period }))
    }

    fn others(&self) -> impl Iterator<Item = (&String, &HostState)> {
        self.cluster.iter().flat_map(|cluster| &cluster.others).flatten()
    }

    pub(super) fn admitted_elsewhere(&self) -> impl Iterator<Item = &Member> {
        self.others().flat_map(|(_, state)| &state.admitted)
    }

    pub(super) fn usage_elsewhere(&self) -> impl Iterator<Item = &CallUsage> {
        self.others().flat_map(|(_, state)| &state.calls)
    }

    pub(super) fn claimed_elsewhere(&self, entry: &ConnectedRun) -> Option<String> {
        let task = Some(&entry.member.task).filter(|_| entry.member.is_named && !entry.is_admitted)?;
        self.others().find_map(|(host, state)| {
            let holder = state.admitted.iter().find(|member| member.is_named && member.task == *task)?;
            Some(format!("task `{task}` already has the live run {} on {host}", holder.run))
        })
    }
}
