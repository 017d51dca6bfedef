//! Finds the messages that are owed, including those that no daemon has yet put in the outbox.

use super::OutboxSender;
use super::outbox_sender::SERVE_HAS_NOTIFIERS;
use super::planner::{Owed, owed};
use crate::store::home::Home;
use crate::store::journal;
use crate::store::ledger::Ledger;
use crate::store::ledger::outbox::{ChannelOwner, DeliveryState, Undelivered};
use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use loopwarden_model::RunId;
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(Default)]
pub struct Unsent {
    /// First messages that are not in the outbox yet.
    pub unqueued: Vec<Undelivered>,
    /// The runs whose own notifiers are owed a message, now or later.
    pub runs: BTreeSet<RunId>,
}

/// Much cheaper than loading the run's policy.
pub fn has_notifiers(home: &Home, run: &RunId) -> bool {
    journal::opening(&home.journal(run)).is_ok_and(|opening| opening.policy["notify"].get(0).is_some())
}

pub fn find(ledger: Ledger) -> Result<Unsent> {
    let sender = OutboxSender::new(ledger, Arc::default(), None);
    let ledger = &sender.ledger;
    let serve_has_notifiers: bool = ledger.memo(SERVE_HAS_NOTIFIERS)?;
    let mut unsent = Unsent::default();
    let waiting = ledger.next_messages::<serde::de::IgnoredAny>()?;
    unsent
        .runs
        .extend(waiting.into_iter().filter(|row| row.channel.owner == ChannelOwner::Run).filter_map(|row| row.origin));
    for incident in ledger.unnotified()? {
        let origin = incident.origin.as_ref().filter(|run| has_notifiers(&ledger.home, run));
        let channels = sender.channels(origin);
        let entries = ledger.messages_about(&incident.id)?;
        let covering = sender.covering_messages(&incident, &channels, &entries)?;
        let unqueued = |notifier: String, problem: &str| Undelivered {
            key: format!("{}-opened-1", incident.id),
            notifier,
            state: DeliveryState::Waiting,
            tries: 0,
            problem: Some(problem.to_owned()),
        };
        let mut is_owed_by_run = false;
        for channel in channels.iter().filter(|channel| covering.iter().all(|row| row.channel != channel.key)) {
            let problem = match owed(channel, &incident, &entries, Timestamp::now(), &TimeZone::system()) {
                Owed::Now(_) => Some("the daemon has yet to send it"),
                Owed::Later if channel.notifier.fallback => None,
                Owed::Later => Some("`after` or `quiet_hours` holds it back"),
                Owed::Nothing => continue,
            };
            is_owed_by_run = true;
            if let Some(problem) = problem.filter(|_| entries.iter().all(|row| row.channel != channel.key)) {
                unsent.unqueued.push(unqueued(channel.notifier.name(), problem));
            }
        }
        if is_owed_by_run {
            unsent.runs.extend(origin.cloned());
        } else if serve_has_notifiers && entries.iter().all(|row| row.channel.owner == ChannelOwner::Run) {
            unsent
                .unqueued
                .push(unqueued("serve".to_owned(), "the notifiers of `loopwarden serve` have yet to get it"));
        }
    }
    Ok(unsent)
}
