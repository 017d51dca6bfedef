//! Reads how headless Gemini ended. It takes a failed call out of its transcript, so only its status and output tell.

use crate::agents::adapter::Reading;
use crate::agents::past::text_field;
use crate::provider_errors::{classify, of_kind};
use jiff::Timestamp;
use loopwarden_model::{Ending, ProviderErrorKind};
use regex::Regex;
use std::sync::LazyLock;

const AUTHENTICATION_FAILED: u8 = 41;
const TURN_LIMIT: u8 = 53;

/// How an error begins in plain output, and in the two JSON formats.
static ERROR_START: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?m-u)^Error when talking to Gemini API|^An unexpected critical error occurred|\[API Error: |^  "error": \{"#)
        .expect("a valid pattern")
});
static STATUS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?i-u)\b(?:status|code)\\?"?: ?([45]\d\d)\b"#).expect("a valid pattern"));

pub fn read_ending(ending: &Ending, output: &str, readings: &mut Vec<Reading>) {
    let now = Timestamp::now();
    if *ending == Ending::Code(TURN_LIMIT) {
        readings.push(Reading::OwnLimit("model.maxSessionTurns".to_owned()));
    } else if *ending == Ending::Code(AUTHENTICATION_FAILED) {
        let error = output.trim_end().lines().next_back().unwrap_or("authentication failed");
        readings.push(Reading::ApiError(error.to_owned(), of_kind(ProviderErrorKind::LoginLost, error, now)));
    } else if let Some((first, last)) = ERROR_START.find(output).zip(ERROR_START.find_iter(output).last()) {
        // The first report has the provider's details, and the last is the one that a person would read.
        let details = &output[first.start()..];
        let status = STATUS.captures_iter(details).last().and_then(|found| found[1].parse().ok());
        let error = error_in_json(output).unwrap_or_else(|| output[last.start()..].to_owned());
        readings.extend(Reading::failure(error, classify(status, details, now), matches!(status, Some(400 | 413))));
    }
}

/// In the JSON formats other fields follow the error, and so may a stack trace from standard error.
fn error_in_json(output: &str) -> Option<String> {
    let mut messages =
        output.rmatch_indices(r#""message":"#).filter_map(|(at, _)| text_field(&output[at..], "message"));
    messages.find(|message| message.starts_with("[API Error: "))
}
