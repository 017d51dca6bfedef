//! Makes readings of the messages of one ACP session.

use crate::agents::adapter::Reading;
use crate::agents::turn::{Row, Turn};
use crate::json::{content_text, input_text, items, number, text};
use crate::provider_errors::{classify, of_kind};
use crate::steps::Call;
use jiff::Timestamp;
use loopwarden_model::{Activity, ModelCall, ProviderErrorKind, Tokens};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

const AUTHENTICATION_REQUIRED: i64 = -32000;
const MAX_OPEN_CALLS: usize = 256;
/// Words are kept up to this many bytes. Past it, the middle is dropped.
const WORDS_KEPT: usize = 64 << 10;

#[derive(Default)]
pub struct Session {
    pub id: String,
    /// We saw the session being made, so it has no history to replay.
    pub is_new: bool,
    pub turn: Turn,
    /// The id of the client's request that is under way, if the client's half is printed.
    asked: Option<Value>,
    /// The agent is replaying an old conversation for `session/load`.
    is_replaying: bool,
    /// The id of the agent's request for permission, and the call that it is about.
    request: Option<(Value, String)>,
    /// Each call's fields so far. An update has only those that changed.
    calls: BTreeMap<String, Map<String, Value>>,
    words: String,
    metering: Metering,
}

#[derive(Clone, Copy, Default)]
enum Metering {
    #[default]
    NotYet,
    ByCall,
    /// With the figures that came with the end of the last turn.
    ByTurn(Tokens),
}

impl Session {
    pub fn new(id: &str) -> Self {
        Self { id: id.to_owned(), ..Self::default() }
    }

    pub fn request(&self) -> Option<String> {
        self.request.as_ref().map(|(_, call)| format!("its client was asked to allow `{call}`"))
    }

    pub fn activity(&self) -> Option<Activity> {
        self.request().map(|text| Activity::Dialog { text }).or_else(|| self.turn.activity())
    }

    fn is_in_turn(&self) -> bool {
        self.turn.activity().is_some_and(|activity| !activity.is_at_rest())
    }

    /// Each side numbers its own requests, so a response with this id may also be for another.
    pub fn awaits(&self, id: &Value) -> bool {
        self.asked.as_ref() == Some(id) || self.request.as_ref().is_some_and(|(own, _)| own == id)
    }

    /// Whether a response may be this session's, although its request was not seen.
    pub fn may_await_any(&self) -> bool {
        self.asked.is_none() && (self.is_in_turn() || self.is_replaying)
    }

    pub fn read(&mut self, message: &Value) -> Vec<Reading> {
        let (mut readings, mut turn, thread) = (Vec::new(), std::mem::take(&mut self.turn), self.id.clone());
        let at = Some(Timestamp::now());
        let row = &mut Row {
            at,
            is_history: false,
            is_sub_agent: false,
            readings: &mut readings,
            thread: &thread,
            turn: &mut turn,
        };
        let parameters = &message["params"];
        match message["method"].as_str() {
            Some("session/prompt") => {
                self.asked = Some(message["id"].clone());
                row.prompt(content_text(&parameters["prompt"]));
            }
            Some("session/load") => (self.asked, self.is_replaying) = (Some(message["id"].clone()), true),
            Some("session/update") if !self.is_replaying => self.read_update(&parameters["update"], row),
            Some("session/request_permission") => {
                let call = self.read_call(&parameters["toolCall"], row);
                self.request = Some((message["id"].clone(), call));
            }
            Some(_) => {}
            None => self.read_response(message, row),
        }
        self.turn = turn;
        readings
    }

    fn read_update(&mut self, update: &Value, row: &mut Row<'_>) {
        match update["sessionUpdate"].as_str().unwrap_or_default() {
            // A replay begins with the first prompt.
            "user_message_chunk" => self.is_replaying = !self.is_new && row.turn.activity().is_none(),
            kind @ ("agent_message_chunk" | "agent_thought_chunk") => {
                let (words, usage) = (text(&update["content"]["text"]), &update["_meta"]["usage"]);
                if !words.is_empty() {
                    self.go_on(row);
                }
                if kind == "agent_message_chunk" {
                    self.add_words(&words);
                }
                // Qwen Code reports each call so.
                if usage.is_object() {
                    self.metering = Metering::ByCall;
                    row.readings.push(Reading::Usage { id: None, call: model_call(usage) });
                }
            }
            "tool_call" | "tool_call_update" => drop(self.read_call(update, row)),
            "usage_update" if row.turn.activity().is_some() => {
                row.report(Reading::Context {
                    model: None,
                    used: number(&update["used"]),
                    limit: update["size"].as_u64(),
                });
            }
            _ => {}
        }
    }

    /// The agent is at work, so any request of its own has been answered, and a prompt has come even if we saw none.
    fn go_on(&mut self, row: &mut Row<'_>) {
        self.request.take_if(|_| self.asked.is_none());
        if row.turn.activity().is_none_or(|activity| activity.is_at_rest()) {
            row.prompt(String::new());
        }
    }

    fn add_words(&mut self, words: &str) {
        self.words.push_str(words);
        if self.words.len() > WORDS_KEPT {
            let [start, end] =
                [WORDS_KEPT / 4, self.words.len() - WORDS_KEPT / 4].map(|at| self.words.floor_char_boundary(at));
            self.words.replace_range(start..end, "…");
        }
    }

    /// Returns the call's title.
    fn read_call(&mut self, update: &Value, row: &mut Row<'_>) -> String {
        self.go_on(row);
        self.words.clear();
        let id = &update["toolCallId"];
        let mut fields = self.calls.remove(&text(id)).unwrap_or_default();
        fields.extend(
            update
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(_, new)| !new.is_null())
                .map(|(name, new)| (name.clone(), new.clone())),
        );
        let fields = Value::from(fields);
        let call = call_of(&fields);
        let title = call.title();
        row.open_call(id, &call.tool.as_str().into(), call.input.clone());
        if let Some("completed" | "failed") = fields["status"].as_str() {
            let duration = row.close_call(id).map(|open| open.duration).unwrap_or_default();
            row.step(&Value::Null, Call { duration, ..call }, false);
        } else if let (Value::Object(fields), true) = (fields, self.calls.len() < MAX_OPEN_CALLS) {
            self.calls.insert(text(id), fields);
        }
        title
    }

    fn read_response(&mut self, message: &Value, row: &mut Row<'_>) {
        let (result, error) = (&message["result"], &message["error"]);
        if result.get("outcome").is_some() {
            self.request = None;
        } else if std::mem::take(&mut self.is_replaying) {
            (self.asked, self.is_new) = (None, true);
        } else if result.get("stopReason").is_some() {
            self.read_turn_usage(&result["usage"], row);
            self.end_turn(row);
            row.enter(Activity::Idle);
        } else if error.is_object() {
            let words = format!("{} {}", text(&error["message"]), text(&error["data"])).trim_end().to_owned();
            let status = error["code"].as_u64();
            let needs_login = error["code"] == AUTHENTICATION_REQUIRED && words.to_lowercase().contains("auth");
            let provider_error = if needs_login {
                of_kind(ProviderErrorKind::LoginLost, &words, row.time())
            } else {
                classify(status, &words, row.time())
            };
            self.end_turn(row);
            row.fail(words, provider_error, false);
        }
    }

    fn end_turn(&mut self, row: &mut Row<'_>) {
        row.say(std::mem::take(&mut self.words));
        self.calls.clear();
        (self.asked, self.request) = (None, None);
    }

    /// Agents give the session's total here, or the turn's, or only the last call's. So the least is counted that fits.
    fn read_turn_usage(&mut self, usage: &Value, row: &mut Row<'_>) {
        let mut call = model_call(usage);
        let now = call.tokens;
        match self.metering {
            Metering::ByCall => return,
            _ if !usage.is_object() => return,
            Metering::NotYet => {
                row.report(Reading::Missed(
                    "the agent reports its usage only by turn, which may leave calls out".to_owned(),
                ));
            }
            Metering::ByTurn(last)
                if now.input_tokens > last.input_tokens && now.output_tokens > last.output_tokens =>
            {
                let input_tokens = now.input_tokens - last.input_tokens;
                let cached_tokens = now.cached_tokens.saturating_sub(last.cached_tokens).min(input_tokens);
                call.tokens =
                    Tokens { input_tokens, cached_tokens, output_tokens: now.output_tokens - last.output_tokens };
                call.cache_write_tokens = 0;
            }
            Metering::ByTurn(_) => {}
        }
        self.metering = Metering::ByTurn(now);
        row.readings.push(Reading::Usage { id: None, call });
    }
}

/// Whether the cache and the thoughts are inside the input and the output differs by agent, and the total tells.
fn model_call(usage: &Value) -> ModelCall {
    let [input, output, thoughts, cached, written, total] =
        ["inputTokens", "outputTokens", "thoughtTokens", "cachedReadTokens", "cachedWriteTokens", "totalTokens"]
            .map(|name| number(&usage[name]));
    let (rest, cache) = (total.saturating_sub(input).saturating_sub(output), cached.saturating_add(written));
    let (input_tokens, rest) =
        if rest >= cache && rest != thoughts { (input + cache, rest - cache) } else { (input, rest) };
    let tokens =
        Tokens { input_tokens, cached_tokens: cached.min(input_tokens), output_tokens: output + rest.min(thoughts) };
    ModelCall { tokens, cache_write_tokens: written, ..ModelCall::default() }
}

fn call_of(fields: &Value) -> Call {
    let (input, raw) = (&fields["rawInput"], &fields["rawOutput"]);
    let has_input = input.as_object().is_some_and(|input| !input.is_empty());
    let input = input.get("command").filter(|command| command.is_string()).unwrap_or(if has_input {
        input
    } else {
        &fields["title"]
    });
    // The raw output lacks the wrapping, such as a process's id, that would make every result new.
    let shown = || {
        items(&fields["content"])
            .iter()
            .map(|part| text(part["content"].get("text").unwrap_or(part)))
            .collect::<Vec<_>>()
            .join("\n")
    };
    let output = match raw["output"].as_str().or(raw.as_str()) {
        Some(output) => output.to_owned(),
        None if items(&fields["content"]).is_empty() => text(raw),
        None => shown(),
    };
    // Some agents call a command `completed` whatever its exit status.
    let exit = [&raw["exitCode"], &raw["exit_code"], &raw["metadata"]["exit"]].into_iter().find_map(Value::as_i64);
    let failed = fields["status"] == "failed" || exit.is_some_and(|code| code != 0);
    let tool = fields["kind"].as_str().unwrap_or("other").to_owned();
    Call {
        lacks_status: tool == "execute" && exit.is_none(),
        tool,
        input: input_text(input),
        output,
        failed,
        ..Call::default()
    }
}
