//! Reads the rows of pi's transcripts, which its `docs/session-format.md` describes.

use crate::agents::adapter::Reading;
use crate::agents::hooks::without_hint;
use crate::agents::transcript::Format;
use crate::agents::turn::Row;
use crate::json::{content_text, input_text, items, number, sum, text};
use crate::provider_errors::classify;
use crate::steps::Call;
use loopwarden_model::{Activity, ModelCall, Tokens};
use serde_json::Value;

/// Rows and roles that hold no step, usage or state.
const BOOKKEEPING: [&str; 7] =
    ["bashExecution", "branch_summary", "custom", "label", "model_change", "session_info", "thinking_level_change"];
/// pi tries a call again if its error has one of these words, or a status that is transient.
const RETRIED: [&str; 9] =
    ["429", "connect", "network", "socket", "fetch failed", "timed out", "timeout", "terminated", "server error"];

#[derive(Default)]
pub struct Thread {
    pub errors_in_a_row: u64,
}

impl Format for Thread {
    fn read_row(&mut self, value: &Value, mut row: Row<'_>) {
        let message = &value["message"];
        // A row's own id has only eight digits. A fork copies both.
        let id = Value::from(format!("{} {}", value["id"], value["timestamp"]));
        match message["role"].as_str().or(value["type"].as_str()).unwrap_or_default() {
            "session" => row.readings.push(Reading::Conversation { id: text(&value["id"]), version: None }),
            _ if row.is_history => {}
            "user" => {
                self.errors_in_a_row = 0;
                row.prompt(content_text(&message["content"]));
            }
            "assistant" => self.read_answer(&id, message, &mut row),
            "toolResult" => {
                if let Some(call) = row.close_call(&message["toolCallId"]) {
                    let output = without_hint(&content_text(&message["content"]));
                    row.step(&id, Call { output, failed: message["isError"] == true, ..call }, false);
                }
            }
            "compaction" => row.report(Reading::Compacted { is_counted: false }),
            "custom_message" => row.inject("an extension", content_text(&value["content"])),
            kind if BOOKKEEPING.contains(&kind) => {}
            kind => row.unknown(kind),
        }
    }
}

impl Thread {
    fn read_answer(&mut self, id: &Value, message: &Value, row: &mut Row<'_>) {
        let usage = &message["usage"];
        let tokens = Tokens {
            input_tokens: sum([&usage["input"], &usage["cacheRead"], &usage["cacheWrite"]]),
            cached_tokens: number(&usage["cacheRead"]),
            output_tokens: number(&usage["output"]),
        };
        if tokens != Tokens::default() {
            let (model, cache_write_tokens) =
                (message["model"].as_str().map(str::to_owned), number(&usage["cacheWrite"]));
            row.usage(Some(text(id)), ModelCall { tokens, cache_write_tokens, model, ..ModelCall::default() }, None);
        }
        if message["stopReason"] == "error" {
            return self.read_error(text(&message["errorMessage"]), row);
        }
        self.errors_in_a_row = 0;
        let blocks = |kind| items(&message["content"]).iter().filter(move |block| block["type"] == kind);
        blocks("text").for_each(|block| row.say(text(&block["text"])));
        let goes_on = message["stopReason"] != "aborted" && blocks("toolCall").next().is_some();
        row.enter(if goes_on { Activity::Thinking } else { Activity::Idle });
        for call in blocks("toolCall").filter(|_| goes_on) {
            row.open_call(&call["id"], &call["name"], input_text(&call["arguments"]));
        }
    }

    /// pi keeps only an error's words, which most providers start with the status.
    fn read_error(&mut self, error: String, row: &mut Row<'_>) {
        self.errors_in_a_row += 1;
        let status = error.split_once(' ').and_then(|(first, _)| first.parse().ok());
        let provider_error = classify(status, &error, row.time());
        let is_retried = provider_error.is_some_and(|error| error.kind.is_transient())
            || RETRIED.iter().any(|word| error.to_lowercase().contains(word));
        if is_retried {
            row.retry(error, provider_error);
        } else {
            row.fail(error, provider_error, matches!(status, Some(400 | 413)));
        }
    }
}
