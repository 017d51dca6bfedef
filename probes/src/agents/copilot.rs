//! The GitHub Copilot CLI adapter. Each process holds a file open in its conversation's folder, beside `events.jsonl`.
//!
//! The rows are described by `session-events.schema.json`, which comes with the CLI.

use super::accounts::{Variables, billing, first_set, folder};
use super::adapter::{Adapter, Profile, Reading, is_named};
use super::arguments::{drop_flags, has_option, insert, take_options};
use super::dialogs::DialogLayout;
use super::hooks::{Attachment, HookSupport};
use super::past::{self, Archive, Stored};
use super::routing::{ANTHROPIC, OPENAI, Router, Service};
use super::transcript::{Format, Transcript, name_starts_with};
use super::turn::{Row, Turn};
use crate::json::{input_text, items, number, text};
use crate::processes::Entry;
use crate::provider_errors::{classify, of_kind};
use crate::steps::Call;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use loopwarden_model::ProviderErrorKind::{LoginLost, QuotaSpent, Throttled};
use loopwarden_model::{Activity, AgentKind, ModelCall, ProviderError, Tokens};
use regex::Regex;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Set for a provider other than GitHub.
const PROVIDER_URL: &str = "COPILOT_PROVIDER_BASE_URL";
const PROMPT: [&str; 2] = ["-p", "--prompt"];
/// Past this many sub-agents or background commands at once, further ones are not told apart.
const MOST_AT_ONCE: usize = 256;

pub const PROFILE: Profile = Profile {
    kind: AgentKind::Copilot,
    major_version: "1",
    is_program: |program| is_named(program, "copilot") || program.ends_with("copilot/npm-loader.js"),
    is_one_shot,
    is_busy: |screen| screen.bottom_contains(2, "esc interrupt"),
    dialog: |screen| {
        let is_open = screen.bottom_contains(1, "esc to cancel") || screen.bottom_contains(1, "· esc cancel");
        is_open.then(|| screen.dialog_text(&["Do you ", "Copilot needs "]))
    },
    dialog_layout: DialogLayout {
        top: |lines| lines.iter().rposition(|line| line.starts_with('╭') || line.starts_with(" Copilot needs ")),
        allow_once: "Yes",
        own_words: "Other (type your answer)",
    },
    hooks: HookSupport { attach, is_only_for_rules: false, answers_dialogs: false },
    prompt_signs: &["❯"],
    resume,
    read_ending: |_, _, _| {},
    archive: Archive {
        folders: |variables| vec![home(variables).join("session-state")],
        find: find_stored,
        read: past::read_lines::<Events>,
    },
    route,
    known_files: |variables| ["config.json", "settings.json"].map(|name| home(variables).join(name)).into(),
    variable_prefix: "COPILOT_",
    login_variables: &["COPILOT_GITHUB_TOKEN", "COPILOT_PROVIDER_API_KEY", "COPILOT_PROVIDER_BEARER_TOKEN"],
    billing: |variables| match first_set(variables, &[PROVIDER_URL]) {
        Some(variable) => billing(Some(variable), None, false),
        None => billing(None, home(variables).exists().then(|| "your GitHub Copilot plan".to_owned()), true),
    },
    open: |process, since| {
        Box::new(Copilot {
            since,
            is_one_shot: is_one_shot(process),
            awaited: BTreeSet::new(),
            conversations: Vec::new(),
        })
    },
};

fn home(variables: Variables<'_>) -> PathBuf {
    folder(variables, "COPILOT_HOME", ".copilot")
}

/// A conversation starts with options alone. The unrelated AWS Copilot always has a subcommand.
fn has_subcommand(arguments: &[OsString]) -> bool {
    let program = arguments.iter().position(|word| (PROFILE.is_program)(word.as_ref())).unwrap_or(0);
    arguments.get(program + 1).is_some_and(|word| !word.as_encoded_bytes().starts_with(b"-"))
}

/// Copilot also takes a single prompt from a pipe, unless it serves another program there.
fn is_one_shot(process: &Entry) -> bool {
    let arguments = process.arguments();
    let serves = has_option(&arguments, &["--acp", "--server", "--headless", "--stdio", "--environment-host"]);
    !has_subcommand(&arguments) && (has_option(&arguments, &PROMPT) || process.is_redirected(0) && !serves)
}

/// With no terminal, `--interactive` gives one answer as `--prompt` does.
fn resume(arguments: &mut Vec<OsString>, conversation: Option<&str>, message: &str) -> Option<()> {
    if has_subcommand(arguments) || has_option(arguments, &["--acp", "--connect"]) {
        return None;
    }
    let option = if has_option(arguments, &PROMPT) { "--prompt" } else { "--interactive" };
    take_options(arguments, &PROMPT);
    take_options(arguments, &["-i", "--interactive", "-r", "--resume", "--session-id", "-n", "--name", "--attachment"]);
    drop_flags(arguments, &["--continue", "--trust-folder"]);
    insert(arguments, 1, &[&format!("{option}={message}")]);
    if let Some(conversation) = conversation {
        insert(arguments, 1, &[&format!("--resume={conversation}")]);
    }
    Some(())
}

/// `PermissionRequest` is left out: it comes before Copilot's own rules, even for a call that needs no dialog.
fn attach(attachment: &mut Attachment<'_>) -> Result<()> {
    ensure!(!has_subcommand(&attachment.arguments), "a subcommand of `copilot` is not a conversation");
    let (plugin, _) = attachment.write_plugin(&["SessionStart", "PreToolUse", "PostToolUse", "PostToolUseFailure"])?;
    std::fs::write(plugin.join("plugin.json"), r#"{"name":"loopwarden"}"#)?;
    attachment.arguments.insert(1, OsString::from_iter(["--plugin-dir=".as_ref(), plugin.as_os_str()]));
    Ok(())
}

fn route(router: &mut Router<'_>) {
    if router.variable(PROVIDER_URL).is_none() {
        return router.add_gap("Copilot's calls to GitHub have no base URL to replace, so they bypass the gateway");
    }
    let api = if router.variable("COPILOT_PROVIDER_TYPE").is_some_and(|kind| kind == "anthropic") {
        ANTHROPIC
    } else {
        OPENAI
    };
    router.by_variable(Service { name: "copilot", credentials: PROFILE.login_variables, ..api }, PROVIDER_URL);
}

fn find_stored(file: &Path, head: &str) -> Vec<Stored> {
    let id = past::text_field(head, "sessionId").filter(|_| head.starts_with(r#"{"type":"session.start""#));
    let directory = past::text_field(head, "cwd").map(PathBuf::from);
    id.map(|id| Stored::in_file(id, file, false, directory)).into_iter().collect()
}

struct Copilot {
    since: Timestamp,
    is_one_shot: bool,
    /// Transcripts that are not written yet. A short run may write its transcript and end between two looks.
    awaited: BTreeSet<PathBuf>,
    /// After `/new` there are several. The one that was written last comes last.
    conversations: Vec<Transcript<Events>>,
}

impl Adapter for Copilot {
    fn read(&mut self, processes: &[&Entry], readings: &mut Vec<Reading>) {
        let held = processes.iter().flat_map(|process| process.descriptors()).map(|(_, file)| file);
        let held = held.filter(|file| name_starts_with(file, "inuse."));
        self.awaited.extend(held.map(|file| file.with_file_name("events.jsonl")));
        for file in self.awaited.extract_if(.., |file| file.exists()) {
            if !self.conversations.iter().any(|known| known.path() == file) {
                self.conversations.push(Transcript::new(file, false, self.since));
            }
        }
        self.conversations.iter_mut().for_each(|conversation| conversation.read(readings));
        self.conversations.sort_by_key(|conversation| conversation.rows.format.prompted_at);
    }

    fn activities(&self) -> Vec<Activity> {
        let Some(conversation) = self.conversations.last() else { return Vec::new() };
        let events = &conversation.rows.format;
        let main = match (conversation.activity(), &events.request, events.background.values().next()) {
            (None, ..) => return Vec::new(),
            (Some(Activity::RunningTool { .. }), Some(text), _) => Activity::Dialog { text: text.clone() },
            (Some(Activity::Idle), _, Some(command)) if self.is_one_shot => {
                Activity::AwaitingBackground { command: command.clone() }
            }
            (Some(main), ..) => main,
        };
        [main].into_iter().chain(events.sub_agents.values().filter_map(Turn::activity)).collect()
    }

    fn unfinished_work(&self) -> Vec<String> {
        let is_busy = |activity: &Activity| !activity.is_at_rest();
        self.activities().into_iter().skip(1).filter(is_busy).map(|_| "a sub-agent".to_owned()).collect()
    }

    fn is_behind(&self) -> bool {
        self.conversations.iter().any(Transcript::is_behind)
    }
}

/// The rows of these families that `read_event` does not name hold no step, usage or state.
const BOOKKEEPING: [&str; 12] = [
    "assistant",
    "external_tool",
    "hook",
    "human_response",
    "mcp",
    "model",
    "permission",
    "session",
    "skill",
    "subagent",
    "system",
    "tool_search",
];

/// A shell's number differs with every command, and would pass for something new.
static SHELL_ID: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?-u)shellId: ([\w-]+)").expect("a valid pattern"));
static HINT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)\n\nTool "[\w-]+" succeeded\. Additional guidance from "#).expect("a valid pattern")
});

/// Sub-agents write into their parent's file, under an `agentId`.
#[derive(Default)]
struct Events {
    sub_agents: BTreeMap<String, Turn>,
    /// The commands that run in the background, by their shell's id.
    background: BTreeMap<String, String>,
    /// What a dialog asks leave for.
    request: Option<String>,
    prompted_at: Option<Timestamp>,
    has_usage: bool,
}

impl Format for Events {
    fn read_row(&mut self, value: &Value, mut row: Row<'_>) {
        let data = &value["data"];
        match (value["type"].as_str().unwrap_or_default(), value["agentId"].as_str()) {
            ("session.start", None) => {
                let version = data["copilotVersion"].as_str().map(str::to_owned);
                row.readings.push(Reading::Conversation { id: text(&data["sessionId"]), version });
            }
            _ if row.is_history => {}
            ("subagent.completed" | "subagent.failed", Some(agent)) => drop(self.sub_agents.remove(agent)),
            (_, Some(agent)) => {
                let mut turn = self.sub_agents.remove(agent).unwrap_or_default();
                self.read_event(value, &mut Row { is_sub_agent: true, thread: agent, turn: &mut turn, ..row });
                if self.sub_agents.len() < MOST_AT_ONCE {
                    self.sub_agents.insert(agent.to_owned(), turn);
                }
            }
            (_, None) => self.read_event(value, &mut row),
        }
    }
}

impl Events {
    fn read_event(&mut self, value: &Value, row: &mut Row<'_>) {
        let data = &value["data"];
        match value["type"].as_str().unwrap_or_default() {
            "user.message" if !row.is_sub_agent && (data["isAutopilotContinuation"] == true || is_injected(data)) => {
                row.inject("Copilot", text(&data["content"]));
                row.enter(Activity::Thinking);
            }
            "user.message" => {
                self.prompted_at = row.at;
                row.prompt(text(&data["content"]));
            }
            "system.notification" => {
                self.background.remove(&text(&data["kind"]["shellId"]));
                row.inject("a background task", text(&data["content"]));
            }
            "assistant.turn_start" => row.enter(Activity::Thinking),
            "session.usage_record" => self.read_usage(value, row),
            "assistant.message" => {
                row.say(text(&data["content"]));
                row.enter(if items(&data["toolRequests"]).is_empty() { Activity::Idle } else { Activity::Thinking });
            }
            "tool.execution_start" => {
                let (tool, input) = (&data["toolName"], &data["arguments"]);
                row.open_call(
                    &data["toolCallId"],
                    tool,
                    input_text(if tool == "bash" { &input["command"] } else { input }),
                );
            }
            "tool.execution_complete" => self.read_result(value, row),
            "permission.requested" => {
                let request = &data["permissionRequest"];
                self.request =
                    ["fullCommandText", "fileName", "intention"].iter().find_map(|key| request.get(key)).map(text);
            }
            "permission.completed" => self.request = None,
            "session.task_complete" if data["success"] != false => {
                row.say(text(&data["summary"]));
                row.enter(Activity::Idle);
            }
            "session.compaction_complete" if data["success"] == true => {
                row.report(Reading::Compacted { is_counted: false });
            }
            "session.error" => {
                let is_invalid =
                    data["errorType"] == "context_limit" || matches!(number(&data["statusCode"]), 400 | 413);
                row.fail(text(&data["message"]), provider_error(data, row.time()), is_invalid);
            }
            "abort" => {
                if data["reason"] == "autopilot_credit_limit" {
                    row.report(Reading::OwnLimit("--max-ai-credits".to_owned()));
                }
                row.enter(Activity::Idle);
            }
            "session.shutdown"
                if !self.has_usage
                    && number(&data["totalApiDurationMs"]) > 0
                    && data.get("accountingSnapshot").is_none() =>
            {
                row.report(Reading::Missed("this version of Copilot records no usage for its calls".to_owned()));
            }
            "tool.user_requested" => {}
            kind if BOOKKEEPING.contains(&kind.split('.').next().unwrap_or_default()) => {}
            kind => row.unknown(kind),
        }
    }

    fn read_usage(&mut self, value: &Value, row: &mut Row<'_>) {
        let usage = &value["data"]["usage"];
        let tokens = Tokens {
            input_tokens: number(&usage["inputTokens"]),
            cached_tokens: number(&usage["cacheReadTokens"]),
            output_tokens: number(&usage["outputTokens"]),
        };
        let (model, cache_write_tokens) =
            (usage["model"].as_str().map(str::to_owned), number(&usage["cacheWriteTokens"]));
        let (id, call) =
            (Some(text(&value["id"])), ModelCall { tokens, cache_write_tokens, model, ..ModelCall::default() });
        self.has_usage = true;
        // A side call, such as for a title, says nothing of the turn or its context.
        if matches!(usage["interactionType"].as_str(), None | Some("conversation-agent" | "conversation-subagent")) {
            row.usage(id, call, usage["maxPromptTokens"].as_u64());
        } else {
            row.readings.push(Reading::Usage { id, call });
        }
    }

    /// A command that fails still has `success`.
    fn read_result(&mut self, value: &Value, row: &mut Row<'_>) {
        let data = &value["data"];
        let Some(call) = row.close_call(&data["toolCallId"]) else { return };
        let whole = text(data["result"].get("content").unwrap_or(&data["error"]["message"]));
        let output = HINT.split(&whole).next().unwrap_or_default();
        let status = output.lines().next_back().unwrap_or_default();
        if let Some(shell) = SHELL_ID.captures(status).map(|found| found[1].to_owned()) {
            let goes_on = status.contains(" started in background ") || status.contains(" is still running ");
            if !goes_on {
                self.background.remove(&shell);
            } else if self.background.len() < MOST_AT_ONCE {
                self.background.entry(shell).or_insert_with(|| call.title());
            }
        }
        let failed =
            data["success"] != true || data["shellExecution"]["exitCode"].as_i64().is_some_and(|code| code != 0);
        let is_denied =
            matches!(data["error"]["code"].as_str(), Some("denied" | "rejected")) && !output.contains(" hook: ");
        row.step(
            &value["id"],
            Call { output: SHELL_ID.replace_all(output, "shell").into_owned(), failed, ..call },
            is_denied,
        );
    }
}

/// A message that has a source is a skill's, a hook's or another agent's, unless that source is a person or their schedule.
fn is_injected(message: &Value) -> bool {
    message["source"]
        .as_str()
        .is_some_and(|source| !["user", "command", "schedule"].iter().any(|own| source.starts_with(own)))
}

fn provider_error(error: &Value, now: Timestamp) -> Option<ProviderError> {
    let message = text(&error["message"]);
    let kind = match (error["errorType"].as_str().unwrap_or_default(), error["errorCode"].as_str()) {
        ("authentication", _) => LoginLost,
        ("quota", _) | ("rate_limit", Some("user_weekly_rate_limited" | "user_global_rate_limited")) => QuotaSpent,
        ("rate_limit", Some("rate_limited" | "user_model_rate_limited" | "integration_rate_limited")) => Throttled,
        _ => return classify(error["statusCode"].as_u64(), &message, now),
    };
    of_kind(kind, &message, now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_transcript_that_is_written_after_the_last_look_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let _held = std::fs::File::create(folder.path().join("inuse.1.hold")).unwrap();
        let process = Entry::read(std::process::id().cast_signed()).unwrap();
        let (mut copilot, mut readings) = ((PROFILE.open)(&process, Timestamp::UNIX_EPOCH), Vec::new());
        copilot.read(&[&process], &mut readings);
        let start = json!({ "type": "session.start", "data": { "sessionId": "one" } });
        std::fs::write(folder.path().join("events.jsonl"), format!("{start}\n")).unwrap();
        copilot.read(&[], &mut readings);
        assert!(matches!(&readings[..], [Reading::Conversation { id, .. }] if id == "one"));
    }

    #[test]
    fn the_recorded_kind_outweighs_the_words() {
        for (error, expected) in [
            (json!({ "errorType": "quota", "errorCode": "quota_exceeded" }), Some(QuotaSpent)),
            (json!({ "errorType": "rate_limit", "errorCode": "user_weekly_rate_limited" }), Some(QuotaSpent)),
            (
                json!({ "errorType": "rate_limit", "errorCode": "rate_limited", "message": "usage limit" }),
                Some(Throttled),
            ),
            (json!({ "errorType": "query", "statusCode": 402 }), Some(QuotaSpent)),
            (json!({ "errorType": "policy", "message": "no" }), None),
        ] {
            assert_eq!(provider_error(&error, Timestamp::UNIX_EPOCH).map(|error| error.kind), expected, "{error}");
        }
    }
}
