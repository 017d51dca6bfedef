//! The keys for OTLP export, the daemon's HTTP server, and retention.

use super::units::{Limit, OrOff, Period, Secret, Size};
use schemars::JsonSchema;
use serde::Deserialize;
use std::net::SocketAddr;

/// Export over OTLP. What is "off" here is read from the standard `OTEL_*` variables.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OtlpSettings {
    /// With false nothing is exported, whatever the variables say.
    pub enabled: bool,
    /// The collector's base URL.
    pub endpoint: OrOff<Url>,
    /// "http/protobuf", "http/json" or "grpc".
    pub protocol: OrOff<Protocol>,
    /// A secret that holds KEY=VALUE pairs, with commas between.
    pub headers: OrOff<Secret>,
    /// Also send commands, summaries and excerpts of steps.
    pub content: bool,
}

#[derive(Clone, Copy, Debug, strum::Display, Deserialize, JsonSchema)]
pub enum Protocol {
    #[serde(rename = "http/protobuf")]
    #[strum(to_string = "http/protobuf")]
    Protobuf,
    #[serde(rename = "http/json")]
    #[strum(to_string = "http/json")]
    Json,
    #[serde(rename = "grpc")]
    #[strum(to_string = "grpc")]
    Grpc,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Url(pub String);

impl TryFrom<String> for Url {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let rest = text.trim().strip_prefix("http://").or_else(|| text.trim().strip_prefix("https://"));
        let is_valid = rest.is_some_and(|rest| !rest.is_empty() && !rest.contains(char::is_whitespace));
        is_valid.then(|| Self(text.trim().to_owned())).ok_or("expected a URL that starts with http:// or https://")
    }
}

/// The daemon's HTTP server.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServeSettings {
    /// The address for metrics and the API. A run whose policy sets this starts the daemon.
    pub listen: OrOff<ListenAddress>,
    /// The token that the API requires. Without it a token is generated, and only loopback is served.
    pub token: OrOff<Secret>,
    /// Host names that requests may use, besides localhost and IP addresses.
    pub hosts: Vec<String>,
    /// When told to end, wait this long for live runs to end, so that their last records are sent.
    pub drain: Period,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct ListenAddress(pub SocketAddr);

impl TryFrom<String> for ListenAddress {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let address = text.trim().replace("localhost:", "127.0.0.1:").parse();
        address.map(Self).map_err(|_| "expected an address and a port, such as \"127.0.0.1:9464\"")
    }
}

/// Which old runs are removed. Live runs, open incidents and the only copy of someone's work are always kept.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RetentionSettings {
    /// Remove runs that ended this long ago.
    pub age: Limit,
    /// Remove the oldest runs while all together are larger than this.
    pub size: OrOff<Size>,
}

impl RetentionSettings {
    pub fn is_set(&self) -> bool {
        self.age.0.is_some() || self.size.0.is_some()
    }
}
