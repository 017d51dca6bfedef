//! Fills the outbox and delivers it. A row is marked only after delivery, so a crash in between repeats the message.

use super::planner::{Owed, owed};
use super::services::{DeliveryError, LONGEST_RETRY_AFTER, deliver};
use super::{Channel, ChannelRegistry, Message};
use crate::store::journal;
use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::IncidentReport;
use crate::store::ledger::outbox::{ChannelKey, ChannelOwner, DeliveryState, OutboxEntry, PendingMessage};
use crate::store::secrets::Credentials;
use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use loopwarden_model::RunId;
use loopwarden_policies::Period;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::JoinSet;

const POLL_EVERY: Duration = Duration::from_millis(250);
/// The wait for other runs that die of the same cause, so that one message covers them.
const GATHER_FOR: Duration = Duration::from_secs(2);
const FIRST_BACKOFF: Period = Period(Duration::from_millis(500));
const LONGEST_BACKOFF: Duration = Duration::from_mins(1);
const GIVE_UP_AFTER: Duration = Duration::from_hours(24);
/// A day passes in one try if the clock steps forward, or the host was off.
const LEAST_TRIES: u32 = 20;

/// The memo that says whether `serve` had notifiers when it last ran.
pub(super) const SERVE_HAS_NOTIFIERS: &str = "serve has notifiers";

type Destination = Option<Credentials>;

pub struct OutboxSender {
    pub(super) ledger: Ledger,
    registry: Arc<ChannelRegistry>,
    /// Set when a run sends its own messages.
    only_run: Option<RunId>,
    /// The process is about to exit, so a fallback is used at the first failure and no message waits for other runs.
    pub is_draining: bool,
    /// Destinations with a message in flight (`None`), or that must not be tried before the given time.
    busy: BTreeMap<Destination, Option<Instant>>,
    sending: JoinSet<(Destination, PendingMessage<Message>, Result<(), DeliveryError>)>,
    /// For each channel, why its last message failed, until a message arrives there.
    failures: BTreeMap<ChannelKey, String>,
    /// Incidents about which only `serve` has anything left to send.
    left_for_serve: BTreeSet<String>,
}

/// What is still to be sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Backlog {
    Nothing,
    /// Reminders, and messages that are held back.
    Later,
    Undelivered,
}

/// Whether a run's channel has already told this notifier of `serve`. The run's secret was lost with an earlier daemon,
/// so the two are matched by name.
fn was_sent_by_run_channel(channel: &Channel, all: &[Channel], entries: &[OutboxEntry]) -> bool {
    let was_sent =
        |twin: &Channel| entries.iter().any(|row| row.channel == twin.key && row.state == DeliveryState::Sent);
    let is_twin = |twin: &&Channel| {
        twin.key.owner == ChannelOwner::Run && twin.credentials.is_err() && twin.key.notifier == channel.key.notifier
    };
    channel.key.owner == ChannelOwner::Serve && all.iter().filter(is_twin).any(was_sent)
}

/// The clock may have stepped back, so a first try never waits, and nor does a try that is due later than any wait allows.
fn is_due(row: &PendingMessage<Message>, now: Timestamp) -> bool {
    row.due <= now || row.tries == 0 || row.due > now + LONGEST_RETRY_AFTER
}

impl OutboxSender {
    pub fn new(ledger: Ledger, registry: Arc<ChannelRegistry>, only_run: Option<RunId>) -> Self {
        Self {
            ledger,
            registry,
            only_run,
            is_draining: false,
            busy: BTreeMap::new(),
            sending: JoinSet::new(),
            failures: BTreeMap::new(),
            left_for_serve: BTreeSet::new(),
        }
    }

    pub fn failure_summary(&self) -> Option<String> {
        self.failures.values().cloned().reduce(|all, next| format!("{all}; {next}"))
    }

    /// Whether `serve` has notifiers and is not this process. Incidents must then stay unnotified until it returns.
    fn serve_is_away(&self) -> Result<bool> {
        let stored = self.ledger.memo(SERVE_HAS_NOTIFIERS)?;
        let Some(current) = self.registry.serve_has_notifiers() else { return Ok(stored) };
        if current != stored {
            self.ledger.store_memo(SERVE_HAS_NOTIFIERS, &current)?;
        }
        Ok(false)
    }

    fn is_mine(&self, origin: Option<&RunId>) -> bool {
        let sends_itself = |run: &RunId| {
            let path = self.ledger.home.journal(run);
            journal::is_held(&path) && journal::opening(&path).is_ok_and(|opening| opening.delivers_itself)
        };
        self.only_run.as_ref().map_or_else(|| !origin.is_some_and(sends_itself), |only_run| origin == Some(only_run))
    }

    pub(super) fn channels(&self, origin: Option<&RunId>) -> Vec<Channel> {
        let mut channels = self.registry.channels(&self.ledger.home, origin);
        channels.iter_mut().filter(|_| self.is_draining).for_each(|channel| channel.fallback_after = Duration::ZERO);
        channels
    }

    fn channel(&self, origin: Option<&RunId>, key: &ChannelKey) -> Option<Channel> {
        self.channels(origin).into_iter().find(|channel| channel.key == *key)
    }

    pub fn send_due(&mut self) -> Result<Backlog> {
        if self.only_run.is_some() {
            self.ledger.catch_up()?;
        }
        Ok(self.plan()?.max(self.dispatch()?))
    }

    fn plan(&mut self) -> Result<Backlog> {
        let now = Timestamp::now();
        let mut backlog = Backlog::Nothing;
        let mut unnotified = self.ledger.unnotified()?;
        let mut gathering = BTreeSet::new();
        let serve_is_away = self.serve_is_away()?;
        unnotified
            .retain(|incident| !self.left_for_serve.contains(&incident.id) && self.is_mine(incident.origin.as_ref()));
        // The incident that others name in `same_as` goes first. It was read first, and need not be the oldest.
        unnotified.sort_by_key(|incident| incident.same_as.is_some());
        for incident in unnotified {
            let channels = self.channels(incident.origin.as_ref());
            let is_early = now.duration_since(incident.reached_at).unsigned_abs() < GATHER_FOR
                || incident.same_as.as_ref().is_some_and(|lead| gathering.contains(lead));
            if incident.may_be_shared && !channels.is_empty() && !self.is_draining && is_early {
                gathering.insert(incident.id);
                backlog = Backlog::Later;
                continue;
            }
            if !self.enqueue_owed(&incident, &channels, now)? {
                backlog = Backlog::Later;
            } else if serve_is_away {
                self.left_for_serve.insert(incident.id);
            } else {
                self.ledger.mark_notified(&incident.id)?;
            }
        }
        Ok(backlog)
    }

    /// Adds the messages that are due about this incident to the outbox. Returns whether no more are owed.
    fn enqueue_owed(&self, incident: &IncidentReport, channels: &[Channel], now: Timestamp) -> Result<bool> {
        let mut entries = self.ledger.messages_about(&incident.id)?;
        let covering = self.covering_messages(incident, channels, &entries)?;
        let covered: BTreeSet<_> = covering.iter().map(|row| row.channel.clone()).collect();
        // A fallback also steps in when a covering message fails.
        entries.extend(covering);
        let mut is_done = true;
        for channel in channels {
            if covered.contains(&channel.key) || was_sent_by_run_channel(channel, channels, &entries) {
                continue;
            }
            let owed = owed(channel, incident, &entries, now, &TimeZone::system());
            is_done &= owed == Owed::Nothing;
            if let Owed::Now(event) = owed {
                let run = incident.run.as_ref().map(|run| self.ledger.run(run)).transpose()?.flatten();
                let number = entries.iter().filter(|row| row.channel == channel.key).count() + 1;
                let mut incident = incident.clone();
                if let Some(first) = &incident.same_as {
                    incident.runs = self.ledger.runs_with_same_cause(first)?;
                }
                let has_content = channel.notifier.has_content();
                let message = Message::of_incident(&incident, run.as_ref(), (event.into(), number), has_content)
                    .linked_to(channel.page.as_ref());
                self.ledger.enqueue(&incident, &channel.key, &message.id, event, &message)?;
            }
        }
        Ok(is_done)
    }

    /// Messages about the same cause that other runs have addressed to a destination of ours, under our channel's key.
    /// A channel that has begun to report this incident itself is not covered, so that its reminders go on.
    pub(super) fn covering_messages(
        &self,
        incident: &IncidentReport,
        channels: &[Channel],
        own: &[OutboxEntry],
    ) -> Result<Vec<OutboxEntry>> {
        let mut covering = Vec::new();
        for row in self.ledger.messages_for_same_cause(incident)? {
            let Some(theirs) = self.channel(row.origin.as_ref(), &row.channel) else { continue };
            for channel in channels.iter().filter(|channel| own.iter().all(|row| row.channel != channel.key)) {
                if theirs.has_same_destination(channel) {
                    covering.push(OutboxEntry { origin: None, channel: channel.key.clone(), ..row });
                }
            }
        }
        Ok(covering)
    }

    fn dispatch(&mut self) -> Result<Backlog> {
        self.busy.retain(|_, until| until.is_none_or(|until| Instant::now() < until));
        let mut backlog = Backlog::Nothing;
        for row in self.ledger.next_messages()? {
            let is_for_serve = row.channel.owner == ChannelOwner::Serve;
            if is_for_serve && self.registry.serve_has_notifiers().is_none() || !self.is_mine(row.origin.as_ref()) {
                continue;
            }
            backlog = Backlog::Undelivered;
            let Some(channel) = self.channel(row.origin.as_ref(), &row.channel) else {
                let problem = Some("its notifier is no longer in the policy");
                self.ledger.record_try(row.id, DeliveryState::Dead, problem, Timestamp::now())?;
                continue;
            };
            let destination = channel.credentials.clone().ok();
            if is_due(&row, Timestamp::now()) && !self.busy.contains_key(&destination) {
                self.busy.insert(destination.clone(), None);
                self.sending.spawn(async move {
                    let sent = deliver(&channel, &row.message).await;
                    (destination, row, sent)
                });
            }
        }
        Ok(backlog)
    }

    /// Waits for a delivery to end, for `POLL_EVERY` at most.
    pub async fn wait_for_delivery(&mut self) -> Result<()> {
        let (destination, row, sent) = tokio::select! {
            Some(ended) = self.sending.join_next() => ended?,
            () = tokio::time::sleep(POLL_EVERY) => return Ok(()),
        };
        self.busy.remove(&destination);
        let now = Timestamp::now();
        self.failures.remove(&row.channel);
        let Err(DeliveryError { reason, is_final, retry_after }) = sent else {
            return self.ledger.record_try(row.id, DeliveryState::Sent, None, now);
        };
        self.failures.insert(row.channel.clone(), format!("{}: {reason}", row.channel.notifier));
        let backoff = retry_after.unwrap_or(FIRST_BACKOFF.doubled_up_to(row.tries, LONGEST_BACKOFF));
        // The destination's other messages wait too: for its Retry-After, or briefly.
        self.busy.insert(destination, Some(Instant::now() + retry_after.unwrap_or(POLL_EVERY / 5)));
        let is_too_old = now > row.at + GIVE_UP_AFTER && row.tries >= LEAST_TRIES;
        let state = if is_final || is_too_old { DeliveryState::Dead } else { DeliveryState::Waiting };
        self.ledger.record_try(row.id, state, Some(&reason), now + backoff)
    }
}
