//! Starts the loops of `serve`'s policy: on their schedules, and by webhook.

use super::api::{ApiError, Served, Shared};
use super::background::ErrorLog;
use super::{Daemon, aside};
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

const LOOK_EVERY: Duration = Duration::from_secs(1);

fn check_secrets(loops: &[Loop]) -> anyhow::Result<()> {
    for definition in loops {
        if let Some(Err(error)) = definition.webhook.as_ref().map(|secret| secrets::reveal("loop.webhook", secret)) {
            anyhow::bail!("{error:#}, so /hooks/{} refuses every call", definition.name.0);
        }
    }
    Ok(())
}

pub async fn keep_schedules(daemon: Arc<Daemon>) {
    let [mut complaint, mut of_secrets] = [ErrorLog::default(), ErrorLog::default()];
    loop {
        let (loops, shared) = (daemon.state().policy.loops.clone(), daemon.clone());
        let definitions = loops.clone();
        of_secrets.set(aside(move || check_secrets(&definitions)).await.err().map(|error| error.to_string()));
        let keep = move || {
            let ledger = Ledger::open_on_disk(&shared.home)?;
            let starter = Starter::new(&ledger, &shared.choice)?;
            // One loop's trouble holds up no other.
            loops.iter().map(|definition| starter.keep_schedule(definition, Timestamp::now())).fold(Ok(()), Result::and)
        };
        if !daemon.state().policy.loops.is_empty() {
            complaint.set(aside(keep).await.err().map(|error| format!("a loop's schedule was not kept: {error:#}")));
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

pub async fn hook(State(daemon): Shared, Path(name): Path<String>, headers: HeaderMap, body: Bytes) -> Served {
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let definition =
        daemon.state().policy.loops.iter().find(|known| known.name.0 == name && !daemon.is_on_demand).cloned();
    let secret = match definition.as_ref().and_then(|known| known.webhook.clone()) {
        Some(secret) => aside(move || secrets::reveal("loop.webhook", &secret)).await.ok(),
        None => None,
    };
    let signature =
        header("x-hub-signature-256").and_then(|text| const_hex::decode(text.strip_prefix("sha256=")?).ok());
    let is_genuine = secret.is_some_and(|secret| match &signature {
        Some(signature) => {
            hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), &body, signature).is_ok()
        }
        None => super::access::bears(&headers, &secret),
    });
    let Some(definition) = definition.filter(|_| is_genuine) else {
        let why = "send the loop's secret as a bearer token, or sign the body with it in X-Hub-Signature-256";
        return Err(ApiError(StatusCode::UNAUTHORIZED, why.to_owned()));
    };
    if header("x-github-event") == Some("ping") {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    // A signature covers no header, so a signed event that is played again under another id is still known by its body.
    let named = header("idempotency-key").or(header("x-github-delivery")).filter(|_| signature.is_none());
    let event = match named {
        Some(id) => loopwarden_model::text::excerpt(id, 200),
        None if body.is_empty() => format!("webhook at {}", Timestamp::now()),
        None => const_hex::encode(digest::digest(&digest::SHA256, &body)),
    };
    let fire = move || {
        Starter::new(&Ledger::open_on_disk(&daemon.home)?, &daemon.choice)?.fire(&definition, &event, Some(&body))
    };
    let (firing, is_repeat) = aside(fire).await?;
    Ok((if is_repeat { StatusCode::OK } else { StatusCode::ACCEPTED }, Json(firing)).into_response())
}
