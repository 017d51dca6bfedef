//! Relays one request and its response. Limits refuse a call only in the two ways that real clients handle well: a final
//! 402, and 429 with a Retry-After of a minute at most.

use super::meter::{CallRecord, header_text, unless_panic};
use super::{Gateway, routes};
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use jiff::Timestamp;
use loopwarden_model::text::rounded;
use loopwarden_model::{Observation, ProviderError, Spend};
use loopwarden_probes::provider_errors::GATEWAY_ERROR_PREFIX;
use loopwarden_probes::{redact, wire};
use loopwarden_telemetry::web;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use subtle::ConstantTimeEq;
use tokio::time::{Instant, timeout, timeout_at};

const LARGEST_REQUEST: usize = 256 << 20;
/// A shorter hold is not reported.
const HOLD_SHOWS_AFTER: Duration = Duration::from_secs(1);
/// Short, because the retried request is simply held again.
const RETRY_AFTER: &str = "5";
const NEVER: Duration = Duration::from_hours(24 * 366);
const HOP_BY_HOP: [&str; 10] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "host",
    "expect",
];

/// In a shape that every provider's client can read.
fn refusal(status: StatusCode, kind: &str, why: &str) -> Response {
    let error = serde_json::json!({ "type": kind, "code": status.as_u16(), "message": format!("{GATEWAY_ERROR_PREFIX} {why}") });
    let advice = match status {
        StatusCode::TOO_MANY_REQUESTS => Some([("retry-after", RETRY_AFTER)]),
        StatusCode::PAYMENT_REQUIRED => Some([("x-should-retry", "false")]),
        _ => None,
    };
    (status, advice, axum::Json(serde_json::json!({ "type": "error", "error": error }))).into_response()
}

fn without_hop_by_hop(mut headers: HeaderMap) -> HeaderMap {
    let named = header_text(&headers, header::CONNECTION.as_str()).unwrap_or_default();
    for name in named.split(',').map(str::trim).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
    headers
}

pub async fn handle(State(gateway): State<Arc<Gateway>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let (token, rest) =
        head.uri.path().get(1..).and_then(|path| path.split_at_checked(gateway.token.len())).unwrap_or_default();
    let is_ours = bool::from(token.as_bytes().ct_eq(gateway.token.as_bytes())) && rest.starts_with('/');
    let Some((upstream, url)) = is_ours.then(|| routes::resolve(&gateway.routes, rest, head.uri.query())).flatten()
    else {
        let why = "this gateway serves one run, and only its own upstreams";
        return refusal(StatusCode::FORBIDDEN, "permission_error", why);
    };
    if header_text(&head.headers, "upgrade").is_some_and(|protocol| protocol.eq_ignore_ascii_case("websocket")) {
        // Only this status makes Codex fall back on HTTP at once.
        return refusal(StatusCode::UPGRADE_REQUIRED, "invalid_request_error", "the gateway takes no WebSocket");
    }
    let Ok(body) = axum::body::to_bytes(body, LARGEST_REQUEST).await else {
        let why = "a request must arrive whole, and be 256 MiB at most";
        return refusal(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", why);
    };
    let mut record = (head.method == Method::POST && wire::is_model_call(rest))
        .then(|| CallRecord::new(&gateway, &head.headers, body.clone()));
    if let Some(record) = record.as_mut().filter(|_| gateway.is_enforcing) {
        let account = gateway.policy.provider.account.0.as_ref().map_or(&upstream.route.account, |name| &name.0);
        if let Some(refusal) = gateway.admit(record, account).await {
            return refusal;
        }
        (record.began, record.observed.account) = (std::time::Instant::now(), Some(account.clone()));
    }
    let patience = gateway.policy.gateway.patience.0.filter(|_| gateway.is_enforcing).unwrap_or(NEVER);
    let sent = async {
        let request = upstream.client()?.request(head.method, url).headers(without_hop_by_hop(head.headers));
        let request = if body.is_empty() { request } else { request.body(body) };
        let answer =
            timeout(patience, request.send()).await.map_err(|_| format!("no answer within {}", rounded(patience)))?;
        answer.map_err(web::explain)
    };
    match sent.await {
        Ok(answer) => gateway.relay_response(answer, record).await,
        Err(why) => {
            let why: String = format!("the upstream failed: {why}");
            if let Some(record) = &mut record {
                gateway.record_failure(record, None, &why);
            }
            refusal(StatusCode::BAD_GATEWAY, "api_error", &why)
        }
    }
}

/// When the last guard is dropped, reports that no call is held.
struct HoldGuard<'a>(&'a Gateway);

impl Drop for HoldGuard<'_> {
    fn drop(&mut self) {
        if self.0.held.fetch_sub(1, Relaxed) == 1 {
            (self.0.callbacks.observe)(Observation::CallsHeld { reason: None });
        }
    }
}

impl Gateway {
    /// Returns the refusal, if the call may not go.
    async fn admit(&self, record: &CallRecord, account: &str) -> Option<Response> {
        let call = record.observed.call;
        let estimate = unless_panic(|| record.estimate()).unwrap_or(Spend { calls: 1, ..Spend::default() });
        let reason = Mutex::new("the budget is nearly spent, so calls go one at a time".to_owned());
        let mut admission = std::pin::pin!(async {
            self.reservations.reserve(call, estimate, &self.policy).await?;
            self.admission.ask(call, account, estimate, |why| *crate::lock(&reason) = why).await;
            Ok::<_, String>(())
        });
        let hold = self.policy.gateway.hold.0;
        let began = Instant::now();
        let mut admitted = timeout(HOLD_SHOWS_AFTER.min(hold), &mut admission).await;
        if admitted.is_err() {
            self.held.fetch_add(1, Relaxed);
            let _hold_guard = HoldGuard(self);
            let held_because = format!("a call is held: {}", crate::lock(&reason));
            (self.callbacks.observe)(Observation::CallsHeld { reason: Some(held_because) });
            admitted = timeout_at(began + hold, &mut admission).await;
        }
        match admitted {
            Ok(Ok(())) => None,
            Ok(Err(summary)) => {
                let response = refusal(StatusCode::PAYMENT_REQUIRED, "billing_error", &summary);
                (self.callbacks.observe)(Observation::BudgetReached { summary, is_spent: true, is_shared: false });
                Some(response)
            }
            Err(_) => Some(refusal(StatusCode::TOO_MANY_REQUESTS, "rate_limit_error", &crate::lock(&reason))),
        }
    }

    fn record_failure(&self, record: &mut CallRecord, trouble: Option<ProviderError>, error: &str) {
        self.relayed.failed.fetch_add(1, Relaxed);
        record.observed.failure = Some((trouble, redact::quote(error, 300)));
    }

    async fn relay_response(
        self: Arc<Self>,
        mut answer: reqwest::Response,
        mut record: Option<CallRecord>,
    ) -> Response {
        let status = answer.status();
        let headers = without_hop_by_hop(std::mem::take(answer.headers_mut()));
        let mut first = None;
        if let Some(record) = &mut record {
            if status.is_success() {
                self.relayed.answered.fetch_add(1, Relaxed);
            } else {
                // The fleet must hear why before this agent can try again.
                first = timeout(HOLD_SHOWS_AFTER, answer.chunk()).await.ok().and_then(|chunk| chunk.ok().flatten());
                let header = |name: &str| header_text(&headers, name);
                let start = wire::unpack(header("content-encoding").as_deref(), first.as_deref().unwrap_or_default());
                let error = String::from_utf8_lossy(&start);
                let trouble = wire::headers::provider_error(status.as_u16(), &header, &error, Timestamp::now());
                self.record_failure(record, trouble, &format!("{} {error}", status.as_u16()));
            }
            let trouble = record.observed.failure.clone().and_then(|(trouble, error)| Some((trouble?, error)));
            self.admission.report_answer(&record.observed, trouble);
            record.observed.head = Some((status, headers.clone()));
        }
        let response_stream = ResponseStream { gateway: self, answer, record, first, last_progress: Instant::now() };
        let chunks = stream::try_unfold(response_stream, async |mut response_stream| {
            Ok::<_, String>(response_stream.next().await?.map(|chunk| (chunk, response_stream)))
        });
        let mut response = Response::new(Body::from_stream(chunks));
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    }
}

/// A response being relayed. Dropping it cancels the upstream call.
struct ResponseStream {
    gateway: Arc<Gateway>,
    answer: reqwest::Response,
    record: Option<CallRecord>,
    first: Option<Bytes>,
    last_progress: Instant,
}

impl ResponseStream {
    /// An error cuts the client's connection, which every client takes for a reason to try again.
    async fn next(&mut self) -> Result<Option<Bytes>, String> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        let settings = &self.gateway.policy.gateway;
        let limit = |limit: Option<Duration>| {
            limit.filter(|_| self.record.is_some() && self.gateway.is_enforcing).unwrap_or(NEVER)
        };
        let due = (Instant::now() + limit(settings.silence.0)).min(self.last_progress + limit(settings.patience.0));
        let chunk = match timeout_at(due, self.answer.chunk()).await {
            Ok(chunk) => chunk.map_err(|error| format!("the upstream cut its stream: {}", web::explain(error))),
            Err(_) => {
                Err(format!("the stream brought nothing for {}, and was failed", rounded(self.last_progress.elapsed())))
            }
        };
        match (&chunk, &mut self.record) {
            (Ok(Some(chunk)), Some(record)) if chunk.len() > 200 || !wire::is_keep_alive(chunk) => {
                self.last_progress = Instant::now();
                record.copy(chunk);
            }
            (Ok(Some(chunk)), Some(record)) => record.copy(chunk),
            (Err(why), Some(record)) => self.gateway.record_failure(record, None, why),
            _ => {}
        }
        chunk
    }
}
