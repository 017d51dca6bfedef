//! The identity of a run.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Twelve random characters, so that a short prefix is enough to type. It is also the name of the run's folder.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId(String);

const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const LENGTH: usize = 12;

impl RunId {
    pub fn from_random(bits: u64) -> Self {
        Self((0..LENGTH).map(|place| char::from(ALPHABET[((bits >> (5 * place)) & 31) as usize])).collect())
    }

    /// `None` for anything that is not an id, so that an id is always safe in a path or a ref.
    pub fn parse(text: &str) -> Option<Self> {
        (text.len() == LENGTH && text.bytes().all(|byte| ALPHABET.contains(&byte))).then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}
