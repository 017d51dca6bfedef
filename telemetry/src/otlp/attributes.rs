//! Attribute values, and the names from OpenTelemetry's conventions for generative AI, which are still changing.

use jiff::Timestamp;
use loopwarden_model::{AgentKind, AgentReport, ModelCall};
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use serde_json::{Value, json};

pub fn any(value: Value) -> Option<AnyValue> {
    let value = match value {
        Value::Null => return None,
        Value::Bool(flag) => any_value::Value::BoolValue(flag),
        Value::Number(number) if number.is_i64() => any_value::Value::IntValue(number.as_i64()?),
        Value::Number(number) => any_value::Value::DoubleValue(number.as_f64()?),
        Value::String(text) => any_value::Value::StringValue(text),
        other => any_value::Value::StringValue(other.to_string()),
    };
    Some(AnyValue { value: Some(value) })
}

pub fn pair(key: impl Into<String>, value: impl Into<Value>) -> Option<KeyValue> {
    Some(KeyValue { key: key.into(), value: Some(any(value.into())?), ..KeyValue::default() })
}

/// The fields of JSON objects, without the null fields.
pub fn pairs(objects: impl IntoIterator<Item = Value>) -> Vec<KeyValue> {
    let fields = |object| if let Value::Object(fields) = object { Some(fields) } else { None };
    objects.into_iter().filter_map(fields).flatten().filter_map(|(key, value)| pair(key, value)).collect()
}

pub fn nanoseconds(at: Timestamp) -> u64 {
    u64::try_from(at.as_nanosecond()).unwrap_or_default()
}

pub fn invocation(agent: AgentKind) -> (String, Value) {
    (format!("invoke_agent {agent}"), json!({ "gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent }))
}

pub fn agent_identity(agent: &AgentReport) -> Value {
    json!({ "gen_ai.agent.name": agent.name, "gen_ai.conversation.id": agent.conversation })
}

pub fn tool_call(tool: &str) -> (String, Value) {
    (format!("execute_tool {tool}"), json!({ "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool }))
}

pub fn tool_content(input: &str, output: &str) -> Value {
    json!({ "gen_ai.tool.call.arguments": input, "gen_ai.tool.call.result": output })
}

/// No transcript names the provider, so it is inferred from well-known model names.
fn provider(model: &str) -> Option<&'static str> {
    let makers = [("claude", "anthropic"), ("gpt-", "openai"), ("gemini", "gcp.gemini"), ("deepseek", "deepseek")];
    makers.into_iter().find(|(mark, _)| model.contains(mark)).map(|(_, provider)| provider)
}

/// `None` is a call that failed.
pub fn chat(call: Option<&ModelCall>) -> (String, Value) {
    let model = call.and_then(|call| call.model.as_deref());
    let tokens = call.map(|call| call.tokens);
    let attributes = json!({
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": model.and_then(provider),
        "gen_ai.request.model": model,
        "gen_ai.usage.input_tokens": tokens.map(|tokens| tokens.input_tokens),
        "gen_ai.usage.output_tokens": tokens.map(|tokens| tokens.output_tokens),
        "gen_ai.usage.cache_read.input_tokens": tokens.map(|tokens| tokens.cached_tokens),
        "gen_ai.usage.cache_write.input_tokens": call.map(|call| call.cache_write_tokens),
    });
    (model.map_or_else(|| "chat".to_owned(), |model| format!("chat {model}")), attributes)
}
