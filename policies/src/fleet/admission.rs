//! Admits queued runs: fairly among labels, oldest first within a label, and one at a time after a wait.

use super::{ConnectedRun, Effect, Fleet, breakers};
use crate::Policy;
use jiff::Timestamp;
use loopwarden_model::text::{counted, rounded};
use loopwarden_model::{Cause, CauseKind, Directive, IncidentKind, Member, Quota, RunId};
use std::time::Duration;

/// How long a quota reading stays valid if it came with no reset time.
const QUOTA_READING_TTL: Duration = Duration::from_hours(1);

/// A run's request for admission.
pub struct Waiting {
    pub since: Timestamp,
    /// The obstacle that the run was last told of.
    pub obstacle: Option<Obstacle>,
}

#[derive(PartialEq, strum::Display)]
pub enum Obstacle {
    /// A breaker, a quota or a limit, with its description.
    #[strum(to_string = "{0}")]
    Limit(String),
    /// Only `admission.release_every` holds the run.
    #[strum(to_string = "queued runs start one at a time (admission.release_every)")]
    ReleaseGap,
}

enum Decision {
    Admit,
    Wait(Obstacle),
    Refuse(Cause),
}

impl Fleet {
    pub(super) fn admit(&mut self) {
        let mut queue: Vec<RunId> =
            self.runs.iter().filter(|(_, entry)| entry.waiting.is_some()).map(|(run, _)| run.clone()).collect();
        self.sort_next_last(&mut queue);
        while let Some(run) = queue.pop() {
            let Some(decision) = self.decide(&run) else { continue };
            let Some(entry) = self.runs.get_mut(&run) else { continue };
            let Some(Waiting { since, obstacle: previous }) = entry.waiting.take() else { continue };
            match decision {
                Decision::Admit => {
                    entry.is_admitted = true;
                    self.effects.push(Effect::Tell(run, Directive::Go));
                    self.sort_next_last(&mut queue);
                }
                Decision::Wait(obstacle) => {
                    if previous.as_ref() != Some(&obstacle) {
                        self.effects.push(Effect::Tell(run, Directive::Wait(obstacle.to_string())));
                    }
                    entry.waiting = Some(Waiting { since, obstacle: Some(obstacle) });
                }
                Decision::Refuse(cause) => self.effects.push(Effect::Tell(run, Directive::Refuse(cause))),
            }
        }
    }

    fn admitted_count(&self, in_group: impl Fn(&Member) -> bool) -> usize {
        let here = self.runs.values().filter(|peer| peer.is_admitted).map(|peer| &peer.member);
        here.chain(self.admitted_elsewhere()).filter(|peer| !peer.is_child && in_group(peer)).count()
    }

    fn sort_next_last(&self, queue: &mut [RunId]) {
        queue.sort_by_cached_key(|run| {
            let ConnectedRun { member, waiting, .. } = &self.runs[run];
            let in_label = self.admitted_count(|peer| peer.label == member.label);
            std::cmp::Reverse((in_label, waiting.as_ref().map(|waiting| waiting.since)))
        });
    }

    /// `None` until the run's shared budgets have been read, and while this host lacks the cluster lock.
    fn decide(&mut self, run: &RunId) -> Option<Decision> {
        let now = self.now;
        let entry = &self.runs[run];
        let waiting = entry.waiting.as_ref()?;
        if let Some(summary) = entry.budget.spent() {
            return Some(Decision::Refuse(Cause::new(CauseKind::Budget, summary)));
        } else if !entry.budget.is_read && self.has_shared_budget(entry) || !self.may_admit() {
            return None;
        } else if let Some(summary) = self.claimed_elsewhere(entry) {
            return Some(Decision::Refuse(Cause::new(CauseKind::NotAdmitted, summary)));
        } else if entry.member.is_child {
            return Some(Decision::Admit);
        }
        let is_release = waiting.obstacle.is_some() || entry.is_admitted;
        let rate = self.rate_of(self.group_limits(entry, |_| true, |policy| policy.admission.launches.0));
        let limit = self.breaker_obstacle(entry).or_else(|| self.quota_obstacle(entry));
        // A new run must not overtake queued runs that are being released one by one.
        let is_queue_ahead = || {
            self.runs.values().flat_map(|peer| &peer.waiting).any(|peer| peer.obstacle == Some(Obstacle::ReleaseGap))
        };
        let obstacle = if let Some(reason) = limit.or_else(|| self.concurrency_obstacle(entry)) {
            Some(Obstacle::Limit(reason))
        } else if now < self.next_release && (is_release || is_queue_ahead() && entry.policy.needs_admission()) {
            Some(Obstacle::ReleaseGap)
        } else if self.launches.take(rate, now) {
            None
        } else {
            Some(Obstacle::Limit("admission.launches allows no start yet".to_owned()))
        };
        if let Some(obstacle) = obstacle {
            let Some(max_wait) = entry.policy.admission.max_wait.0.filter(|limit| now >= waiting.since + *limit) else {
                return Some(Decision::Wait(obstacle));
            };
            let summary = format!("after {}, {obstacle}", rounded(max_wait));
            return Some(Decision::Refuse(Cause::new(CauseKind::NotAdmitted, summary)));
        }
        if is_release {
            self.next_release = now + entry.policy.admission.release_every.0;
        }
        let probe_expires = now + entry.policy.breaker.trial.0;
        for name in breakers::covering(&entry.member) {
            self.memory.breakers.send_probe(&name, run, now, probe_expires);
        }
        Some(Decision::Admit)
    }

    fn concurrency_obstacle(&self, entry: &ConnectedRun) -> Option<String> {
        type ConcurrencyLimit<'a> = (&'a str, fn(&Policy) -> Option<u32>, &'a dyn Fn(&Member) -> bool);
        let own = Some(&entry.member).filter(|_| !entry.is_admitted)?;
        let limits: [ConcurrencyLimit<'_>; 4] = [
            ("runs", |policy| policy.admission.runs.0, &|_| true),
            ("per_agent", |policy| policy.admission.per_agent.0, &|peer| peer.agent == own.agent),
            ("per_account", |policy| policy.admission.per_account.0, &|peer| peer.account == own.account),
            ("per_label", |policy| policy.admission.per_label.0, &|peer| peer.label == own.label),
        ];
        let is_full = |limit: u32, in_group: &dyn Fn(&Member) -> bool| {
            self.awaits_reconnects || self.admitted_count(in_group) >= limit as usize
        };
        let full = limits.into_iter().find_map(|(key, pick, in_group)| {
            let limit = self.share_of(self.group_limits(entry, in_group, pick).min()?);
            let here = if self.limit_divisor() > 1 { " on this host" } else { "" };
            is_full(limit, in_group).then(|| format!("admission.{key} allows {} at once{here}", counted(limit, "run")))
        });
        full.or_else(|| {
            let slowdown = own.slowdowns.iter().find(|slow| {
                is_full(slow.runs, &|peer| {
                    slow.agent.is_none_or(|agent| agent == peer.agent)
                        && slow.label.as_ref().is_none_or(|label| *label == peer.label)
                })
            })?;
            let runs = counted(slowdown.runs, "run");
            Some(format!("the SLO `{}` has spent its budget, and allows {runs} at once", slowdown.slo))
        })
    }

    fn quota_obstacle(&self, entry: &ConnectedRun) -> Option<String> {
        let readings = self.memory.quotas.get(&entry.member.account)?;
        let reached =
            |policy: &Policy| readings.iter().find_map(|(quota, _)| policy.quota.reached(policy.quota.hold_at, quota));
        self.policies(entry).find_map(reached)
    }

    /// Each account whose launches `quota.hold_at` holds, with the reason and its end.
    pub fn quota_holds(&self) -> Vec<(String, String, Timestamp)> {
        let of_account = |(account, readings): (&String, &Vec<(Quota, Timestamp)>)| {
            let runs = self.runs.values().filter(|entry| entry.member.account == *account);
            let policies = runs.map(|entry| &entry.policy).chain(&self.own_policy);
            let holds = policies.flat_map(|policy| {
                readings
                    .iter()
                    .filter_map(|(quota, until)| Some((*until, policy.quota.reached(policy.quota.hold_at, quota)?)))
            });
            holds.max().map(|(until, why)| (account.clone(), why, until))
        };
        self.memory.quotas.iter().filter_map(of_account).collect()
    }

    /// Lets the account's launches go until its next reading.
    pub fn forget_quotas(&mut self, account: &str) {
        self.memory.quotas.remove(account);
    }

    pub(super) fn record_quota(&mut self, run: &RunId, quota: Quota) {
        let entry = &self.runs[run];
        let until = quota.resets_at.unwrap_or(self.now + QUOTA_READING_TTL);
        let account = entry.member.account.clone();
        let reached = |policy: &Policy| {
            let shares = [policy.quota.warn_at, policy.quota.hold_at, policy.quota.park_at];
            shares.into_iter().find_map(|share| policy.quota.reached(share, &quota))
        };
        let reached = self.policies(entry).find_map(reached);
        if let Some(why) = reached.filter(|_| until > self.now) {
            let topic = format!("quota {account} {}", quota.window);
            let is_known =
                self.memory.quotas.get(&account).is_some_and(|known| known.iter().any(|(known, _)| *known == quota));
            let raise = if is_known { Self::raise } else { Self::raise_or_update };
            raise(self, run, &topic, IncidentKind::Quota, &format!("on {account}, {why}"), until);
        }
        let readings = self.memory.quotas.entry(account).or_default();
        readings.retain(|(earlier, _)| earlier.window != quota.window);
        readings.push((quota, until));
    }

    pub(super) fn review_quotas(&mut self) {
        self.memory.quotas.retain(|_, readings| {
            readings.retain(|(_, until)| *until > self.now);
            !readings.is_empty()
        });
    }
}
