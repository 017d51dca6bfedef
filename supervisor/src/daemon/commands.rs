//! The routes that do their work by running a command of ours, so that they cannot differ from it.

use super::api::{ApiError, ApiResult, CallerOfRequest, DaemonState, actor};
use super::{Daemon, run_blocking};
use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};
use std::process::Stdio;
use std::sync::Arc;

const STEPS_SHOWN: usize = 200;
/// Tells the command for whom it acts.
pub const ACTOR_VARIABLE: &str = "LOOPWARDEN_ACTING_FOR";

/// Returns what the command printed. Its failure is a conflict, with all that it said.
pub async fn run_own(daemon: &Daemon, by: &str, arguments: &[&str]) -> Result<String, ApiError> {
    let mut command = crate::os::platform::own_command();
    daemon.home.pass_to(command.args(arguments).env(ACTOR_VARIABLE, by).stdin(Stdio::null()));
    let output = run_blocking(move || Ok(command.output()?)).await?;
    let printed = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    if output.status.success() {
        return Ok(printed);
    }
    let problem = crate::os::stderr::message_from_stderr(&output.stderr);
    Err(ApiError(StatusCode::CONFLICT, format!("{problem}\n{printed}").trim().to_owned()))
}

/// `loopwarden COMMAND -- RUN TEXT`.
async fn on_run(
    daemon: &Arc<Daemon>,
    by: &str,
    name: String,
    command: &[&str],
    text: Option<&str>,
) -> Result<String, ApiError> {
    let id = daemon.with_fresh_ledger(move |ledger| ledger.find(&name)).await?.id;
    run_own(daemon, by, &[command, &["--", id.as_str()], text.as_slice()].concat()).await
}

fn parsed(printed: &str) -> anyhow::Result<Value> {
    Ok(serde_json::from_str(printed)?)
}

pub async fn steps(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    let steps = parsed(&on_run(&daemon, "", name, &["steps", "--json"], None).await?)?;
    let steps = steps.as_array().map(Vec::as_slice).unwrap_or_default();
    let earlier = steps.len().saturating_sub(STEPS_SHOWN);
    Ok(Json(json!({ "earlier": earlier, "steps": steps[earlier..] })).into_response())
}

pub async fn bundle(State(daemon): DaemonState, Path(name): Path<String>) -> ApiResult {
    Ok(Json(parsed(&on_run(&daemon, "", name, &["bundle", "--json"], None).await?)?).into_response())
}

pub async fn act_on_run(
    daemon: &Arc<Daemon>,
    by: &str,
    name: String,
    command: &[&str],
    text: Option<&str>,
) -> ApiResult {
    Ok(Json(json!({ "result": on_run(daemon, by, name, command, text).await? })).into_response())
}

pub async fn act_on_fleet(
    State(daemon): DaemonState,
    caller: CallerOfRequest,
    Path(command): Path<String>,
    body: Bytes,
) -> ApiResult {
    if !["stop", "pause", "resume"].contains(&command.as_str()) {
        return Err(ApiError::no_such_command());
    }
    Ok(Json(json!({ "result": run_own(&daemon, &actor(&caller, &body), &[&command, "--all"]).await? })).into_response())
}
