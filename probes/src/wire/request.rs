//! Reads steps from a request to a model. A request repeats the whole conversation, so only its end is new.

use crate::json::{content_text, input_text, items, text};
use crate::steps::Call;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64;

const MESSAGES_READ: usize = 64;
const PROMPT_READ: usize = 2000;

#[derive(Deserialize)]
pub struct Request<'a> {
    pub model: Option<String>,
    max_tokens: Option<u64>,
    max_output_tokens: Option<u64>,
    max_completion_tokens: Option<u64>,
    #[serde(borrow, default, alias = "contents")]
    messages: Vec<&'a RawValue>,
    /// A list of items, or one prompt.
    #[serde(borrow)]
    input: Option<&'a RawValue>,
}

/// The tool calls and results in one message or item, each with the id that pairs a call with its result.
#[derive(Default)]
struct Message {
    calls: Vec<(String, Call)>,
    results: Vec<(String, Call)>,
    is_from_model: bool,
}

impl Message {
    fn read(message: &Value) -> Self {
        let mut found =
            Self { is_from_model: matches!(message["role"].as_str(), Some("assistant" | "model")), ..Self::default() };
        let mut call = |id: &Value, tool: &Value, input: &Value| {
            let parsed = input.as_str().and_then(|text| serde_json::from_str(text).ok());
            let input = input_text(parsed.as_ref().unwrap_or(input));
            found.calls.push((text(id), Call { tool: text(tool), input, ..Call::default() }));
        };
        let mut result = |id: &Value, output: &Value, failed| {
            let call = Call { output: content_text(output), failed, lacks_status: true, ..Call::default() };
            found.results.push((text(id), call));
        };
        let parts = ["content", "tool_calls", "parts"].into_iter().flat_map(|list| items(&message[list]));
        for part in [message].into_iter().chain(parts) {
            let (asked, answered) = (&part["functionCall"], &part["functionResponse"]);
            match part["type"].as_str().unwrap_or_default() {
                "tool_use" => call(&part["id"], &part["name"], &part["input"]),
                "tool_result" => result(&part["tool_use_id"], &part["content"], part["is_error"] == true),
                "function_call" | "custom_tool_call" => {
                    call(&part["call_id"], &part["name"], part.get("arguments").unwrap_or(&part["input"]));
                }
                "function_call_output" | "custom_tool_call_output" => result(&part["call_id"], &part["output"], false),
                _ if part["function"].is_object() => {
                    call(&part["id"], &part["function"]["name"], &part["function"]["arguments"]);
                }
                _ if part["role"] == "tool" => result(&part["tool_call_id"], &part["content"], false),
                _ if asked.is_object() => call(&asked["name"], &asked["name"], &asked["args"]),
                _ if answered.is_object() => {
                    result(&answered["name"], &answered["response"], answered["response"].get("error").is_some());
                }
                _ => {}
            }
        }
        found
    }
}

impl<'a> Request<'a> {
    /// The output token limit. Each format has its own field for it, and a client may send several.
    pub fn most_output(&self) -> Option<u64> {
        self.max_completion_tokens.or(self.max_output_tokens).or(self.max_tokens)
    }

    pub fn read(body: &'a [u8]) -> Option<Self> {
        let mut request: Self = serde_json::from_slice(body).ok()?;
        if let Some(input) = request.input {
            request.messages = serde_json::from_str(input.get()).unwrap_or_else(|_| vec![input]);
        }
        Some(request)
    }

    /// Equal for the requests of one conversation.
    pub fn thread(&self) -> String {
        let is_system = |message: &str| message[..message.floor_char_boundary(40)].contains("system");
        let opening = self.messages.iter().take(2).map(|message| message.get()).find(|message| !is_system(message));
        xxh3_64(opening.unwrap_or_default().as_bytes()).to_string()
    }

    /// The tool calls whose results this request sends. With none, the prompt and `answer` together are one step.
    pub fn steps(&self, answer: &str) -> Vec<Call> {
        let (mut calls, mut results) = (Vec::new(), Vec::new());
        let has_tools =
            |raw: &str| ["tool_", "function", "\"assistant\"", "\"model\""].iter().any(|mark| raw.contains(mark));
        let newest = self.messages.iter().rev().take(MESSAGES_READ).map(|message| message.get());
        for raw in newest.filter(|raw| has_tools(raw)) {
            let message = Message::read(&serde_json::from_str(raw).unwrap_or_default());
            if !calls.is_empty() && !message.results.is_empty() {
                break;
            }
            calls.splice(..0, message.calls);
            results.splice(..0, message.results);
            if message.is_from_model {
                break;
            }
        }
        let pair = |(id, result): (String, Call)| {
            // When the provider stores the conversation, the call is not repeated here and counts as new.
            let call = calls.extract_if(.., |(call_id, _)| *call_id == id).next();
            let (tool, input) = call.map_or_else(|| ("tool".to_owned(), id), |(_, call)| (call.tool, call.input));
            Call { tool, input, ..result }
        };
        let steps: Vec<_> = results.into_iter().map(pair).collect();
        let last = self.messages.last().map(|message| message.get());
        let Some(last) = last.filter(|_| steps.is_empty() && !answer.is_empty()) else { return steps };
        let digest =
            if last.len() > PROMPT_READ { format!("\n{}", letters(xxh3_64(last.as_bytes()))) } else { String::new() };
        let output = format!("{answer}\n{}{digest}", &last[..last.floor_char_boundary(PROMPT_READ)]);
        vec![Call { tool: "model".to_owned(), output, ..Call::default() }]
    }
}

/// Digits would be masked as an id.
fn letters(number: u64) -> String {
    number.to_string().bytes().map(|digit| char::from(digit - b'0' + b'k')).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_results_are_steps_in_each_format() {
        let formats = [
            (
                "messages",
                r#"{"role":"assistant","content":[{"type":"tool_use","id":"N","name":"sh","input":{"command":"ls N"}}]},{"role":"user","content":[{"type":"tool_result","tool_use_id":"N","content":"out N"}]}"#,
            ),
            (
                "messages",
                r#"{"role":"assistant","tool_calls":[{"id":"N","type":"function","function":{"name":"sh","arguments":"{\"command\":\"ls N\"}"}}]},{"role":"tool","tool_call_id":"N","content":"out N"}"#,
            ),
            (
                "input",
                r#"{"type":"function_call","call_id":"N","name":"sh","arguments":"ls N"},{"type":"function_call_output","call_id":"N","output":"out N"}"#,
            ),
            (
                "contents",
                r#"{"role":"model","parts":[{"functionCall":{"name":"sh","args":{"command":"ls N"}}}]},{"role":"user","parts":[{"functionResponse":{"name":"sh","response":"out N"}}]}"#,
            ),
        ];
        for (list, step) in formats {
            let body = format!(
                r#"{{"{list}":[{{"role":"user","content":"go"}},{},{}]}}"#,
                step.replace('N', "1"),
                step.replace('N', "2")
            );
            let expected = Call {
                tool: "sh".into(),
                input: "ls 2".into(),
                output: "out 2".into(),
                lacks_status: true,
                ..Call::default()
            };
            assert_eq!(Request::read(body.as_bytes()).unwrap().steps("fine"), [expected], "{body}");
        }
    }

    #[test]
    fn a_batch_of_long_prompts_with_one_answer_is_no_loop() {
        let mut memory = crate::steps::Memory::default();
        let news = [1, 2, 2].map(|item| {
            let body = format!(r#"{{"input":"{} item {item}"}}"#, "rules ".repeat(999));
            memory.measure(&Request::read(body.as_bytes()).unwrap().steps("yes")[0]).0.novelty.new_result
        });
        assert_eq!(news, [true, true, false]);
    }
}
