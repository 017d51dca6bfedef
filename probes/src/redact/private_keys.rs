//! Finds the bodies of private keys in PEM, OpenSSH, PGP, SSH2, `PuTTY` and `OpenVPN` form.
//!
//! A key may be cut short, quoted in JSON, or have a prefix on each line, so each line is judged by itself.

use super::Ranges;
use memchr::memmem;
use regex::bytes::Regex;
use std::ops::Range;
use std::sync::LazyLock;

/// Stands in for the first line of a key that began in earlier output. The rest of a body line may follow it.
pub const HEADER: &[u8] = b"-----BEGIN PRIVATE KEY-----";
/// A key with no last line has ended after this many lines in a row that hold none of it.
const MAX_OTHER_LINES: usize = 4;

struct Patterns {
    header: Regex,
    footer: Regex,
    body: Regex,
    short_line: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    let compile = |pattern| Regex::new(pattern).expect("the pattern is valid");
    Patterns {
        header: compile(
            r"(?-u)BEGIN [A-Z0-9 ]*(?:(?:PRIVATE|SECRET) KEY(?: BLOCK)?|OpenVPN Static key V1) ?-{4,5}|Private-Lines: \d+",
        ),
        footer: compile(r"(?-u)-{4,5} ?END |Private-MAC"),
        body: compile(
            r"(?x-u) [[:alnum:]+/]{32} [[:alnum:]+/=\\]* | [[:alnum:]+/]{6,} =+ \s* $ | ^ \s* [[:alnum:]+/]{16,} \s* $
            | (?: Proc-Type | DEK-Info | Version | Comment ) :\x20 [^\r\x00\\]*",
        ),
        short_line: compile(r#"(?-u)^(?:[\s\d]*[\s:|])?[-+"']?([[:alnum:]+/=]+)(?:\\n|[\s"',+])*$"#),
    }
});

/// Returns the key's range in the text after its header, and whether more of the key may follow that text.
fn body(text: &[u8]) -> (Option<Range<usize>>, bool) {
    let Patterns { footer, body, short_line, .. } = &*PATTERNS;
    let mut key: Option<Range<usize>> = None;
    let mut start = 0;
    let mut other_lines = 0;
    let mut may_be_last_line = false;
    for whole_line in text.split_inclusive(|byte| *byte == b'\n') {
        let footer = footer.find(whole_line).map(|footer| footer.start());
        let line = whole_line[..footer.unwrap_or(whole_line.len())].trim_ascii_end();
        let long = body.find_iter(line).map(|part| part.range()).reduce(|first, last| first.start..last.end);
        let short = || Some(short_line.captures(line)?.get(1)?.range());
        let part = long.clone().or_else(|| may_be_last_line.then(short)?);
        if let Some(part) = part {
            key = Some(key.map_or(start + part.start, |key| key.start)..start + part.end);
        }
        if footer.is_some() {
            return (key.map(|key| key.start..text[..start + line.len()].trim_ascii_end().len()), false);
        }
        other_lines = if long.is_some() { 0 } else { other_lines + 1 };
        if other_lines > MAX_OTHER_LINES {
            return (key, false);
        }
        may_be_last_line = long.is_some() || (line.is_empty() && (start == 0 || may_be_last_line));
        start += whole_line.len();
    }
    (key, true)
}

/// Where each header ends. Most text has none, and then no pattern is compiled.
fn header_ends(text: &[u8]) -> Vec<usize> {
    if ["BEGIN ", "Private-Lines"].iter().all(|word| memmem::find(text, word.as_bytes()).is_none()) {
        return Vec::new();
    }
    PATTERNS.header.find_iter(text).map(|header| header.end()).collect()
}

pub fn find(text: &[u8], found: &mut Ranges) {
    let starts = header_ends(text);
    for (index, start) in starts.iter().enumerate() {
        let end = starts.get(index + 1).copied().unwrap_or(text.len());
        found.extend(body(&text[*start..end]).0.map(|key| start + key.start..start + key.end));
    }
}

pub fn ends_inside_key(text: &[u8]) -> bool {
    header_ends(text).last().is_some_and(|start| body(&crate::escapes::strip(&text[*start..])).1)
}
