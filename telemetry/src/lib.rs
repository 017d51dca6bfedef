//! Turns journals into metrics, spans and log lines, and sends them to a collector.
//!
//! Each derives from one record and the report as it stood before that record, so reading a journal again gives the same.

pub mod metrics;
pub mod notice;
pub mod otlp;
pub mod trace_context;
pub mod web;
