//! Tells new output from spinners, clocks and repaints.

use super::own_writes::OwnWrites;
use crate::steps::{RecentDigests, mask};
use regex::bytes::Regex;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

/// In a flood of output, only this many of the newest bytes are looked at.
const SAMPLE: usize = 64 << 10;
const LAST_KEPT: usize = 16 << 10;
const LONGEST_LINE: usize = 4 << 10;

/// Whatever moves the cursor starts another line.
static BREAK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)[\n\r\x08]|\x1b\[[\d;]*[A-HJKfsu]|\x1b[78]").expect("the pattern is valid"));

/// The output since the last look, and whether some was dropped. The relay fills it.
#[derive(Clone, Default)]
pub struct Sample(Arc<Mutex<(Vec<u8>, bool)>>);

impl Sample {
    pub fn push(&self, output: &[u8]) {
        let (bytes, is_cut) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if bytes.len() + output.len() > 2 * SAMPLE {
            bytes.clear();
            *is_cut = true;
        }
        bytes.extend(output);
    }

    fn take(&self) -> (Vec<u8>, bool) {
        std::mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

pub enum Source {
    Relayed(Sample),
    /// Stderr, where it has a pipe of its own.
    Errors(Sample),
    /// A file, and the offset up to which it has been read.
    File(PathBuf, u64),
    /// Like `File`, for a file that the run's stdout or stderr is redirected to.
    Redirected(PathBuf, u64, OwnWrites),
}

impl Source {
    /// The new bytes, and whether some before them were skipped.
    fn read(&mut self) -> std::io::Result<(Vec<u8>, bool)> {
        match self {
            Self::Relayed(sample) | Self::Errors(sample) => Ok(sample.take()),
            Self::File(path, read_to) | Self::Redirected(path, read_to, _) => {
                let mut file = File::open(path)?;
                let length = file.metadata()?.len();
                let unread = if length < *read_to { 0 } else { *read_to };
                let start = file.seek(SeekFrom::Start(unread.max(length.saturating_sub(SAMPLE as u64))))?;
                let mut bytes = Vec::new();
                *read_to = start + file.take(length - start).read_to_end(&mut bytes)? as u64;
                Ok((bytes, start > unread))
            }
        }
    }
}

pub struct Output {
    /// Each source, with its unfinished last line.
    sources: Vec<(Source, Vec<u8>)>,
    seen: RecentDigests,
    last_bytes: Vec<u8>,
    last_errors: Vec<u8>,
}

/// What an attempt printed last, as plain text.
#[derive(Default)]
pub struct LastOutput {
    pub all: String,
    /// Empty unless stderr is a stream of its own.
    pub errors: String,
}

fn keep_end(kept: &mut Vec<u8>, bytes: &[u8]) {
    kept.extend(&bytes[bytes.len().saturating_sub(LAST_KEPT)..]);
    kept.drain(..kept.len().saturating_sub(LAST_KEPT));
}

impl Output {
    pub fn new(sources: Vec<Source>) -> Self {
        Self {
            sources: sources.into_iter().map(|source| (source, Vec::new())).collect(),
            seen: RecentDigests::default(),
            last_bytes: Vec::new(),
            last_errors: Vec::new(),
        }
    }

    /// Takes the end of the streams, so that the next attempt starts with none.
    pub fn last_output(&mut self) -> LastOutput {
        for (source, _) in &mut self.sources {
            let bytes = source.read().map(|(bytes, _)| bytes).unwrap_or_default();
            keep_end(&mut self.last_bytes, &bytes);
            if matches!(source, Source::Errors(_)) {
                keep_end(&mut self.last_errors, &bytes);
            }
        }
        let text = |bytes: &mut Vec<u8>| {
            String::from_utf8_lossy(&crate::escapes::last_drawn(&std::mem::take(bytes))).into_owned()
        };
        LastOutput { all: text(&mut self.last_bytes), errors: text(&mut self.last_errors) }
    }

    /// Drops the end of an attempt that needs no explanation.
    pub fn forget_last_output(&mut self) {
        (self.last_bytes, self.last_errors) = Default::default();
    }

    /// The digests of the lines never seen before, in the streams and on the screen.
    /// See [`OwnWrites::may_have_happened`] for `count_bytes_written`.
    pub fn new_lines(&mut self, screen: &[String], count_bytes_written: impl Fn() -> Option<u64>) -> Vec<u64> {
        let mut lines: Vec<u64> = screen.iter().filter_map(|line| mask::line_digest(line.as_bytes())).collect();
        for (source, unfinished) in &mut self.sources {
            let Some((bytes, is_cut)) = source.read().ok().filter(|(bytes, _)| !bytes.is_empty()) else { continue };
            if let Source::Redirected(.., own_writes) = source
                && !own_writes.may_have_happened(&count_bytes_written)
            {
                continue;
            }
            keep_end(&mut self.last_bytes, &bytes);
            if matches!(source, Source::Errors(_)) {
                keep_end(&mut self.last_errors, &bytes);
            }
            let text = [std::mem::take(unfinished), bytes].concat();
            let pieces: Vec<_> = BREAK.split(&text).collect();
            let whole = &pieces[usize::from(is_cut && pieces.len() > 1)..];
            lines.extend(whole.iter().filter_map(|line| mask::line_digest(line)));
            unfinished.extend(pieces.last().copied().filter(|line| line.len() < LONGEST_LINE).unwrap_or_default());
        }
        lines.retain(|line| self.seen.insert(*line));
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_lines(chunks: &[&str]) -> Vec<usize> {
        let sample = Sample::default();
        let mut output = Output::new(vec![Source::Relayed(sample.clone())]);
        let look = |chunk: &&str| {
            sample.push(chunk.as_bytes());
            output.new_lines(&[], || None).len()
        };
        chunks.iter().map(look).collect()
    }

    #[test]
    fn spinners_clocks_and_repaints_are_no_news() {
        assert_eq!(
            new_lines(&["\r⠋ Thinking (9s)", "\r⠙ Thinking. (10s)", "\r\x1b[2m✶\x1b[m Thinking.. (1m 5s)"]),
            [1, 0, 0]
        );
        assert_eq!(new_lines(&["wait |", "\x08/", "\x08-"]), [1, 0, 0]);
        assert_eq!(new_lines(&["[00:58] alive\n", "[01:03] alive\n", "[14:07:32] alive\n"]), [1, 0, 0]);
        assert_eq!(new_lines(&["\x1b[Hone\x1b[2;1Htwo", "\x1b[2J\x1b[Htwo\x1b[2;1Hone"]), [2, 0]);
    }

    #[test]
    fn progress_is_news_with_or_without_a_line_end() {
        assert_eq!(new_lines(&["\r41%", "\r42%", "\nbuilt a\n", "The answer", " is"]), [1; 5]);
        assert_eq!(
            new_lines(&["Iteration 1/9\n", "Iteration 2/9\n", "sent 3f2a9c001b20aa\n", "sent 91d0c2aa47e3b8\n"]),
            [1; 4]
        );
    }
}
