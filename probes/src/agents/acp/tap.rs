//! Keeps the JSON-RPC messages in an agent's output, between the relay and the next look of the probes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The most bytes that may wait for a look. A longer message is lost.
const MOST_WAITING: usize = 16 << 20;

#[derive(Clone, Default)]
pub struct Tap(Arc<Mutex<Buffer>>);

#[derive(Default)]
struct Buffer {
    /// Whole messages, and then the start of a line that may become one.
    bytes: Vec<u8>,
    whole: usize,
    line: Line,
    has_lost_any: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Line {
    #[default]
    NotBegun,
    Kept,
    Skipped,
}

fn is_message(line: &[u8]) -> bool {
    memchr::memmem::find(line, b"\"jsonrpc\"").is_some()
}

impl Tap {
    fn buffer(&self) -> MutexGuard<'_, Buffer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, output: &[u8]) {
        let mut buffer = self.buffer();
        // Most output has no JSON in it, and costs one search.
        if buffer.line != Line::Kept && memchr::memchr(b'{', output).is_none() {
            buffer.line = if output.ends_with(b"\n") { Line::NotBegun } else { Line::Skipped };
        } else {
            output.split_inclusive(|byte| *byte == b'\n').for_each(|piece| buffer.push(piece));
        }
    }

    /// The messages since the last call, one a line, and whether any was lost.
    pub(super) fn take(&self) -> (Vec<u8>, bool) {
        let mut buffer = self.buffer();
        let whole = std::mem::take(&mut buffer.whole);
        let unfinished = buffer.bytes.split_off(whole);
        (std::mem::replace(&mut buffer.bytes, unfinished), std::mem::take(&mut buffer.has_lost_any))
    }
}

impl Buffer {
    /// `piece` has a line end only as its last byte.
    fn push(&mut self, piece: &[u8]) {
        if self.line == Line::NotBegun {
            self.line = if piece.starts_with(b"{") { Line::Kept } else { Line::Skipped };
        }
        if self.line == Line::Kept {
            self.bytes.extend(piece);
        }
        if self.bytes.len() > MOST_WAITING {
            self.has_lost_any |= is_message(&self.bytes[self.whole..]);
            self.bytes.truncate(self.whole);
            self.line = Line::Skipped;
        }
        if piece.ends_with(b"\n") {
            if is_message(&self.bytes[self.whole..]) {
                self.whole = self.bytes.len();
            }
            self.bytes.truncate(self.whole);
            self.line = Line::NotBegun;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_kept_however_the_output_is_cut() {
        let output = b"starting {\"jsonrpc\"\n{\"jsonrpc\":1}\n{\"other\":1}\n{\"id\":2,\"jsonrpc\":2}\r\n{\"jsonrpc\"";
        for size in 1..output.len() {
            let (tap, mut kept) = (Tap::default(), Vec::new());
            for chunk in output.chunks(size) {
                tap.push(chunk);
                kept.extend(tap.take().0);
            }
            assert_eq!(kept, b"{\"jsonrpc\":1}\n{\"id\":2,\"jsonrpc\":2}\r\n");
        }
    }

    #[test]
    fn a_message_that_is_too_long_is_reported_and_costs_no_other() {
        let tap = Tap::default();
        tap.push(&[b"{\"jsonrpc\"", &*vec![b'x'; MOST_WAITING], b"\n{\"jsonrpc\"}\n"].concat());
        assert_eq!(tap.take(), (b"{\"jsonrpc\"}\n".to_vec(), true));
    }
}
