//! Reads the secrets that a policy names by variable or by file.

use anyhow::{Context, Result, ensure};
use loopwarden_policies::{Address, ClusterSettings, Notifier, OtlpSettings, Secret};
use loopwarden_telemetry::otlp::Target;
use serde::{Deserialize, Serialize};

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// `key` is the policy key, for error messages. This process redacts the value from now on.
pub fn reveal(key: &str, secret: &Secret) -> Result<String> {
    read(key, secret).inspect(|value| loopwarden_probes::redact::add_secret(value))
}

fn read(key: &str, secret: &Secret) -> Result<String> {
    match secret {
        Secret::Variable(name) => {
            variable(name).with_context(|| format!("`{key}` names the variable {name}, which is not set"))
        }
        Secret::File(path) => {
            let place = || format!("`{key}` names the file {}", path.display());
            let text = std::fs::read_to_string(super::home::expand_tilde(path)).with_context(place)?;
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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    pub url: String,
    pub name: String,
}

pub fn cluster(settings: &ClusterSettings) -> Result<Option<Cluster>> {
    let url = settings.url.0.as_ref().map(|url| address("cluster.url", &url.0)).transpose()?;
    Ok(url.map(|url| Cluster { url, name: settings.name.0.clone() }))
}

pub fn random_token() -> Result<String> {
    let bytes = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
    Ok(const_hex::encode(bytes.ok().context("the system gives no random numbers")?.expose()))
}

/// A notifier's settings that may hold secrets, which a journal never stores.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Credentials {
    pub url: Option<String>,
    pub token: Option<String>,
    pub secret: Option<String>,
    pub command: Option<String>,
}

impl Credentials {
    pub fn reveal(notifier: &Notifier) -> Result<Self> {
        let hidden = |key, secret: &Option<_>| secret.as_ref().map(|secret| reveal(key, secret)).transpose();
        let url = notifier.url.as_ref().map(|url| address("notify.url", url)).transpose()?;
        let command = notifier.command.clone();
        ensure!(
            !url.iter().chain(&command).any(|text| text.contains("[redacted]")),
            "its url or command held a secret, which was not stored; give a secret url as {{ file = \"PATH\" }}"
        );
        let token = hidden("notify.token", &notifier.token)?;
        Ok(Self { url, token, secret: hidden("notify.secret", &notifier.secret)?, command })
    }
}
