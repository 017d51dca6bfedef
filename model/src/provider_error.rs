//! The errors with which a provider refuses calls. Each kind needs a different response.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProviderError {
    pub kind: ProviderErrorKind,
    /// When the provider says that it will accept calls again.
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
    /// Whether trying again soon may work.
    pub fn is_transient(self) -> bool {
        self <= Self::Overloaded
    }
}
