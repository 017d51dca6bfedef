//! Codex. It holds the rollout file of each of its threads open, which proves whose they are.

use super::transcript::{Row, Transcript, content_text, number, text};
use super::{Adapter, Reading};
use crate::command;
use crate::processes::Entry;
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::Tokens;
use serde_json::Value;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

const NO_DAEMON: &str = "--no-daemon";
const HELP_ARRIVES_WITHIN: Duration = Duration::from_secs(5);

/// The arguments with `--no-daemon` added, if they start a Codex TUI that knows the flag.
///
/// With the shared daemon, the tools of every later TUI would run in the first one's tree.
pub fn without_shared_daemon(arguments: &[OsString]) -> Option<Vec<OsString>> {
    let (program, rest) = arguments.split_first().filter(|(program, _)| Path::new(program).ends_with("codex"))?;
    let options: Vec<_> = rest.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--").collect();
    let settled = [NO_DAEMON, "--remote", "--cloud", "--help", "-h", "--version", "-V"];
    let is_settled = options.iter().any(|word| settled.contains(&word.split('=').next().unwrap_or_default()));
    if is_settled || options.first().is_some_and(|word| word == "exec") {
        return None;
    }
    let help = command::output(Command::new(program).arg("--help"), b"", Instant::now() + HELP_ARRIVES_WITHIN).ok()?;
    let help = String::from_utf8_lossy(&help);
    let subcommands = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = subcommands.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()).chain(["e"]);
    let mut headless = names.filter(|name| !matches!(*name, "" | "resume" | "fork"));
    let is_tui = !headless.any(|name| options.iter().any(|word| word == name));
    (is_tui && help.contains(NO_DAEMON)).then(|| [&[program.clone(), NO_DAEMON.into()], rest].concat())
}

pub struct Codex {
    since: Timestamp,
    rollouts: Vec<(Transcript, Thread)>,
}

#[derive(Default)]
struct Thread {
    is_sub_agent: bool,
    /// An item has reported the work of the open call, without the wrapping that differs every time.
    itemized: bool,
    /// This version writes `token_usage_record`, and `token_count` only repeats it.
    has_usage_records: bool,
}

impl Codex {
    pub fn new(since: Timestamp) -> Self {
        Self { since, rollouts: Vec::new() }
    }
}

impl Adapter for Codex {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        for file in processes.iter().flat_map(|process| process.open_files()) {
            let is_rollout = file.extension() == Some("jsonl".as_ref())
                && file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"rollout-"));
            if is_rollout && !self.rollouts.iter().any(|(known, _)| known.path() == file) {
                self.rollouts.push((Transcript::new(file), Thread::default()));
            }
        }
        for (transcript, thread) in &mut self.rollouts {
            transcript.read(readings, |row| thread.read_row(row, self.since));
        }
    }
}

impl Thread {
    fn read_row(&mut self, mut row: Row<'_>, since: Timestamp) {
        let value = row.value.take();
        let payload = &value["payload"];
        match (value["type"].as_str().unwrap_or_default(), payload["type"].as_str().unwrap_or_default()) {
            ("session_meta", _) => {
                self.is_sub_agent |= payload["source"].get("subagent").is_some();
                if !self.is_sub_agent {
                    let version = payload["cli_version"].as_str().map(str::to_owned);
                    row.readings.push(Reading::Conversation { id: text(&payload["id"]), version });
                }
            }
            _ if row.is_before(since) => {}
            ("token_usage_record", _) => {
                self.has_usage_records = true;
                let id = payload["response_id"].as_str().map(str::to_owned);
                row.readings.push(Reading::Usage { id, tokens: tokens(&payload["usage"]) });
            }
            ("event_msg", "token_count") if !self.has_usage_records && payload["info"].is_object() => {
                let id = Some(payload["info"]["total_token_usage"].to_string());
                row.readings.push(Reading::Usage { id, tokens: tokens(&payload["info"]["last_token_usage"]) });
            }
            ("event_msg", "task_started") if !self.is_sub_agent => row.readings.push(Reading::Prompt),
            ("event_msg", "item_completed") => {
                if let Some(call) = item_call(payload) {
                    self.itemized = true;
                    row.step(&payload["item"]["id"], call);
                }
            }
            ("response_item", "function_call" | "custom_tool_call") => {
                self.itemized = false;
                let input = text(payload.get("arguments").unwrap_or(&payload["input"]));
                row.open_call(&payload["call_id"], &payload["name"], input);
            }
            ("response_item", "function_call_output" | "custom_tool_call_output") => {
                let output = content_text(&payload["output"]);
                if let Some(call) =
                    row.close_call(&payload["call_id"]).filter(|_| !self.itemized && !is_still_running(&output))
                {
                    row.step(&payload["call_id"], Call { output, ..call });
                }
            }
            _ => {}
        }
    }
}

/// Codex checks on a long command every few seconds. Those checks are no steps: the command's end is.
fn is_still_running(output: &str) -> bool {
    ["Process running with session ID", "Script running with cell ID", "\"session_id\":"]
        .iter()
        .any(|mark| output.contains(mark))
}

fn item_call(payload: &Value) -> Option<Call> {
    let item = &payload["item"];
    let (tool, input, output) = match item["type"].as_str()? {
        "CommandExecution" => ("shell", text(item["command"].as_array()?.last()?), text(&item["aggregated_output"])),
        "FileChange" => ("apply_patch", text(&item["changes"]), text(&item["status"])),
        "McpToolCall" => (item["tool"].as_str()?, text(&item["arguments"]), content_text(&item["result"]["content"])),
        _ => return None,
    };
    let milliseconds =
        number(&payload["completed_at_ms"]).saturating_sub(payload["started_at_ms"].as_u64().unwrap_or(u64::MAX));
    let failed = item["status"] != "completed";
    Some(Call { tool: tool.to_owned(), input, output, failed, duration: Duration::from_millis(milliseconds) })
}

fn tokens(usage: &Value) -> Tokens {
    Tokens {
        input_tokens: number(&usage["input_tokens"]),
        cached_tokens: number(&usage["cached_input_tokens"]),
        output_tokens: number(&usage["output_tokens"]),
    }
}
