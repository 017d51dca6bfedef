//! The Codex adapter. Codex keeps each thread's rollout file open for writing, which shows who owns the file.

use super::accounts::{Variables, billing, first_set, folder, json};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::has_option;
use super::transcript::{Row, Transcript};
use crate::json::{content_text, number, text};
use crate::processes::Entry;
use crate::provider_errors::classify;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentKind, ModelCall, ProviderError, ProviderErrorKind, Quota, QuotaWindow, Tokens};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(super) const PROFILE: Profile = Profile {
    kind: AgentKind::Codex,
    major_version: "0",
    is_program: |program| is_named(program, "codex"),
    is_one_shot: |arguments| has_option(arguments, &["exec", "e", "review"]),
    is_busy: |screen| screen.bottom_contains(8, "esc to interrupt"),
    dialog: |screen| {
        let bottom_lines = screen.bottom_lines(1).concat().to_lowercase();
        let is_open =
            ["enter to confirm", "enter to continue", "enter to submit"].iter().any(|mark| bottom_lines.contains(mark));
        is_open.then(|| screen.dialog_text(&["Would you like", "Do you "]))
    },
    prompt_signs: &["›", "»"],
    resume: super::codex_launch::resume,
    route: super::codex_launch::route,
    known_files: |variables| ["auth.json", "config.toml"].map(|name| home(variables).join(name)).into(),
    billing: |variables| {
        let login = json(&home(variables).join("auth.json"));
        let is_subscription = is_subscription(&login);
        let subscription = is_subscription.then_some("your ChatGPT subscription");
        let account = if has_key(&login) { Some("the API key in auth.json, by use") } else { subscription };
        billing(first_set(variables, &["CODEX_API_KEY"]), account.map(str::to_owned), is_subscription)
    },
    open: |_, since| Box::new(Codex { since, rollouts: Vec::new() }),
};

pub(super) fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "CODEX_HOME", ".codex")
}

fn has_key(login: &Value) -> bool {
    login["OPENAI_API_KEY"].is_string() && login["auth_mode"] != "chatgpt"
}

pub(super) fn is_subscription(login: &Value) -> bool {
    !has_key(login) && login["tokens"].is_object()
}

struct Codex {
    since: Timestamp,
    rollouts: Vec<(Transcript, Thread)>,
}

#[derive(Default)]
pub(super) struct Thread {
    kind: ThreadKind,
    items: ItemState,
    model: Option<String>,
    quotas: Vec<Quota>,
    /// This version writes `token_usage_record`, and `token_count` only repeats it.
    has_usage_records: bool,
}

/// Whether Codex writes `item_completed` rows. They are preferred to a call's output, whose wrapping differs every
/// time.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum ItemState {
    #[default]
    NoneSeen,
    Written,
    ForOpenCall,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum ThreadKind {
    #[default]
    Main,
    SubAgent,
    /// A sub-agent's file starts with a copy of its parent's, under new timestamps.
    CopyOfParent,
}

fn is_rollout(file: &Path) -> bool {
    file.extension() == Some("jsonl".as_ref())
        && file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"rollout-"))
}

impl Adapter for Codex {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        for process in processes {
            for (number, file) in process.descriptors().filter(|(_, file)| is_rollout(file)) {
                // Codex also opens other conversations, but only to read them.
                if !self.rollouts.iter().any(|(known, _)| known.path() == file) && process.writes_to(number) {
                    self.rollouts.push((Transcript::new(file), Thread::default()));
                }
            }
        }
        for (transcript, thread) in &mut self.rollouts {
            transcript.read(readings, |value, row| thread.read_row(value, row, self.since));
        }
    }

    /// After `/new` there are several conversations, and the newest is the one on the screen.
    fn activities(&self) -> Vec<Activity> {
        let of = |kind| self.rollouts.iter().filter(move |(_, thread)| thread.kind == kind);
        of(ThreadKind::Main)
            .rev()
            .chain(of(ThreadKind::SubAgent))
            .filter_map(|(rollout, _)| rollout.activity())
            .collect()
    }

    fn is_behind(&self) -> bool {
        self.rollouts.iter().any(|(rollout, _)| rollout.is_behind())
    }
}

impl Thread {
    pub(super) fn read_row(&mut self, value: &Value, mut row: Row<'_>, since: Timestamp) {
        let payload = &value["payload"];
        match (value["type"].as_str().unwrap_or_default(), payload["type"].as_str().unwrap_or_default()) {
            ("session_meta", _) if self.kind != ThreadKind::Main => self.kind = ThreadKind::CopyOfParent,
            ("session_meta", _) if payload["source"].get("subagent").is_some() => self.kind = ThreadKind::SubAgent,
            ("session_meta", _) => {
                let version = payload["cli_version"].as_str().map(str::to_owned);
                row.readings.push(Reading::Conversation { id: text(&payload["id"]), version });
            }
            ("inter_agent_communication_metadata", _) if self.kind == ThreadKind::CopyOfParent => {
                self.kind = ThreadKind::SubAgent;
                row.enter(Activity::Thinking);
            }
            _ if row.is_before(since) || self.kind == ThreadKind::CopyOfParent => {}
            ("token_usage_record", _) => {
                self.has_usage_records = true;
                let id = payload["response_id"].as_str().map(str::to_owned);
                row.usage(id, self.model.as_deref(), model_call(&payload["usage"]));
            }
            ("event_msg", "token_count") => {
                if !self.has_usage_records && payload["info"].is_object() {
                    let id = Some(payload["info"]["total_token_usage"].to_string());
                    row.usage(id, self.model.as_deref(), model_call(&payload["info"]["last_token_usage"]));
                }
                let limits = &payload["rate_limits"];
                self.quotas = quota(&limits["primary"]).into_iter().chain(quota(&limits["secondary"])).collect();
                row.readings.extend(self.quotas.iter().cloned().map(Reading::Quota));
            }
            ("turn_context", _) => self.model = payload["model"].as_str().map(str::to_owned),
            ("event_msg", "task_started") => row.enter(Activity::Thinking),
            ("event_msg", "task_complete") if payload["error"].is_object() => {
                let error = text(&payload["error"]["message"]);
                let reset = |kind| Quota::last_reset(&self.quotas).filter(|_| kind == ProviderErrorKind::QuotaSpent);
                let provider_error = classify(None, &error, Timestamp::now())
                    .map(|ProviderError { kind, until }| ProviderError { kind, until: reset(kind).or(until) });
                row.fail(error, provider_error, true);
            }
            ("event_msg", "task_complete" | "turn_aborted") => row.enter(Activity::Idle),
            ("event_msg", "item_completed")
                if payload["item"]["type"] == "UserMessage" && self.kind == ThreadKind::Main =>
            {
                self.items = ItemState::Written;
                row.prompt(content_text(&payload["item"]["content"]));
            }
            ("event_msg", "item_completed") => {
                if let Some(call) = item_call(payload) {
                    self.items = ItemState::ForOpenCall;
                    row.step(&payload["item"]["id"], call);
                }
            }
            ("response_item", "function_call" | "custom_tool_call") => {
                self.items = self.items.min(ItemState::Written);
                row.note_answer();
                let input = text(payload.get("arguments").unwrap_or(&payload["input"]));
                row.open_call(&payload["call_id"], &payload["name"], command_in(&input).unwrap_or(input));
            }
            ("response_item", "function_call_output" | "custom_tool_call_output") => {
                let output = content_text(&payload["output"]);
                // A command's item may be written just after its output.
                let has_item = self.items == ItemState::ForOpenCall
                    || self.items == ItemState::Written && output.contains("\"chunk_id\":");
                let is_step = !has_item && !is_still_running(&output);
                if let Some(call) = row.close_call(&payload["call_id"]).filter(|_| is_step) {
                    row.step(&payload["call_id"], Call { output, ..call });
                }
            }
            _ => {}
        }
    }
}

/// The shell command in a call's arguments, or in the script that Codex wraps them in.
fn command_in(input: &str) -> Option<String> {
    let literal = input.split_once("cmd")?.1.split_once(':')?.1;
    serde_json::Deserializer::from_str(literal).into_iter().next()?.ok()
}

/// Codex polls a long command every few seconds. Only the command's end counts as a step.
fn is_still_running(output: &str) -> bool {
    let marks = ["Process running with session ID", "Script running with cell ID", "\"session_id\":"];
    marks.iter().any(|mark| output.contains(mark))
}

fn item_call(payload: &Value) -> Option<Call> {
    let item = &payload["item"];
    let (tool, input, output) = match item["type"].as_str()? {
        "CommandExecution" => ("shell", text(item["command"].as_array()?.last()?), text(&item["aggregated_output"])),
        "FileChange" => ("apply_patch", text(&item["changes"]), text(&item["status"])),
        "McpToolCall" => (item["tool"].as_str()?, text(&item["arguments"]), content_text(&item["result"]["content"])),
        _ => return None,
    };
    let started = payload["started_at_ms"].as_u64().unwrap_or(u64::MAX);
    let duration = Duration::from_millis(number(&payload["completed_at_ms"]).saturating_sub(started));
    let failed = item["status"] != "completed";
    Some(Call { lacks_status: false, tool: tool.to_owned(), input, output, failed, duration })
}

fn quota(limit: &Value) -> Option<Quota> {
    Some(Quota {
        window: QuotaWindow::lasting(limit["window_minutes"].as_f64()?),
        used: limit["used_percent"].as_f64()? / 100.0,
        resets_at: limit["resets_at"].as_i64().and_then(|second| Timestamp::from_second(second).ok()),
    })
}

fn model_call(usage: &Value) -> ModelCall {
    let tokens = Tokens {
        input_tokens: number(&usage["input_tokens"]),
        cached_tokens: number(&usage["cached_input_tokens"]),
        output_tokens: number(&usage["output_tokens"]),
    };
    ModelCall { tokens, cache_write_tokens: number(&usage["cache_write_input_tokens"]), ..ModelCall::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_rollout_that_is_only_read_is_not_its_own() {
        let create = || tempfile::Builder::new().prefix("rollout-").suffix(".jsonl").tempfile().unwrap();
        let (own, other) = (create(), create().into_temp_path());
        let _reading = std::fs::File::open(&other).unwrap();
        let process = Entry::read(crate::processes::own_pid()).unwrap();
        let mut codex = Codex { since: Timestamp::UNIX_EPOCH, rollouts: Vec::new() };
        codex.read(&[&process], &mut Vec::new());
        let followed: Vec<_> = codex.rollouts.iter().map(|(rollout, _)| rollout.path()).collect();
        assert_eq!(followed, [own.path().canonicalize().unwrap()]);
    }

    #[test]
    fn a_command_is_one_step_whether_its_item_comes_before_or_after_its_output() {
        let item = |item: Value| json!({ "type": "event_msg", "payload": { "type": "item_completed", "item": item } });
        let response = |kind: &str| json!({ "type": "response_item", "payload": { "type": kind, "call_id": "c", "output": r#"{"chunk_id":"1"}"# } });
        let prompt = item(json!({ "type": "UserMessage" }));
        let command = item(json!({ "type": "CommandExecution", "command": ["ls"] }));
        let (call, output) = (response("custom_tool_call"), response("custom_tool_call_output"));
        for rows in [[&prompt, &call, &command, &output], [&prompt, &call, &output, &command]] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, rows.map(|row| format!("{row}\n")).concat()).unwrap();
            let rollouts = vec![(Transcript::new(file.path().into()), Thread::default())];
            let mut readings = Vec::new();
            Codex { since: Timestamp::UNIX_EPOCH, rollouts }.read(&[], &mut readings);
            assert_eq!(readings.iter().filter(|reading| matches!(reading, Reading::Step { .. })).count(), 1);
        }
    }
}
