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
            other => panic!("no API ends in {other}"),
        };
        let frame = |event: &Value| match event["type"].as_str() {
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        };
        events.iter().map(frame).collect()
    }

    fn anthropic(&self, model: &Value) -> Vec<Value> {
        let Self { id, tokens, .. } = self;
        let (block, delta, stop_reason) = match &self.turn {
            Turn::Say(text) => {
                (json!({ "type": "text", "text": "" }), json!({ "type": "text_delta", "text": text }), "end_turn")
            }
            Turn::Shell(command) => (
                json!({ "type": "tool_use", "id": format!("toolu_{id}"), "name": "Bash", "input": {} }),
                json!({ "type": "input_json_delta", "partial_json": json!({ "command": command }).to_string() }),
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
        let item = match &self.turn {
            Turn::Say(text) => {
                json!({ "type": "message", "id": format!("msg_{id}"), "role": "assistant", "content": [{ "type": "output_text", "text": text }] })
            }
            Turn::Shell(command) => {
                let program =
                    format!("const result = await tools.exec_command({}); text(result)", json!({ "cmd": command }));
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
