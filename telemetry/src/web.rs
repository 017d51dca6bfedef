//! The settings that every outgoing HTTP request shares.

use reqwest::{ClientBuilder, Url};

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// The client follows no redirect, since a redirect could carry a credential to another host.
pub fn client_for(url: &Url) -> ClientBuilder {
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
