//! A model that follows a script, one turn for each request that offers tools.

use crate::wire::{self, Answer};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use loopwarden_model::Tokens;
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

/// How Codex is told the used share of a subscription.
const PLAN: [(&str, &str); 2] =
    [("x-codex-secondary-used-percent", "42"), ("x-codex-secondary-window-minutes", "10080")];

#[derive(Clone)]
pub enum Turn {
    Shell(String),
    Say(&'static str),
    /// One of the CLI's own tools, with its input.
    Tool(&'static str, Value),
    /// For a sub-agent, which in Claude Code and Codex runs beside its parent.
    Delegated(Box<Turn>),
    Fail(u16),
    /// Never answers.
    Hang,
}

pub fn shell(command: impl Into<String>) -> Turn {
    Turn::Shell(command.into())
}

#[derive(Default)]
pub struct Ledger {
    script: VecDeque<Turn>,
    pub calls: u64,
    pub tokens: Tokens,
}

pub struct Provider {
    pub url: String,
    pub ledger: Arc<Mutex<Ledger>>,
}

impl Ledger {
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
        let ledger = Arc::new(Mutex::new(Ledger { script: script.into_iter().collect(), ..Ledger::default() }));
        let url = crate::support::web::serve(axum::Router::new().fallback(respond).with_state(ledger.clone()));
        Self { url, ledger }
    }

    pub fn calls(&self) -> u64 {
        self.ledger.lock().unwrap().calls
    }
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
    let names_a_title = headers.values().any(|value| value.to_str().is_ok_and(|value| value.contains("thread_title")));
    let is_side_call = names_a_title || !wire::offers_tools(&request);
    let answer = if is_side_call {
        Answer { id: fastrand::u64(..), turn: Turn::Say("A title"), tokens: Tokens::default() }
    } else {
        let mut ledger = ledger.lock().unwrap();
        ledger.calls += 1;
        let tokens =
            Tokens { input_tokens: 900 + 17 * ledger.calls, cached_tokens: 300, output_tokens: 40 + ledger.calls };
        ledger.tokens += tokens;
        Answer { id: fastrand::u64(..), turn: ledger.next_turn(is_sub_agent(&headers)), tokens }
    };
    match answer.turn {
        Turn::Hang => std::future::pending().await,
        Turn::Fail(status) => {
            let error = json!({ "type": "error", "error": { "type": "scripted", "code": status, "message": format!("scripted failure {status}") } });
            (StatusCode::from_u16(status).unwrap(), [(header::RETRY_AFTER, "30")], error.to_string()).into_response()
        }
        _ => ([(header::CONTENT_TYPE, "text/event-stream")], PLAN, answer.stream(path, &request)).into_response(),
    }
}
