//! One scripted turn as the event stream of each provider's API.

use crate::provider::Turn;
use loopwarden_model::Tokens;
use serde_json::{Value, json};

pub struct Answer {
    pub id: u64,
    pub turn: Turn,
    pub tokens: Tokens,
}

/// Codex lists its tools among the input items.
pub fn offers_tools(request: &Value) -> bool {
    let holders = request["input"].as_array().into_iter().flatten().chain([request]);
    holders.filter_map(|holder| holder["tools"].as_array()).any(|tools| !tools.is_empty())
}

impl Answer {
    pub fn stream(&self, path: &str, request: &Value) -> String {
        let events = match path.rsplit('/').next().unwrap() {
            "messages" => self.anthropic(&request["model"]),
            "responses" => self.responses(),
            "completions" => self.chat(),
            _ => self.gemini(),
        };
        let frame = |event: &Value| match event["type"].as_str() {
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        };
        events.iter().map(frame).collect()
    }

    /// The tool to call with its input, or the text to say.
    fn call(&self, shell_tool: &'static str) -> Result<(&str, Value), &str> {
        match &self.turn {
            Turn::Shell(command) => Ok((shell_tool, json!({ "command": command, "description": "a scripted step" }))),
            Turn::Tool(name, input) => Ok((name, input.clone())),
            Turn::Say(text) => Err(text),
            Turn::Delegated(_) | Turn::Fail(_) | Turn::Limit(_) | Turn::Hang => unreachable!("these have no stream"),
        }
    }

    fn chat(&self) -> Vec<Value> {
        let Self { id, tokens, .. } = self;
        let (delta, finish_reason) = match self.call("bash") {
            Ok((name, input)) => {
                let function = json!({ "name": name, "arguments": input.to_string() });
                (
                    json!({ "tool_calls": [{ "index": 0, "id": format!("call_{id}"), "type": "function", "function": function }] }),
                    "tool_calls",
                )
            }
            Err(text) => (json!({ "content": text }), "stop"),
        };
        let details = json!({ "cached_tokens": tokens.cached_tokens });
        let usage = json!({ "prompt_tokens": tokens.input_tokens, "prompt_tokens_details": details, "completion_tokens": tokens.output_tokens });
        vec![
            json!({ "id": id.to_string(), "choices": [{ "index": 0, "delta": delta, "finish_reason": finish_reason }], "usage": usage }),
        ]
    }

    fn gemini(&self) -> Vec<Value> {
        let part = match self.call("run_shell_command") {
            Ok((name, input)) => json!({ "functionCall": { "name": name, "args": input } }),
            Err(text) => json!({ "text": text }),
        };
        let Tokens { input_tokens, cached_tokens, output_tokens } = self.tokens;
        let usage = json!({ "promptTokenCount": input_tokens, "cachedContentTokenCount": cached_tokens, "candidatesTokenCount": output_tokens });
        vec![
            json!({ "candidates": [{ "content": { "role": "model", "parts": [part] }, "finishReason": "STOP" }], "usageMetadata": usage }),
        ]
    }

    fn anthropic(&self, model: &Value) -> Vec<Value> {
        let Self { id, tokens, .. } = self;
        let (block, delta, stop_reason) = match self.call("Bash") {
            Err(text) => {
                (json!({ "type": "text", "text": "" }), json!({ "type": "text_delta", "text": text }), "end_turn")
            }
            Ok((name, input)) => (
                json!({ "type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": {} }),
                json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
                "tool_use",
            ),
        };
        let uncached = tokens.input_tokens - tokens.cached_tokens;
        let usage =
            json!({ "input_tokens": uncached, "cache_read_input_tokens": tokens.cached_tokens, "output_tokens": 0 });
        let message = json!({ "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model, "content": [], "usage": usage });
        vec![
            json!({ "type": "message_start", "message": message }),
            json!({ "type": "content_block_start", "index": 0, "content_block": block }),
            json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
            json!({ "type": "content_block_stop", "index": 0 }),
            json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": { "output_tokens": tokens.output_tokens } }),
            json!({ "type": "message_stop" }),
        ]
    }

    fn responses(&self) -> Vec<Value> {
        let Self { id, tokens, .. } = self;
        let item = match self.call("exec_command") {
            Err(text) => {
                json!({ "type": "message", "id": format!("msg_{id}"), "role": "assistant", "content": [{ "type": "output_text", "text": text }] })
            }
            Ok(("spawn_agent", input)) => {
                json!({ "type": "function_call", "call_id": format!("call_{id}"), "namespace": "collaboration", "name": "spawn_agent", "arguments": input.to_string() })
            }
            Ok((name, input)) => {
                let input = input.get("command").map_or(input.clone(), |command| json!({ "cmd": command }));
                let program = format!("const result = await tools.{name}({input}); text(result)");
                json!({ "type": "custom_tool_call", "id": format!("ctc_{id}"), "call_id": format!("call_{id}"), "name": "exec", "input": program })
            }
        };
        let usage = json!({
            "input_tokens": tokens.input_tokens,
            "input_tokens_details": { "cached_tokens": tokens.cached_tokens },
            "output_tokens": tokens.output_tokens,
            "total_tokens": tokens.input_tokens + tokens.output_tokens,
        });
        vec![
            json!({ "type": "response.created", "response": { "id": format!("resp_{id}") } }),
            json!({ "type": "response.output_item.done", "output_index": 0, "item": item }),
            json!({ "type": "response.completed", "response": { "id": format!("resp_{id}"), "usage": usage } }),
        ]
    }
}
