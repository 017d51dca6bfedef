//! Collects the spans of the daemon's own work, for the collector that `serve` was given.

use crate::lock;
use loopwarden_telemetry::otlp::Payload;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, Span, SpanData, SpanProcessor};
use std::sync::{Arc, Mutex};
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;

const MAX_PENDING: usize = 512;

#[derive(Clone, Debug, Default)]
pub struct OwnSpans(Arc<Mutex<Vec<SpanData>>>);

impl OwnSpans {
    pub fn layer<S: tracing::Subscriber + for<'span> LookupSpan<'span>>(self) -> impl Layer<S> {
        let tracer = SdkTracerProvider::builder().with_span_processor(self).build().tracer("loopwarden");
        tracing_opentelemetry::layer().with_tracer(tracer).with_location(false).with_threads(false)
    }

    pub fn take(&self) -> Payload {
        Payload::Spans(lock(&self.0).drain(..).map(Into::into).collect())
    }
}

impl SpanProcessor for OwnSpans {
    fn on_start(&self, _: &mut Span, _: &opentelemetry::Context) {}

    fn on_end(&self, span: SpanData) {
        let mut waiting = lock(&self.0);
        if waiting.len() < MAX_PENDING {
            waiting.push(span);
        }
    }

    fn force_flush(&self) -> OTelSdkResult {
        Ok(())
    }

    fn shutdown_with_timeout(&self, _: std::time::Duration) -> OTelSdkResult {
        Ok(())
    }
}
