//! The ways in which a provider turns calls away. Each has its own cure.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProviderError {
    pub kind: ProviderErrorKind,
    /// When the provider said that it ends.
    pub until: Option<Timestamp>,
}

/// Mildest first.
#[derive(Clone, Copy, Debug, strum::Display, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ProviderErrorKind {
    Throttled,
    Overloaded,
    QuotaSpent,
    LoginLost,
}

impl ProviderErrorKind {
    /// Trying again soon may cure it.
    pub fn is_passing(self) -> bool {
        self <= Self::Overloaded
    }
}
