//! The `[[health]]` blocks of a policy.

use super::units::{Limit, Period};
use loopwarden_model::CheckKind;
use schemars::JsonSchema;
use serde::Deserialize;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

/// A health check, with exactly one of `command`, `http`, `tcp` and `file`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RawHealthCheck {
    /// Shown in reports. The default is what it checks.
    name: Option<String>,
    /// "startup", "liveness" (the default) or "readiness".
    #[schemars(with = "Option<String>")]
    kind: Option<CheckKind>,
    /// A shell command that must exit 0.
    command: Option<String>,
    /// A URL that must answer with a status from 200 to 399.
    http: Option<String>,
    /// A host and port that must accept a connection.
    tcp: Option<String>,
    /// A file that must have changed within `max_age`.
    file: Option<PathBuf>,
    max_age: Option<Limit>,
    /// The wait before the first check. The default is none.
    initial_delay: Option<Period>,
    /// The time between checks. The default is 10 seconds.
    period: Option<Limit>,
    /// A check that takes longer has failed. The default is 5 seconds.
    timeout: Option<Limit>,
    /// Failures in a row that make the check unhealthy. The default is 3.
    failure_threshold: Option<NonZeroU32>,
    /// Successes in a row that make the check healthy. The default is 1.
    success_threshold: Option<NonZeroU32>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "RawHealthCheck")]
#[schemars(with = "RawHealthCheck", inline)]
pub struct HealthCheck {
    pub name: String,
    pub kind: CheckKind,
    pub target: CheckTarget,
    pub initial_delay: Duration,
    pub period: Duration,
    pub timeout: Duration,
    pub failure_threshold: u32,
    pub success_threshold: u32,
}

#[derive(Clone, Debug)]
pub enum CheckTarget {
    Command(String),
    Http(String),
    Tcp(String),
    File(PathBuf, Duration),
}

impl TryFrom<RawHealthCheck> for HealthCheck {
    type Error = String;

    fn try_from(raw: RawHealthCheck) -> Result<Self, String> {
        let time = |key: &str, limit: Option<Limit>, default| {
            limit.map_or(Some(default), |limit| limit.0).ok_or(format!("`{key}` cannot be \"off\""))
        };
        let (default_name, target) = match (raw.command, raw.http, raw.tcp, raw.file, raw.max_age) {
            (Some(command), None, None, None, None) => ("command".to_owned(), CheckTarget::Command(command)),
            (None, Some(url), None, None, None) if url.starts_with("http://") => {
                ("http".to_owned(), CheckTarget::Http(url))
            }
            (None, Some(_), None, None, None) => {
                return Err("`http` must start with http://; for https, use a `command`".to_owned());
            }
            (None, None, Some(address), None, None) => {
                let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
                port.ok_or("`tcp` is a host and a port, such as \"127.0.0.1:8080\"")?;
                (format!("tcp {address}"), CheckTarget::Tcp(address))
            }
            (None, None, None, Some(file), Some(age)) => (
                format!("file {}", file.display()),
                CheckTarget::File(file, time("max_age", Some(age), Duration::ZERO)?),
            ),
            _ => return Err("a check has exactly one of `command`, `http`, `tcp`, or `file` with `max_age`".to_owned()),
        };
        Ok(Self {
            name: raw.name.unwrap_or(default_name),
            kind: raw.kind.unwrap_or(CheckKind::Liveness),
            target,
            initial_delay: raw.initial_delay.map_or(Duration::ZERO, |delay| delay.0),
            period: time("period", raw.period, Duration::from_secs(10))?,
            timeout: time("timeout", raw.timeout, Duration::from_secs(5))?,
            failure_threshold: raw.failure_threshold.map_or(3, NonZeroU32::get),
            success_threshold: raw.success_threshold.map_or(1, NonZeroU32::get),
        })
    }
}
