//! Cuts a command's output down to what a prompt or a message can hold.

use crate::{escapes, redact};
use loopwarden_model::SensitiveText;
use std::collections::VecDeque;
use std::io::Read;

const OUTPUT_READ: usize = 64 << 10;
/// A compiler's first error and a test runner's summary.
const OUTPUT_KEPT: (usize, usize) = (2000, 6000);

/// The start and the end of a stream of any length.
pub fn ends_of(mut stream: impl Read) -> Vec<u8> {
    let (mut start, mut end, mut chunk) = (Vec::new(), VecDeque::<u8>::new(), vec![0; OUTPUT_READ]);
    let _ = stream.by_ref().take(OUTPUT_READ as u64).read_to_end(&mut start);
    while let Ok(length @ 1..) = stream.read(&mut chunk) {
        end.extend(&chunk[..length]);
        end.drain(..end.len().saturating_sub(OUTPUT_READ));
    }
    start.extend(end);
    start
}

/// The output without terminal control, and short enough for a prompt.
pub fn shortened(output: &[u8]) -> SensitiveText {
    // Redaction comes first, since a secret that is cut short may lose its shape.
    sensitive(&String::from_utf8_lossy(&escapes::strip(output))).map(|text| both_ends(text, OUTPUT_KEPT))
}

/// The text without its middle, if it is longer than the bytes to keep of its start and its end.
pub fn both_ends(text: &str, (start, end): (usize, usize)) -> String {
    let text = text.replace("\r\n", "\n");
    let text = text.trim();
    if text.len() <= start + end {
        return text.to_owned();
    }
    format!("{}\n[…]\n{}", &text[..text.floor_char_boundary(start)], &text[text.ceil_char_boundary(text.len() - end)..])
}

/// The text as it is for the agent, and redacted for everything else.
pub fn sensitive(text: &str) -> SensitiveText {
    SensitiveText::new(text.to_owned(), redact::text(text))
}
