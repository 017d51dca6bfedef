//! Hides what differs between two runs of the same command: times, ids, temporary paths and attempt counters.

use crate::escapes;
use regex::bytes::Regex;
use std::sync::LazyLock;
use xxhash_rust::xxh3::xxh3_64;

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static VOLATILE: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r#"(?x-u)
          \d{4}-\d\d-\d\d [T\x20_] \d\d [:_-] \d\d [\d:_.,]* Z?
        | \b \d\d?:\d\d:\d\d (?: [.,]\d+ )?
        | \b (?: \d+[hm] \x20? )* \d+ (?: \.\d+ )? \x20? (?: [mnu]?s | secs? | seconds? | milliseconds? | minutes? ) \b
        | \b 0x [[:xdigit:]]{6,} | \b 1\d{9} \b (?: \.\d+ )?
        | \b (?i: pid | pgid | process | (?: request | trace | chunk ) [\x20_-]? id ) ["':=\x20]+ [\w-]* \d [\w-]*
        | \b req_ \w* \d \w*
        | /tmp/ (?: tmp | \.tmp | pytest-of-\w+/pytest- | go-build ) [\w.-]+"#,
    )
});

static ID: LazyLock<Regex> = LazyLock::new(|| {
    compile(r"(?x-u) \b [[:xdigit:]]{8} (?: -[[:xdigit:]]{4} ){3} -[[:xdigit:]]{12} | \b [0-9a-f]{12,} \b")
});

/// How the agent CLIs say that a command printed nothing.
static NO_OUTPUT: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?i-u)^(?:\[exit \d+\]|exit code:? \d+|\(no output\)|\(empty\))$"));

static ERROR: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?m-u)^Traceback \(most|^(?:FAILED|FAIL|ERROR)\b|^error(?:\[\w+\])?:|^\w+Error:|\b[1-9]\d* (?:failed|failing)\b",
    )
});

/// A Unix program's error: its name, and then the system's error text.
static UNIX_ERROR: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?m-u)^(?:fatal: |[\w./-]+: .*(?:No such file or directory|Permission denied|Connection refused|not found)\s*$)",
    )
});

static COUNTER: LazyLock<Regex> = LazyLock::new(|| {
    compile(
        r"(?xi-u)
          \b (?: attempts? | retry | retries | retrying | try | tries ) [\x20:=(\#]+ \d+
        | \b \d+ (?: st | nd | rd | th )? \x20 (?: attempts? | retry | retries | try | tries | times ) \b
        | \b (?: localhost | 127\.0\.0\.1 ) : \d{5} \b",
    )
});

/// A number, with any neighbouring text that makes it a location or a measure of progress.
static NUMBER: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?xi-u) ( line\x20 | [a-z_.:/-] )? ( \d+ ) ( % | :\d | \x20of\x20 | \x20pass | \w )?"));

static CLOCK: LazyLock<Regex> = LazyLock::new(|| compile(r"(?-u)\b\d\d?:\d\d\b"));

fn volatile(output: &[u8]) -> Vec<u8> {
    VOLATILE.replace_all(&escapes::strip(output), b"#").into_owned()
}

/// Takes the ids out first, since a part of one may look like a time. Returns their digests too.
pub fn volatile_and_ids(output: &[u8]) -> (Vec<u8>, Vec<u64>) {
    let mut ids = Vec::new();
    let masked = ID.replace_all(output, |found: &regex::bytes::Captures<'_>| {
        ids.push(xxh3_64(&found[0]));
        b"#"
    });
    (volatile(&masked), ids)
}

pub fn is_silent(output: &str) -> bool {
    lines(output.as_bytes()).all(|line| NO_OUTPUT.is_match(line))
}

pub fn reads_as_error(output: &[u8]) -> bool {
    ERROR.is_match(output)
}

pub fn reads_as_any_error(output: &[u8]) -> bool {
    reads_as_error(output) || UNIX_ERROR.is_match(output)
}

pub fn counters(error: &[u8]) -> Vec<u8> {
    COUNTER.replace_all(error, b"#").into_owned()
}

/// The digest of a line of output without what a spinner or a clock changes. `None` when nothing is left.
pub fn line_digest(line: &[u8]) -> Option<u64> {
    let masked = counters(&volatile(line));
    let words: String =
        String::from_utf8_lossy(&CLOCK.replace_all(&masked, b"")).matches(char::is_alphanumeric).collect();
    (!words.is_empty()).then(|| xxh3_64(words.as_bytes()))
}

pub fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty())
}

/// An error as its wording and its free-standing numbers.
pub struct ErrorShape {
    wording: u64,
    numbers: Vec<u64>,
}

impl ErrorShape {
    pub fn of(error: &[u8]) -> Self {
        let mut numbers = Vec::new();
        let wording = NUMBER.replace_all(error, |found: &regex::bytes::Captures<'_>| {
            let is_alone = found.get(1).or(found.get(3)).is_none();
            let number =
                str::from_utf8(&found[2]).ok().and_then(|digits| digits.parse::<u64>().ok()).filter(|_| is_alone);
            numbers.extend(number);
            if number.is_some() { b"#".to_vec() } else { found[0].to_vec() }
        });
        Self { wording: xxh3_64(&wording), numbers }
    }

    /// Whether this is the same error, apart from numbers that rose by one.
    pub fn only_counts_up_from(&self, earlier: &Self) -> bool {
        let counts_on = |(now, before): (&u64, &u64)| now.checked_sub(*before).is_some_and(|rise| rise <= 1);
        self.wording == earlier.wording && self.numbers.iter().zip(&earlier.numbers).all(counts_on)
    }
}
