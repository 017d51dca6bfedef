//! Blocking GET requests to services beside the agent. They use no proxy and follow no redirect.

use anyhow::Result;
use loopwarden_telemetry::web;
use reqwest::{Response, StatusCode};
use std::time::Duration;

fn get<T>(url: &str, timeout: Duration, read: impl AsyncFnOnce(Response) -> reqwest::Result<T>) -> Result<T> {
    let client = web::client_for(&url.parse()?).no_proxy().timeout(timeout).build()?;
    let runtime = crate::runtime()?;
    let answer = runtime.block_on(async { read(client.get(url).send().await?).await });
    // Dropping the runtime would wait for a name lookup that has outlasted the timeout.
    runtime.shutdown_background();
    Ok(answer.map_err(reqwest::Error::without_url)?)
}

/// Does not wait for the body.
pub fn get_status(url: &str, timeout: Duration) -> Result<StatusCode> {
    get(url, timeout, async |response| Ok(response.status()))
}

pub fn get_body(url: &str, timeout: Duration) -> Result<Vec<u8>> {
    get(url, timeout, async |response| Ok(response.error_for_status()?.bytes().await?.into()))
}
