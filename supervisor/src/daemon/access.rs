//! Who may use the port. Loopback is no protection from another user of the host, or from a page in a browser.

use crate::store::home::{Home, create_once};
use anyhow::{Context, Result, ensure};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use std::net::{IpAddr, SocketAddr};
use subtle::ConstantTimeEq;

pub type Rejection = (StatusCode, &'static str);

pub struct Access {
    token: String,
    hosts: Vec<String>,
}

impl Access {
    pub fn new(home: &Home, address: SocketAddr, token: Option<String>, hosts: &[String]) -> Result<Self> {
        ensure!(
            token.is_some() || address.ip().is_loopback(),
            "{address} can be reached from other hosts, so it needs a token: set serve.token = {{ env = \"NAME\" }} or {{ file = \"PATH\" }}"
        );
        let generated =
            || generated_token(home).with_context(|| format!("cannot keep a token in {}", home.token().display()));
        Ok(Self { token: token.map_or_else(generated, Ok)?, hosts: hosts.to_vec() })
    }

    /// Guards against DNS rebinding: a stranger's domain name can be pointed at this host.
    pub fn check_host_and_origin(&self, headers: &HeaderMap) -> Result<(), Rejection> {
        let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let authority = text(header::HOST).unwrap_or_default();
        let is_known = authority.parse::<Authority>().is_ok_and(|authority| {
            let host = authority.host();
            let mut names = self.hosts.iter().map(String::as_str).chain(["localhost"]);
            host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() || names.any(|name| name.eq_ignore_ascii_case(host))
        });
        if !is_known {
            return Err((StatusCode::FORBIDDEN, "this Host is not an address, localhost or one of serve.hosts"));
        }
        let is_own =
            |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(authority));
        let rejection = (StatusCode::FORBIDDEN, "requests from another origin are refused");
        if text(header::ORIGIN).is_none_or(is_own) { Ok(()) } else { Err(rejection) }
    }

    pub fn check_token(&self, headers: &HeaderMap) -> Result<(), Rejection> {
        let how = "send `Authorization: Bearer TOKEN`; `loopwarden token` prints it, given the daemon's policy";
        if has_bearer_token(headers, &self.token) { Ok(()) } else { Err((StatusCode::UNAUTHORIZED, how)) }
    }
}

pub fn has_bearer_token(headers: &HeaderMap, secret: &str) -> bool {
    let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    credentials.is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case("bearer") && bool::from(token.trim().as_bytes().ct_eq(secret.as_bytes()))
    })
}

/// The API token when policy sets none. It is generated once, and only this user can read it.
pub fn generated_token(home: &Home) -> Result<String> {
    create_once(&home.token(), || Ok(crate::store::secrets::random_token()? + "\n"))?;
    crate::store::secrets::reveal("the daemon", &loopwarden_policies::Secret::File(home.token()))
}
