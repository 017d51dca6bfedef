//! Text that the agent must get as it was written, and that may hold a credential.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Serializing, printing and comparing all use the redacted form, so the original lives only in memory.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct SensitiveText {
    original: String,
    redacted: String,
}

impl SensitiveText {
    pub fn new(original: String, redacted: String) -> Self {
        Self { original, redacted }
    }

    /// For the agent only.
    pub fn original(&self) -> &str {
        &self.original
    }

    pub fn redacted(&self) -> &str {
        &self.redacted
    }

    /// Changes both forms in the same way.
    #[must_use]
    pub fn map(&self, change: impl Fn(&str) -> String) -> Self {
        Self::new(change(&self.original), change(&self.redacted))
    }

    /// Joins the parts that are not empty, with a blank line between them.
    pub fn paragraphs(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts = parts.into_iter().filter(|part| !part.original.is_empty());
        let (original, redacted): (Vec<_>, Vec<_>) = parts.map(|part| (part.original, part.redacted)).unzip();
        Self::new(original.join("\n\n"), redacted.join("\n\n"))
    }
}

/// For our own words, and for text that is already redacted.
impl From<String> for SensitiveText {
    fn from(text: String) -> Self {
        Self::new(text.clone(), text)
    }
}

impl From<&str> for SensitiveText {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<SensitiveText> for String {
    fn from(text: SensitiveText) -> Self {
        text.redacted
    }
}

impl PartialEq for SensitiveText {
    fn eq(&self, other: &Self) -> bool {
        self.redacted == other.redacted
    }
}

impl fmt::Debug for SensitiveText {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.redacted.fmt(formatter)
    }
}
