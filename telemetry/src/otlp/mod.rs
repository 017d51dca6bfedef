//! Export over OTLP. Spans and log lines are made from the journal after the fact, so they are built as protocol
//! messages: the SDK would mint ids of its own, and read the daemon's variables in place of the run's.

mod attributes;
mod client;
mod points;
mod spans;
mod target;

pub use client::{Client, ExportError, Payload};
pub use points::SentSeries;
pub use spans::SpanBuilder;
pub use target::{Signal, Target, is_sampled};
