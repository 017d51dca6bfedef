//! Who may use the port. Loopback is no protection from another user of the host, or from a page in a browser.

use crate::store::home::{Home, create_once};
use crate::store::tokens;
use anyhow::{Context, Result, ensure};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode, header};
use loopwarden_policies::ServeSettings;
use std::net::{IpAddr, SocketAddr};
use subtle::ConstantTimeEq;

pub type Rejection = (StatusCode, &'static str);

/// Who makes a request: the name of their token, if it has one.
#[derive(Clone)]
pub struct Caller(Option<String>);

impl Caller {
    /// For the record. `claimed` is whom the request itself names.
    pub fn describe(&self, claimed: Option<String>) -> String {
        match (claimed.map(|name| loopwarden_probes::redact::quote(&name, 60)), &self.0) {
            (Some(claimed), Some(token)) => format!("{claimed} with the token {token}"),
            (None, Some(token)) => format!("the token {token}"),
            (Some(claimed), None) => format!("{claimed} through the API"),
            (None, None) => "the API".to_owned(),
        }
    }
}

pub struct Access {
    home: Home,
    token: String,
    hosts: Vec<String>,
    /// The host and port of `serve.url`.
    public: Option<Authority>,
}

impl Access {
    pub fn new(home: &Home, address: SocketAddr, token: Option<String>, settings: &ServeSettings) -> Result<Self> {
        ensure!(
            token.is_some() || address.ip().is_loopback(),
            "{address} can be reached from other hosts, so it needs a token: set serve.token = {{ env = \"NAME\" }} or {{ file = \"PATH\" }}"
        );
        let generated =
            || generated_token(home).with_context(|| format!("cannot keep a token in {}", home.token().display()));
        let public = settings.url.0.as_ref().map(|url| url.authority().parse::<Authority>());
        let public = public.transpose().context("serve.url has no valid host")?;
        let hosts =
            settings.hosts.iter().cloned().chain(public.iter().map(|public| public.host().to_owned())).collect();
        Ok(Self { home: home.clone(), token: token.map_or_else(generated, Ok)?, hosts, public })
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
            return Err((
                StatusCode::FORBIDDEN,
                "this Host is not an address, localhost, the host of serve.url or one of serve.hosts",
            ));
        }
        // A proxy may put its own upstream in `Host`.
        let is_page = |place: &str| {
            place.eq_ignore_ascii_case(authority) || self.public.as_ref().is_some_and(|public| public == place)
        };
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, place)| is_page(place));
        let rejection = (StatusCode::FORBIDDEN, "requests from another origin are refused");
        if text(header::ORIGIN).is_none_or(is_own) { Ok(()) } else { Err(rejection) }
    }

    /// The named tokens are read for each request, so that revoking takes effect at once.
    pub fn check_token(&self, headers: &HeaderMap, method: &Method) -> Result<Caller, Rejection> {
        if has_bearer_token(headers, &self.token) {
            return Ok(Caller(None));
        }
        let how = "send `Authorization: Bearer TOKEN`; `loopwarden token` prints it, given the daemon's policy";
        let named = bearer_token(headers).and_then(|token| tokens::find(&self.home, token));
        let named = named.ok_or((StatusCode::UNAUTHORIZED, how))?;
        if named.read_only && !method.is_safe() {
            return Err((StatusCode::FORBIDDEN, "this token is read-only"));
        }
        Ok(Caller(Some(named.name)))
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

pub fn has_bearer_token(headers: &HeaderMap, secret: &str) -> bool {
    bearer_token(headers).is_some_and(|token| token.as_bytes().ct_eq(secret.as_bytes()).into())
}

/// The API token when policy sets none. It is generated once, and only this user can read it.
pub fn generated_token(home: &Home) -> Result<String> {
    create_once(&home.token(), || Ok(crate::store::secrets::random_token()? + "\n"))?;
    crate::store::secrets::reveal("the daemon", &loopwarden_policies::Secret::File(home.token()))
}
