//! Admits queued runs: fairly among labels, oldest first within a label, and one at a time after a wait.

use super::{Effect, Fleet, Guest, breakers};
use crate::Policy;
use loopwarden_model::text::{counted, rounded};
use loopwarden_model::{Cause, CauseKind, Directive, IncidentKind, Member, Quota, RunId};
use std::time::Duration;

/// How long a quota reading stays valid if it came with no reset time.
const READING_LASTS: Duration = Duration::from_hours(1);

impl Fleet {
    pub(super) fn admit(&mut self) {
        let mut waiting: Vec<RunId> =
            self.guests.iter().filter(|(_, guest)| guest.waiting.is_some()).map(|(run, _)| run.clone()).collect();
        let mut has_changed = true;
        while let Some(run) = {
            if has_changed {
                waiting.sort_by_cached_key(|run| std::cmp::Reverse(self.rank(&self.guests[run])));
            }
            waiting.pop()
        } {
            let Some(directive) = self.decide(&run) else { continue };
            has_changed = directive == Directive::Go;
            let Some(guest) = self.guests.get_mut(&run) else { continue };
            match (&directive, &mut guest.waiting) {
                (Directive::Wait(reason), Some((_, told))) if told.as_ref() == Some(reason) => continue,
                (Directive::Wait(reason), Some((_, told))) => *told = Some(reason.clone()),
                _ => (guest.waiting, guest.is_admitted) = (None, guest.is_admitted || has_changed),
            }
            self.effects.push(Effect::Tell(run, directive));
        }
    }

    fn placed(&self, in_group: impl Fn(&Member) -> bool) -> usize {
        let here = self.guests.values().filter(|peer| peer.is_admitted).map(|peer| &peer.member);
        here.chain(self.placed_elsewhere()).filter(|peer| !peer.is_child && in_group(peer)).count()
    }

    fn rank(&self, guest: &Guest) -> impl Ord + use<> {
        (self.placed(|peer| peer.label == guest.member.label), guest.waiting.as_ref().map(|(since, _)| *since))
    }

    /// `None` until the run's shared budgets have been read, and while this host lacks the cluster lock.
    fn decide(&mut self, run: &RunId) -> Option<Directive> {
        let (guest, now) = (&self.guests[run], self.now);
        let (since, told) = guest.waiting.as_ref()?;
        if let Some(summary) = guest.budget.spent() {
            return Some(Directive::Refuse(Cause::new(CauseKind::Budget, summary)));
        } else if !guest.budget.is_read && self.has_shared_budget(guest) || !self.may_give() {
            return None;
        } else if let Some(summary) = self.claimed_elsewhere(guest) {
            return Some(Directive::Refuse(Cause::new(CauseKind::NotAdmitted, summary)));
        } else if guest.member.is_child {
            return Some(Directive::Go);
        }
        let is_release = told.is_some() || guest.is_admitted;
        let rate = self.rate_of(self.asked(guest, |_| true, |policy| policy.admission.launches.0));
        let obstacle = self.tripped(guest).or_else(|| self.low_on_quota(guest)).or_else(|| self.crowded(guest));
        // A new run must not overtake queued runs that are being released one by one.
        let is_queue_ahead = || {
            self.guests
                .values()
                .any(|peer| peer.waiting.as_ref().is_some_and(|(_, told)| told.as_deref() == Some(IN_TURN)))
        };
        let is_too_soon = now < self.next_release && (is_release || is_queue_ahead() && guest.policy.needs_admission());
        let obstacle = obstacle.or_else(|| is_too_soon.then(|| IN_TURN.to_owned()));
        let obstacle = obstacle
            .or_else(|| (!self.launches.take(rate, now)).then(|| "admission.launches allows no start yet".to_owned()));
        if let Some(reason) = obstacle {
            return Some(match guest.policy.admission.max_wait.0.filter(|limit| now >= *since + *limit) {
                Some(limit) => {
                    Directive::Refuse(Cause::new(CauseKind::NotAdmitted, format!("after {}, {reason}", rounded(limit))))
                }
                None => Directive::Wait(reason),
            });
        }
        if is_release {
            self.next_release = now + guest.policy.admission.release_every.0;
        }
        let trial_ends = now + guest.policy.breaker.trial.0;
        for name in breakers::around(&guest.member) {
            self.memory.breakers.send_probe(&name, run, now, trial_ends);
        }
        Some(Directive::Go)
    }

    fn crowded(&self, guest: &Guest) -> Option<String> {
        type Bulkhead<'a> = (&'a str, fn(&Policy) -> Option<u32>, &'a dyn Fn(&Member) -> bool);
        let own = Some(&guest.member).filter(|_| !guest.is_admitted)?;
        let bulkheads: [Bulkhead<'_>; 4] = [
            ("runs", |policy| policy.admission.runs.0, &|_| true),
            ("per_agent", |policy| policy.admission.per_agent.0, &|peer| peer.agent == own.agent),
            ("per_account", |policy| policy.admission.per_account.0, &|peer| peer.account == own.account),
            ("per_label", |policy| policy.admission.per_label.0, &|peer| peer.label == own.label),
        ];
        let is_full = |most: u32, in_group: &dyn Fn(&Member) -> bool| {
            self.is_incomplete || self.placed(in_group) >= most as usize
        };
        let full = bulkheads.into_iter().find_map(|(key, pick, in_group)| {
            let most = self.share_of(self.asked(guest, in_group, pick).min()?);
            let here = if self.sharers() > 1 { " on this host" } else { "" };
            is_full(most, in_group).then(|| format!("admission.{key} allows {} at once{here}", counted(most, "run")))
        });
        full.or_else(|| {
            let slowdown = own.slowdowns.iter().find(|slow| {
                is_full(slow.runs, &|peer| {
                    slow.agent.is_none_or(|agent| agent == peer.agent)
                        && slow.label.as_ref().is_none_or(|label| *label == peer.label)
                })
            })?;
            Some(format!(
                "the SLO `{}` has spent its budget, and allows {} at once",
                slowdown.slo,
                counted(slowdown.runs, "run")
            ))
        })
    }

    fn low_on_quota(&self, guest: &Guest) -> Option<String> {
        let readings = self.memory.quotas.get(&guest.member.account)?;
        let reached =
            |policy: &Policy| readings.iter().find_map(|(quota, _)| policy.quota.reached(policy.quota.hold_at, quota));
        self.policies(guest).find_map(reached)
    }

    pub(super) fn note_quota(&mut self, run: &RunId, quota: Quota) {
        let (guest, until) = (&self.guests[run], quota.resets_at.unwrap_or(self.now + READING_LASTS));
        let account = guest.member.account.clone();
        let reached = |policy: &Policy| {
            let shares = [policy.quota.warn_at, policy.quota.hold_at, policy.quota.park_at];
            shares.into_iter().find_map(|share| policy.quota.reached(share, &quota))
        };
        let reached = self.policies(guest).find_map(reached);
        if let Some(why) = reached.filter(|_| until > self.now) {
            self.raise(
                run,
                &format!("quota {account} {}", quota.window),
                IncidentKind::Quota,
                &format!("on {account}, {why}"),
                until,
            );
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

const IN_TURN: &str = "waiting runs are let go one by one";
