//! The daemon's log, on standard error.

use super::own_spans::OwnSpans;
use crate::os::stderr::RoutedToLog;
use loopwarden_policies::LogFormat;
use tracing::Level;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, fmt};

/// While the result lives, our plain messages are warnings in the log.
#[expect(clippy::redundant_closure_for_method_calls, reason = "the methods are not general over their lifetime")]
pub fn start(format: LogFormat, own_spans: Option<OwnSpans>) -> RoutedToLog {
    let lines = fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
    };
    // A log line may quote a command or a path, so only the spans go to a collector.
    let spans = own_spans.map(|spans| spans.layer().with_filter(filter_fn(|metadata| metadata.is_span())));
    // The libraries trace the export itself, so each export would cause another.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
    let lines = lines.with_filter(filter_fn(|metadata| metadata.is_event()));
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(spans).with(ours));
    RoutedToLog::begin()
}
