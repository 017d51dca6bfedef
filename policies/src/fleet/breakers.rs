//! Circuit breakers: closed, open until a time, and then half-open for one probe at a time. Every probe expires.

use super::{ConnectedRun, Fleet};
use crate::settings::fleet::BreakerSettings;
use jiff::Timestamp;
use loopwarden_model::text::{counted, moment};
use loopwarden_model::{IncidentKind, Member, ProviderError, ProviderErrorKind, RunId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// A breaker that opens again within this time does so for the same cause.
const SETTLES_IN: Duration = Duration::from_mins(1);
/// A half-open breaker that gets no probe for this long is closed.
const ABANDONED_AFTER: Duration = Duration::from_hours(24);
/// The longest that a provider's retry time for a transient error is trusted before a probe checks it.
const MAX_TRANSIENT_WAIT: Duration = Duration::from_hours(1);

pub fn of_task(member: &Member) -> String {
    format!("task:{}", member.task)
}

pub fn of_command(member: &Member) -> String {
    format!("command:{}", member.command)
}

pub fn of_account(account: &str) -> String {
    format!("provider:{account}")
}

/// An incident's topic is its breaker's name, and for a spent quota or lost login also a second line.
fn of_topic(topic: &str) -> &str {
    topic.split('\n').next().unwrap_or_default()
}

pub fn covering(member: &Member) -> [String; 3] {
    [of_account(&member.account), of_command(member), of_task(member)]
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reason {
    CrashLoop,
    StartsFail,
    ByHand,
    #[serde(untagged)]
    Provider(ProviderErrorKind),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Trip {
    reason: Reason,
    why: String,
    until: Timestamp,
    /// The provider or a person set `until`, so a success does not close the breaker early.
    #[serde(rename = "is_firm")]
    is_fixed: bool,
    probe: Option<(RunId, Timestamp)>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Breaker {
    /// The runs, tasks or calls that have failed in a row.
    failed: Vec<String>,
    forget_at: Timestamp,
    trips: u32,
    open: Option<Trip>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Breakers(BTreeMap<String, Breaker>);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BreakerState {
    Closed,
    Open,
    HalfOpen,
}

/// Field names here are public interface.
#[derive(Serialize)]
pub struct BreakerReport {
    pub name: String,
    pub state: BreakerState,
    pub failures: usize,
    cause: Option<Reason>,
    pub summary: Option<String>,
    /// Null for a breaker that is closed, or open until it is reset.
    pub until: Option<Timestamp>,
}

impl BreakerReport {
    pub fn is_usage_limit(&self) -> bool {
        self.cause == Some(Reason::Provider(ProviderErrorKind::QuotaSpent))
    }
}

impl Breakers {
    /// The prefixes of breaker names, before the colon.
    pub const SCOPES: [&str; 3] = ["task", "command", "provider"];

    pub fn report(&self, now: Timestamp) -> Vec<BreakerReport> {
        let report = |(name, breaker): (&String, &Breaker)| {
            let open = breaker.open.as_ref();
            BreakerReport {
                name: name.clone(),
                state: match open {
                    None => BreakerState::Closed,
                    Some(open) if now < open.until => BreakerState::Open,
                    Some(_) => BreakerState::HalfOpen,
                },
                failures: breaker.failed.len(),
                cause: open.map(|open| open.reason),
                summary: open.map(|open| open.why.clone()),
                until: open.map(|open| open.until).filter(|until| *until != Timestamp::MAX),
            }
        };
        self.0.iter().map(report).collect()
    }

    pub fn has_manual_trip(&self) -> bool {
        self.0.values().any(|breaker| breaker.open.as_ref().is_some_and(|open| open.reason == Reason::ByHand))
    }

    pub fn trip(&mut self, name: &str, why: String, until: Timestamp) {
        self.0.entry(name.to_owned()).or_default().open =
            Some(Trip { reason: Reason::ByHand, why, until, is_fixed: true, probe: None });
    }

    /// Takes in other hosts' changes since `agreed`. If both sides changed a breaker, the later `until` wins.
    pub(super) fn merge(&mut self, agreed: &Self, theirs: &Self) {
        let until = |breaker: Option<&Breaker>| Some(breaker?.open.as_ref()?.until);
        for name in agreed.0.keys().chain(theirs.0.keys()) {
            let was = agreed.0.get(name);
            let ours = self.0.get(name);
            let their = theirs.0.get(name);
            if ours == was || their != was && until(their) > until(ours) {
                match their {
                    Some(breaker) => self.0.insert(name.clone(), breaker.clone()),
                    None => self.0.remove(name),
                };
            }
        }
    }

    pub(super) fn close(&mut self, name: &str, now: Timestamp) {
        if let Some(breaker) = self.0.get_mut(name)
            && breaker.open.as_ref().is_none_or(|open| !open.is_fixed || now >= open.until)
        {
            (breaker.open, breaker.failed, breaker.trips) = Default::default();
        }
    }

    fn trip_of(&self, name: &str) -> Option<&Trip> {
        self.0.get(name)?.open.as_ref()
    }

    pub(super) fn is_closed(&self, name: &str) -> bool {
        self.trip_of(name).is_none()
    }

    /// Why calls must wait, if they must. A spent quota or lost login holds none, so the agent sees the real error.
    pub(super) fn holds_calls(&self, name: &str, now: Timestamp) -> Option<String> {
        let open = self.trip_of(name).filter(|open| now < open.until)?;
        (!matches!(open.reason, Reason::Provider(kind) if !kind.is_transient())).then(|| open.describe(name, now))
    }

    pub(super) fn send_probe(&mut self, name: &str, run: &RunId, now: Timestamp, expires: Timestamp) {
        let open = self.0.get_mut(name).and_then(|breaker| breaker.open.as_mut());
        if let Some(open) = open.filter(|open| now >= open.until) {
            open.probe.get_or_insert((run.clone(), expires));
        }
    }

    pub(super) fn forget_probe(&mut self, run: &RunId) {
        for open in self.0.values_mut().filter_map(|breaker| breaker.open.as_mut()) {
            open.probe.take_if(|(probe, _)| probe == run);
        }
    }

    /// Records a failure and returns how many there are in a row. `None` while open: the cause is already known.
    fn count(&mut self, name: &str, failed_id: String, now: Timestamp, settings: &BreakerSettings) -> Option<usize> {
        let breaker = self.0.entry(name.to_owned()).or_default();
        breaker.forget_at = now + settings.window.0;
        match &breaker.open {
            Some(open) if now < open.until => return None,
            Some(_) => {}
            None if breaker.failed.contains(&failed_id) => {}
            None => breaker.failed.push(failed_id),
        }
        Some(breaker.failed.len())
    }
}

impl Trip {
    fn describe(&self, name: &str, now: Timestamp) -> String {
        let state = match self.until {
            until if until == Timestamp::MAX => "open until it is reset".to_owned(),
            until if now < until => format!("open until {}", moment(until)),
            _ => "half-open, and waits for its probe".to_owned(),
        };
        format!("the breaker {name} is {state}: {}", self.why)
    }
}

impl Fleet {
    /// Returns whether the breaker existed.
    pub fn reset_breaker(&mut self, name: &str) -> bool {
        for (_, until) in self.memory.raised.iter_mut().filter(|(topic, _)| of_topic(topic) == name) {
            *until = self.now;
        }
        self.memory.breakers.0.remove(name).is_some()
    }

    pub(super) fn breaker_obstacle(&self, entry: &ConnectedRun) -> Option<String> {
        // A person who trips `command:sh` means every script, whatever its digest.
        let is_digest = |end: &str| end.len() == 6 && end.chars().all(|digit| digit.is_ascii_hexdigit());
        let program = entry.member.command.rsplit_once('-').filter(|(_, end)| is_digest(end));
        let is_by_hand =
            |name: &String| self.memory.breakers.trip_of(name).is_some_and(|open| open.reason == Reason::ByHand);
        let all_scripts = program.map(|(program, _)| format!("command:{program}")).filter(is_by_hand);
        covering(&entry.member).into_iter().chain(all_scripts).find_map(|name| {
            let open = self.memory.breakers.trip_of(&name)?;
            let applies = self.policies(entry).any(|policy| match open.reason {
                Reason::ByHand => true,
                Reason::CrashLoop | Reason::StartsFail => policy.breaker.failures.0.is_some(),
                Reason::Provider(_) => policy.breaker.provider_errors.0.is_some(),
            });
            let is_taken = open.probe.as_ref().is_some_and(|(probe, _)| *probe != entry.member.run);
            (applies && (self.now < open.until || is_taken)).then(|| open.describe(&name, self.now))
        })
    }

    fn open_breaker(&mut self, run: &RunId, name: &str, reason: Reason, why: String, fixed_until: Option<Timestamp>) {
        let breaker = self.memory.breakers.0.entry(name.to_owned()).or_default();
        let cooldown = self.runs[run].policy.breaker.cooldown;
        let until = fixed_until.unwrap_or(self.now + cooldown.doubled(breaker.trips));
        breaker.trips += 1;
        let trip = Trip { reason, why, until, is_fixed: fixed_until.is_some(), probe: None };
        let summary = breaker.open.insert(trip).describe(name, self.now);
        let kind = match reason {
            Reason::Provider(ProviderErrorKind::Throttled) => IncidentKind::Throttled,
            Reason::Provider(ProviderErrorKind::Overloaded) => IncidentKind::Overloaded,
            Reason::Provider(ProviderErrorKind::QuotaSpent) => IncidentKind::Quota,
            Reason::Provider(ProviderErrorKind::LoginLost) => IncidentKind::Login,
            Reason::CrashLoop | Reason::StartsFail | Reason::ByHand => IncidentKind::Breaker,
        };
        // A spent quota or lost login gets its own incident, even if the breaker is already open for throttling.
        let is_lasting = matches!(reason, Reason::Provider(trouble) if !trouble.is_transient());
        let topic = if is_lasting { format!("{name}\n{kind}") } else { name.to_owned() };
        self.raise_or_update(run, &topic, kind, &summary, Timestamp::MAX);
    }

    pub(super) fn record_failure(&mut self, run: &RunId, why: &str, at_start: bool) {
        let entry = &self.runs[run];
        let Some(limit) = self.policies(entry).filter_map(|policy| policy.breaker.failures.0).min() else { return };
        let (member, settings) = (entry.member.clone(), entry.policy.breaker.clone());
        let of_command = at_start.then(|| {
            (of_command(&member), member.task.clone(), Reason::StartsFail, "task", "failed to start the command")
        });
        let of_task = (of_task(&member), run.to_string(), Reason::CrashLoop, "run", "failed");
        for (name, failed_id, reason, noun, verb) in of_command.into_iter().chain([of_task]) {
            let Some(count) = self.memory.breakers.count(&name, failed_id, self.now, &settings) else { continue };
            if count >= limit as usize || !self.memory.breakers.is_closed(&name) {
                let why = format!("{} in a row {verb}; the last time, {why}", counted(count, noun));
                return self.open_breaker(run, &name, reason, why, None);
            }
        }
    }

    pub(super) fn record_provider_result(
        &mut self,
        run: &RunId,
        account: &str,
        refusal: Option<(ProviderError, String)>,
    ) {
        let name = of_account(account);
        let now = self.now;
        let entry = &self.runs[run];
        let Some((ProviderError { kind, until }, error)) = refusal else {
            return self.memory.breakers.close(&name, now);
        };
        let limit = self.policies(entry).filter_map(|policy| policy.breaker.provider_errors.0).min();
        let until = until
            .filter(|until| *until > now)
            .map(|until| if kind.is_transient() { until.min(now + MAX_TRANSIENT_WAIT) } else { until });
        if limit.is_none() && (until.is_none() || !entry.policy.gateway.enabled) {
            return;
        }
        let breakers = &mut self.memory.breakers;
        let is_news = breakers.trip_of(&name).is_some_and(|open| {
            let Reason::Provider(known) = open.reason else { return false };
            // The adapter and the gateway may give one reset to the minute and to the second.
            let has_moved = |until: Timestamp| until.duration_since(open.until).unsigned_abs() > SETTLES_IN;
            if known.is_transient() {
                !kind.is_transient() || until > Some(open.until)
            } else {
                kind == known && until.is_some_and(|until| !open.is_fixed || has_moved(until))
            }
        });
        let failed_id = breakers.0.get(&name).map_or(0, |breaker| breaker.failed.len()).to_string();
        let count = breakers.count(&name, failed_id, now, &entry.policy.breaker);
        let is_enough = |count| limit.is_some_and(|limit| count >= limit as usize) || !breakers.is_closed(&name);
        if is_news || count.is_some_and(|count| is_enough(count) || until.is_some() || !kind.is_transient()) {
            let why = format!("{}: {error}", kind.to_string().replace('_', " "));
            self.open_breaker(run, &name, Reason::Provider(kind), why, until);
        }
    }

    pub(super) fn review_breakers(&mut self) {
        let now = self.now;
        let memory = &mut self.memory;
        memory.breakers.0.retain(|_, breaker| {
            let is_over = |open: &mut Trip| {
                let has_survived = open.probe.as_ref().is_some_and(|(_, expires)| now >= *expires);
                now >= open.until
                    && (open.reason == Reason::ByHand || has_survived || now >= open.until + ABANDONED_AFTER)
            };
            if breaker.open.take_if(is_over).is_some() {
                breaker.failed.clear();
            }
            breaker.open.is_some() || now < breaker.forget_at
        });
        for (topic, until) in memory.raised.iter_mut().filter(|(_, until)| **until == Timestamp::MAX) {
            if memory.breakers.is_closed(of_topic(topic)) {
                *until = now + SETTLES_IN;
            }
        }
    }
}
