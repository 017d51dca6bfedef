//! Reads the JSON of transcripts and model calls, where any field may be missing.

use serde_json::Value;

/// A string as it is, and any other value as JSON.
pub fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

pub fn text(value: &Value) -> String {
    text_of(value.clone())
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

pub fn sum<'a>(values: impl IntoIterator<Item = &'a Value>) -> u64 {
    values.into_iter().map(number).fold(0, u64::saturating_add)
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Content is a string or a list of blocks. A block with no text, such as an image, counts by its JSON.
pub fn content_text(content: &Value) -> String {
    let Some(blocks) = content.as_array() else { return text(content) };
    blocks.iter().map(|block| text(block.get("text").unwrap_or(block))).collect::<Vec<_>>().join("\n")
}

/// For a shell call, only the command, since the model rewords the description each time.
pub fn input_text(input: &Value) -> String {
    let is_shell_field =
        |key: &String| matches!(&**key, "command" | "description" | "timeout" | "run_in_background" | "is_background");
    let is_shell_call = input.as_object().is_some_and(|fields| fields.keys().all(is_shell_field));
    text(if is_shell_call && input["command"].is_string() { &input["command"] } else { input })
}
