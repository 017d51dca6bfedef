//! Reads the rows of Claude Code's transcripts. Each block of a model's answer has a row of its own.

use super::background::{Background, TASK_FIELD};
use super::errors::{is_invalid_request, provider_error};
use crate::agents::adapter::Reading;
use crate::agents::transcript::Format;
use crate::agents::turn::Row;
use crate::json::{Field, content_text, input_text, items, number, sum, text};
use crate::steps::Call;
use loopwarden_model::{Activity, ModelCall, Tokens};
use serde_json::Value;

/// Rows that hold no step, usage or state. `progress` repeats what sub-agents' own transcripts have.
const BOOKKEEPING: [&str; 21] = [
    "agent-color",
    "agent-name",
    "agent-setting",
    "ai-title",
    "api-request",
    "api-request-blob",
    "api-request-route",
    "api-request-shape",
    "atis-latch",
    "call-started",
    "custom-title",
    "file-history-snapshot",
    "last-prompt",
    "mode",
    "permission-mode",
    "pr-link",
    "progress",
    "summary",
    "tag",
    "tools-used",
    "worktree-state",
];
/// How the rows begin that record what a person ran in Claude Code itself. The model is not called for them.
const LOCAL_MARKS: [&str; 4] = ["<command-name>", "<local-command-", "<bash-input>", "<bash-std"];
/// How versions without `toolDenialKind` word a refusal.
const DENIAL_MARKS: [&str; 3] =
    ["Claude requested permissions to", "The user doesn't want to proceed", "Permission to use "];

#[derive(Default)]
pub struct Thread {
    pub background: Background,
    /// The value of `--max-budget-usd`.
    budget: Option<f64>,
}

impl Format for Thread {
    fn field(name: &str) -> Field {
        match name {
            "toolUseResult" => Field::ReadIf(&TASK_FIELD),
            "cwd" | "data" | "gitBranch" | "params" | "parentUuid" | "requestId" | "sessionId" | "shape" | "slug"
            | "snapshot" | "userType" | "uuid" | "version" => Field::Skip,
            _ => Field::Read,
        }
    }

    fn read_row(&mut self, value: &Value, mut row: Row<'_>) {
        // Before 2.0, sub-agents wrote into their parent's file.
        row.is_sub_agent |= value["isSidechain"] == true;
        let attachment = &value["attachment"];
        match value["type"].as_str().unwrap_or_default() {
            _ if row.is_history => {}
            "assistant" if value["isApiErrorMessage"] == true => {
                let error = content_text(&value["message"]["content"]);
                row.fail(error.clone(), provider_error(value, &error, row.time()), is_invalid_request(value));
            }
            "assistant" => self.read_answer(&value["message"], &mut row),
            "user" if blocks(&value["message"], "tool_result").next().is_some() => self.read_results(value, &mut row),
            "user" => self.read_input(value, &mut row),
            "system" => read_system_row(value, &mut row),
            "queue-operation" => self.background.read_notification(value["content"].as_str().unwrap_or_default()),
            "attachment" => match attachment["type"].as_str().unwrap_or_default() {
                "max_turns_reached" => row.report(Reading::OwnLimit(format!("--max-turns {}", attachment["maxTurns"]))),
                "budget_usd" => self.budget = attachment["total"].as_f64(),
                _ => {}
            },
            // This row has no time. In a conversation's history it is harmless, since no budget has been read there.
            "cost-state" => {
                if let Some(budget) = self.budget.filter(|budget| value["totalCostUSD"].as_f64() >= Some(*budget)) {
                    row.report(Reading::OwnLimit(format!("--max-budget-usd {budget}")));
                }
            }
            kind if BOOKKEEPING.contains(&kind) => {}
            kind => row.unknown(kind),
        }
    }
}

fn blocks<'a>(message: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    items(&message["content"]).iter().filter(move |block| block["type"] == kind)
}

impl Thread {
    fn read_answer(&mut self, message: &Value, row: &mut Row<'_>) {
        if message["model"] != "<synthetic>" {
            if message["usage"].is_object() {
                row.usage(message["id"].as_str().map(str::to_owned), model_call(message), None);
            }
            blocks(message, "text").for_each(|block| row.say(text(&block["text"])));
            self.background.note_model_call();
        }
        let has_ended = matches!(message["stop_reason"].as_str(), Some("end_turn" | "stop_sequence" | "refusal"));
        row.enter(if has_ended { Activity::Idle } else { Activity::Thinking });
        for block in blocks(message, "tool_use") {
            row.open_call(&block["id"], &block["name"], input_text(&block["input"]));
        }
    }

    fn read_results(&mut self, value: &Value, row: &mut Row<'_>) {
        for block in blocks(&value["message"], "tool_result") {
            let Some(call) = row.close_call(&block["tool_use_id"]) else { continue };
            self.background.read_result(&call, &value["toolUseResult"]);
            let output = content_text(&block["content"]);
            let failed = block["is_error"] == true;
            let is_refusal =
                value["toolDenialKind"].is_string() || DENIAL_MARKS.iter().any(|mark| output.starts_with(mark));
            row.step(&block["tool_use_id"], Call { output, failed, ..call }, failed && is_refusal);
        }
    }

    /// Most rows of the user's kind are not a person's prompt.
    fn read_input(&mut self, value: &Value, row: &mut Row<'_>) {
        let text = content_text(&value["message"]["content"]);
        let origin = &value["origin"];
        // A person set the schedule, so its prompt is theirs.
        let is_scheduled = origin["subkind"] == "scheduled-trigger" || value["turnOrigin"] == "scheduled";
        let source = if is_scheduled || origin["kind"] == "human" && value["isMeta"] != true {
            return row.prompt(text);
        } else if text.starts_with("[Request interrupted by user") {
            return row.enter(Activity::Idle);
        } else if value["isCompactSummary"] == true || LOCAL_MARKS.iter().any(|mark| text.starts_with(mark)) {
            return;
        } else if text.starts_with("<task-notification>") {
            self.background.read_notification(&text);
            "a background task"
        } else if value["hookFeedback"].is_object() || text.starts_with("Stop hook feedback:") {
            "a Stop hook"
        } else if value["isMeta"] == true
            || matches!(origin["kind"].as_str(), Some("auto-continuation" | "task-notification"))
        {
            "Claude Code"
        } else {
            return row.prompt(text);
        };
        row.inject(source, text.trim_start_matches("Stop hook feedback:").to_owned());
        row.enter(Activity::Thinking);
    }
}

fn read_system_row(value: &Value, row: &mut Row<'_>) {
    match value["subtype"].as_str().unwrap_or_default() {
        "api_error" => {
            // Older versions record the whole response, and its headers name the account.
            let error = &value["error"];
            let error = text(error.get("formatted").or(error.get("error")).unwrap_or(error));
            row.retry(error.clone(), provider_error(value, &error, row.time()));
        }
        "compact_boundary" => row.report(Reading::Compacted { is_counted: false }),
        "turn_duration" if row.turn.activity() == Some(Activity::Thinking) => row.enter(Activity::Idle),
        _ => {}
    }
}

fn model_call(message: &Value) -> ModelCall {
    let usage = &message["usage"];
    let (cached, written) = (&usage["cache_read_input_tokens"], &usage["cache_creation_input_tokens"]);
    let input_tokens = sum([&usage["input_tokens"], cached, written]);
    ModelCall {
        tokens: Tokens { input_tokens, cached_tokens: number(cached), output_tokens: number(&usage["output_tokens"]) },
        cache_write_tokens: number(written),
        hour_cache_write_tokens: number(&usage["cache_creation"]["ephemeral_1h_input_tokens"]),
        is_fast: usage["speed"] == "fast",
        model: message["model"].as_str().map(str::to_owned),
        ..ModelCall::default()
    }
}
