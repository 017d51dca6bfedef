//! Starts the loops of `serve`'s policy: on their schedules, and by webhook.

use super::api::{ApiError, ApiResult, DaemonState};
use super::background::ErrorLog;
use super::{Daemon, run_blocking};
use crate::loops::Starter;
use crate::store::ledger::Ledger;
use crate::store::secrets;
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use jiff::Timestamp;
use loopwarden_policies::Loop;
use ring::{digest, hmac};
use std::sync::Arc;
use std::time::Duration;

const POLL_EVERY: Duration = Duration::from_secs(1);

fn check_secrets(loops: &[Loop]) -> anyhow::Result<()> {
    for definition in loops {
        if let Some(Err(error)) = definition.webhook.as_ref().map(|secret| secrets::reveal("loop.webhook", secret)) {
            anyhow::bail!("{error:#}, so /hooks/{} refuses every call", definition.name.0);
        }
    }
    Ok(())
}

pub async fn run_schedules(daemon: Arc<Daemon>) {
    let mut error_log = ErrorLog::default();
    let mut secret_error_log = ErrorLog::default();
    loop {
        let (loops, shared) = (daemon.state().policy.loops.clone(), daemon.clone());
        let definitions = loops.clone();
        let checked = run_blocking(move || check_secrets(&definitions)).await;
        secret_error_log.set(checked.err().map(|error| error.to_string()));
        let fire_due = move || {
            let ledger = Ledger::open_on_disk(&shared.home)?;
            let starter = Starter::new(&ledger, &shared.policy_arguments)?;
            // An error in one loop does not stop the others.
            loops.iter().map(|definition| starter.fire_if_due(definition, Timestamp::now())).fold(Ok(()), Result::and)
        };
        if !daemon.state().policy.loops.is_empty() {
            let fired = run_blocking(fire_due).await;
            error_log.set(fired.err().map(|error| format!("a scheduled loop could not be fired: {error:#}")));
        }
        tokio::time::sleep(POLL_EVERY).await;
    }
}

pub async fn hook(State(daemon): DaemonState, Path(name): Path<String>, headers: HeaderMap, body: Bytes) -> ApiResult {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let definition =
        daemon.state().policy.loops.iter().find(|known| known.name.0 == name && !daemon.is_on_demand).cloned();
    let secret = match definition.as_ref().and_then(|known| known.webhook.clone()) {
        Some(secret) => run_blocking(move || secrets::reveal("loop.webhook", &secret)).await.ok(),
        None => None,
    };
    let signature =
        header("x-hub-signature-256").and_then(|text| const_hex::decode(text.strip_prefix("sha256=")?).ok());
    let is_authorized = secret.is_some_and(|secret| match &signature {
        Some(tag) => hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), &body, tag).is_ok(),
        None => super::access::has_bearer_token(&headers, &secret),
    });
    let Some(definition) = definition.filter(|_| is_authorized) else {
        let why = "send the loop's secret as a bearer token, or sign the body with it in X-Hub-Signature-256";
        return Err(ApiError(StatusCode::UNAUTHORIZED, why.to_owned()));
    };
    if header("x-github-event") == Some("ping") {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    // A signature covers no header, so a signed event is identified by its body. A replay with a new id starts nothing.
    let named = header("idempotency-key").or(header("x-github-delivery")).filter(|_| signature.is_none());
    let event = match named {
        Some(id) => loopwarden_model::text::excerpt(id, 200),
        None if body.is_empty() => format!("webhook at {}", Timestamp::now()),
        None => const_hex::encode(digest::digest(&digest::SHA256, &body)),
    };
    let fire = move || {
        let ledger = Ledger::open_on_disk(&daemon.home)?;
        Starter::new(&ledger, &daemon.policy_arguments)?.fire(&definition, &event, Some(&body))
    };
    let (firing, is_repeat) = run_blocking(fire).await?;
    Ok((if is_repeat { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(firing)).into_response())
}
