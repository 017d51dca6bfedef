//! Finds the values that this process knows to be secret: those of its variables, and those that a policy names.

use super::{LONGEST_SECRET, Ranges};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use std::collections::BTreeMap;
use std::sync::{LazyLock, PoisonError, RwLock};

/// A daemon learns the secrets of many policies. Past this count it learns no more.
const MAX_VALUES: usize = 4096;
const URL_ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// A variable is secret if a word of its name is one of these,
const SECRET_WORDS: [&str; 12] =
    ["KEY", "PASS", "PAT", "PW", "PWD", "SSHPASS", "CREDENTIALS", "CREDS", "DSN", "COOKIE", "HEADERS", "AUTHORIZATION"];
/// or ends with one of these,
const SECRET_ENDINGS: [&str; 7] = ["APIKEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "WEBHOOK"];
/// or if the name has one of these and the value is a URL, since knowing such a URL is enough to use it.
const SECRET_URL_WORDS: [&str; 12] = [
    "NTFY",
    "SLACK",
    "DISCORD",
    "TEAMS",
    "GOTIFY",
    "APPRISE",
    "HOOK",
    "NOTIFY",
    "HEARTBEAT",
    "HEALTHCHECKS",
    "PING",
    "PAGER",
];
/// A name with such a last word describes a secret, and does not hold it.
const SETTING_WORDS: [&str; 11] =
    ["FILE", "PATH", "DIR", "MODE", "TYPE", "METHOD", "NAME", "USER", "USERNAME", "ENABLED", "BACKEND"];

static KNOWN: LazyLock<RwLock<Values>> = LazyLock::new(|| {
    let mut values = Values::default();
    for (name, value) in std::env::vars_os() {
        values.add_variable(&name.to_string_lossy(), &value.to_string_lossy());
    }
    RwLock::new(values)
});

/// From now on this process redacts the value, and each part of it that is a secret by itself.
pub fn add_secret(value: &str) {
    KNOWN.write().unwrap_or_else(PoisonError::into_inner).add_secret(value);
}

/// Like [`add_secret`], if the variable's name or value marks it as one.
pub fn add_variable(name: &str, value: &str) {
    KNOWN.write().unwrap_or_else(PoisonError::into_inner).add_variable(name, value);
}

/// From now on this process redacts the URL's path and query. The host stays, so a stored policy remains valid.
pub fn add_address(url: &str) {
    KNOWN.write().unwrap_or_else(PoisonError::into_inner).add_address(url);
}

pub fn find(text: &[u8], found: &mut Ranges) {
    KNOWN.read().unwrap_or_else(PoisonError::into_inner).find(text, found);
}

#[derive(Default)]
pub struct Values {
    /// Each value, with how many of its first bytes stay.
    kept_lengths: BTreeMap<String, usize>,
}

pub fn is_secret_variable(name: &str, value: &str) -> bool {
    let name = name.to_uppercase();
    let has_word = |is_wanted: &dyn Fn(&str) -> bool| name.split('_').any(is_wanted);
    let last_word = name.rsplit('_').next().unwrap_or_default();
    let is_secret =
        has_word(&|word| SECRET_WORDS.contains(&word) || SECRET_ENDINGS.iter().any(|end| word.ends_with(end)))
            || (value.contains("://") && has_word(&|word| SECRET_URL_WORDS.contains(&word)))
            || last_word == "AUTH"
            || name.ends_with("NTFY_TOPIC")
            || name.ends_with("CONNECTION_STRING");
    is_secret
        && name != "PWD"
        && !name.starts_with("GIT_CONFIG_KEY_")
        && !SETTING_WORDS.contains(&last_word)
        && !std::path::Path::new(value).exists()
}

fn has_letter_and_digit(value: &str) -> bool {
    value.contains(char::is_alphabetic) && value.contains(char::is_numeric)
}

fn url_password(url: &str) -> Option<&str> {
    Some(url.split_once("://")?.1.split('/').next()?.rsplit_once('@')?.0.split_once(':')?.1)
}

impl Values {
    fn insert(&mut self, value: &str, kept: usize) {
        // A shorter value would match ordinary words.
        let shortest = if has_letter_and_digit(value) { 6 } else { 8 };
        if (shortest..=LONGEST_SECRET).contains(&value.len())
            && self.kept_lengths.len() < MAX_VALUES
            && !self.kept_lengths.contains_key(value)
        {
            self.kept_lengths.insert(value.to_owned(), kept);
        }
    }

    /// Adds the value as it is, and as it appears in JSON and in a URL.
    fn insert_encodings(&mut self, value: &str) {
        self.insert(value, 0);
        self.insert(&percent_decode_str(value).decode_utf8_lossy(), 0);
        if value.len() >= 8 {
            let json = serde_json::Value::from(value).to_string();
            self.insert(&json[1..json.len() - 1], 0);
            self.insert(&utf8_percent_encode(value, URL_ENCODED).to_string(), 0);
        }
    }

    pub fn add_variable(&mut self, name: &str, value: &str) {
        if is_secret_variable(name, value) {
            self.add_secret(value);
        } else if let Some(password) = url_password(value).filter(|password| has_letter_and_digit(password)) {
            self.insert_encodings(password);
        }
    }

    pub fn add_secret(&mut self, value: &str) {
        let value = value.trim();
        if let Some((scheme, _)) = value.split_once("://").filter(|(scheme, _)| !scheme.contains(['=', ' ', '"'])) {
            self.add_address(value);
            // With no path, the host is the secret.
            self.insert(value, scheme.len() + "://".len());
            return;
        }
        self.insert_encodings(value);
        // A terminal changes the line ends of a value that has several lines.
        for line in value.lines().map(str::trim).filter(|line| line.len() >= 16 && !line.contains(' ')) {
            self.insert(line, 0);
        }
        // Lists of headers and connection strings.
        for (_, field) in value.split([',', ';', '\n']).filter_map(|item| item.split_once(['=', ':'])) {
            let field = field.trim_matches([' ', '"', '\r']);
            let decoded = percent_decode_str(field).decode_utf8_lossy();
            self.insert_encodings(field);
            self.insert(decoded.split_once(' ').map_or("", |(_scheme, credential)| credential), 0);
        }
    }

    pub fn add_address(&mut self, url: &str) {
        let Some((_, rest)) = url.split_once("://") else { return };
        self.insert_encodings(url_password(url).unwrap_or_default());
        let path = rest.split_once(['/', '?']).map_or("", |(_, path)| path);
        // A shorter path is a database's number or an API's version.
        if path.len() > 3 {
            self.insert(url, url.len() - path.len());
        }
        let is_distinctive =
            |part: &&str| part.len() >= 16 || (part.len() >= 8 && !part.chars().all(char::is_alphabetic));
        for part in path.split(['/', '?', '&']).filter_map(|part| part.rsplit('=').find(|part| !part.is_empty())) {
            if is_distinctive(&part) {
                self.insert_encodings(part);
            }
        }
    }

    /// One vectorized search for each value is faster than an automaton for all, and has nothing to build.
    pub fn find(&self, text: &[u8], found: &mut Ranges) {
        for (value, kept) in self.kept_lengths.iter().filter(|(value, _)| value.len() <= text.len()) {
            found.extend(memchr::memmem::find_iter(text, value).map(|start| start + kept..start + value.len()));
        }
    }
}
