//! Admits the gateways' model calls to a provider, in order of arrival.

use super::cluster::CallUsage;
use super::rate_limit::RateLimit;
use super::{ConnectedRun, Effect, Fleet, breakers};
use crate::settings::units::Rate;
use jiff::Timestamp;
use loopwarden_model::{Directive, Member, ProviderError, RunId, Spend};
use std::collections::VecDeque;
use std::time::Duration;

/// After this long without a response, a call is taken to be merely slow and no longer holds up the next.
const RESPONSE_WAIT: Duration = Duration::from_secs(1);
const PROBE_RESPONSE_WAIT: Duration = Duration::from_secs(10);
/// After this long without any response, `successes` is reset to zero.
const SUCCESSES_TTL: Duration = Duration::from_mins(1);
const CALL_LEASE: Duration = Duration::from_hours(1);
/// A call's usage reaches the ledger within this time.
const IN_LEDGER_WITHIN: Duration = Duration::from_secs(2);

struct Call {
    run: RunId,
    id: u64,
    estimate: Spend,
    /// The last reason for waiting that was sent to the run.
    wait_reason: Option<String>,
    sent_at: Option<Timestamp>,
    /// `None` until the provider has responded.
    succeeded: Option<bool>,
}

#[derive(Default)]
pub struct Provider {
    calls: Vec<Call>,
    pub requests: RateLimit,
    /// Good responses in a row. One more call than this may await a response, so that many runs meet a 429 only once.
    successes: usize,
    answered_at: Timestamp,
    settled: VecDeque<(Timestamp, RunId, Spend)>,
}

impl Provider {
    pub fn enqueue(&mut self, run: RunId, id: u64, estimate: Spend) {
        self.calls.push(Call { run, id, estimate, wait_reason: None, sent_at: None, succeeded: None });
    }

    pub fn forget(&mut self, run: &RunId) {
        self.calls.retain(|call| call.run != *run);
    }

    pub fn has_waiting(&self) -> bool {
        self.calls.iter().any(|call| call.sent_at.is_none())
    }

    fn in_flight(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| call.sent_at.is_some())
    }

    /// The estimates of calls in flight, and the usage of calls that ended after `since`.
    fn pending(&self, since: Timestamp) -> impl Iterator<Item = (&RunId, Spend)> {
        let settled =
            self.settled.iter().rev().take_while(move |(at, ..)| *at > since).map(|(_, run, used)| (run, *used));
        self.in_flight().map(|call| (&call.run, call.estimate)).chain(settled)
    }
}

impl Fleet {
    pub(super) fn record_response(&mut self, run: &RunId, id: u64, trouble: Option<(ProviderError, String)>) {
        let now = self.now;
        let account = self.providers.iter_mut().find_map(|(account, provider)| {
            provider.calls.iter_mut().find(|call| call.run == *run && call.id == id)?.succeeded =
                Some(trouble.is_none());
            provider.successes = if trouble.is_some() { 0 } else { provider.successes.saturating_add(1) };
            provider.answered_at = now;
            Some(account.clone())
        });
        if let Some(account) = account
            && trouble.is_some()
        {
            self.record_provider_result(run, &account, trouble);
        }
    }

    /// A success is known only when the call ends, since an overload may be reported inside a stream.
    pub(super) fn end_call(&mut self, run: &RunId, id: u64, used: Spend) {
        let ended = self.providers.iter_mut().find_map(|(account, provider)| {
            let call = provider.calls.extract_if(.., |call| call.run == *run && call.id == id).next()?;
            if used.calls > 0 {
                provider.settled.push_back((self.now, run.clone(), used));
            }
            Some((account.clone(), call.succeeded))
        });
        if let Some((account, Some(true))) = ended.filter(|_| used.calls > 0) {
            self.record_provider_result(run, &account, None);
        }
    }

    /// The spend of a task, or of the fleet, that may not be in the ledger yet.
    pub(super) fn unsettled(&self, task: Option<&String>) -> Spend {
        let since = self.now - IN_LEDGER_WITHIN;
        let is_of = |other: &String| task.is_none_or(|task| task == other);
        let here = self.providers.values().flat_map(|provider| provider.pending(since));
        let here = here.filter(|(run, _)| self.runs.get(run).is_none_or(|peer| is_of(&peer.member.task)));
        let elsewhere = self.usage_elsewhere().filter(|call| call.counts_after(since) && is_of(&call.task));
        here.map(|(_, spend)| spend).chain(elsewhere.map(|call| call.spend)).sum()
    }

    pub(super) fn own_usage(&self) -> Vec<CallUsage> {
        let task = |run| self.runs.get(run).map(|entry: &ConnectedRun| entry.member.task.clone()).unwrap_or_default();
        let usage = self.providers.iter().flat_map(|(account, provider)| {
            let ended = provider.settled.iter().map(|(at, run, used)| (run, *used, Some(*at)));
            let all = provider.in_flight().map(|call| (&call.run, call.estimate, None)).chain(ended);
            all.map(move |(run, spend, ended_at)| CallUsage {
                account: account.clone(),
                task: task(run),
                spend,
                ended_at,
            })
        });
        usage.collect()
    }

    pub(super) fn admit_calls(&mut self) {
        if !self.may_admit() {
            return;
        }

        let now = self.now;
        let policies = self.runs.values().map(|entry| &entry.policy).chain(&self.own_policy);
        let rates = policies.filter_map(|policy| policy.provider.tokens.0);
        let retention = rates.map(|rate| rate.period).fold(IN_LEDGER_WITHIN, Duration::max);
        let mut waiting = Vec::new();
        for (account, provider) in &mut self.providers {
            while provider.settled.pop_front_if(|(at, ..)| *at + retention < now).is_some() {}
            provider.calls.retain(|call| call.sent_at.is_none_or(|at| now < at + CALL_LEASE));
            if provider.answered_at + SUCCESSES_TTL < now {
                provider.successes = 0;
            }
            let queued = provider.calls.iter().enumerate().filter(|(_, call)| call.sent_at.is_none());
            waiting.extend(queued.map(|(index, _)| (account.clone(), index)));
        }
        for (account, index) in waiting {
            let call = &self.providers[&account].calls[index];
            let Some(entry) = self.runs.get(&call.run) else { continue };
            let on_account = |peer: &Member| peer.account == account || peer.run == entry.member.run;
            let rate = self.rate_of(self.group_limits(entry, on_account, |policy| policy.provider.requests.0));
            let mut held = self.call_obstacle(entry, &account, call.estimate, on_account);
            let Some(provider) = self.providers.get_mut(&account) else { continue };
            if held.is_none() && !provider.requests.take(rate, now) {
                held = Some("provider.requests allows no call yet".to_owned());
            }
            let call = &mut provider.calls[index];
            call.sent_at = held.is_none().then_some(now);
            if held.is_none() || call.wait_reason != held {
                call.wait_reason.clone_from(&held);
                self.effects.push(Effect::Tell(call.run.clone(), Directive::Call { call: call.id, held }));
            }
        }
    }

    fn call_obstacle(
        &self,
        entry: &ConnectedRun,
        account: &str,
        estimate: Spend,
        on_account: impl Fn(&Member) -> bool + Copy,
    ) -> Option<String> {
        let provider = &self.providers[account];
        let now = self.now;
        let name = breakers::of_account(account);
        let response_wait = if self.memory.breakers.is_closed(&name) { RESPONSE_WAIT } else { PROBE_RESPONSE_WAIT };
        let is_recent = |call: &Call| call.sent_at.is_some_and(|at| now < at + response_wait);
        let unanswered = provider.calls.iter().filter(|call| call.succeeded.is_none() && is_recent(call));
        let limit = self.group_limits(entry, on_account, |policy| policy.provider.concurrent_calls.0).min();
        let tokens = self.rate_of(self.group_limits(entry, on_account, |policy| policy.provider.tokens.0));
        let elsewhere = || self.usage_elsewhere().filter(|call| call.account == account);
        let in_flight = provider.in_flight().count() + elsewhere().filter(|call| call.ended_at.is_none()).count();
        let is_too_many = |rate: Rate| {
            let theirs = elsewhere().filter(|call| call.counts_after(now - rate.period)).map(|call| call.spend);
            let used: Spend = provider.pending(now - rate.period).map(|(_, spend)| spend).chain(theirs).sum();
            // With no call in flight the estimate is ignored, or a request above the limit could never be sent.
            let wanted = if in_flight > 0 { estimate.tokens } else { 1 };
            used.tokens.saturating_add(wanted) > rate.count.get().into()
        };
        let reason = if let Some(open) = self.memory.breakers.holds_calls(&name, now) {
            return Some(open);
        } else if limit.is_some_and(|limit| in_flight >= self.share_of(limit) as usize) {
            "provider.concurrent_calls is reached"
        } else if tokens.is_some_and(is_too_many) {
            "provider.tokens allows no call yet"
        } else if self.must_wait_for_budget(entry, estimate) {
            "a shared budget is nearly spent, so calls go one at a time"
        } else if unanswered.count() > provider.successes {
            "waiting for the provider to answer an earlier call"
        } else {
            return None;
        };
        Some(reason.to_owned())
    }
}
