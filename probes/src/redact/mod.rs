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
      ( (?: (?i: token | secret | passw(?:or)?d | (?:api|access|private|secret)[_-]?key | authorization ) | _KEY | _PASS )
        \\?["']? \x20* [=:] \x20* )
      (?: '[^'\n\x00]{4,}' | ( \\?["']? (?i: bearer\x20 | basic\x20 | token\x20 )? ) [^\s\x00"'\\&,;]{4,} )
    | ( (?: -(?: token | secret | password | key ) | sshpass [\x20\x00] -p ) [\x20\x00] ["']? ) [^\s\x00"'-] [^\s\x00"']*
    | ( (?: -u | --user ) [\x20\x00=] ["']? [\w.@-]+ : ) \d* [^\s\x00"'\d] [^\s\x00"']*
    | ( :// [^/\s\x00:@]* : ) \d* [^/\s\x00\d] [^\s\x00"']* @
    | ( :// [^/\s\x00:@]* : ) \d+ @
    | ( :// ) [\w.~%-]{16,} @
    | ( [?&] (?: key | sig | (?i: [\w-]* signature ) ) = | hooks\.slack\.com/services/ ) [^\s\x00"'&]+
    | ( Cookie:\x20 ) [^\r\n\x00"']+
    | ( Bearer\x20 ) [\w.~+/=-]{12,}
    | \b (?: sk- | [sr]k_live_ | gh[pousr]_ | github_pat_ | glpat- | xox[abprs]- | AIza | A[KS]IA | eyJ ) [\w.-]{16,}
    | \b (?: hf | npm ) _ [[:alnum:]]{30,}
    | -----BEGIN [A-Z\x20]* PRIVATE\x20KEY----- [\w\s+/=\\]*"#;

const SECRET_NAMES: [&str; 8] = ["KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASS", "PAT"];
/// A shorter value would match ordinary words.
const SECRET_LENGTHS: std::ops::RangeInclusive<usize> = 8..=4096;

static SECRETS: LazyLock<Regex> = LazyLock::new(|| pattern(std::env::vars_os()));

fn pattern(environment: impl Iterator<Item = (OsString, OsString)>) -> Regex {
    let mut branches = SHAPES.to_owned();
    for (name, value) in environment {
        let is_secret = name
            .to_string_lossy()
            .to_uppercase()
            .split('_')
            .any(|word| SECRET_NAMES.contains(&word) || word.ends_with("PASSWORD"));
        if is_secret && SECRET_LENGTHS.contains(&value.len()) && !std::path::Path::new(&value).exists() {
            branches.push('|');
            value.as_bytes().iter().for_each(|byte| write!(branches, r"\x{byte:02x}").unwrap_or_default());
        }
    }
    Regex::new(&branches).or_else(|_too_many_secrets| Regex::new(SHAPES)).expect("the shapes are a valid pattern")
}

fn replace<'a>(secrets: &Regex, bytes: &'a [u8]) -> Cow<'a, [u8]> {
    secrets.replace_all(bytes, |found: &Captures<'_>| {
        let label: Vec<u8> = found.iter().skip(1).flatten().flat_map(|label| label.as_bytes()).copied().collect();
        [&label[..], b"[redacted]", if found[0].ends_with(b"@") { b"@" } else { b"" }].concat()
    })
}

pub fn bytes(bytes: &[u8]) -> Cow<'_, [u8]> {
    if !bytes.contains(&0x1b) {
        return replace(&SECRETS, bytes);
    }
    // Colour codes can split a secret, or part it from its label, so a line with a secret loses its colours.
    let uncover = |line: &[u8]| match replace(&SECRETS, &crate::escapes::strip(line)) {
        Cow::Owned(redacted) if !line.starts_with(b"-----BEGIN") => redacted,
        _ => line.to_vec(),
    };
    let lines: Vec<u8> = bytes.split_inclusive(|byte| *byte == b'\n').flat_map(uncover).collect();
    replace(&SECRETS, &lines).into_owned().into()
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
            ("PASSWORD='one two' OPENAI_KEY=abcdef", "PASSWORD=[redacted] OPENAI_KEY=[redacted]"),
            (
                "postgres://u:a/b@c@db https://0123456789abcdefgh@host",
                "postgres://u:[redacted]@db https://[redacted]@host",
            ),
            ("https://host/a?key=abc&X-Amz-Signature=f00", "https://host/a?key=[redacted]&X-Amz-Signature=[redacted]"),
            ("curl --user=me:1abc -H 'Cookie: a=1; b=2'", "curl --user=me:[redacted] -H 'Cookie: [redacted]'"),
            ("echo plain words here", "echo [redacted]"),
        ] {
            assert_eq!(redacted(text), expected);
        }
    }

    #[test]
    fn colours_hide_no_secret() {
        let output = "\x1b[1mkept\x1b[m\n\x1b[34m\"api_key\"\x1b[m: \x1b[32m\"abcdef\"\x1b[m\n";
        assert_eq!(text(output), "\x1b[1mkept\x1b[m\n\"api_key\": \"[redacted]\"\n");
    }

    #[test]
    fn ordinary_text_is_untouched() {
        let text = r#"task-0123456789abcdefghij international {"input_tokens":12345} http://host:8080/@vite/client -u 1000:1000"#;
        assert_eq!(redacted(text), text);
    }
}
