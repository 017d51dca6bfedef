//! The web page, and the routes that give what it shows.

use super::api::{ApiError, ApiResult, DaemonState};
use super::{Daemon, run_blocking};
use crate::ipc::control;
use crate::store::home::{Folder, Home};
use crate::store::ledger::Ledger;
use crate::store::ledger::history::Filter;
use crate::store::recorder::Recorder;
use crate::store::{output_log, secrets};
use crate::views::overview::Overview;
use crate::views::row::Row;
use crate::views::{self, changes, decisions};
use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use loopwarden_model::RunReport;
use serde_json::{Value, json};
use std::sync::Arc;

const OUTPUT_SHOWN: u64 = 128 << 10;
const DIFF_SHOWN: usize = 256 << 10;
const STYLE: &str = include_str!("../../web/style.css");
/// Inlined as one script, so that the page is one response.
const SCRIPT: [&str; 10] = [
    include_str!("../../web/dom.js"),
    include_str!("../../web/format.js"),
    include_str!("../../web/api.js"),
    include_str!("../../web/actions.js"),
    include_str!("../../web/decisions.js"),
    include_str!("../../web/signals.js"),
    include_str!("../../web/fleet.js"),
    include_str!("../../web/history.js"),
    include_str!("../../web/run.js"),
    include_str!("../../web/main.js"),
];

pub async fn index() -> ApiResult {
    let nonce = secrets::random_token()?;
    let assets = format!(
        "<style nonce=\"{nonce}\">{STYLE}</style><script type=\"module\" nonce=\"{nonce}\">{}</script>",
        SCRIPT.concat()
    );
    let allowed = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
        base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    );
    let page = include_str!("../../web/index.html").replacen("<!-- assets -->", &assets, 1);
    Ok(([(header::CONTENT_SECURITY_POLICY, allowed.as_str()), (header::CACHE_CONTROL, "no-store")], Html(page))
        .into_response())
}

pub async fn overview(State(daemon): DaemonState) -> ApiResult {
    Ok(Json(daemon.with_fresh_ledger(|ledger| Overview::read(ledger)).await?).into_response())
}

pub async fn incident(State(daemon): DaemonState, Path(id): Path<String>) -> ApiResult {
    Ok(Json(daemon.with_fresh_ledger(move |ledger| decisions::find(ledger, &id)).await?).into_response())
}

pub async fn history(State(daemon): DaemonState, filter: Result<Query<Filter>, QueryRejection>) -> ApiResult {
    let Query(filter) = filter.map_err(|rejection| ApiError(StatusCode::BAD_REQUEST, rejection.body_text()))?;
    let read = daemon.with_fresh_ledger(|ledger| {
        let (runs, next) = ledger.history(filter)?;
        Ok(json!({ "runs": runs.iter().map(Row::from).collect::<Vec<_>>(), "next": next, "labels": ledger.labels()? }))
    });
    Ok(Json(read.await?).into_response())
}

/// `read` may wait for git or for a keeper, so it does not hold the ledger.
async fn about_run(
    daemon: &Arc<Daemon>,
    name: String,
    read: fn(&Home, &RunReport) -> Result<Value, ApiError>,
) -> ApiResult {
    let (run, home) = (daemon.with_fresh_ledger(move |ledger| ledger.find(&name)).await?, daemon.home.clone());
    Ok(Json(run_blocking(move || Ok(read(&home, &run))).await??).into_response())
}

pub async fn summary(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    let read = daemon.with_fresh_ledger(move |ledger| {
        let run = ledger.find(&name)?;
        let policy = Recorder::policy_of(&ledger.home, &run.id);
        let successor = ledger.successor(&run)?;
        Ok(json!({
            "successor": successor,
            "row": Row::from(&run),
            "reason": views::row::reason(&run),
            "decisions": if successor.is_some() { Vec::new() } else { decisions::of_run(ledger, &run)? },
            "has_checkpoints": run.repository.is_some() && policy.is_ok_and(|policy| policy.checkpoint.enabled),
            "text": views::run::text(&run)?,
        }))
    });
    Ok(Json(read.await?).into_response())
}

pub async fn output(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    about_run(&daemon, name, |home, run| {
        let end = output_log::end(&home.path(Folder::Runs, &run.id), OUTPUT_SHOWN);
        Ok(json!({ "id": run.id, "output": views::output::readable(&end) }))
    })
    .await
}

pub async fn screen(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    about_run(&daemon, name, |home, run| Ok(json!({ "id": run.id, "screen": control::screen(home, run) }))).await
}

pub async fn diff(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    about_run(&daemon, name, |home, run| {
        if run.repository.is_none() {
            return Err(ApiError(StatusCode::CONFLICT, "the run was not in a git repository".to_owned()));
        }
        let patch = changes::unapproved_patches(&Ledger::open_on_disk(home)?, run)?;
        let shown = &patch[..patch.floor_char_boundary(DIFF_SHOWN)];
        Ok(json!({ "id": run.id, "diff": shown, "cut": shown.len() < patch.len() }))
    })
    .await
}
