//! Turns journals into metrics, spans and log lines, and sends them to a collector.
//!
//! Each depends only on one record and the report before that record, so a journal always gives the same result.

pub mod metrics;
pub mod notice;
pub mod otlp;
pub mod trace_context;
pub mod web;
