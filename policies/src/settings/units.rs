//! The kinds of value that a policy holds. Each is read the way people write it.
//!
//! `description = ""` keeps a type's doc comment out of the JSON Schema, where each key has its own.

use bytesize::ByteSize;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::borrow::Cow;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;
use toml::Value;

/// Longer than any run, and short enough that adding it to a clock cannot overflow.
const MAX_PERIOD: Duration = Duration::from_hours(24 * 366);

/// A length of time, such as `"90s"`, `"90 seconds"` or `"1h 30m"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "String", inline)]
pub struct Period(pub Duration);

impl Period {
    /// A backoff, which stops growing at 32 times its start.
    pub fn doubled(self, times: u32) -> Duration {
        self.doubled_up_to(times, self.0 * 32)
    }

    /// The wait after `times` earlier failures, for a backoff that starts at this period.
    pub fn doubled_up_to(self, times: u32, longest: Duration) -> Duration {
        self.0.saturating_mul(2u32.saturating_pow(times)).min(longest)
    }
}

impl TryFrom<Value> for Period {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let expected = "expected a time with a unit, such as \"90s\" or \"1h 30m\"";
        let text = value.as_str().ok_or(expected)?.trim();
        // `M` is months to the parser and minutes to most people.
        if text.split_whitespace().any(|word| word.trim_start_matches(|c: char| !c.is_alphabetic()) == "M") {
            return Err("`M` could be minutes or months: write \"m\" for minutes".to_owned());
        }
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if duration <= MAX_PERIOD => Ok(Self(duration)),
            Ok(_) => Err("the longest time is one year".to_owned()),
            Err(_) => Err(expected.to_owned()),
        }
    }
}

impl std::str::FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Value::from(text).try_into::<Self>().map_err(|error| error.message().to_owned())
    }
}

/// A length of time above zero, or `"off"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "String", inline)]
pub struct Limit(pub Option<Duration>);

impl TryFrom<Value> for Limit {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if is_off(&value) {
            return Ok(Self(None));
        }
        match Period::try_from(value).map_err(|error| format!("{error}; or \"off\""))? {
            Period(Duration::ZERO) => Err("zero could mean at once or never: write a time, or \"off\"".to_owned()),
            Period(duration) => Ok(Self(Some(duration))),
        }
    }
}

/// A number of bytes, or a size such as `"10 MiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "serde_json::Value", description = "", extend("type" = ["string", "integer"], "minimum" = 0))]
pub struct Size(pub u64);

impl TryFrom<Value> for Size {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let bytes = match value {
            Value::Integer(bytes) => u64::try_from(bytes).ok(),
            Value::String(text) => text.trim().parse::<ByteSize>().ok().map(|size| size.as_u64()),
            _ => None,
        };
        bytes.map(Self).ok_or("expected a size such as \"10 MiB\"")
    }
}

/// Patterns such as `*.log`, matched without regard to case.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>")]
#[schemars(with = "Vec<String>", inline)]
pub struct Globs(GlobSet);

impl Globs {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, globset::Error> {
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            set.add(GlobBuilder::new(pattern.as_ref()).case_insensitive(true).build()?);
        }
        set.build().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches_text(&self, text: &str) -> bool {
        self.0.is_match(text)
    }

    /// Whether a pattern matches the whole path or its last component.
    pub fn matches(&self, path: &std::path::Path) -> bool {
        self.0.is_match(path) || path.file_name().is_some_and(|name| self.0.is_match(name))
    }
}

impl TryFrom<Vec<String>> for Globs {
    type Error = globset::Error;

    fn try_from(patterns: Vec<String>) -> Result<Self, Self::Error> {
        Self::new(patterns)
    }
}

/// How many times in a row. One is not a repetition.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "u32", inline, extend("minimum" = 2))]
pub struct Repeats(pub u32);

impl TryFrom<Value> for Repeats {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let count = value.as_integer().and_then(|count| u32::try_from(count).ok());
        count.filter(|count| *count >= 2).map(Self).ok_or("expected a whole number, 2 or more, without quotes")
    }
}

pub(super) fn is_off(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("off"))
}

/// A size such as `"8 GiB"`, a share of what the host has such as `"80%"`, or `"off"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "String", inline)]
pub enum Amount {
    Off,
    Bytes(u64),
    Percent(u8),
}

impl Amount {
    /// `None` when it is off, or a share of something unknown.
    pub fn bytes(self, whole: Option<u64>) -> Option<u64> {
        match self {
            Self::Off => None,
            Self::Bytes(bytes) => Some(bytes),
            Self::Percent(percent) => Some(whole? / 100 * u64::from(percent)),
        }
    }
}

impl TryFrom<Value> for Amount {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let expected = "expected a size such as \"8 GiB\", a share from \"1%\" to \"100%\", or \"off\"";
        match value.as_str().map(str::trim) {
            _ if is_off(&value) => Ok(Self::Off),
            Some(text) if text.ends_with('%') => match text.trim_end_matches(['%', ' ']).parse() {
                Ok(percent @ 1..=100) => Ok(Self::Percent(percent)),
                _ => Err(expected),
            },
            // A bare number could be bytes, megabytes or percent.
            Some(text) if text.ends_with(char::is_alphabetic) => {
                Size::try_from(value).ok().filter(|size| size.0 > 0).map(|size| Self::Bytes(size.0)).ok_or(expected)
            }
            _ => Err(expected),
        }
    }
}

/// A whole number above zero, or `"off"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "serde_json::Value", description = "")]
#[schemars(extend("anyOf" = [{ "type": "integer", "minimum": 1 }, { "const": "off" }]))]
pub struct MaxCount(pub Option<u32>);

impl TryFrom<Value> for MaxCount {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let count = value.as_integer().and_then(|count| u32::try_from(count).ok()).filter(|count| *count > 0);
        let is_valid = count.is_some() || is_off(&value);
        is_valid.then_some(Self(count)).ok_or("expected a whole number above zero, without quotes, or \"off\"")
    }
}

/// A value, or `"off"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value", bound = "T: DeserializeOwned")]
pub struct OrOff<T>(pub Option<T>);

impl<T: DeserializeOwned> TryFrom<Value> for OrOff<T> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let written = (!is_off(&value)).then(|| T::deserialize(value));
        written.transpose().map(Self).map_err(|error| format!("{}; or \"off\"", error.message()))
    }
}

impl<T: JsonSchema> JsonSchema for OrOff<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("{}OrOff", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<T>(), { "const": "off" }] })
    }
}

/// Where a secret is found. Only this reference is ever stored.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "serde_json::Value", description = "")]
#[schemars(extend("type" = "object", "additionalProperties" = false, "maxProperties" = 1))]
#[schemars(extend("properties" = { "env": { "type": "string" }, "file": { "type": "string" } }))]
pub enum Secret {
    Variable(String),
    File(PathBuf),
}

impl TryFrom<Value> for Secret {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match ["env", "file"].map(|key| value.get(key).map(Value::as_str)) {
            [Some(Some(name)), None] => Ok(Self::Variable(name.to_owned())),
            [None, Some(Some(path))] => Ok(Self::File(path.into())),
            _ => Err("a secret is written { env = \"NAME\" } or { file = \"PATH\" }, never as plain text"),
        }
    }
}

/// A short name on one line.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "String", inline)]
pub struct Label(pub String);

impl TryFrom<Value> for Label {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let name = value.as_str().map(str::trim).ok_or("expected a name in quotes")?;
        let is_valid = (1..=64).contains(&name.chars().count()) && !name.contains(char::is_control);
        is_valid.then(|| Self(name.to_owned())).ok_or("a name is one line of 1 to 64 characters")
    }
}

/// A part of a whole, written `"80%"` or `0.8`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "serde_json::Value", description = "")]
#[schemars(extend("type" = ["string", "number"], "minimum" = 0, "maximum" = 1))]
pub struct Share(pub f64);

impl TryFrom<Value> for Share {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let percent = || value.as_str()?.trim().strip_suffix('%')?.trim().parse::<f64>().ok();
        let share = value.as_float().or_else(|| Some(percent()? / 100.0));
        share.filter(|share| (0.0..=1.0).contains(share)).map(Self).ok_or("expected a share such as \"80%\" or 0.8")
    }
}

/// An amount in `cost.currency`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "f64", inline, extend("minimum" = 0))]
pub struct Money(pub f64);

impl TryFrom<Value> for Money {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let amount = f64::deserialize(value).ok().filter(|amount| amount.is_finite() && *amount >= 0.0);
        amount.map(Self).ok_or("expected a number such as 2.50, without quotes or a currency sign")
    }
}

/// A count per period, written `"50/min"` or `"200_000/10m"`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "String", inline)]
pub struct Rate {
    pub count: NonZeroU32,
    pub period: Duration,
}

impl TryFrom<Value> for Rate {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let read = || {
            let (count, period) = value.as_str()?.split_once('/')?;
            let one = if period.trim_start().starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = format!("{one}{period}").parse::<Period>().ok()?.0;
            Some(Self { count: count.trim().replace('_', "").parse().ok()?, period }).filter(|_| !period.is_zero())
        };
        read().ok_or("expected a rate such as \"50/min\" or \"200_000/10m\"")
    }
}

impl Rate {
    pub fn slowest(rates: impl Iterator<Item = Self>) -> Option<Self> {
        rates.max_by_key(|rate| rate.period / rate.count.get())
    }
}
