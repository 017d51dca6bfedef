//! Plays output on a virtual terminal, and hands each frame to the history before the program draws over it.

use super::history::History;
use loopwarden_probes::{escapes, redact};
use std::num::NonZeroU16;
use std::panic::{AssertUnwindSafe, catch_unwind};
use vt100::capture::{BasicFormattedCaptureState, RowContents, basic_formatted_to_plain};

/// The log does not say how large the terminal was. The screen grows to the rows and columns that are addressed.
const SMALLEST: (u16, u16) = (40, 250);
/// Programs address a far corner to learn the size.
const LARGEST_SIDE: u16 = 900;
/// Rows that have scrolled off go to the history once they take this many bytes.
const MOST_SCROLLED: usize = 64 << 10;
/// An escape sequence that is cut off is held back for the next bytes, up to this length.
const LONGEST_SEQUENCE: usize = 32;

/// Between these two, the screen is half drawn.
const FRAME_START: &[u8] = b"\x1b[?2026h";
const FRAME_END: &[u8] = b"\x1b[?2026l";

/// Collects the rows that scroll off the top.
#[derive(Default)]
struct Scrolled {
    text: String,
    state: BasicFormattedCaptureState,
}

impl vt100::Callbacks for Scrolled {
    fn on_scroll(&mut self, row: RowContents<'_>, _: bool) {
        let _ = row.write_formatted_basic(&mut self.text, &mut self.state);
    }
}

pub struct VirtualScreen {
    parser: vt100::Parser<Scrolled>,
    history: History,
    /// Whether any line has ended with a carriage return, as a terminal's driver ends them and a pipe does not.
    is_from_terminal: bool,
    is_in_frame: bool,
    has_changed: bool,
}

fn side(length: u16) -> NonZeroU16 {
    NonZeroU16::new(length).unwrap_or(NonZeroU16::MIN)
}

fn blank_parser() -> vt100::Parser<Scrolled> {
    vt100::Parser::new_with_callbacks(side(SMALLEST.0), side(SMALLEST.1), 0, Scrolled::default())
}

fn is_screen_switch(sequence: &[u8]) -> bool {
    matches!(sequence, b"\x1b[?1049h" | b"\x1b[?1049l" | b"\x1b[?47h" | b"\x1b[?47l")
}

/// Whether the output moves the cursor to another line, or switches screens.
pub fn is_needed_for(output: &[u8]) -> bool {
    escapes::sequences(output).map(|range| &output[range]).any(|sequence| {
        matches!(sequence, [_, b'[', .., b'A' | b'B' | b'E' | b'F' | b'H' | b'd' | b'f'] | [_, b'M'])
            || is_screen_switch(sequence)
    })
}

/// The row and the column that a sequence addresses, or 0 for either that it does not.
fn addressed(sequence: &[u8]) -> (u16, u16) {
    let [_, b'[', parameters @ .., command] = sequence else { return (0, 0) };
    let mut numbers = parameters.split(|byte| *byte == b';').map(|digits| {
        str::from_utf8(digits)
            .ok()
            .and_then(|digits| digits.parse().ok())
            .filter(|side| *side <= LARGEST_SIDE)
            .unwrap_or(0)
    });
    let [first, second] = [(); 2].map(|()| numbers.next().unwrap_or(0));
    match command {
        b'H' | b'f' => (first, second),
        b'd' => (first, 0),
        b'r' => (second, 0),
        b'G' => (0, first),
        _ => (0, 0),
    }
}

impl Default for VirtualScreen {
    fn default() -> Self {
        Self {
            parser: blank_parser(),
            history: History::default(),
            is_from_terminal: false,
            is_in_frame: false,
            has_changed: false,
        }
    }
}

impl VirtualScreen {
    /// Takes the bytes from `pending`, but for a sequence that is not whole. Returns the lines that can change no more.
    pub fn push(&mut self, pending: &mut Vec<u8>) -> Vec<u8> {
        let is_whole = |rest: &[u8]| rest.iter().skip(2).any(u8::is_ascii_alphabetic) || rest.len() > LONGEST_SEQUENCE;
        let cut = pending.iter().rposition(|byte| *byte == 0x1b).filter(|start| !is_whole(&pending[*start..]));
        let rest = pending.split_off(cut.unwrap_or(pending.len()));
        let output = std::mem::replace(pending, rest);
        let count = |ending: &[u8]| output.windows(ending.len()).filter(|bytes| *bytes == ending).count();
        self.is_from_terminal |= count(b"\r\n") * 2 > count(b"\n");
        self.fit(&output);
        let mut played_to = 0;
        for range in escapes::sequences(&output) {
            let sequence = &output[range.clone()];
            let is_home = matches!(sequence, b"\x1b[H" | b"\x1b[1;1H" | b"\x1b[;H");
            let is_wipe = is_screen_switch(sequence) || matches!(sequence, b"\x1b[2J" | b"\x1bc");
            if !is_home && !is_wipe && sequence != FRAME_START {
                self.is_in_frame &= sequence != FRAME_END;
                continue;
            }
            self.play(&output[played_to..range.start]);
            played_to = range.start;
            // On the main screen, what a frame draws over was meant to go, and what matters scrolls.
            let may_lose_text = sequence != FRAME_START || self.parser.screen().alternate_screen();
            if is_wipe || may_lose_text && !self.is_in_frame {
                self.take_frame();
            }
            self.is_in_frame |= sequence == FRAME_START;
            if is_screen_switch(sequence) {
                self.history.close();
                let (rows, columns) = self.parser.screen().size();
                self.parser = blank_parser();
                self.parser.set_size(rows, columns);
            }
        }
        self.play(&output[played_to..]);
        if self.parser.callbacks().text.len() > MOST_SCROLLED {
            self.take_frame();
        }
        redacted(&self.history.take_gone())
    }

    pub fn pause(&mut self) -> Vec<u8> {
        if !self.is_in_frame {
            self.take_frame();
        }
        redacted(&self.history.take_resting())
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.take_frame();
        self.history.close();
        redacted(&self.history.take_gone())
    }

    fn fit(&mut self, output: &[u8]) {
        let (rows, columns) = self.parser.screen().size();
        let larger = |(rows, columns): (u16, u16), (row, column): (u16, u16)| (rows.max(row), columns.max(column));
        let size =
            escapes::sequences(output).map(|range| addressed(&output[range])).fold((rows.get(), columns.get()), larger);
        self.parser.set_size(side(size.0), side(size.1));
    }

    fn play(&mut self, output: &[u8]) {
        self.has_changed |= !output.is_empty();
        let play = || {
            for line in output.split_inclusive(|byte| *byte == b'\n') {
                self.parser.process(line);
                if !self.is_from_terminal && line.ends_with(b"\n") {
                    self.parser.process(b"\r");
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(play)).is_err() {
            self.parser = blank_parser();
        }
    }

    fn take_frame(&mut self) {
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        let Scrolled { mut text, mut state } = std::mem::take(self.parser.callbacks_mut());
        // Each row's line end is written with the next row.
        let has_scrolled = !text.is_empty();
        let scrolled = text.matches('\n').count() + usize::from(has_scrolled);
        let range = vt100::capture::BasicFormattedCaptureRange::Full(&mut state);
        let _ = self.parser.screen().write_contents_formatted_basic(&mut text, range);
        let text: String = basic_formatted_to_plain(&text).collect();
        self.history.take_frame(&text.trim_end().lines().map(str::trim_end).collect::<Vec<_>>(), scrolled);
    }
}

/// The log was redacted as it was written, but a secret that is drawn piece by piece is whole only on the screen.
fn redacted(text: &str) -> Vec<u8> {
    redact::text(text).into_bytes()
}
