//! Where telemetry goes, as policy and the standard `OTEL_*` variables say.

use anyhow::{Context, Result, bail, ensure};
use loopwarden_policies::OtlpSettings;
use reqwest::Url;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

const TIMEOUT: Duration = Duration::from_secs(10);
/// The usual minute would hide most of a short run.
const METRICS_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Signal {
    Traces,
    Metrics,
    Logs,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Protobuf,
    Json,
    Grpc,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub url: String,
    pub protocol: Protocol,
    pub headers: BTreeMap<String, String>,
    pub timeout: Duration,
    pub gzip: bool,
    pub certificate: Option<PathBuf>,
    /// The client's certificate and key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    pub(super) endpoints: BTreeMap<Signal, Endpoint>,
    pub(super) resource: BTreeMap<String, String>,
    pub metrics_every: Duration,
    pub with_content: bool,
}

impl Target {
    /// `None` when nothing is to be exported. `headers` is the secret that `otlp.headers` names.
    pub fn choose(settings: &OtlpSettings, headers: Option<&str>, variables: Variables<'_>) -> Result<Option<Self>> {
        if !settings.enabled || variables("OTEL_SDK_DISABLED").is_some_and(|flag| flag.eq_ignore_ascii_case("true")) {
            return Ok(None);
        }
        let mut endpoints = BTreeMap::new();
        for signal in [Signal::Traces, Signal::Metrics, Signal::Logs] {
            endpoints
                .extend(Endpoint::choose(signal, settings, headers, variables)?.map(|endpoint| (signal, endpoint)));
        }
        if endpoints.is_empty() {
            return Ok(None);
        }
        let mut resource = key_values("OTEL_RESOURCE_ATTRIBUTES", variables("OTEL_RESOURCE_ATTRIBUTES").as_deref())?;
        resource.extend(variables("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
        resource.entry("service.name".to_owned()).or_insert_with(|| "loopwarden".to_owned());
        let every = milliseconds("OTEL_METRIC_EXPORT_INTERVAL", variables("OTEL_METRIC_EXPORT_INTERVAL"))?;
        let metrics_every = every.unwrap_or(METRICS_EVERY);
        Ok(Some(Self { endpoints, resource, metrics_every, with_content: settings.content }))
    }

    #[must_use]
    pub fn without_metrics(mut self) -> Self {
        self.endpoints.remove(&Signal::Metrics);
        self
    }

    /// Equal for equal settings.
    pub fn digest(&self) -> String {
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(self).unwrap_or_default()))
    }

    /// A target that may hold a secret must not be written to disk.
    pub fn may_hold_a_secret(&self) -> bool {
        self.endpoints.values().any(|endpoint| !endpoint.headers.is_empty() || endpoint.url.contains(['@', '?']))
    }
}

impl Endpoint {
    fn choose(
        signal: Signal,
        settings: &OtlpSettings,
        headers: Option<&str>,
        variables: Variables<'_>,
    ) -> Result<Option<Self>> {
        let upper = signal.to_string().to_uppercase();
        let for_signal = |key: &str| variables(&format!("OTEL_EXPORTER_OTLP_{upper}_{key}"));
        let setting = |key: &str| for_signal(key).or_else(|| variables(&format!("OTEL_EXPORTER_OTLP_{key}")));
        let from_policy = settings.endpoint.0.as_ref().map(|url| url.0.clone());
        let inherited = setting("ENDPOINT");
        let is_wanted = variables(&format!("OTEL_{upper}_EXPORTER")).is_none_or(|names| names.contains("otlp"));
        let Some(base) = from_policy.clone().or(inherited.clone()).filter(|_| is_wanted) else { return Ok(None) };
        let protocol =
            match settings.protocol.0.map(|protocol| protocol.to_string()).or_else(|| setting("PROTOCOL")).as_deref() {
                None | Some("http/protobuf") => Protocol::Protobuf,
                Some("http/json") => Protocol::Json,
                Some("grpc") => Protocol::Grpc,
                Some(other) => bail!("OTEL_EXPORTER_OTLP_PROTOCOL is `{other}`, not http/protobuf, http/json or grpc"),
            };
        let is_insecure = setting("INSECURE").is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
        let default_scheme = if is_insecure { "http://" } else { "https://" };
        let scheme = if protocol == Protocol::Grpc && !base.contains("://") { default_scheme } else { "" };
        let url = Url::parse(&format!("{scheme}{base}")).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.context("the OTLP endpoint is not a URL that starts with http:// or https://")?;
        if protocol != Protocol::Grpc && (from_policy.is_some() || for_signal("ENDPOINT").is_none()) {
            url.set_path(&format!("{}/v1/{signal}", url.path().trim_end_matches('/')));
        }
        // Credentials from the environment go only to the collector that the environment names.
        let inherited_headers = setting("HEADERS").filter(|_| inherited.is_none_or(|inherited| inherited == base));
        let file = |key| setting(key).and_then(|path| std::path::absolute(path).ok());
        Ok(Some(Self {
            url: url.into(),
            protocol,
            headers: key_values("the list of OTLP headers", headers.or(inherited_headers.as_deref()))?,
            timeout: milliseconds("OTEL_EXPORTER_OTLP_TIMEOUT", setting("TIMEOUT"))?.unwrap_or(TIMEOUT),
            gzip: setting("COMPRESSION").is_some_and(|name| name == "gzip"),
            certificate: file("CERTIFICATE"),
            identity: file("CLIENT_CERTIFICATE").zip(file("CLIENT_KEY")),
        }))
    }
}

fn milliseconds(name: &str, text: Option<String>) -> Result<Option<Duration>> {
    let count = text.map(|text| text.parse::<u32>()).transpose();
    let count = count.with_context(|| format!("{name} must be a whole number of milliseconds"))?;
    Ok(count.filter(|count| *count > 0).map(|count| Duration::from_millis(count.into())))
}

/// An error never quotes the list, which may hold a secret.
fn key_values(name: &str, list: Option<&str>) -> Result<BTreeMap<String, String>> {
    let pair = |item: &str| {
        let (key, value) =
            item.split_once('=').with_context(|| format!("{name} must be KEY=VALUE pairs separated by commas"))?;
        ensure!(!key.trim().is_empty(), "{name} has a value with no key");
        Ok((key.trim().to_owned(), percent_encoding::percent_decode_str(value.trim()).decode_utf8_lossy().into_owned()))
    };
    list.unwrap_or_default().split(',').filter(|item| !item.trim().is_empty()).map(pair).collect()
}

/// By `OTEL_TRACES_SAMPLER`. `parent` is the launcher's decision, and `chance` lies between 0 and 1.
pub fn is_sampled(parent: Option<bool>, chance: f64, variables: Variables<'_>) -> bool {
    let sampler = variables("OTEL_TRACES_SAMPLER").unwrap_or_else(|| "parentbased_always_on".to_owned());
    let ratio = || variables("OTEL_TRACES_SAMPLER_ARG").and_then(|ratio| ratio.parse().ok()).unwrap_or(1.0);
    let own_decision = || match sampler.trim_start_matches("parentbased_") {
        "always_off" => false,
        "traceidratio" => chance < ratio(),
        _ => true,
    };
    parent.filter(|_| sampler.starts_with("parentbased_")).unwrap_or_else(own_decision)
}

#[cfg(test)]
mod tests {
    use super::*;
    use loopwarden_policies::{Request, load};

    fn choose(sets: &[&str], variables: &[(&str, &str)]) -> Result<Option<Target>> {
        let sets: Vec<_> = sets.iter().map(ToString::to_string).collect();
        let lookup =
            |name: &str| variables.iter().find(|(key, _)| name.ends_with(key)).map(|(_, value)| (*value).to_owned());
        Target::choose(&load(&Request { sets: &sets, ..Request::default() }).unwrap().policy.otlp, None, &lookup)
    }

    #[test]
    fn a_signals_own_endpoint_is_used_as_it_is_and_the_common_one_gets_a_path() {
        let variables =
            [("OTLP_ENDPOINT", "http://a/base/"), ("TRACES_ENDPOINT", "http://b/own"), ("LOGS_EXPORTER", "none")];
        let urls: Vec<_> =
            choose(&[], &variables).unwrap().unwrap().endpoints.into_values().map(|one| one.url).collect();
        assert_eq!(urls, ["http://b/own", "http://a/base/v1/metrics"]);
        assert!(choose(&[], &[variables[0], ("SDK_DISABLED", "TRUE")]).unwrap().is_none());
        assert!(choose(&["otlp.enabled=false"], &variables).unwrap().is_none());
    }

    #[test]
    fn one_collectors_credentials_never_go_to_another() {
        let variables = [("OTLP_ENDPOINT", "http://a"), ("OTLP_HEADERS", "Authorization=Basic%20YQ==, x=1")];
        let headers = |sets| choose(sets, &variables).unwrap().unwrap().endpoints[&Signal::Logs].headers.clone();
        assert_eq!(headers(&[])["Authorization"], "Basic YQ==");
        assert!(headers(&["otlp.endpoint=http://b"]).is_empty());
    }
}
