//! Removes credentials from text before it is stored. It knows common shapes and this process's own secrets.

use loopwarden_model::text::excerpt;
use regex::bytes::{Captures, Regex};
use serde_json::Value;
use std::borrow::Cow;
use std::ffi::OsString;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

/// In each branch, a captured group is the label that stays. NUL separates arguments.
const SHAPES: &str = r#"(?x-u)
      ( (?i: token | secret | passw(?:or)?d | (?:api|access|private|secret)[_-]?key | authorization )
        \\?["']? \x20* [=:] \x20* \\?["']? (?i: bearer\x20 | basic\x20 | token\x20 )? ) [^\s\x00"'\\&,;]{4,}
    | ( -(?: token | secret | password | key ) [\x20\x00] ["']? ) [^\s\x00"'-] [^\s\x00"']*
    | ( (?: -u | --user ) [\x20\x00] ["']? [\w.@-]+ : ) [^\s\x00"'\d] [^\s\x00"']*
    | ( :// [^/\s\x00:@]* : ) [^/\s\x00@]+ @
    | ( Bearer\x20 ) [\w.~+/=-]{12,}
    | \b (?: sk- | [sr]k_live_ | gh[pousr]_ | github_pat_ | glpat- | xox[abprs]- | AIza | A[KS]IA | eyJ ) [\w.-]{16,}
    | -----BEGIN [A-Z\x20]* PRIVATE\x20KEY----- [\w\s+/=\\]*"#;

const SECRET_NAMES: [&str; 7] = ["KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PAT"];
/// A shorter value would match ordinary words.
const SECRET_LENGTHS: std::ops::RangeInclusive<usize> = 8..=4096;

static SECRETS: LazyLock<Regex> = LazyLock::new(|| pattern(std::env::vars_os()));

fn pattern(environment: impl Iterator<Item = (OsString, OsString)>) -> Regex {
    let mut branches = SHAPES.to_owned();
    for (name, value) in environment {
        let is_secret = name.to_string_lossy().to_uppercase().split('_').any(|word| SECRET_NAMES.contains(&word));
        if is_secret && SECRET_LENGTHS.contains(&value.len()) && !value.as_bytes().starts_with(b"/") {
            branches.push('|');
            value.as_bytes().iter().for_each(|byte| write!(branches, r"\x{byte:02x}").unwrap_or_default());
        }
    }
    Regex::new(&branches).or_else(|_too_many_secrets| Regex::new(SHAPES)).expect("the shapes are a valid pattern")
}

fn replace<'a>(secrets: &Regex, bytes: &'a [u8]) -> Cow<'a, [u8]> {
    secrets.replace_all(bytes, |found: &Captures<'_>| {
        let label = found.iter().skip(1).flatten().next().map_or(&[][..], |label| label.as_bytes());
        [label, b"[redacted]", if found[0].ends_with(b"@") { b"@" } else { b"" }].concat()
    })
}

pub fn bytes(bytes: &[u8]) -> Cow<'_, [u8]> {
    replace(&SECRETS, bytes)
}

pub fn text(text: &str) -> String {
    String::from_utf8_lossy(&bytes(text.as_bytes())).into_owned()
}

pub fn json(value: Value) -> Value {
    match value {
        Value::String(string) => text(&string).into(),
        Value::Array(items) => items.into_iter().map(json).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, field)| (name, json(field))).collect(),
        other => other,
    }
}

/// The redacted start of a long text. Redaction comes first, since a secret cut short may lose its shape.
pub fn quote(long: &str, width: usize) -> String {
    let long = long.trim_start();
    excerpt(&text(&long[..long.floor_char_boundary(width * 4 + SECRET_LENGTHS.end())]), width)
}

pub fn arguments(arguments: &[OsString]) -> Vec<String> {
    let joined = arguments.join("\0".as_ref());
    bytes(joined.as_bytes()).split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(text: &str) -> String {
        let environment = [("MY_API_KEY", "plain words here"), ("KEYBOARD", "international")];
        let secrets = pattern(environment.into_iter().map(|(name, value)| (name.into(), value.into())));
        String::from_utf8(replace(&secrets, text.as_bytes()).into_owned()).unwrap()
    }

    #[test]
    fn credentials_go_and_their_labels_stay() {
        for (text, expected) in [
            ("DB_PASSWORD=hunter22 make", "DB_PASSWORD=[redacted] make"),
            (r#"{"api_key": "abcdef", "n": 1}"#, r#"{"api_key": "[redacted]", "n": 1}"#),
            ("cli\0--auth-token\0abc\0go", "cli\0--auth-token\0[redacted]\0go"),
            ("https://me:pw@example.com/?token=abcd&x=1", "https://me:[redacted]@example.com/?token=[redacted]&x=1"),
            ("-H 'Authorization: Bearer abc.def'", "-H 'Authorization: Bearer [redacted]'"),
            ("curl -u me:hunter2 host", "curl -u me:[redacted] host"),
            ("key sk-ant-0123456789abcdefgh.", "key [redacted]"),
            ("echo plain words here", "echo [redacted]"),
        ] {
            assert_eq!(redacted(text), expected);
        }
    }

    #[test]
    fn ordinary_text_is_untouched() {
        let text = r#"task-0123456789abcdefghij international {"input_tokens":12345} http://host:8080/a -u 1000:1000"#;
        assert_eq!(redacted(text), text);
    }
}
