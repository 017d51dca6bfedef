//! Removes credentials from text before it is stored or sent. Each submodule finds one kind, as ranges of bytes.

mod known_values;
mod labelled;
mod private_keys;
mod shapes;
#[cfg(test)]
mod tests;

pub use known_values::{add_address, add_secret, add_variable, is_secret_variable};

use crate::escapes;
use loopwarden_model::text::excerpt;
use std::borrow::Cow;
use std::ffi::OsString;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

/// In bytes. Text that is cut is searched this far past the cut.
pub const LONGEST_SECRET: usize = 4096;

type Ranges = Vec<Range<usize>>;

fn find_in_plain(text: &[u8]) -> Ranges {
    let mut found = Ranges::new();
    shapes::find(text, &mut found);
    private_keys::find(text, &mut found);
    known_values::find(text, &mut found);
    found
}

/// Colour codes can split a secret or part it from its label, so the text is also searched without them.
fn find_between_escapes(text: &[u8]) -> Ranges {
    let mut plain = Vec::with_capacity(text.len());
    // Where each stretch between two escape sequences starts, in `plain` and in `text`.
    let mut stretches = vec![(0, 0)];
    let mut from = 0;
    for sequence in escapes::sequences(text) {
        plain.extend(&text[from..sequence.start]);
        from = sequence.end;
        stretches.push((plain.len(), from));
    }
    plain.extend(&text[from..]);
    let in_text = |at: usize| {
        let (plain_start, text_start) = stretches[stretches.partition_point(|(start, _)| *start <= at) - 1];
        text_start + at - plain_start
    };
    let found = find_in_plain(&plain).into_iter().filter(|range| !range.is_empty());
    found.map(|range| in_text(range.start)..in_text(range.end - 1) + 1).collect()
}

/// Returns `part` of the text, redacted. The rest of the text only helps to recognize secrets.
fn redact_part(text: &[u8], part: Range<usize>) -> Cow<'_, [u8]> {
    let mut found = find_in_plain(text);
    if memchr::memchr(0x1b, text).is_some() {
        found.extend(find_between_escapes(text));
    }
    found.retain(|range| range.start.max(part.start) < range.end.min(part.end));
    if found.is_empty() {
        return text[part].into();
    }
    found.sort_unstable_by_key(|range| range.start);
    let mut redacted = Vec::with_capacity(part.len());
    let mut from = part.start;
    for range in found {
        if range.start > from || redacted.is_empty() {
            redacted.extend(&text[from..range.start.max(from)]);
            redacted.extend(b"[redacted]");
        }
        from = from.max(range.end.min(part.end));
    }
    redacted.extend(&text[from..part.end]);
    redacted.into()
}

pub fn bytes(bytes: &[u8]) -> Cow<'_, [u8]> {
    redact_part(bytes, 0..bytes.len())
}

pub fn text(text: &str) -> String {
    String::from_utf8_lossy(&bytes(text.as_bytes())).into_owned()
}

/// The redacted start of a long text. Redaction comes first, since a secret cut short may lose its shape.
pub fn quote(long: &str, width: usize) -> String {
    let long = long.trim_start();
    excerpt(&text(&long[..long.floor_char_boundary(width * 4 + LONGEST_SECRET)]), width)
}

pub fn arguments(arguments: &[OsString]) -> Vec<String> {
    let joined = arguments.join("\0".as_ref());
    bytes(joined.as_bytes()).split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

/// Redacts output that arrives in pieces. A label or a key's first line counts for the pieces that follow it.
#[derive(Default)]
pub struct Stream {
    /// The end of the earlier pieces, as they came.
    context: Vec<u8>,
}

impl Stream {
    /// Returns the first `length` bytes, redacted. The caller passes the other bytes again with the next piece.
    pub fn redact(&mut self, pending: &[u8], length: usize) -> Vec<u8> {
        let text = [&self.context, pending].concat();
        let piece = self.context.len()..self.context.len() + length;
        let header = if private_keys::ends_inside_key(&text[..piece.end]) { private_keys::HEADER } else { b"" };
        self.context = [header, &text[piece.end.saturating_sub(LONGEST_SECRET)..piece.end]].concat();
        redact_part(&text, piece).into_owned()
    }
}
