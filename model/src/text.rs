//! Text from agents and users, made fit for one line of a terminal.

use std::time::Duration;

/// Spells out control characters, so that they cannot drive the terminal or reorder what it shows.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The start of `text` on one line of at most `width` characters.
pub fn excerpt(text: &str, width: usize) -> String {
    let mut characters = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let mut short: String = characters.by_ref().take(width).collect();
    if characters.next().is_some() {
        short.pop();
        short.push('…');
    }
    short
}

/// Like [`excerpt`], but it leaves out the middle, since a message's question or conclusion comes last.
pub fn start_and_end(text: &str, width: usize) -> String {
    let line: Vec<char> = excerpt(text, usize::MAX).chars().collect();
    if line.len() <= width {
        return line.into_iter().collect();
    }
    line[..width / 2].iter().chain(&['…']).chain(&line[line.len() - (width - 1) / 2..]).collect()
}

/// A duration in its two largest units, such as `1h 5m`.
pub fn rounded(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (large, unit, small, small_unit) = match seconds {
        0 => return format!("{}ms", duration.as_millis()),
        1..60 => return format!("{seconds}s"),
        60..3600 => (seconds / 60, 'm', seconds % 60, 's'),
        3600..86400 => (seconds / 3600, 'h', seconds / 60 % 60, 'm'),
        _ => (seconds / 86400, 'd', seconds / 3600 % 24, 'h'),
    };
    if small == 0 { format!("{large}{unit}") } else { format!("{large}{unit} {small}{small_unit}") }
}

/// In UTC, which reads the same in a journal and on a phone abroad.
pub fn moment(at: jiff::Timestamp) -> String {
    at.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).display().iec().to_string()
}

/// Small amounts keep more places, so that a cheap call does not read as free.
pub fn money(amount: f64, currency: &str) -> String {
    format!("{amount:.*} {currency}", if amount < 1.0 { 4 } else { 2 })
}

/// `1 step`, `2 steps`, `2 processes`.
pub fn counted<N: std::fmt::Display>(count: N, noun: &str) -> String {
    let count = count.to_string();
    let plural = if noun.ends_with('s') { "es" } else { "s" };
    format!("{count} {noun}{}", if count == "1" { "" } else { plural })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_cannot_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2J\n\u{9b}é\u{202e}"), "a\\u{1b}[2J\\n\\u{9b}é\\u{202e}");
    }

    #[test]
    fn an_excerpt_is_one_short_line() {
        assert_eq!(excerpt("  one\n\ttwo ", 7), "one two");
        assert_eq!(excerpt("één twee drie", 8), "één twe…");
        assert_eq!(start_and_end("één twee\ndrie", 8), "één …rie");
    }

    #[test]
    fn durations_keep_two_units() {
        let shown = [250, 59_900, 60_000, 3_905_000, 90_000_000].map(|ms| rounded(Duration::from_millis(ms)));
        assert_eq!(shown, ["250ms", "59s", "1m", "1h 5m", "1d 1h"]);
    }
}
