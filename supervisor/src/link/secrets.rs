//! Reads what a policy only refers to.

use super::daemon::Cluster;
use anyhow::{Context, Result, ensure};
use loopwarden_policies::{Address, ClusterSettings, OtlpSettings, Secret};
use loopwarden_telemetry::otlp::Target;

/// An empty variable is as good as none.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `key` is the policy's, for a message.
pub fn reveal(key: &str, secret: &Secret) -> Result<String> {
    match secret {
        Secret::Variable(name) => {
            variable(name).with_context(|| format!("`{key}` names the variable {name}, which is not set"))
        }
        Secret::File(path) => {
            let place = || format!("`{key}` names the file {}", path.display());
            let in_home = path.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
            let text = std::fs::read_to_string(in_home.as_ref().unwrap_or(path)).with_context(place)?;
            let text = text.trim_start_matches('\u{feff}').trim();
            ensure!(!text.is_empty(), "{}, which is empty", place());
            Ok(text.to_owned())
        }
    }
}

pub fn address(key: &str, address: &Address) -> Result<String> {
    match address {
        Address::Plain(url) => Ok(url.clone()),
        Address::Hidden(secret) => reveal(key, secret),
    }
}

pub fn otlp_target(settings: &OtlpSettings) -> Result<Option<Target>> {
    let headers = settings.headers.0.as_ref().map(|secret| reveal("otlp.headers", secret)).transpose()?;
    Target::choose(settings, headers.as_deref(), &variable)
}

pub fn cluster(settings: &ClusterSettings) -> Result<Option<Cluster>> {
    let url = settings.url.0.as_ref().map(|url| address("cluster.url", &url.0)).transpose()?;
    Ok(url.map(|url| Cluster { url, name: settings.name.0.clone() }))
}

pub fn unguessable() -> Result<String> {
    let half = || getrandom::u64().map_err(|error| anyhow::anyhow!("the system gives no random numbers: {error}"));
    Ok(format!("{:016x}{:016x}", half()?, half()?))
}
