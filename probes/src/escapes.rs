//! Takes terminal control out of output, and leaves the text.

use regex::bytes::Regex;
use std::borrow::Cow;
use std::sync::LazyLock;

static CONTROL: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x-u)
          \x1b \[ [0-?]* [\x20-/]* [@-~]
        | \x1b [\]P^_X] [^\x07\x1b\n]* (?: \x07 | \x1b\\ )?
        | \x1b [\x20-/]* [0-~]?
        | [\x00-\x08\x0b-\x1f\x7f] | \xc2 [\x80-\x9f]";
    Regex::new(pattern).expect("the pattern is valid")
});

/// Keeps tabs, line feeds and bytes that are not UTF-8.
pub fn strip(output: &[u8]) -> Cow<'_, [u8]> {
    CONTROL.replace_all(output, b"")
}

/// Where the escape sequences are. Other control characters, such as a carriage return, still part words.
pub fn sequences(output: &[u8]) -> impl Iterator<Item = std::ops::Range<usize>> {
    CONTROL.find_iter(output).filter(|found| found.as_bytes()[0] == 0x1b).map(|found| found.range())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_text_is_left() {
        let output = b"\x1b[1;31mred\x1b[0m\t\x1b]0;title\x07\xff\x1b(B\x08\r\n";
        assert_eq!(*super::strip(output), *b"red\t\xff\n");
    }
}
