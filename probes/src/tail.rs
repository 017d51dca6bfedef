//! Follows a file that another program appends lines to, in bounded time and memory whatever is done to the file.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

pub const LONGEST_LINE: u64 = 4 << 20;
const BYTES_PER_READ: u64 = 16 << 20;

pub struct Tail {
    pub path: PathBuf,
    /// Nothing more will be written, so a last line with no line end is whole.
    pub is_finished: bool,
    inode: u64,
    /// Where the first unread line starts.
    offset: u64,
    /// How long the file was when it last ended in half a line.
    length_seen: u64,
    number: u64,
    longest_line: u64,
    in_long_line: bool,
    is_behind: bool,
}

pub struct Line<'a> {
    pub number: u64,
    /// `None` when the line is too long.
    pub bytes: Option<&'a [u8]>,
}

impl Tail {
    pub fn new(path: PathBuf) -> Self {
        Self::with_longest_line(path, LONGEST_LINE)
    }

    pub fn with_longest_line(path: PathBuf, longest_line: u64) -> Self {
        Self {
            path,
            is_finished: false,
            inode: 0,
            offset: 0,
            length_seen: 0,
            number: 0,
            longest_line,
            in_long_line: false,
            is_behind: false,
        }
    }

    /// Begins at about this byte, which may be inside a line.
    pub fn from_offset(path: PathBuf, offset: u64) -> Self {
        let inode = fs::metadata(&path).map_or(0, |found| found.ino());
        Self { inode, offset, ..Self::new(path) }
    }

    /// Whether the last `read` stopped short, to keep within its bound.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Frees the disk space of all but the newest bytes read. The file keeps its length, so writers notice nothing.
    #[cfg_attr(not(target_os = "linux"), expect(clippy::unused_self, reason = "holes are made only on Linux"))]
    pub fn release(&self) {
        #[cfg(target_os = "linux")]
        if self.offset > BYTES_PER_READ
            && let Ok(file) = File::options().write(true).open(&self.path)
        {
            let hole = rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(file, hole, 0, self.offset - BYTES_PER_READ);
        }
    }

    /// Visits each new, whole line that is not blank. A file that was replaced or cut short is read from its start.
    pub fn read(&mut self, mut visit: impl FnMut(Line<'_>)) -> std::io::Result<()> {
        self.is_behind = false;
        let metadata = fs::metadata(&self.path)?;
        if metadata.ino() != self.inode || metadata.len() < self.offset {
            *self = Self {
                inode: metadata.ino(),
                is_finished: self.is_finished,
                ..Self::with_longest_line(self.path.clone(), self.longest_line)
            };
        }
        if !metadata.is_file() || metadata.len() == self.offset || metadata.len() == self.length_seen {
            return Ok(());
        }
        let mut file = BufReader::with_capacity(64 << 10, File::open(&self.path)?);
        let stop_at = file.seek(SeekFrom::Start(self.offset))? + BYTES_PER_READ;
        let mut line = Vec::new();
        while self.offset < stop_at {
            line.clear();
            let length = (&mut file).take(self.longest_line).read_until(b'\n', &mut line)? as u64;
            let is_whole = line.ends_with(b"\n") || self.is_finished && (1..self.longest_line).contains(&length);
            if !is_whole && length < self.longest_line {
                self.length_seen = self.offset + length;
                break;
            }
            self.offset += length;
            if !std::mem::replace(&mut self.in_long_line, !is_whole) {
                self.number += 1;
                let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
                if !text.is_empty() {
                    visit(Line { number: self.number, bytes: is_whole.then_some(text) });
                }
            }
        }
        self.is_behind = self.offset >= stop_at;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(tail: &mut Tail) -> Vec<(u64, Option<String>)> {
        let mut lines = Vec::new();
        tail.read(|line| lines.push((line.number, line.bytes.map(|bytes| String::from_utf8_lossy(bytes).into()))))
            .unwrap();
        lines
    }

    #[test]
    fn half_lines_wait_long_lines_are_skipped_and_a_cut_file_starts_over() {
        let folder = tempfile::tempdir().unwrap();
        let mut tail = Tail::new(folder.path().join("log"));
        fs::write(&tail.path, "\u{feff}one\r\n\ntw").unwrap();
        assert_eq!(read(&mut tail), [(1, Some("one".into()))]);
        fs::write(&tail.path, format!("\u{feff}one\r\n\ntwo\n{}\nthree\n", "x".repeat(9 << 20))).unwrap();
        assert_eq!(read(&mut tail), [(3, Some("two".into())), (4, None), (5, Some("three".into()))]);
        fs::write(&tail.path, "anew\n").unwrap();
        assert_eq!(read(&mut tail), [(1, Some("anew".into()))]);
    }
}
