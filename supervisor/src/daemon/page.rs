//! The web page, and the two routes that it needs besides the rest of the API.

use super::api::{ApiResult, DaemonState};
use crate::store::home::Folder;
use crate::store::{output_log, secrets};
use crate::views::overview::Overview;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{Html, IntoResponse};
use loopwarden_probes::escapes;
use serde_json::json;

const OUTPUT_SHOWN: u64 = 128 << 10;
const STYLE: &str = include_str!("../../web/style.css");
/// Inlined as one script, so that the page is one response.
const SCRIPT: [&str; 4] = [
    include_str!("../../web/view.js"),
    include_str!("../../web/fleet.js"),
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

pub async fn output(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    let read = daemon.with_ledger(move |ledger| {
        let id = ledger.find(&name)?.id;
        let end = output_log::end(&ledger.home.path(Folder::Runs, &id), OUTPUT_SHOWN);
        Ok(json!({ "id": id, "output": String::from_utf8_lossy(&escapes::strip(&end)) }))
    });
    Ok(Json(read.await?).into_response())
}
