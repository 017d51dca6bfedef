//! The step format that any program may append to `LOOPWARDEN_STEPS`, one JSON object a line.

use super::Call;
use loopwarden_model::Tokens;
use serde::Deserialize;
use serde_json::Value;
use std::time::Duration;

/// Unknown fields are ignored, so that a writer may be newer than we are.
#[derive(Deserialize)]
pub struct StepLine {
    pub agent: Option<String>,
    pub pid: Option<i32>,
    pub usage: Option<Tokens>,
    tool: Option<String>,
    #[serde(default)]
    input: Value,
    #[serde(default)]
    output: Value,
    failed: Option<bool>,
    seconds: Option<f64>,
}

/// A string as it is, and any other value as JSON.
pub fn text_of(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

impl StepLine {
    /// `None` for a line that only reports usage.
    pub fn into_call(self) -> Result<Option<Call>, &'static str> {
        let Some(tool) = self.tool else {
            return if self.usage.is_some() { Ok(None) } else { Err("a step needs `tool`") };
        };
        let output = text_of(self.output);
        let failed = self.failed.unwrap_or(output.starts_with("[exit ") && !output.starts_with("[exit 0]"));
        let duration =
            Duration::try_from_secs_f64(self.seconds.unwrap_or(0.0)).map_err(|_| "`seconds` is out of range")?;
        Ok(Some(Call { tool, input: text_of(self.input), output, failed, duration }))
    }
}
