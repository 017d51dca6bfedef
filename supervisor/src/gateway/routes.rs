//! Picks a request's upstream, from those that were fixed before the agent started.

use crate::store::secrets;
use anyhow::{Context, Result};
use loopwarden_policies::Policy;
use loopwarden_probes::agents::{self, Route, Router};
use loopwarden_telemetry::web;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::OnceLock;

/// What the variables for the gateway and the hooks replaced, as JSON, for a run that will outlive this one.
const REPLACED: &str = "LOOPWARDEN_REPLACED";
const URL: &str = "LOOPWARDEN_GATEWAY_URL";
/// `SSL_CERT_FILE` is read along with the system's own certificates.
const CA_VARIABLES: [&str; 3] = ["NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "REQUESTS_CA_BUNDLE"];

/// A gateway whose port is open and which does not serve yet.
pub struct Plan {
    pub(super) listener: TcpListener,
    pub(super) token: String,
    pub(super) routes: Vec<Route>,
    pub arguments: Vec<OsString>,
    pub variables: Vec<(String, String)>,
    pub gaps: Vec<String>,
}

/// The variables of a surrounding run's gateway, each with what it was before.
pub fn restored_variables() -> BTreeMap<String, Option<String>> {
    secrets::variable(REPLACED).and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
}

/// A detached run outlives the surrounding run's gateway, so it gets the value from before that gateway.
pub fn own_variable(name: &str, is_detached: bool) -> Option<OsString> {
    let restored = restored_variables().remove(name).filter(|_| is_detached);
    restored.map_or_else(|| std::env::var_os(name), |value| value.map(Into::into))
}

/// Gives `command` the variables as they were before any surrounding run's gateway and hooks.
pub fn undo_replaced(command: &mut std::process::Command) {
    for (name, value) in restored_variables() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// Adds the variable that tells a detached run inside this one what `settings` have replaced.
pub fn note_replaced(settings: &mut Vec<(String, String)>, is_detached: bool) -> Result<()> {
    if settings.is_empty() {
        return Ok(());
    }
    let mut replaced = restored_variables();
    for name in settings.iter().map(|(name, _)| name.as_str()).chain([REPLACED]) {
        replaced.entry(name.to_owned()).or_insert_with(|| own_variable(name, is_detached)?.into_string().ok());
    }
    settings.retain(|(name, _)| name != REPLACED);
    settings.push((REPLACED.to_owned(), serde_json::to_string(&replaced)?));
    Ok(())
}

impl Plan {
    pub fn new(arguments: &[OsString], policy: &Policy, is_detached: bool, folder: Option<PathBuf>) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").context("cannot open a port for the gateway")?;
        let token = secrets::random_token()?;
        let url = format!("http://{}/{token}", listener.local_addr()?);
        let variable = |name: &str| own_variable(name, is_detached);
        let chosen = policy.gateway.upstream.0.as_ref().map(|url| url.0.as_str());
        let mut router = Router::plan(arguments, &variable, Some(&url), chosen, folder);
        router.set(URL, url.clone());
        let proxies = ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"];
        if proxies.iter().any(|name| variable(name).is_some()) {
            let exempt = router.variable("NO_PROXY").or_else(|| router.variable("no_proxy"));
            let exempt = exempt.map(|hosts| hosts + ",").unwrap_or_default();
            for name in ["NO_PROXY", "no_proxy"] {
                router.set(name, format!("{exempt}127.0.0.1"));
            }
        }
        note_replaced(&mut router.settings, is_detached)?;
        let Router { routes, arguments, settings: variables, gaps, .. } = router;
        Ok(Self { listener, token, routes, arguments, variables, gaps })
    }

    pub fn account(&self) -> Option<String> {
        self.routes.last().map(|route| route.account.clone())
    }
}

/// The account whose limits a run without a gateway shares, where its command line tells.
pub fn account(arguments: &[OsString], is_detached: bool) -> Option<String> {
    agents::account_of(arguments, &|name| own_variable(name, is_detached))
}

/// The gateway makes the agent's connections, so it trusts what the agent would, and shows the agent's own certificate.
fn with_agents_certificates(mut client: reqwest::ClientBuilder) -> Result<reqwest::ClientBuilder> {
    // Like Node, it goes on without a file that cannot be read.
    let read = |name| std::fs::read(secrets::variable(name)?).ok();
    for bundle in CA_VARIABLES.into_iter().filter_map(read) {
        client = client.tls_certs_merge(reqwest::Certificate::from_pem_bundle(&bundle).unwrap_or_default());
    }
    if let Some(pair) = read("CLAUDE_CODE_CLIENT_CERT").zip(read("CLAUDE_CODE_CLIENT_KEY")) {
        let identity = reqwest::Identity::from_pem(&<[_; 2]>::from(pair).join(&b'\n'));
        client =
            client.identity(identity.context("the gateway needs CLAUDE_CODE_CLIENT_KEY as PEM with no passphrase")?);
    }
    Ok(client)
}

pub struct Upstream {
    pub route: Route,
    /// Made on first use, since loading root certificates takes a while.
    client: OnceLock<Result<reqwest::Client, String>>,
}

impl Upstream {
    pub fn new(route: Route) -> Self {
        Self { route, client: OnceLock::new() }
    }

    pub fn client(&self) -> Result<&reqwest::Client, &String> {
        let make = || {
            let builder = with_agents_certificates(web::relaying_client_for(&self.route.upstream.parse()?))?;
            anyhow::Ok(builder.connect_timeout(std::time::Duration::from_secs(30)).build()?)
        };
        self.client.get_or_init(|| make().map_err(|error| format!("{error:#}"))).as_ref()
    }
}

/// `rest` is the path after the token. It starts with a route's name, or else its shape shows which API it is for.
pub fn resolve<'a>(routes: &'a [Upstream], rest: &str, query: Option<&str>) -> Option<(&'a Upstream, String)> {
    let named = |name: &str| routes.iter().find(|upstream| upstream.route.name == name);
    let first = rest.split('/').nth(1)?;
    let (upstream, rest) = match named(first) {
        Some(upstream) => (upstream, &rest[first.len() + 1..]),
        None if rest.starts_with("/v1/messages") => (named("anthropic")?, rest),
        None if first == "v1beta" => (named("gemini")?, rest),
        None => (named("openai")?, rest.strip_prefix("/v1").filter(|_| first == "v1").unwrap_or(rest)),
    };
    let has_dot_dot = rest.to_lowercase().replace("%2e", ".").split(['/', '\\']).any(|part| part == "..");
    let url = upstream.route.upstream.as_str();
    let (base, own_query) = url.split_once('?').map_or((url, None), |(base, query)| (base, Some(query)));
    let query = own_query.into_iter().chain(query).collect::<Vec<_>>().join("&");
    (!has_dot_dot).then(|| (upstream, format!("{base}{rest}{}{query}", if query.is_empty() { "" } else { "?" })))
}
