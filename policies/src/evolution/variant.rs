//! Variants of a policy. A variant can change only the stall thresholds and the advice.

use crate::settings::escalation::Advice;
use crate::{Loaded, Period};
use loopwarden_model::IncidentKind;
use serde::{Deserialize, Serialize};
use std::ops::RangeInclusive;
use std::time::Duration;
use toml::Value;
use xxhash_rust::xxh3::xxh3_64;

pub(super) const STEPS: &str = "stall.steps";
pub(super) const THRESHOLDS: [&str; 7] = [
    STEPS,
    "stall.quiet",
    "stall.patience.start",
    "stall.patience.model",
    "stall.patience.tool",
    "stall.patience.prompt",
    "stall.patience.exit",
];
const STEP_RANGE: RangeInclusive<u64> = 3..=50;
const MAX_PATIENCE_MS: u64 = 4 * 3_600_000;
const MAX_ADVICE_CHARS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Change {
    Threshold {
        key: String,
        value: Value,
    },
    /// `cause` is a digest, so it reveals nothing about the runs that it came from.
    Advice {
        cause: String,
        about: IncidentKind,
        text: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variant {
    pub id: String,
    pub change: Change,
    pub scope: String,
    /// The variants that were in force when this variant was made, oldest first.
    pub lineage: Vec<String>,
}

/// An adopted change. It applies only while the policy's own thresholds have this scope.
pub struct Overlay {
    pub id: String,
    pub scope: String,
    pub change: Change,
}

fn short_digest(text: &str) -> String {
    format!("{:012x}", xxh3_64(text.as_bytes()) >> 16)
}

/// Steps, or milliseconds. `None` for a threshold that is off.
pub(super) fn amount(key: &str, value: &Value) -> Option<u64> {
    match key {
        STEPS => value.as_integer()?.try_into().ok(),
        _ => value.as_str()?.parse::<Period>().ok()?.0.as_millis().try_into().ok(),
    }
}

pub(super) fn threshold(loaded: &Loaded, key: &str) -> Option<u64> {
    amount(key, loaded.value(key)?)
}

/// A digest of the policy's thresholds, however they are written. Other keys do not affect it.
pub fn scope(loaded: &Loaded) -> String {
    short_digest(&format!("{:?}", THRESHOLDS.map(|key| threshold(loaded, key))))
}

impl Variant {
    pub fn of(change: Change, loaded: &Loaded) -> Self {
        let scope = loaded.scope.clone();
        let lineage = loaded.variants.clone();
        Self { id: short_digest(&serde_json::json!([change, scope, lineage]).to_string()), change, scope, lineage }
    }
}

impl Change {
    pub(super) fn threshold(key: &str, amount: u64) -> Self {
        let time = || humantime::format_duration(Duration::from_millis(amount)).to_string().into();
        Self::Threshold { key: key.to_owned(), value: if key == STEPS { amount.cast_signed().into() } else { time() } }
    }

    /// The key and value that this change sets, or why it cannot be applied to this policy.
    pub(crate) fn setting(&self, loaded: &Loaded) -> Result<(String, Value), String> {
        match self {
            Self::Threshold { key, .. } if !THRESHOLDS.contains(&key.as_str()) => {
                Err(format!("a variant may change only {}, and not `{key}`", THRESHOLDS.join(", ")))
            }
            Self::Threshold { key, value } => {
                let current = threshold(loaded, key).ok_or_else(|| format!("this policy has `{key}` off"))?;
                let (range, bounds) = match key.as_str() {
                    STEPS => (STEP_RANGE, "from 3 to 50"),
                    _ => (current.div_ceil(4)..=MAX_PATIENCE_MS, "from a quarter of its current value to 4h"),
                };
                let is_valid = amount(key, value).is_some_and(|amount| range.contains(&amount));
                is_valid
                    .then(|| (key.clone(), value.clone()))
                    .ok_or_else(|| format!("a variant may set `{key}` {bounds}, and not to {value}"))
            }
            Self::Advice { text, .. } if !is_plain(text) => {
                Err(format!("advice must be one line of 1 to {MAX_ADVICE_CHARS} visible characters"))
            }
            Self::Advice { cause, about, text } => {
                let new = Advice { cause: Some(cause.clone()), about: Some(*about), text: text.clone() };
                let all: Vec<_> =
                    loaded.policy.advice.iter().filter(|known| known.cause != new.cause).chain([&new]).collect();
                Value::try_from(all).map(|all| ("advice".to_owned(), all)).map_err(|error| error.to_string())
            }
        }
    }

    /// The policy with this change.
    pub fn apply_to(&self, loaded: &Loaded) -> Result<Loaded, String> {
        let (key, value) = self.setting(loaded)?;
        let mut changed = loaded.clone();
        changed.set(&format!("{key}={value}")).map(|()| changed).map_err(|error| error.to_string())
    }
}

/// A person approves advice by reading it, so it may hold no invisible characters.
fn is_plain(text: &str) -> bool {
    let is_visible = |letter: char| "'\"\\".contains(letter) || format!("a{letter}").escape_debug().count() == 2;
    (1..=MAX_ADVICE_CHARS).contains(&text.chars().count())
        && text.chars().all(|letter| is_visible(letter) && letter < '\u{e0000}')
}

impl std::fmt::Display for Change {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Threshold { key, value } => write!(formatter, "{key} = {value}"),
            Self::Advice { about, text, .. } => write!(formatter, "advice on a {about}: {text}"),
        }
    }
}
