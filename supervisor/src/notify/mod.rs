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
pub use services::{TELEGRAM, signed};

/// Sends a test message to each channel, and returns each one's name and problem.
pub async fn send_test(channels: &[Channel]) -> Vec<(String, Option<String>)> {
    let message = Message::test();
    let sent =
        futures_util::future::join_all(channels.iter().map(|channel| services::deliver(channel, &message))).await;
    let problems = sent.into_iter().map(|sent| sent.err().map(|failure| failure.reason));
    channels.iter().map(|channel| channel.notifier.name()).zip(problems).collect()
}
