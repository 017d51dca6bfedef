//! Tells a person that the state disk is full. The ledger cannot be written then, so this outbox is in memory.

use super::{Backlog, Channel, ChannelRegistry, OutboxSender};
use crate::store::home::{Home, open_private};
use crate::store::ledger::Ledger;
use anyhow::Result;
use std::sync::Arc;

const TOPIC: &str = "full state disk";

pub struct DiskPage {
    pub sender: OutboxSender,
    registry: Arc<ChannelRegistry>,
}

impl DiskPage {
    pub fn open(home: &Home, problem: &str) -> Result<Self> {
        let ledger = Ledger::empty_in_memory(home)?;
        ledger.raise_storage_incident(
            TOPIC,
            &format!("{problem}. Agents go on, but their failures may go unreported."),
        )?;
        let registry = Arc::<ChannelRegistry>::default();
        Ok(Self { sender: OutboxSender::new(ledger, registry.clone(), None), registry })
    }

    /// Sends what is due to each destination among `channels`, and waits briefly for a delivery.
    pub async fn send(&mut self, channels: Vec<Channel>) -> Result<Backlog> {
        self.registry.add_listeners(channels);
        // A new daemon learns of the runs' notifiers only as the runs reconnect.
        self.sender.ledger.mark_open_unnotified()?;
        let backlog = self.sender.send_due()?;
        self.sender.wait_for_delivery().await?;
        if self.sender.ledger.has_sent_any()? {
            // An empty file needs no block. It keeps each new run from sending the same message.
            let _ = open_private(&self.sender.ledger.home.full_disk_marker());
        }
        Ok(backlog)
    }

    /// There is room again.
    pub fn resolve(&self) -> Result<()> {
        self.sender.ledger.clear(TOPIC)
    }

    /// Puts the incident on record, where `incidents --all` and `ack` find the id that the message gave.
    pub fn store(&self, on_disk: &Ledger) -> Result<()> {
        self.sender.ledger.incidents(true)?.iter().try_for_each(|incident| on_disk.store_settled(incident))
    }
}
