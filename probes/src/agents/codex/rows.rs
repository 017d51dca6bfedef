//! Reads the rows of Codex's rollout files.

use super::errors::{is_invalid_request, provider_error};
use crate::agents::adapter::Reading;
use crate::agents::transcript::Format;
use crate::agents::turn::Row;
use crate::json::{content_text, number, text};
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, ModelCall, ProviderError, ProviderErrorKind, Quota, QuotaWindow, Tokens};
use serde_json::Value;
use std::time::Duration;

/// Rows and payloads that hold no step, usage or state, or repeat another row.
const BOOKKEEPING: [&str; 21] = [
    "additional_tools",
    "agent_message",
    "agent_reasoning",
    "agent_reasoning_raw_content",
    "compaction",
    "context_compacted",
    "entered_review_mode",
    "exec_command_end",
    "exited_review_mode",
    "ghost_snapshot",
    "inter_agent_communication_metadata",
    "mcp_tool_call_end",
    "message",
    "patch_apply_end",
    "reasoning",
    "thread_rolled_back",
    "thread_settings_applied",
    "user_message",
    "web_search_call",
    "web_search_end",
    "world_state",
];

#[derive(Default)]
pub struct Thread {
    pub kind: ThreadKind,
    /// What a sub-agent's parent calls it.
    pub name: Option<String>,
    pub last_call_at: Option<Timestamp>,
    /// When the newest turn was aborted, if it was.
    pub aborted_at: Option<Timestamp>,
    items: ItemState,
    model: Option<String>,
    context_limit: Option<u64>,
    quotas: Vec<Quota>,
    /// This version writes `token_usage_record`, and `token_count` only repeats it.
    has_usage_records: bool,
}

/// Whether Codex writes `item_completed` rows. They are preferred to a call's output, whose wrapping differs every
/// time.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum ItemState {
    #[default]
    NoneSeen,
    Written,
    ForOpenCall,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ThreadKind {
    #[default]
    Main,
    SubAgent,
    /// A sub-agent's file starts with a copy of its parent's, under new timestamps.
    CopyOfParent,
}

impl Format for Thread {
    fn read_row(&mut self, value: &Value, mut row: Row<'_>) {
        let payload = &value["payload"];
        row.is_sub_agent = self.kind != ThreadKind::Main;
        match value["type"].as_str().unwrap_or_default() {
            "session_meta" if self.kind != ThreadKind::Main => self.kind = ThreadKind::CopyOfParent,
            "session_meta" if payload["source"].get("subagent").is_some() => {
                self.kind = ThreadKind::SubAgent;
                self.name = payload["agent_path"].as_str().map(|path| path.trim_start_matches("/root/").to_owned());
            }
            "session_meta" => {
                let version = payload["cli_version"].as_str().map(str::to_owned);
                row.readings.push(Reading::Conversation { id: text(&payload["id"]), version });
            }
            "inter_agent_communication_metadata" if self.kind == ThreadKind::CopyOfParent => {
                self.kind = ThreadKind::SubAgent;
                row.enter(Activity::Thinking);
            }
            "turn_context" => self.model = payload["model"].as_str().map(str::to_owned),
            _ if row.is_history || self.kind == ThreadKind::CopyOfParent => {}
            "token_usage_record" => {
                self.has_usage_records = true;
                self.model = payload["model"].as_str().map(str::to_owned).or(self.model.take());
                self.read_usage(payload["response_id"].as_str().map(str::to_owned), &payload["usage"], &mut row);
            }
            "compacted" => row.report(Reading::Compacted { is_counted: true }),
            "event_msg" => self.read_event(payload, &mut row),
            "response_item" => self.read_response_item(payload, &mut row),
            kind => skip(kind, &mut row),
        }
    }
}

fn skip(kind: &str, row: &mut Row<'_>) {
    if !BOOKKEEPING.contains(&kind) {
        row.unknown(kind);
    }
}

impl Thread {
    fn read_usage(&mut self, id: Option<String>, usage: &Value, row: &mut Row<'_>) {
        let tokens = Tokens {
            input_tokens: number(&usage["input_tokens"]),
            cached_tokens: number(&usage["cached_input_tokens"]),
            output_tokens: number(&usage["output_tokens"]),
        };
        let cache_write_tokens = number(&usage["cache_write_input_tokens"]);
        self.last_call_at = row.at;
        let call = ModelCall { tokens, cache_write_tokens, model: self.model.clone(), ..ModelCall::default() };
        row.usage(id, call, self.context_limit);
    }

    fn read_event(&mut self, event: &Value, row: &mut Row<'_>) {
        let limit = event["model_context_window"].as_u64().or(event["info"]["model_context_window"].as_u64());
        self.context_limit = limit.or(self.context_limit);
        match event["type"].as_str().unwrap_or_default() {
            "token_count" => {
                let info = &event["info"];
                if !self.has_usage_records && info.is_object() {
                    self.read_usage(Some(info["total_token_usage"].to_string()), &info["last_token_usage"], row);
                }
                let limits = &event["rate_limits"];
                self.quotas = quota(&limits["primary"]).into_iter().chain(quota(&limits["secondary"])).collect();
                row.readings.extend(self.quotas.iter().cloned().map(Reading::Quota));
            }
            "task_started" => {
                self.aborted_at = None;
                row.enter(Activity::Thinking);
            }
            "task_complete" if event["error"].is_object() => self.read_error(&event["error"], row),
            "task_complete" => row.enter(Activity::Idle),
            "turn_aborted" => {
                self.aborted_at = row.at;
                row.enter(Activity::Idle);
            }
            "user_message" if self.items == ItemState::NoneSeen => row.prompt(text(&event["message"])),
            "item_completed" if event["item"]["type"] == "UserMessage" => {
                self.items = ItemState::Written;
                row.prompt(content_text(&event["item"]["content"]));
            }
            "item_completed" => {
                if let Some(call) = item_call(event) {
                    self.items = ItemState::ForOpenCall;
                    // A command that was refused an approval has failed without ever having had a process.
                    let item = &event["item"];
                    let never_ran =
                        item["source"] == "agent" && item["status"] == "failed" && item["exit_code"].is_null();
                    row.step(&item["id"], call, item["status"] == "declined" || never_ran);
                }
            }
            kind => skip(kind, row),
        }
    }

    fn read_error(&self, error: &Value, row: &mut Row<'_>) {
        let (info, message) = (&error["codex_error_info"], text(&error["message"]));
        if info == "session_budget_exceeded" {
            row.report(Reading::OwnLimit("the token budget of its session".to_owned()));
        }
        let reset = |kind| Quota::last_reset(&self.quotas).filter(|_| kind == ProviderErrorKind::QuotaSpent);
        let provider_error = provider_error(info, &message, row.time())
            .map(|ProviderError { kind, until }| ProviderError { kind, until: reset(kind).or(until) });
        let is_invalid = is_invalid_request(info, &message);
        row.fail(message, provider_error, is_invalid);
    }

    fn read_response_item(&mut self, item: &Value, row: &mut Row<'_>) {
        match item["type"].as_str().unwrap_or_default() {
            "message" if item["role"] == "assistant" => row.say(content_text(&item["content"])),
            "message" => {
                let message = content_text(&item["content"]);
                if let Some((_, said)) = message.strip_prefix("<hook_prompt").and_then(|rest| rest.split_once('>')) {
                    row.inject("a Stop hook", said.trim_end_matches("</hook_prompt>").to_owned());
                }
            }
            "function_call" | "custom_tool_call" | "tool_search_call" => {
                self.items = self.items.min(ItemState::Written);
                row.note_answer();
                let input = text(item.get("arguments").unwrap_or(&item["input"]));
                let tool = item.get("name").unwrap_or(&item["type"]);
                row.open_call(&item["call_id"], tool, command_in(&input).unwrap_or(input));
            }
            "function_call_output" | "custom_tool_call_output" | "tool_search_output" => {
                let output = content_text(item.get("output").unwrap_or(&item["tools"]));
                // A command's item may be written just after its output.
                let has_item = self.items == ItemState::ForOpenCall
                    || self.items == ItemState::Written && output.contains("\"chunk_id\":");
                let is_step = !has_item && !is_still_running(&output);
                if let Some(call) = row.close_call(&item["call_id"]).filter(|_| is_step) {
                    row.step(&item["call_id"], Call { output, ..call }, false);
                }
            }
            kind => skip(kind, row),
        }
    }
}

/// The shell command in a call's arguments, or in the script that Codex wraps them in.
fn command_in(input: &str) -> Option<String> {
    let literal = input.split_once("cmd")?.1.split_once(':')?.1;
    serde_json::Deserializer::from_str(literal).into_iter().next()?.ok()
}

/// Codex polls a long command every few seconds. Only the command's end counts as a step.
fn is_still_running(output: &str) -> bool {
    let marks = ["Process running with session ID", "Script running with cell ID", "\"session_id\":"];
    marks.iter().any(|mark| output.contains(mark))
}

fn item_call(payload: &Value) -> Option<Call> {
    let item = &payload["item"];
    let (tool, input, output) = match item["type"].as_str()? {
        "CommandExecution" => ("shell", text(item["command"].as_array()?.last()?), text(&item["aggregated_output"])),
        "FileChange" => ("apply_patch", text(&item["changes"]), text(&item["status"])),
        "McpToolCall" => (item["tool"].as_str()?, text(&item["arguments"]), content_text(&item["result"]["content"])),
        _ => return None,
    };
    let started = payload["started_at_ms"].as_u64().unwrap_or(u64::MAX);
    let duration = Duration::from_millis(number(&payload["completed_at_ms"]).saturating_sub(started));
    let failed = item["status"] != "completed";
    Some(Call { lacks_status: false, tool: tool.to_owned(), input, output, failed, duration })
}

fn quota(limit: &Value) -> Option<Quota> {
    Some(Quota {
        window: QuotaWindow::lasting(limit["window_minutes"].as_f64()?),
        used: limit["used_percent"].as_f64()? / 100.0,
        resets_at: limit["resets_at"].as_i64().and_then(|second| Timestamp::from_second(second).ok()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agents::transcript::Rows;
    use serde_json::json;

    #[test]
    fn a_command_is_one_step_whether_its_item_comes_before_or_after_its_output() {
        let item = |item: Value| json!({ "type": "event_msg", "payload": { "type": "item_completed", "item": item } });
        let response = |kind: &str| json!({ "type": "response_item", "payload": { "type": kind, "call_id": "c", "output": r#"{"chunk_id":"1"}"# } });
        let prompt = item(json!({ "type": "UserMessage" }));
        let command = item(json!({ "type": "CommandExecution", "command": ["ls"] }));
        let (call, output) = (response("custom_tool_call"), response("custom_tool_call_output"));
        for rows in [[&prompt, &call, &command, &output], [&prompt, &call, &output, &command]] {
            let mut reader = Rows::<Thread>::new("rollout".as_ref(), false, Timestamp::UNIX_EPOCH);
            let mut readings = Vec::new();
            for row in rows {
                reader.read_row(row, &mut readings);
            }
            assert_eq!(readings.iter().filter(|reading| matches!(reading, Reading::Step { .. })).count(), 1);
        }
    }
}
