//! Hides what differs between two runs of the same command: times, ids and temporary paths.

use crate::escapes;
use regex::bytes::Regex;
use std::sync::LazyLock;

static VOLATILE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?x-u)
          \d{4}-\d\d-\d\d [T\x20_] \d\d [:_-] \d\d [\d:_.,]* Z?
        | \b \d\d?:\d\d:\d\d (?: [.,]\d+ )?
        | \b (?: \d+m )? \d+ (?: \.\d+ )? \x20? (?: [mnu]?s | secs? | seconds? | milliseconds? | minutes? ) \b
        | \b [[:xdigit:]]{8} (?: -[[:xdigit:]]{4} ){3} -[[:xdigit:]]{12}
        | \b 0x [[:xdigit:]]{6,} | \b [0-9a-f]{12,} \b | \b 1\d{9} \b (?: \.\d+ )?
        | \b (?i: pid | pgid | process | (?: request | trace | chunk ) [\x20_-]? id ) ["':=\x20]+ [\w-]* \d [\w-]*
        | /tmp/ (?: tmp | \.tmp | pytest-of-\w+/pytest- | go-build ) [\w.-]+"#;
    Regex::new(pattern).expect("the pattern is valid")
});

pub fn volatile(output: &str) -> Vec<u8> {
    VOLATILE.replace_all(&escapes::strip(output.as_bytes()), b"#").into_owned()
}

pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty())
}
