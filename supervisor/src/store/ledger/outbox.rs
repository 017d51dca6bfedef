//! The outbox: messages for notifiers, waiting or delivered.

use super::incidents::IncidentReport;
use super::{Ledger, json, parsed, run_id, time};
use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::RunId;
use rusqlite::Params;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A notifier that appears later is not told of incidents older than this.
const MAX_INCIDENT_AGE: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DeliveryState {
    Waiting,
    Sent,
    Dead,
}

/// Why a message is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum MessageEvent {
    Opened,
    Reminder,
    Resolved,
}

pub struct OutboxEntry {
    pub origin: Option<RunId>,
    pub channel: ChannelKey,
    pub event: MessageEvent,
    pub state: DeliveryState,
    pub at: Timestamp,
    pub failing_since: Option<Timestamp>,
}

pub struct PendingMessage<M> {
    pub id: i64,
    pub origin: Option<RunId>,
    pub channel: ChannelKey,
    pub message: M,
    pub at: Timestamp,
    pub due: Timestamp,
    pub tries: u32,
}

/// Field names here are public interface.
#[derive(Serialize)]
pub struct Undelivered {
    pub key: String,
    pub notifier: String,
    pub state: DeliveryState,
    pub tries: u32,
    pub problem: Option<String>,
}

/// Whose policy defines a notifier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum ChannelOwner {
    Run,
    Serve,
}

/// Identifies a channel in the outbox, among the channels of one incident.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChannelKey {
    pub owner: ChannelOwner,
    /// The notifier's index in its owner's policy.
    pub index: usize,
    pub notifier: String,
}

impl ChannelKey {
    fn to_column(&self) -> String {
        format!("{} {} {}", self.owner, self.index, self.notifier)
    }

    fn from_column(text: &str) -> Result<Self> {
        let parts: Vec<_> = text.splitn(3, ' ').collect();
        let [owner, index, notifier] = parts[..] else { bail!("`{text}` is not a channel's key") };
        Ok(Self { owner: owner.parse()?, index: index.parse()?, notifier: notifier.to_owned() })
    }
}

impl Ledger {
    /// The tier 3 incidents about which a notifier may still be owed a message, oldest first.
    pub fn unnotified(&self) -> Result<Vec<IncidentReport>> {
        let since = (Timestamp::now() - MAX_INCIDENT_AGE).as_microsecond();
        Ok(self.select_incidents("NOT told AND tier = 3 AND reached > ?", [since])?.into_iter().rev().collect())
    }

    pub fn has_sent_any(&self) -> Result<bool> {
        Ok(self.database.prepare_cached("SELECT 1 FROM outbox WHERE state = 'sent'")?.exists([])?)
    }

    /// Has every open incident looked at again, for a notifier that has just been added.
    pub fn mark_open_unnotified(&self) -> Result<()> {
        self.execute("UPDATE incidents SET told = 0 WHERE told AND state = 'open'", [])
    }

    pub fn mark_notified(&self, incident: &str) -> Result<()> {
        self.execute("UPDATE incidents SET told = 1 WHERE id = ?", [incident])
    }

    fn select_messages(&self, condition: &str, parameters: impl Params) -> Result<Vec<OutboxEntry>> {
        let query = format!(
            "SELECT origin, channel, event, state, at, failing_since FROM outbox WHERE {condition} ORDER BY id"
        );
        self.rows(&query, parameters, |row| {
            let failing_since: Option<i64> = row.get("failing_since")?;
            Ok(OutboxEntry {
                origin: run_id(row, "origin")?,
                channel: ChannelKey::from_column(row.get_ref("channel")?.as_str()?)?,
                event: parsed(row, "event")?,
                state: parsed(row, "state")?,
                at: time(row, "at")?,
                failing_since: failing_since.map(Timestamp::from_microsecond).transpose()?,
            })
        })
    }

    pub fn messages_about(&self, incident: &str) -> Result<Vec<OutboxEntry>> {
        self.select_messages("incident = ?", [incident])
    }

    /// The messages about the other incidents that share this incident's cause.
    pub fn messages_for_same_cause(&self, incident: &IncidentReport) -> Result<Vec<OutboxEntry>> {
        let condition = "incident IN (SELECT id FROM incidents WHERE (id = ?1 OR same_as = ?1) AND id != ?2)";
        self.select_messages(condition, [incident.same_as.as_ref().unwrap_or(&incident.id), &incident.id])
    }

    pub fn enqueue(
        &self,
        incident: &IncidentReport,
        channel: &ChannelKey,
        key: &str,
        event: MessageEvent,
        message: &impl Serialize,
    ) -> Result<()> {
        let now = Timestamp::now();
        let origin = incident.origin.as_ref().map(RunId::as_str);
        self.execute("DELETE FROM outbox WHERE at < ?", [(now - MAX_INCIDENT_AGE * 2).as_microsecond()])?;
        let store = "INSERT OR IGNORE INTO outbox (key, incident, origin, channel, event, message, at, due) VALUES (?, ?, ?, ?, ?, ?, ?7, ?7)";
        let json = serde_json::to_string(message)?;
        let row = (key, &incident.id, origin, channel.to_column(), <&str>::from(event), json, now.as_microsecond());
        self.execute(store, row)
    }

    /// The oldest waiting message of each run for each notifier, since messages go in order.
    pub fn next_messages<M: DeserializeOwned>(&self) -> Result<Vec<PendingMessage<M>>> {
        let query = "SELECT * FROM outbox WHERE id IN (SELECT min(id) FROM outbox WHERE state = 'waiting' GROUP BY origin, channel) ORDER BY id";
        self.rows(query, [], |row| {
            Ok(PendingMessage {
                id: row.get("id")?,
                origin: run_id(row, "origin")?,
                channel: ChannelKey::from_column(row.get_ref("channel")?.as_str()?)?,
                message: json(row, "message")?,
                at: time(row, "at")?,
                due: time(row, "due")?,
                tries: row.get("tries")?,
            })
        })
    }

    pub fn record_try(&self, id: i64, state: DeliveryState, problem: Option<&str>, due: Timestamp) -> Result<()> {
        let change = "UPDATE outbox SET state = ?, problem = ?, due = ?, tries = tries + 1, failing_since = coalesce(failing_since, ?) WHERE id = ?";
        self.execute(change, (state.to_string(), problem, due.as_microsecond(), Timestamp::now().as_microsecond(), id))
    }

    pub fn undelivered(&self) -> Result<Vec<Undelivered>> {
        let query = "SELECT key, channel, state, tries, problem FROM outbox WHERE state != 'sent' ORDER BY id";
        self.rows(query, [], |row| {
            Ok(Undelivered {
                key: row.get("key")?,
                notifier: ChannelKey::from_column(row.get_ref("channel")?.as_str()?)?.notifier,
                state: parsed(row, "state")?,
                tries: row.get("tries")?,
                problem: row.get("problem")?,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_channel_keys_keep_their_spelling() {
        for (stored, is_serve, notifier) in [("run 0 command", false, "command"), ("serve 12 on call", true, "on call")]
        {
            let key = ChannelKey::from_column(stored).unwrap();
            assert_eq!((key.owner == ChannelOwner::Serve, key.notifier.as_str()), (is_serve, notifier));
            assert_eq!(key.to_column(), stored);
        }
    }
}
