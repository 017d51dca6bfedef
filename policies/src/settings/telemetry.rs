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
    /// The page's address as a phone reaches it, for the links in messages and for `token --qr`.
    pub url: OrOff<PageUrl>,
    /// When told to end, wait this long for live runs to end and for a last scrape.
    pub drain: Period,
    /// When `serve` starts, start again the runs that a reboot or a crash lost, as `recover` does.
    pub recover: bool,
    /// How the daemon writes its log. It is read at the start.
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    Text,
    Json,
}

/// Ends in a slash, and holds nothing that a chat would take for markup.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct PageUrl(String);

impl TryFrom<String> for PageUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let Url(url) = text.try_into()?;
        let is_plain = url.chars().all(|sign| sign.is_ascii_alphanumeric() || ":/.-_~%[]".contains(sign));
        let url = Self(format!("{}/", url.trim_end_matches('/')));
        (is_plain && !url.authority().is_empty()).then_some(url).ok_or(
            "expected the page's address with no user, query or fragment, such as \"https://night.example.org:9464\"",
        )
    }
}

impl PageUrl {
    /// The host, with any port.
    pub fn authority(&self) -> &str {
        self.0.split('/').nth(2).unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn with_fragment(&self, fragment: &str) -> String {
        format!("{}#{fragment}", self.0)
    }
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
