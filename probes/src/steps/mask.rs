//! Hides what differs between two runs of the same command: times, ids, temporary paths and attempt counters.

use crate::escapes;
use regex::bytes::Regex;
use std::sync::LazyLock;
use xxhash_rust::xxh3::xxh3_64;

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

const DURATION: &str = r"\b (?: (\d+)h \x20? )? (?: (\d+)m \x20? )? ( \d+ (?: \.\d+ )? ) \x20? ( [mnu]?s | secs? | seconds? | milliseconds? | minutes? ) \b";
const TIME: &str = r"
      ( \d{4}-\d\d-\d\d [T\x20_] \d\d ) [:_-] \d\d [\d:_.,]* Z?
    | \b ( 1\d{5} ) \d{4} \b (?: \.\d+ )?";
static DURATIONS: LazyLock<Regex> = LazyLock::new(|| compile(&format!("(?x-u){DURATION}")));
static TIMES: LazyLock<Regex> = LazyLock::new(|| compile(&format!("(?x-u){TIME}")));
static ADDRESS: LazyLock<Regex> = LazyLock::new(|| compile(r"(?-u)\b0x[[:xdigit:]]{6,}"));
/// A number after "process" is a count, and no pid, if it is short or says what it is out of.
static COUNTED_PROCESS: LazyLock<Regex> = LazyLock::new(|| compile(r"(?i-u)\bprocess[ :#]+(\d+ ?(?:of\b|/)|\d\d?\b)"));
static VOLATILE: LazyLock<Regex> = LazyLock::new(|| {
    compile(&format!(
        r#"(?x-u) \b \d\d?:\d\d:\d\d (?: [.,]\d+ )? | {DURATION}
        | \b (?i: pid | pgid | process ) ["':=\x20]+ \d+ \b
        | \b (?i: (?: request | trace | span | correlation | chunk ) [\x20_-]? id | etag | nonce ) ["':=\x20]+ [\w-]{{6,}}
        | \b req_ \w* \d \w*
        | /tmp/ (?: tmp | \.tmp | pytest-of-\w+/pytest- | go-build ) [\w.-]+"#
    ))
});
static ID: LazyLock<Regex> = LazyLock::new(|| {
    compile(r"(?x-u) \b [[:xdigit:]]{8} (?: -[[:xdigit:]]{4} ){3} -[[:xdigit:]]{12} | \b [0-9a-f]{12,} \b")
});

static ID_LABEL: LazyLock<Regex> = LazyLock::new(|| {
    compile(r#"(?i-u)(?:(?:req|request|trace|span|correlation|session)[ _-]?(?:id)?|etag|nonce|ray)["':= ]+$"#)
});
/// How the agent CLIs say that a command printed nothing, and how `grep -c` says that it found nothing.
static NO_OUTPUT: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?i-u)^(?:\[exit \d+\]|exit code:? \d+|\(no output\)|\(empty\)|0)$"));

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

/// How a tool that has no status words its own failure.
static TOOL_ERROR: LazyLock<Regex> =
    LazyLock::new(|| compile(r"(?-u)\b(?:Error|Failure|Exception):|\b(?:did not|could not|cannot|failed to)\b"));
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

/// The output without what changes by itself. The hour of a timestamp stays, since it may be a backfill's position.
fn volatile(output: &[u8]) -> Vec<u8> {
    let text = escapes::strip(output);
    let text = COUNTED_PROCESS.replace_all(&text, b"item $1");
    VOLATILE.replace_all(&TIMES.replace_all(&text, b"$1$2#"), b"#").into_owned()
}

/// Masks ids too, and returns their digests, apart from those that only label a request.
/// An error shows no progress by its timestamps, so they are masked whole.
pub fn volatile_and_ids(output: &[u8], is_error: bool) -> (Vec<u8>, Vec<u64>) {
    // Ids go first, since a part of one may look like a time.
    let mut ids = Vec::new();
    let masked = ID.replace_all(output, |found: &regex::bytes::Captures<'_>| {
        let before = &output[..found.get_match().start()];
        if !ID_LABEL.is_match(&before[before.len().saturating_sub(24)..]) {
            ids.push(xxh3_64(&found[0]));
        }
        b"#"
    });
    let masked = ADDRESS.replace_all(&masked, b"#");
    (volatile(&if is_error { TIMES.replace_all(&masked, b"#") } else { (*masked).into() }), ids)
}

/// Each duration in the output, in seconds.
pub fn durations(output: &[u8]) -> impl Iterator<Item = f64> {
    DURATIONS.captures_iter(output).map(|found| {
        let number = |group| {
            found.get(group).and_then(|digits| str::from_utf8(digits.as_bytes()).ok()?.parse().ok()).unwrap_or(0.0)
        };
        let unit = match &found[4] {
            b"ns" => 1e-9,
            b"us" => 1e-6,
            b"ms" | b"millisecond" | b"milliseconds" => 1e-3,
            b"minute" | b"minutes" => 60.0,
            _ => 1.0,
        };
        number(1) * 3600.0 + number(2) * 60.0 + number(3) * unit
    })
}

pub fn is_silent(output: &str) -> bool {
    lines(output.as_bytes()).all(|line| NO_OUTPUT.is_match(line))
}

pub fn reads_as_error(output: &[u8]) -> bool {
    ERROR.is_match(output)
}

/// Only the last lines count, since a program that succeeds may log errors on its way.
pub fn ends_in_error(output: &[u8]) -> bool {
    lines(output).rev().take(3).any(|line| [&ERROR, &UNIX_ERROR, &TOOL_ERROR].iter().any(|shape| shape.is_match(line)))
}

pub fn counters(error: &[u8]) -> Vec<u8> {
    COUNTER.replace_all(error, b"#").into_owned()
}

/// The digest of a line of output without what a spinner or a clock changes. `None` when nothing is left.
pub fn line_digest(line: &[u8]) -> Option<u64> {
    let masked = counters(&volatile(line));
    let text = String::from_utf8_lossy(&CLOCK.replace_all(&masked, b"#")).into_owned();
    let is_progress_bar = |character| "=#█▓■━".contains(character);
    let words: String =
        text.matches(|character: char| character.is_alphanumeric() || is_progress_bar(character)).collect();
    (!words.is_empty()).then(|| xxh3_64(words.as_bytes()))
}

pub fn lines(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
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
