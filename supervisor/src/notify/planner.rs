//! Decides which message a notifier is owed about an incident, from the messages that it has had.

use super::Channel;
use crate::store::ledger::incidents::{IncidentReport, IncidentState};
use crate::store::ledger::outbox::{DeliveryState, MessageEvent, OutboxEntry};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use loopwarden_model::Severity;
use loopwarden_policies::Service;
use std::time::Duration;

/// Alertmanager resolves an alert that it has not heard of for five minutes.
const REPEAT_ALERT_EVERY: Duration = Duration::from_mins(2);

#[derive(Debug, PartialEq)]
pub enum Owed {
    Now(MessageEvent),
    Later,
    Nothing,
}

/// `entries` is all that the outbox has for the incident, oldest first.
pub fn owed(
    channel: &Channel,
    incident: &IncidentReport,
    entries: &[OutboxEntry],
    now: Timestamp,
    zone: &TimeZone,
) -> Owed {
    let notifier = &channel.notifier;
    let is_open = incident.state == IncidentState::Open;
    let severity = incident.kind.severity();
    let is_alert = notifier.kind == Service::Alertmanager;
    let is_quiet = severity < Severity::Critical
        && notifier.quiet_hours.is_some_and(|hours| hours.hold(zone.to_datetime(now).time()));
    let when = |due: Timestamp, event| if now >= due && !is_quiet { Owed::Now(event) } else { Owed::Later };
    match entries.iter().rfind(|row| row.channel == channel.key) {
        _ if notifier.severity.is_some_and(|least| severity < least) => Owed::Nothing,
        None if notifier.fallback => {
            let has_failed = |row: &OutboxEntry| {
                row.state == DeliveryState::Dead
                    || row.state == DeliveryState::Waiting
                        && row.failing_since.is_some_and(|since| now >= since + channel.fallback_after)
            };
            match (entries.iter().any(has_failed), entries.iter().any(|row| row.state == DeliveryState::Waiting)) {
                (true, _) => when(now, MessageEvent::Opened),
                (false, true) => Owed::Later,
                (false, false) => Owed::Nothing,
            }
        }
        // An incident that ended while policy held it back is not sent. If we were merely late, it still is.
        None if !is_open && (notifier.after.is_some() || is_quiet) => Owed::Nothing,
        None => when(notifier.after.map_or(now, |after| incident.reached_at + after.0), MessageEvent::Opened),
        Some(last) if last.event == MessageEvent::Resolved => Owed::Nothing,
        Some(_) if is_alert && !is_open => Owed::Now(MessageEvent::Resolved),
        Some(_) if !is_open => Owed::Nothing,
        Some(last) => {
            match if is_alert { Some(REPEAT_ALERT_EVERY) } else { notifier.remind.and_then(|remind| remind.0) } {
                None => Owed::Nothing,
                Some(_) if last.state == DeliveryState::Waiting => Owed::Later,
                Some(every) if is_alert && now >= last.at + every => Owed::Now(MessageEvent::Reminder),
                Some(every) => when(last.at + every, MessageEvent::Reminder),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use loopwarden_model::IncidentKind;

    fn at(time: &str) -> Timestamp {
        format!("2026-03-01T{time}:00Z").parse().unwrap()
    }

    fn owed_at(time: &str, settings: &str, kind: IncidentKind, state: IncidentState, sent: Option<&str>) -> Owed {
        let sets = [format!("notify=[{{ kind = 'command', command = 'x', {settings} }}]")];
        let policy = loopwarden_policies::load(&loopwarden_policies::Request { sets: &sets, ..Default::default() })
            .unwrap()
            .policy;
        let channel = Channel::all(&policy, crate::store::ledger::outbox::ChannelOwner::Run, None).remove(0);
        let (id, summary, opened_at) = (String::new(), String::new(), at("02:00"));
        let incident = IncidentReport {
            id,
            run: None,
            task: None,
            kind,
            tier: 3,
            state,
            opened_at,
            reached_at: opened_at,
            summary,
            runs: 1,
            same_as: None,
            request: None,
            origin: None,
            may_be_shared: false,
            acknowledged_by: None,
        };
        let entries = sent.map(|time| OutboxEntry {
            origin: None,
            channel: channel.key.clone(),
            event: MessageEvent::Opened,
            state: DeliveryState::Sent,
            at: at(time),
            failing_since: None,
        });
        owed(&channel, &incident, entries.as_slice(), at(time), &TimeZone::UTC)
    }

    #[test]
    fn quiet_hours_thresholds_and_reminders() {
        use IncidentKind::{Failure, Quota};
        use IncidentState::{Acknowledged, Open, Resolved};
        let (quiet, opened) = ("quiet_hours = '22:00-07:00'", || Owed::Now(MessageEvent::Opened));
        for (time, settings, kind, state, sent, expected) in [
            ("02:00", quiet, Failure, Open, None, opened()),
            ("02:00", quiet, Quota, Open, None, Owed::Later),
            ("03:00", quiet, Quota, Resolved, None, Owed::Nothing),
            ("07:00", quiet, Quota, Open, None, opened()),
            ("02:00", "severity = 'critical'", Quota, Open, None, Owed::Nothing),
            ("02:09", "after = '10m'", Failure, Open, None, Owed::Later),
            ("02:10", "after = '10m'", Failure, Acknowledged, None, Owed::Nothing),
            ("02:29", "remind = '30m'", Failure, Open, Some("02:00"), Owed::Later),
            ("02:30", "remind = '30m'", Failure, Open, Some("02:00"), Owed::Now(MessageEvent::Reminder)),
            ("02:30", "remind = '30m'", Failure, Acknowledged, Some("02:00"), Owed::Nothing),
        ] {
            assert_eq!(owed_at(time, settings, kind, state, sent), expected, "{time} {settings} {state}");
        }
    }
}
