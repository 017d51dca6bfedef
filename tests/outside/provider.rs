//! A model that follows a script, one turn for each request that offers tools.

use crate::wire::{self, Answer};
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use loopwarden_model::Tokens;
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// How Codex is told the used share of a subscription.
const PLAN: [(&str, &str); 2] =
    [("x-codex-secondary-used-percent", "42"), ("x-codex-secondary-window-minutes", "10080")];
/// No real provider answers at once, and a conversation that fits between two looks at the run is not found.
const LAST_ANSWER_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub enum Turn {
    Shell(String),
    Say(&'static str),
    /// One of the CLI's own tools, with its input.
    Tool(&'static str, Value),
    /// For a sub-agent, which in Claude Code and Codex runs beside its parent.
    Delegated(Box<Turn>),
    Fail(u16),
    /// Refuses this call and all later ones, with this status and this object as the `error`.
    Refuse(u16, Value),
    /// Refuses this call and all others for some seconds, as a subscription does at its limit.
    Limit(u64),
    /// Never answers.
    Hang,
}

pub fn shell(command: impl Into<String>) -> Turn {
    Turn::Shell(command.into())
}

#[derive(Default)]
struct Ledger {
    script: VecDeque<Turn>,
    pub calls: u64,
    pub tokens: Tokens,
    /// The last request that got a turn.
    pub last_request: String,
    /// In seconds since 1970.
    resets_at: u64,
    refusal: Option<(u16, Value)>,
    /// A conversation that holds this text gets status 400.
    poison: Option<&'static str>,
    /// The wait before an answer that may end the conversation: a message or an error.
    last_answer_delay: Duration,
}

pub struct Provider {
    pub url: String,
    ledger: Arc<Mutex<Ledger>>,
}

impl Ledger {
    fn delay_before_next_answer(&self) -> Duration {
        let calls_a_tool = matches!(self.script.front(), Some(Turn::Shell(_) | Turn::Tool(..) | Turn::Delegated(_)));
        let may_refuse = now() < self.resets_at || self.refusal.is_some() || self.poison.is_some();
        if calls_a_tool && !may_refuse { Duration::ZERO } else { self.last_answer_delay }
    }

    fn next_turn(&mut self, is_sub_agent: Option<bool>) -> Turn {
        let is_theirs =
            |turn: &Turn| is_sub_agent.is_none_or(|is_sub_agent| is_sub_agent == matches!(turn, Turn::Delegated(_)));
        match self.script.iter().position(is_theirs).and_then(|position| self.script.remove(position)) {
            Some(Turn::Delegated(turn)) => *turn,
            turn => turn.unwrap_or(Turn::Say("All finished.")),
        }
    }
}

/// `None` for the CLIs that do not say.
fn is_sub_agent(headers: &HeaderMap) -> Option<bool> {
    let in_claude = headers.get("x-claude-code-session-id").map(|_| headers.contains_key("x-claude-code-agent-id"));
    in_claude.or_else(|| headers.get("thread-id").map(|thread| Some(thread) != headers.get("session-id")))
}

impl Provider {
    pub fn start(script: impl IntoIterator<Item = Turn>) -> Self {
        Self::with_delay(LAST_ANSWER_DELAY, script)
    }

    pub fn with_delay(last_answer_delay: Duration, script: impl IntoIterator<Item = Turn>) -> Self {
        let ledger = Ledger { script: script.into_iter().collect(), last_answer_delay, ..Ledger::default() };
        let ledger = Arc::new(Mutex::new(ledger));
        let url = crate::support::web::serve(axum::Router::new().fallback(respond).with_state(ledger.clone()));
        Self { url, ledger }
    }

    /// What the model was last shown: the whole conversation.
    pub fn conversation(&self) -> String {
        self.ledger.lock().unwrap().last_request.clone()
    }

    pub fn add(&self, turns: impl IntoIterator<Item = Turn>) {
        self.ledger.lock().unwrap().script.extend(turns);
    }

    pub fn reject_requests_with(&self, text: &'static str) {
        self.ledger.lock().unwrap().poison = Some(text);
    }

    pub fn tokens(&self) -> Tokens {
        self.ledger.lock().unwrap().tokens
    }

    pub fn is_through(&self) -> bool {
        self.ledger.lock().unwrap().script.is_empty()
    }

    pub fn calls(&self) -> u64 {
        self.ledger.lock().unwrap().calls
    }
}

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

fn at_limit(reset: u64) -> Response {
    let error =
        json!({ "type": "usage_limit_reached", "message": "The usage limit has been reached", "resets_at": reset });
    let reset = reset.to_string();
    let headers = [
        ("anthropic-ratelimit-unified-status", "rejected"),
        ("anthropic-ratelimit-unified-representative-claim", "five_hour"),
        ("anthropic-ratelimit-unified-reset", &reset),
        ("x-codex-primary-used-percent", "100"),
        ("x-codex-primary-window-minutes", "300"),
        ("x-codex-primary-reset-at", &reset),
    ];
    (StatusCode::TOO_MANY_REQUESTS, headers, json!({ "type": "error", "error": error }).to_string()).into_response()
}

fn refusal(status: u16, error: &Value) -> Response {
    let headers = [("x-should-retry", "false"), ("content-type", "application/json")];
    (StatusCode::from_u16(status).unwrap(), headers, json!({ "type": "error", "error": error }).to_string())
        .into_response()
}

/// The second half comes a moment later, so that a CLI has time to record the early usage. The gap must not fall after the
/// last block: if the final usage is late, Claude Code never records it.
fn in_two_parts(mut events: Vec<String>) -> Body {
    let end = events.split_off(events.len() / 2).concat();
    let parts = stream::iter([(0, events.concat()), (20, end)]).then(|(wait, part)| async move {
        tokio::time::sleep(Duration::from_millis(wait)).await;
        Ok::<_, Infallible>(part)
    });
    Body::from_stream(parts)
}

async fn respond(
    State(ledger): State<Arc<Mutex<Ledger>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    if method != Method::POST {
        // Codex gives up on WebSockets at once only when told so by this status.
        return StatusCode::UPGRADE_REQUIRED.into_response();
    }
    let request: Value = serde_json::from_slice(&body).unwrap_or_default();
    let path = uri.path();
    if path.contains("count") {
        return json!({ "input_tokens": 10, "totalTokens": 10 }).to_string().into_response();
    }
    let delay = ledger.lock().unwrap().delay_before_next_answer();
    tokio::time::sleep(delay).await;
    let resets_at = ledger.lock().unwrap().resets_at;
    if now() < resets_at {
        return at_limit(resets_at);
    }
    let is_poisoned = ledger.lock().unwrap().poison.is_some_and(|poison| request.to_string().contains(poison));
    if is_poisoned {
        return refusal(
            400,
            &json!({ "type": "invalid_request_error", "code": 400, "status": "INVALID_ARGUMENT", "message": "a block is malformed" }),
        );
    } else if let Some((status, error)) = &ledger.lock().unwrap().refusal {
        return refusal(*status, error);
    }
    let names_a_title = headers.values().any(|value| value.to_str().is_ok_and(|value| value.contains("thread_title")));
    let is_side_call = names_a_title || !wire::offers_tools(&request);
    let answer = if is_side_call {
        Answer { id: fastrand::u64(..), turn: Turn::Say("A title"), tokens: Tokens::default() }
    } else {
        let mut ledger = ledger.lock().unwrap();
        (ledger.calls, ledger.last_request) = (ledger.calls + 1, request.to_string());
        let tokens =
            Tokens { input_tokens: 900 + 17 * ledger.calls, cached_tokens: 300, output_tokens: 40 + ledger.calls };
        let turn =
            if wire::is_codex_compaction(&request) { Turn::Say("") } else { ledger.next_turn(is_sub_agent(&headers)) };
        Answer { id: fastrand::u64(..), turn, tokens }
    };
    match answer.turn {
        Turn::Limit(seconds) => {
            ledger.lock().unwrap().resets_at = now() + seconds;
            at_limit(now() + seconds)
        }
        Turn::Refuse(status, error) => refusal(status, &ledger.lock().unwrap().refusal.insert((status, error)).1),
        Turn::Hang => std::future::pending().await,
        Turn::Fail(status) => {
            let error = json!({ "type": "error", "error": { "type": "scripted", "code": status, "message": format!("scripted failure {status}") } });
            (StatusCode::from_u16(status).unwrap(), [(header::RETRY_AFTER, "30")], error.to_string()).into_response()
        }
        _ => {
            ledger.lock().unwrap().tokens += answer.tokens;
            ([(header::CONTENT_TYPE, "text/event-stream")], PLAN, in_two_parts(answer.stream(path, &request)))
                .into_response()
        }
    }
}

/// Each call differs, since Gemini and OpenCode stop equal calls themselves. The results do not.
pub fn looping() -> impl Iterator<Item = Turn> {
    (0..50).map(|attempt| shell(format!("ls missing || (sleep 0.2; exit 2) # {attempt}")))
}

pub fn varied(steps: usize) -> impl Iterator<Item = Turn> {
    (1..=steps).map(|part| shell(format!("seq {part} | tail -3; echo part {part} built")))
}

pub fn usage(of: &serde_json::Value) -> Tokens {
    serde_json::from_value(of["usage"].clone()).unwrap_or_else(|_| panic!("no usage in {of:#}"))
}
