//! Reads the JSON of transcripts and model calls, where any field may be missing.

use regex::bytes::{Captures, Regex};
use serde::de::{Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use std::sync::LazyLock;

/// What to do with one field of an object.
pub enum Field {
    Read,
    Skip,
    /// Read only if its JSON text matches.
    ReadIf(&'static Regex),
}

/// Reads the fields of an object that `choose` picks by name. Skipping is several times faster than reading, and most
/// of a transcript is fields that nothing here uses.
pub fn chosen_fields(bytes: &[u8], choose: fn(&str) -> Field) -> Option<Value> {
    let read = |bytes: &[u8]| {
        let mut reader = serde_json::Deserializer::from_slice(bytes);
        reader.deserialize_map(ChosenFields(choose)).ok().filter(|_| reader.end().is_ok())
    };
    read(bytes).or_else(|| read(&without_lone_surrogates(bytes)))
}

struct ChosenFields(fn(&str) -> Field);

impl<'de> Visitor<'de> for ChosenFields {
    type Value = Value;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut chosen = Map::new();
        while let Some(name) = fields.next_key::<String>()? {
            let value = match self.0(&name) {
                Field::Read => Some(fields.next_value()?),
                Field::Skip => fields.next_value::<IgnoredAny>().map(|_| None)?,
                Field::ReadIf(pattern) => {
                    let json =
                        Some(fields.next_value::<&RawValue>()?.get()).filter(|json| pattern.is_match(json.as_bytes()));
                    json.map(serde_json::from_str).transpose().map_err(A::Error::custom)?
                }
            };
            chosen.extend(value.map(|value| (name, value)));
        }
        Ok(Value::Object(chosen))
    }
}

/// JavaScript cuts text between the two halves of an emoji, and writes the half that is left. That is not Unicode.
fn without_lone_surrogates(json: &[u8]) -> Vec<u8> {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i-u)\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f]..))").expect("a valid pattern"));
    let mend = |found: &Captures<'_>| if found.get(1).is_some() { br"\ufffd".to_vec() } else { found[0].to_vec() };
    ESCAPE.replace_all(json, mend).into_owned()
}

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
