//! The settings that every outgoing HTTP request shares.

use reqwest::{ClientBuilder, Url};

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

pub const USER_AGENT: &str = concat!("loopwarden/", env!("CARGO_PKG_VERSION"));

pub fn client_for(url: &Url) -> ClientBuilder {
    relaying_client_for(url).user_agent(USER_AGENT)
}

/// Adds no name of ours. The client follows no redirect, since a redirect could carry a credential to another host.
pub fn relaying_client_for(url: &Url) -> ClientBuilder {
    install_crypto_provider();
    let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    // A slim container has no root certificates, and plain HTTP must not fail for want of them.
    let client = if url.scheme() == "https" { client } else { client.tls_certs_only([]) };
    // HTTP_PROXY would otherwise capture loopback too.
    if is_loopback(url) { client.no_proxy() } else { client }
}

#[expect(deprecated, reason = "aws-lc adds post-quantum exchange, and megabytes that every run would map")]
pub fn install_crypto_provider() {
    let _already_chosen = rustls::crypto::ring::default_provider().install_default();
}

/// What went wrong, without the URL, which may hold a secret.
pub fn explain(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer in time".to_owned();
    }
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

/// The header gives either seconds or a date.
pub fn retry_after(headers: &reqwest::header::HeaderMap) -> Option<std::time::Duration> {
    let value = headers.get(reqwest::header::RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date =
        || jiff::fmt::rfc2822::parse(value).ok()?.timestamp().duration_since(jiff::Timestamp::now()).try_into().ok();
    value.parse().ok().map(std::time::Duration::from_secs).or_else(until_date)
}
