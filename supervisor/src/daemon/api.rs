//! The daemon's port: metrics, health and the JSON API. `docs/api.md` lists the routes.

use super::access::{Access, Caller, Rejection};
use super::{Daemon, commands, holds, metrics, page, run_blocking, scrapes, triggers};
use crate::answers::{self, PersonAction};
use crate::ipc::control::{self, Request as Command};
use crate::restart::Changes;
use crate::store::audit;
use crate::store::ledger::{Audience, LookupError};
use crate::views::failures;
use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, MatchedPath, Path, Query, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use loopwarden_telemetry::metrics::Snapshot;
use serde::Deserialize;
use serde_json::json;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use tracing::Instrument;

const OPEN_ROUTES: [&str; 3] = ["/metrics", "/healthz", "/readyz"];
/// Each loop has a secret of its own.
const HOOKS: &str = "/hooks/{name}";
const MAX_PAGE_SIZE: u32 = 1000;

pub type DaemonState = State<Arc<Daemon>>;
pub type CallerOfRequest = Extension<Caller>;

pub struct ApiError(pub StatusCode, pub String);

impl ApiError {
    pub fn no_such_command() -> Self {
        Self(StatusCode::NOT_FOUND, "there is no such command".to_owned())
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let status = if error.is::<LookupError>() { StatusCode::NOT_FOUND } else { StatusCode::SERVICE_UNAVAILABLE };
        Self(status, format!("{error:#}"))
    }
}

impl From<Rejection> for ApiError {
    fn from((status, why): Rejection) -> Self {
        Self(status, why.to_owned())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let challenge = (self.0 == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.0, challenge, Json(json!({ "error": self.1 }))).into_response()
    }
}

pub type ApiResult = Result<Response, ApiError>;

/// Returns the bound address, which differs from `address` if that has port 0.
pub fn open(daemon: &Arc<Daemon>, address: SocketAddr, access: Access) -> Result<SocketAddr> {
    let listener = std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/api/v1/runs", get(runs))
        .route("/api/v1/runs/{run}", get(run))
        .route("/api/v1/runs/{run}/{command}", post(command))
        .route("/api/v1/incidents", get(incidents))
        .route("/api/v1/incidents/{incident}/ack", post(acknowledge))
        .route("/api/v1/incidents/{incident}/{command}", post(answer))
        .route("/api/v1/breakers", get(breakers))
        .route("/api/v1/slos", get(slos))
        .route("/api/v1/events", get(events))
        .route("/api/v1/overview", get(page::overview))
        .route("/api/v1/runs/{run}/output", get(page::output))
        .route("/api/v1/runs/{run}/summary", get(page::summary))
        .route("/api/v1/runs/{run}/screen", get(page::screen))
        .route("/api/v1/runs/{run}/diff", get(page::diff))
        .route("/api/v1/runs/{run}/steps", get(commands::steps))
        .route("/api/v1/runs/{run}/bundle", get(commands::bundle))
        .route("/api/v1/incidents/{incident}", get(page::incident))
        .route("/api/v1/history", get(page::history))
        .route("/api/v1/holds", get(holds::list))
        .route("/api/v1/holds/lift", post(holds::lift))
        .route("/api/v1/fleet/{command}", post(commands::act_on_fleet))
        .route("/", get(page::index))
        .route(HOOKS, post(triggers::hook).layer(DefaultBodyLimit::max(crate::loops::LARGEST_PAYLOAD)))
        .fallback(async || ApiError(StatusCode::NOT_FOUND, "there is no such route".to_owned()))
        .method_not_allowed_fallback(async || {
            ApiError(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method".to_owned())
        })
        .layer(from_fn_with_state(Arc::new(access), authorize));
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tokio::spawn(axum::serve(listener, routes.with_state(daemon.clone())).into_future());
    daemon.state().address = Some(address);
    let published = json!({ "pid": std::process::id(), "address": address });
    let _ = loopwarden_probes::files::replace_json(&daemon.home.daemon_address(), &published);
    Ok(address)
}

async fn authorize(State(access): State<Arc<Access>>, mut request: Request, next: Next) -> ApiResult {
    access.check_host_and_origin(request.headers())?;
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    if OPEN_ROUTES.contains(&route) || route == HOOKS {
        return Ok(next.run(request).await);
    }
    let caller = match access.check_token(request.headers(), request.method()) {
        // A browser sends no token for a page, so the 401 carries the empty page, which asks for the token.
        Err((status, _)) if route == "/" => return Ok((status, page::index().await).into_response()),
        checked => checked?,
    };
    let name = format!("{} {route}", request.method());
    let span = tracing::info_span!("request", otel.name = name, otel.kind = "server", http.route = route);
    request.extensions_mut().insert(caller);
    Ok(next.run(request).instrument(span).await)
}

async fn metrics(State(daemon): DaemonState, headers: HeaderMap) -> ApiResult {
    // No token guards this route, so the reason stays in the daemon's log.
    let unready = |_| ApiError(StatusCode::SERVICE_UNAVAILABLE, "the ledger cannot be read".to_owned());
    let snapshot = if headers.contains_key(scrapes::HEADER) {
        scrapes::snapshot(&daemon).await
    } else {
        metrics::snapshot(&daemon, Audience::everyone()).await
    };
    let text = snapshot.map_err(unready)?.into_text().context("cannot encode the metrics")?;
    Ok(([(header::CONTENT_TYPE, Snapshot::CONTENT_TYPE)], text).into_response())
}

async fn readiness(State(daemon): DaemonState) -> (StatusCode, &'static str) {
    match *daemon.revision.borrow() {
        _ if daemon.is_disk_full.load(Relaxed) => (StatusCode::SERVICE_UNAVAILABLE, "the state disk is full\n"),
        Some(_) => (StatusCode::OK, "ok\n"),
        None => (StatusCode::SERVICE_UNAVAILABLE, "the journals have not been read\n"),
    }
}

#[derive(Deserialize)]
struct ListQuery {
    #[serde(default)]
    all: bool,
    limit: Option<u32>,
    before: Option<Timestamp>,
}

async fn runs(State(daemon): DaemonState, Query(ListQuery { all, limit, before }): Query<ListQuery>) -> ApiResult {
    let before = before.unwrap_or(Timestamp::MAX);
    let limit = limit.unwrap_or(100).min(MAX_PAGE_SIZE);
    let runs = daemon
        .with_fresh_ledger(move |ledger| if all { ledger.runs_before(before, limit) } else { ledger.runs(false) });
    Ok(Json(runs.await?).into_response())
}

async fn run(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    Ok(Json(daemon.with_fresh_ledger(move |ledger| ledger.find(&name)).await?).into_response())
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AnswerBody {
    text: Option<String>,
    /// Who answers, for the record.
    by: Option<String>,
    revert: bool,
    dry_run: bool,
    /// For `retry`: changes to the policy, each `KEY=VALUE`.
    set: Vec<String>,
}

/// An empty body is an empty object.
pub fn parse_body<Body: Default + serde::de::DeserializeOwned>(body: &[u8]) -> Result<Body, ApiError> {
    let parsed = if body.is_empty() { Ok(Body::default()) } else { serde_json::from_slice(body) };
    parsed.map_err(|error| ApiError(StatusCode::BAD_REQUEST, error.to_string()))
}

async fn answer(
    State(daemon): DaemonState,
    Extension(caller): CallerOfRequest,
    Path((name, command)): Path<(String, String)>,
    body: Bytes,
) -> ApiResult {
    let AnswerBody { text, by, revert, dry_run, set } = parse_body(&body)?;
    let action = match (PersonAction::named(&command, text.as_deref()), command.as_str()) {
        (_, "reject") if revert && dry_run => PersonAction::PreviewRevert,
        _ if dry_run => {
            return Err(ApiError(StatusCode::BAD_REQUEST, "`dry_run` needs reject with `revert`".to_owned()));
        }
        (_, "reject") if revert => PersonAction::RejectAndRevert,
        (Some(PersonAction::Retry(text, _)), _) => {
            PersonAction::Retry(text, Changes { sets: set, ..Changes::default() })
        }
        (Some(action), _) => action,
        (None, "reply" | "fail") => return Err(ApiError(StatusCode::BAD_REQUEST, format!("{command} needs a `text`"))),
        (None, _) => return Err(ApiError::no_such_command()),
    };
    let by = caller.describe(by);
    // Opens its own ledger, because an answer may wait for a run to close.
    let done = run_blocking(move || answers::apply(&mut daemon.recover_and_open_ledger()?, &name, &action, &by)).await;
    let status =
        |error: &anyhow::Error| if error.is::<LookupError>() { StatusCode::NOT_FOUND } else { StatusCode::CONFLICT };
    Ok(Json(json!({ "result": done.map_err(|error| ApiError(status(&error), format!("{error:#}")))? })).into_response())
}

async fn breakers(State(daemon): DaemonState) -> Response {
    Json(daemon.state().driver.fleet.memory.breakers.report(Timestamp::now())).into_response()
}

/// Who acts, on a route that has always ignored whatever else its body holds.
pub fn actor(caller: &Caller, body: &[u8]) -> String {
    let body: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    caller.describe(body["by"].as_str().map(str::to_owned))
}

async fn command(
    State(daemon): DaemonState,
    caller: CallerOfRequest,
    Path((name, verb)): Path<(String, String)>,
    body: Bytes,
) -> ApiResult {
    let by = actor(&caller, &body);
    let command = match verb.as_str() {
        "stop" => Command::Stop,
        "pause" => Command::Pause,
        "resume" => Command::Resume,
        "restore" => return commands::act_on_run(&daemon, &by, name, &["restore"], None).await,
        "undo-revert" => return commands::act_on_run(&daemon, &by, name, &["reject", "--undo-revert"], None).await,
        "send" => {
            let text = parse_body::<AnswerBody>(&body)?.text;
            let text = text.ok_or_else(|| ApiError(StatusCode::BAD_REQUEST, "send needs a `text`".to_owned()))?;
            return commands::act_on_run(&daemon, &by, name, &["send"], Some(&text)).await;
        }
        "dismiss" => {
            daemon.with_fresh_ledger(move |ledger| failures::dismiss(ledger, &ledger.find(&name)?, &by)).await?;
            return Ok(Json(json!({ "result": "dismissed" })).into_response());
        }
        _ => return answer(State(daemon), caller, Path((name, verb)), body).await,
    };
    let (run, home) = (daemon.with_fresh_ledger(move |ledger| ledger.find(&name)).await?, daemon.home.clone());
    let id = run.id.clone();
    let asked = run_blocking(move || {
        control::ask_for(Some(&by), &home, &run, &command)?;
        audit::record(&home, &by, &verb, run.id.as_str(), Some(&run.task));
        Ok(())
    });
    asked.await.map_err(|error| ApiError(StatusCode::CONFLICT, format!("{error:#}")))?;
    Ok((StatusCode::ACCEPTED, Json(json!({ "id": id }))).into_response())
}

async fn incidents(State(daemon): DaemonState, Query(ListQuery { all, .. }): Query<ListQuery>) -> ApiResult {
    let read = daemon.with_fresh_ledger(move |ledger| if all { ledger.incidents(true) } else { ledger.open_causes() });
    Ok(Json(read.await?).into_response())
}

async fn acknowledge(
    State(daemon): DaemonState,
    caller: CallerOfRequest,
    Path(name): Path<String>,
    body: Bytes,
) -> ApiResult {
    let by = actor(&caller, &body);
    Ok(Json(daemon.with_fresh_ledger(move |ledger| ledger.acknowledge(&name, &by)).await?).into_response())
}

async fn slos(State(daemon): DaemonState) -> ApiResult {
    let objectives = daemon.objectives();
    Ok(Json(daemon.with_fresh_ledger(move |ledger| ledger.standings(&objectives)).await?).into_response())
}

async fn events(State(daemon): DaemonState, headers: HeaderMap) -> ApiResult {
    let newest = daemon.with_fresh_ledger(|ledger| ledger.last_event()).await?;
    let seen = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok()).unwrap_or(newest).min(newest);
    let batches = stream::unfold((daemon.revision.subscribe(), daemon, seen), async |(mut changes, daemon, seen)| {
        let batch = daemon.with_ledger(move |ledger| ledger.events_after(seen)).await.ok()?;
        if batch.is_empty() {
            changes.changed().await.ok()?;
        }
        let seen = batch.last().map_or(seen, |(id, _)| *id);
        Some((stream::iter(batch), (changes, daemon, seen)))
    });
    let frame = |(id, event): (i64, serde_json::Value)| {
        Event::default().id(id.to_string()).event(event["event"].as_str().unwrap_or_default()).json_data(&event)
    };
    Ok(Sse::new(batches.flatten().map(frame)).keep_alive(KeepAlive::default()).into_response())
}
