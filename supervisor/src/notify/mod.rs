//! Tells a person. An incident becomes rows in the ledger's outbox, and a row stays until its receiver has taken it.

mod channels;
mod disk_page;
mod message;
mod outbox_sender;
mod planner;
pub mod run_notifier;
mod services;
pub mod unsent;

pub use channels::{Channel, ChannelRegistry};
pub use disk_page::DiskPage;
pub use message::Message;
pub use outbox_sender::{Backlog, OutboxSender};
pub use services::{TELEGRAM, deliver, signed};
