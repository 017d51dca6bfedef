//! The step format that any program may append to `LOOPWARDEN_STEPS`, one JSON object a line.

use super::Call;
use crate::json::text_of;
use loopwarden_model::{ModelCall, Note, Tokens};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::time::Duration;

const LONGEST_STEP: Duration = Duration::from_hours(24 * 366);

/// Unknown fields are ignored, so that a writer may be newer than we are.
#[derive(Deserialize)]
pub struct StepLine {
    pub agent: Option<String>,
    pub pid: Option<i32>,
    usage: Option<Tokens>,
    model: Option<String>,
    pub note: Option<Note>,
    tool: Option<String>,
    #[serde(default)]
    input: Value,
    #[serde(default)]
    output: Value,
    failed: Option<bool>,
    seconds: Option<f64>,
}

/// Parses one line of JSON. Invalid UTF-8 is tolerated, since a program may print a tool's raw bytes.
pub fn parse_line<T: DeserializeOwned>(line: &[u8]) -> Result<T, String> {
    let text = String::from_utf8_lossy(line);
    if !text.starts_with('{') {
        return Err("it is not a JSON object".to_owned());
    }
    serde_json::from_str(&text).map_err(|error| error.to_string().replace(" at line 1 column ", " at column "))
}

impl StepLine {
    fn duration(&self) -> Result<Option<Duration>, &'static str> {
        let within_bounds = |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|taken| *taken <= LONGEST_STEP);
        self.seconds
            .map(|seconds| within_bounds(seconds).ok_or("`seconds` must be between zero and a year"))
            .transpose()
    }

    /// On a line that is also a step, `seconds` is the tool's time and not the model's.
    pub fn model_call(&self) -> Result<Option<ModelCall>, &'static str> {
        let duration = self.duration()?.filter(|_| self.tool.is_none());
        Ok(self.usage.map(|tokens| ModelCall { tokens, model: self.model.clone(), duration, ..ModelCall::default() }))
    }

    /// `None` for a line that only reports usage or a note.
    pub fn call(self) -> Result<Option<Call>, &'static str> {
        let duration = self.duration()?.unwrap_or_default();
        let Some(tool) = self.tool else {
            return if self.usage.is_some() || self.note.is_some() { Ok(None) } else { Err("a step needs `tool`") };
        };
        let output = text_of(self.output);
        let failed = self.failed.unwrap_or(output.starts_with("[exit ") && !output.starts_with("[exit 0]"));

        let lacks_status = self.failed.is_none() && !output.starts_with("[exit ");
        Ok(Some(Call { lacks_status, tool, input: text_of(self.input), output, failed, duration }))
    }
}
