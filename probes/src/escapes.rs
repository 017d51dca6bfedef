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

/// Like [`strip`], but a line that was drawn again and again, as a progress bar is, is left as it was last drawn.
pub fn last_drawn(output: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(output.len());
    let (mut line_start, mut is_redrawn, mut read_to) = (0, false, 0);
    let controls = CONTROL.find_iter(output).map(|found| found.range());
    for control in controls.chain(std::iter::once(output.len()..output.len())) {
        for piece in output[read_to..control.start].split_inclusive(|byte| *byte == b'\n') {
            if is_redrawn && !piece.trim_ascii().is_empty() {
                text.truncate(line_start);
            } else if is_redrawn && !piece.ends_with(b"\n") {
                continue;
            }
            text.extend(piece);
            is_redrawn = false;
            if piece.ends_with(b"\n") {
                line_start = text.len();
            }
        }
        read_to = control.end;
        match &output[control] {
            b"\r" | b"\x1b[G" | b"\x1b[0G" | b"\x1b[1G" => is_redrawn = true,
            b"\x08" => {
                let last_character = text[line_start..].iter().rposition(|byte| byte & 0xc0 != 0x80);
                text.truncate(line_start + last_character.unwrap_or_default());
            }
            // Some programs move the cursor to the right in place of writing a space.
            [0x1b, b'[', .., b'C' | b'G'] if !is_redrawn => text.push(b' '),
            _ => {}
        }
    }
    text
}

/// Where the escape sequences are. Other control characters, such as a carriage return, still part words.
pub fn sequences(output: &[u8]) -> impl Iterator<Item = std::ops::Range<usize>> {
    CONTROL.find_iter(output).filter(|found| found.as_bytes()[0] == 0x1b).map(|found| found.range())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_redrawn_line_is_left_as_it_was_last_drawn() {
        for (output, expected) in [
            ("a\r\n 9%\r50%\r\x1b[K100%\r\ndone\n", "a\n100%\ndone\n"),
            ("fetching\r        \rok\n50%\r", "ok\n50%"),
            ("wait ⠋\x08⠙\x08done\n\x08next", "wait done\nnext"),
            ("\x1b[1Gone\x1b[1G\x1b[0Kmanual\x1b[8Gmode\x1b[1Con", "manual mode on"),
        ] {
            assert_eq!(String::from_utf8_lossy(&super::last_drawn(output.as_bytes())), expected);
        }
    }

    #[test]
    fn only_text_is_left() {
        let output = b"\x1b[1;31mred\x1b[0m\t\x1b]0;title\x07\xff\x1b(B\x08\r\n";
        assert_eq!(*super::strip(output), *b"red\t\xff\n");
    }
}
