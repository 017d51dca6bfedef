//! Tells Codex's errors apart by their `codex_error_info`, which is a name or an object with one name as its key.

use crate::provider_errors::{classify, of_kind};
use jiff::Timestamp;
use loopwarden_model::ProviderError;
use loopwarden_model::ProviderErrorKind::{LoginLost, Overloaded, QuotaSpent, Throttled};
use serde_json::Value;

pub fn provider_error(info: &Value, message: &str, now: Timestamp) -> Option<ProviderError> {
    let kind = match info.as_str().unwrap_or_default() {
        "unauthorized" => LoginLost,
        "usage_limit_exceeded"
        | "api_key_spend_limit_exceeded"
        | "project_spend_limit_exceeded"
        | "organization_spend_limit_exceeded" => QuotaSpent,
        "rate_limit_exceeded" => Throttled,
        "server_overloaded" | "internal_server_error" | "policy_capacity_unavailable" => Overloaded,
        // Errors of the connection carry its status, and `other` has only words.
        "" | "other" | "bad_request" => return classify(status(info), message, now),
        _ => return None,
    };
    of_kind(kind, message, now)
}

fn status(info: &Value) -> Option<u64> {
    info.as_object()?.values().next()?["http_status_code"].as_u64()
}

/// Codex records most answers with status 400 as `other`, with the provider's error as the message.
pub fn is_invalid_request(info: &Value, message: &str) -> bool {
    matches!(info.as_str(), Some("bad_request" | "invalid_prompt" | "context_window_exceeded"))
        || matches!(status(info), Some(400 | 413))
        || info == "other" && message.starts_with('{')
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_recorded_kind_outweighs_the_words() {
        for (info, message, expected) in [
            (json!("unauthorized"), "Your access token could not be refreshed.", Some(LoginLost)),
            (json!("project_spend_limit_exceeded"), "no", Some(QuotaSpent)),
            (json!("rate_limit_exceeded"), "You've hit your limit of requests", Some(Throttled)),
            (json!({ "response_too_many_failed_attempts": { "http_status_code": 503 } }), "no", Some(Overloaded)),
            (json!("cyber_policy"), "a request about a usage limit was refused", None),
            (json!("usage_limit_exceeded"), "loopwarden: budget.cost is spent", None),
        ] {
            assert_eq!(
                provider_error(&info, message, Timestamp::UNIX_EPOCH).map(|error| error.kind),
                expected,
                "{info}"
            );
        }
    }
}
