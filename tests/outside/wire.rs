//! One scripted turn as the event stream of each provider's API.
//!
//! As with real models, an answer thinks first, speaks before it calls a tool, and has its final usage only at its end.

use crate::provider::Turn;
use loopwarden_model::Tokens;
use serde_json::{Value, json};

const THOUGHT: &str = "Weighing the options.";
const PREAMBLE: &str = "One moment.";
/// The part of an answer's output tokens that is thinking, where an API counts that apart.
const THINKING_TOKENS: u64 = 11;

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

pub fn is_codex_compaction(request: &Value) -> bool {
    request["input"].as_array().and_then(|items| items.last()).is_some_and(|last| last["type"] == "compaction_trigger")
}

impl Answer {
    pub fn stream(&self, path: &str, request: &Value) -> Vec<String> {
        let events = match path.rsplit('/').next().unwrap() {
            "messages" => self.anthropic(&request["model"]),
            "responses" => self.responses(is_codex_compaction(request)),
            "completions" => self.chat(request),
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
            _ => unreachable!("the other turns have no stream"),
        }
    }

    fn chat(&self, request: &Value) -> Vec<Value> {
        let Self { id, tokens, .. } = self;
        let mut offered = request["tools"].as_array().into_iter().flatten();
        let is_qwen = offered.any(|tool| tool["function"]["name"] == "run_shell_command");
        let (delta, finish_reason) = match self.call(if is_qwen { "run_shell_command" } else { "bash" }) {
            Ok((name, input)) => {
                let function = json!({ "name": name, "arguments": input.to_string() });
                (
                    json!({ "tool_calls": [{ "index": 0, "id": format!("call_{id}"), "type": "function", "function": function }] }),
                    "tool_calls",
                )
            }
            Err(text) => (json!({ "content": text }), "stop"),
        };
        let usage = json!({
            "prompt_tokens": tokens.input_tokens,
            "prompt_tokens_details": { "cached_tokens": tokens.cached_tokens },
            "completion_tokens": tokens.output_tokens,
            "completion_tokens_details": { "reasoning_tokens": self.thinking_tokens() },
        });
        let chunk = |delta: Value| json!({ "id": id.to_string(), "choices": [{ "index": 0, "delta": delta }] });
        let mut chunks = vec![chunk(json!({ "reasoning_content": THOUGHT }))];
        chunks.extend(self.preamble().map(|text| chunk(json!({ "content": text }))));
        chunks.push(chunk(delta));
        chunks.push(json!({ "id": id.to_string(), "choices": [{ "index": 0, "delta": {}, "finish_reason": finish_reason }], "usage": usage }));
        chunks
    }

    fn preamble(&self) -> Option<&'static str> {
        self.call("").is_ok().then_some(PREAMBLE)
    }

    fn thinking_tokens(&self) -> u64 {
        THINKING_TOKENS.min(self.tokens.output_tokens)
    }

    fn gemini(&self) -> Vec<Value> {
        let part = match self.call("run_shell_command") {
            Ok((name, input)) => json!({ "functionCall": { "name": name, "args": input } }),
            Err(text) => json!({ "text": text }),
        };
        let Tokens { input_tokens, cached_tokens, output_tokens } = self.tokens;
        let chunk = |part: Value, said: u64| {
            let usage = json!({
                "promptTokenCount": input_tokens,
                "cachedContentTokenCount": cached_tokens,
                "thoughtsTokenCount": self.thinking_tokens(),
                "candidatesTokenCount": said,
            });
            json!({ "candidates": [{ "content": { "role": "model", "parts": [part] } }], "usageMetadata": usage })
        };
        let mut chunks = vec![chunk(json!({ "text": THOUGHT, "thought": true }), 0)];
        chunks.extend(self.preamble().map(|text| chunk(json!({ "text": text }), 1)));
        chunks.push_mut(chunk(part, output_tokens - self.thinking_tokens()))["candidates"][0]["finishReason"] =
            "STOP".into();
        chunks
    }

    fn anthropic(&self, model: &Value) -> Vec<Value> {
        let Self { id, tokens, .. } = self;
        let text = |text: &str| (json!({ "type": "text", "text": "" }), json!({ "type": "text_delta", "text": text }));
        let (last, stop_reason) = match self.call("Bash") {
            Err(said) => (text(said), "end_turn"),
            Ok((name, input)) => {
                let block = json!({ "type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": {} });
                ((block, json!({ "type": "input_json_delta", "partial_json": input.to_string() })), "tool_use")
            }
        };
        let thinking = (
            json!({ "type": "thinking", "thinking": "", "signature": "made-up" }),
            json!({ "type": "thinking_delta", "thinking": THOUGHT }),
        );
        let uncached = tokens.input_tokens - tokens.cached_tokens;
        let usage = json!({
            "input_tokens": uncached - uncached / 2,
            "cache_creation_input_tokens": uncached / 2,
            "cache_creation": { "ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": uncached / 2 },
            "cache_read_input_tokens": tokens.cached_tokens,
            "output_tokens": tokens.output_tokens.min(1),
        });
        let message = json!({ "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": model, "content": [], "usage": usage });
        let mut events = vec![json!({ "type": "message_start", "message": message })];
        for (index, (block, delta)) in [thinking].into_iter().chain(self.preamble().map(text)).chain([last]).enumerate()
        {
            events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
            events.push(json!({ "type": "content_block_delta", "index": index, "delta": delta }));
            events.push(json!({ "type": "content_block_stop", "index": index }));
        }
        events.push(json!({ "type": "message_delta", "delta": { "stop_reason": stop_reason }, "usage": { "output_tokens": tokens.output_tokens } }));
        events.push(json!({ "type": "message_stop" }));
        events
    }

    fn responses(&self, is_compaction: bool) -> Vec<Value> {
        let Self { id, tokens, .. } = self;
        let message = |text: &str| json!({ "type": "message", "id": format!("msg_{id}"), "role": "assistant", "content": [{ "type": "output_text", "text": text }] });
        let item = match self.call("exec_command") {
            Err(_) if is_compaction => json!({ "type": "compaction", "encrypted_content": "made-up" }),
            Err(text) => message(text),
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
            "output_tokens_details": { "reasoning_tokens": self.thinking_tokens() },
            "total_tokens": tokens.input_tokens + tokens.output_tokens,
        });
        let reasoning = json!({ "type": "reasoning", "id": format!("rs_{id}"), "summary": [{ "type": "summary_text", "text": THOUGHT }] });
        let items = [reasoning].into_iter().chain(self.preamble().map(message)).chain([item]).enumerate();
        let mut events = vec![json!({ "type": "response.created", "response": { "id": format!("resp_{id}") } })];
        events.extend(
            items.map(
                |(index, item)| json!({ "type": "response.output_item.done", "output_index": index, "item": item }),
            ),
        );
        events
            .push(json!({ "type": "response.completed", "response": { "id": format!("resp_{id}"), "usage": usage } }));
        events
    }
}
