//! Where a run's spans sit in a W3C trace. Span ids derive from the run's id, so a span that is sent twice is one span.

use loopwarden_model::{Opening, RunId};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use std::collections::HashMap;

/// `None` for a header that is not valid.
pub fn parse(traceparent: &str) -> Option<SpanContext> {
    let headers = HashMap::from([("traceparent".to_owned(), traceparent.trim().to_owned())]);
    Some(TraceContextPropagator::new().extract(&headers).span().span_context().clone()).filter(SpanContext::is_valid)
}

pub fn header(trace: u128, span: u64, is_sampled: bool) -> String {
    format!("00-{trace:032x}-{span:016x}-{:02x}", u8::from(is_sampled))
}

#[derive(Clone, Copy)]
pub(crate) enum SpanKey {
    /// These two mark a start and are sent at once, so that the other spans have a parent while the run lives.
    Run,
    Attempt(u32),
    /// These two cover the whole time, and are sent at its end.
    WholeRun,
    WholeAttempt(u32),
    /// A span made from one journal record, by the record's number.
    Record(u64),
}

pub(crate) fn span_id(run: &RunId, key: SpanKey) -> u64 {
    let name = match key {
        SpanKey::Run => run.to_string(),
        SpanKey::Attempt(number) => format!("{run} attempt {number}"),
        SpanKey::WholeRun => format!("{run} whole"),
        SpanKey::WholeAttempt(number) => format!("{run} whole attempt {number}"),
        SpanKey::Record(number) => format!("{run} record {number}"),
    };
    xxhash_rust::xxh3::xxh3_64(name.as_bytes()).max(1)
}

/// The agent's `TRACEPARENT`: the attempt's span, or the launcher's if our spans may never be sent.
pub fn for_agent(opening: &Opening, attempt: u32) -> String {
    match parse(&opening.traceparent).filter(|_| opening.export.is_some() || opening.starts_trace) {
        Some(context) => {
            let trace = u128::from_be_bytes(context.trace_id().to_bytes());
            header(trace, span_id(&opening.id, SpanKey::Attempt(attempt)), context.is_sampled())
        }
        None => opening.traceparent.clone(),
    }
}
