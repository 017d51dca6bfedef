//! Tells a person. An incident becomes rows in the ledger's outbox, and a row stays until its receiver has taken it.

mod channels;
mod message;
mod planner;
mod postman;
mod services;
pub mod telegram;

pub use channels::{Book, Channel, SERVE};
pub use message::Message;
pub use postman::{Left, Postman};
pub use services::{deliver, signed};
