//! The keys for learning from past runs, and for which publishers to trust.

use super::units::OrOff;
use schemars::JsonSchema;
use serde::Deserialize;

/// Learning from past runs, and sharing what was learned.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EvolutionSettings {
    /// With this off, no adopted variant is in force.
    pub enabled: bool,
    /// A git URL or path.
    pub remote: OrOff<String>,
    /// Trusted publishers. With any here, all others are refused.
    pub allow: Vec<PublisherKey>,
    /// Publishers that are refused, and whose adopted variants are suspended.
    pub deny: Vec<PublisherKey>,
    /// Adopt a trusted publisher's threshold without asking, if it has the same scope, does no worse here
    /// and was never rolled back.
    pub automatic: bool,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct PublisherKey(pub String);

impl TryFrom<String> for PublisherKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let key = text.trim().to_lowercase();
        let is_valid = key.len() == 64 && key.chars().all(|digit| digit.is_ascii_hexdigit());
        let expected = "a publisher is the 64 hex digits that `loopwarden policy publisher` prints";
        is_valid.then_some(Self(key)).ok_or(expected)
    }
}
