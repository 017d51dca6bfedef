//! Tells Claude Code's errors apart, by the fields that it records and then by their words.

use crate::agents::adapter::Reading;
use crate::provider_errors::{classify, of_kind};
use jiff::Timestamp;
use loopwarden_model::ProviderErrorKind::{LoginLost, Overloaded, QuotaSpent, Throttled};
use loopwarden_model::{Ending, ProviderError};
use serde_json::Value;

fn status(row: &Value) -> Option<u64> {
    row["apiErrorStatus"].as_u64().or(row["error"]["status"].as_u64())
}

/// The values of `error` are those of `SDKAssistantMessageError` in the Claude Agent SDK.
pub fn provider_error(row: &Value, error: &str, now: Timestamp) -> Option<ProviderError> {
    if row["quotaLimits"]["status"] == "rejected" {
        let until = row["quotaLimits"]["resetsAt"].as_i64().and_then(|second| Timestamp::from_second(second).ok());
        return Some(ProviderError { kind: QuotaSpent, until });
    }
    let kind = match row["error"].as_str().unwrap_or_default() {
        "authentication_failed"
        | "oauth_org_not_allowed"
        | "account_on_hold"
        | "verification_required"
        | "cloud_credential_error" => LoginLost,
        "billing_error" => QuotaSpent,
        "rate_limit" if row["apiErrorIsTransient"] == true => Throttled,
        // Older versions record a spent plan in the same way as throttling.
        "rate_limit" => return classify(Some(429), error, now),
        "overloaded" | "server_error" => Overloaded,
        "model_not_found" | "max_output_tokens" => return None,
        _ => return classify(status(row), error, now),
    };
    of_kind(kind, error, now)
}

pub fn is_invalid_request(row: &Value) -> bool {
    row["error"] == "invalid_request" || matches!(status(row), Some(400 | 413))
}

/// The transcript tells of these limits too, unless Claude Code was told to keep none.
pub fn read_ending(_: &Ending, output: &str, readings: &mut Vec<Reading>) {
    let last_line = output.trim_end().lines().next_back().unwrap_or_default();
    let limits = [
        ("--max-turns", "Error: Reached max turns", r#""subtype":"error_max_turns""#),
        ("--max-budget-usd", "Error: Exceeded USD budget", r#""subtype":"error_max_budget_usd""#),
    ];
    let reached = limits.iter().find(|(_, plain, json)| last_line.starts_with(plain) || last_line.contains(json));
    readings.extend(reached.map(|(option, ..)| Reading::OwnLimit((*option).to_owned())));
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn the_recorded_kind_outweighs_the_words() {
        for (row, message, expected) in [
            (json!({ "error": "rate_limit", "apiErrorIsTransient": true }), "near your usage limit", Some(Throttled)),
            (json!({ "error": "rate_limit" }), "You've hit your limit · resets 2pm (UTC)", Some(QuotaSpent)),
            (json!({ "error": "billing_error", "apiErrorStatus": 400 }), "no", Some(QuotaSpent)),
            (json!({ "error": "oauth_org_not_allowed", "apiErrorStatus": 403 }), "no", Some(LoginLost)),
            (json!({ "error": "unknown" }), "API Error: 529 {}", Some(Overloaded)),
            (json!({ "error": "model_not_found" }), "there is no model-500 for your usage limit", None),
        ] {
            assert_eq!(provider_error(&row, message, Timestamp::UNIX_EPOCH).map(|error| error.kind), expected, "{row}");
        }
    }
}
