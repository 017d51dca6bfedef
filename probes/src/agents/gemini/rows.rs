//! Reads the rows of Gemini's transcripts. A message is written again, under the same id, each time that it gains something.

use crate::agents::adapter::Reading;
use crate::agents::hooks::without_hint;
use crate::agents::transcript::Format;
use crate::agents::turn::Row;
use crate::json::{content_text, input_text, items, number, sum, text};
use crate::provider_errors::classify;
use crate::steps::Call;
use loopwarden_model::{Activity, ModelCall, Tokens};
use serde_json::Value;

/// The header, and the rows that edit earlier messages, have one of these fields and no type.
const BOOKKEEPING: [&str; 4] = ["sessionId", "$set", "$patch", "$rewindTo"];
const DENIAL_MARKS: [&str; 3] = ["denied by policy", "requires user confirmation", "User denied execution"];
/// Headless Gemini hides the tools that would need an approval, and then answers that they do not exist.
const APPROVED_TOOLS: [&str; 4] = ["run_shell_command", "write_file", "replace", "web_fetch"];

/// Gemini CLI takes this for the window of every Gemini model.
const CONTEXT_LIMIT: u64 = 1 << 20;

#[derive(Default)]
pub struct Thread {
    /// The last prompt, as the person typed it.
    prompt: String,
    /// After a summary, Gemini writes the messages that it keeps again under new ids, and then removes the old ones.
    is_copying: bool,
}

impl Format for Thread {
    fn read_row(&mut self, value: &Value, mut row: Row<'_>) {
        let content = content_text(&value["content"]);
        self.is_copying &= value.get("$patch").is_none() && value.get("model").is_none();
        match value["type"].as_str().unwrap_or_default() {
            _ if row.is_history || self.is_copying => {}
            "user" => self.read_input(value, content, &mut row),
            "gemini" => read_answer(value, content, &mut row),
            "error" => {
                row.fail(content.clone(), classify(None, &content, row.time()), content.contains("INVALID_ARGUMENT"));
            }
            "info" if content.starts_with("Request cancelled") => row.enter(Activity::Idle),
            "info" | "warning" => {}
            "" if BOOKKEEPING.iter().any(|field| value.get(field).is_some()) => {}
            kind => row.unknown(kind),
        }
    }
}

impl Thread {
    fn read_input(&mut self, value: &Value, content: String, row: &mut Row<'_>) {
        let shown = value.get("displayContent").map(content_text);
        if content.starts_with("<session_context>") {
            return;
        } else if content.contains("<state_snapshot>") {
            self.is_copying = true;
            return row.report(Reading::Compacted { is_counted: false });
        } else if shown.as_ref() == Some(&self.prompt) {
            // A hook's words are shown as the prompt that they go on from.
            row.inject("an AfterAgent hook", content);
        } else if content.starts_with("System: ") || content == "Please continue." {
            row.inject("Gemini CLI", content);
        } else if value["content"][0].get("functionResponse").is_none() {
            self.prompt = shown.unwrap_or_else(|| content.clone());
            return row.prompt(content);
        }
        row.enter(Activity::Thinking);
    }
}

fn read_answer(value: &Value, content: String, row: &mut Row<'_>) {
    let calls = items(&value["toolCalls"]);
    // Gemini makes up some answers itself, as after a compaction. Those name no model.
    if calls.is_empty() && value.get("model").is_none() {
        return;
    }
    if let Some(used) = value.get("tokens").filter(|used| used.is_object()) {
        let input_tokens = sum([&used["input"], &used["tool"]]);
        let output_tokens = sum([&used["output"], &used["thoughts"]]);
        let tokens = Tokens { input_tokens, cached_tokens: number(&used["cached"]), output_tokens };
        let call = ModelCall { tokens, model: value["model"].as_str().map(str::to_owned), ..ModelCall::default() };
        row.usage(Some(text(&value["id"])), call, Some(CONTEXT_LIMIT));
    }
    if calls.is_empty() {
        row.enter(if content.is_empty() { Activity::Thinking } else { Activity::Idle });
    }
    row.say(content);
    for call in calls {
        read_call(call, row);
    }
}

fn read_call(call: &Value, row: &mut Row<'_>) {
    row.open_call(&call["id"], &call["name"], input_text(&call["args"]));
    if !matches!(call["status"].as_str(), Some("success" | "error" | "cancelled")) {
        return;
    }
    row.at = call["timestamp"].as_str().and_then(|text| text.parse().ok());
    let response = &call["result"][0]["functionResponse"]["response"];
    let wrapped = without_hint(&text(response.get("output").unwrap_or(response)));
    let is_wrapping = |line: &str| line.ends_with("untrusted_context>") || line.starts_with("Process Group PGID: ");
    let lines: Vec<_> = wrapped.lines().filter(|line| !is_wrapping(line)).collect();
    // The status is `success` whatever the command's exit code.
    let failed = call["status"] != "success" || lines.last().is_some_and(|line| line.starts_with("Exit Code: "));
    let output = lines.join("\n").trim_start_matches("Output: ").to_owned();
    let error = response["error"].as_str().unwrap_or_default();
    let is_hidden = APPROVED_TOOLS.iter().any(|tool| error.starts_with(&format!("Tool \"{tool}\" not found")));
    let is_denied = is_hidden || DENIAL_MARKS.iter().any(|mark| error.contains(mark));
    if let Some(asked) = row.close_call(&call["id"]) {
        row.step(&call["id"], Call { output, failed, ..asked }, is_denied);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agents::transcript::Rows;
    use serde_json::json;

    #[test]
    fn a_prompt_that_a_compaction_copies_is_not_a_new_prompt() {
        let user = |text: &str| json!({ "type": "user", "content": [{ "text": text }] });
        let made_up = json!({ "type": "gemini", "content": [{ "text": "Got it." }] });
        let removal = json!({ "$patch": { "removeIds": [] } });
        let mut rows = Rows::<Thread>::new("session".as_ref(), false, jiff::Timestamp::MIN);
        let mut readings = Vec::new();
        for row in [user("one"), user("<state_snapshot>…</state_snapshot>"), made_up, user("one"), removal, user("two")]
        {
            rows.read_row(&row, &mut readings);
        }
        let prompt = |text: &str| Reading::Prompt(text.to_owned());
        assert_eq!(readings, [prompt("one"), Reading::Compacted { is_counted: false }, prompt("two")]);
    }
}
