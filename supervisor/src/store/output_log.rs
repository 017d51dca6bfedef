//! Keeps the newest of a run's output, redacted. A slow or full disk loses log, and never holds up the agent.

use super::home::open_private;
use crate::os::stderr::print_message;
use loopwarden_probes::redact;
use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

const MAX_PENDING: usize = 8 << 20;
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// In a flood most bytes are lost anyway, so the log writes less often and leaves the CPU to the agent.
const FLOOD_BATCH_DELAY: Duration = Duration::from_millis(500);
/// The end of an unfinished line is held back this long, so that a secret is not split before redaction.
const LONGEST_HOLD: Duration = Duration::from_secs(3);

/// The older and the newer half of the log.
fn files(run_folder: &Path) -> [PathBuf; 2] {
    [run_folder.join("output.old"), run_folder.join("output.log")]
}

/// Returns the log's last `max_bytes` at most.
pub fn end(run_folder: &Path, max_bytes: u64) -> Vec<u8> {
    let mut end = Vec::new();
    for mut file in files(run_folder).iter().rev().filter_map(|path| File::open(path).ok()) {
        let mut part = Vec::new();
        let room = max_bytes - end.len() as u64;
        let start = file.metadata().map_or(0, |found| found.len()).saturating_sub(room);
        let _ = file.seek(SeekFrom::Start(start)).and_then(|_| file.take(room).read_to_end(&mut part));
        end.splice(..0, part);
    }
    end
}

/// Follows the log from one half to the next.
pub struct Reader {
    open: Option<File>,
    older: PathBuf,
    newer: PathBuf,
}

impl Reader {
    pub fn new(run_folder: &Path) -> Self {
        let [older, newer] = files(run_folder);
        Self { open: File::open(&older).ok(), older, newer }
    }

    pub fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        // Read first: if the log has rotated by now, the open file already has its last bytes.
        let newest = fs::metadata(&self.newer).ok().map(|found| found.ino());
        if let Some(open) = &mut self.open {
            open.read_to_end(&mut bytes)?;
            if newest.is_none() || newest == Some(open.metadata()?.ino()) {
                return Ok(bytes);
            }
            if fs::metadata(&self.older)?.ino() != open.metadata()?.ino() {
                print_message("some output is missing here: the log grew by more than run.log_size between two reads");
            }
        }
        self.open = File::open(&self.newer).ok();
        if let Some(open) = &mut self.open {
            open.read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }
}

#[derive(Default)]
struct Buffer {
    bytes: VecDeque<u8>,
    dropped: usize,
    closed: bool,
}

#[derive(Clone, Default)]
pub struct OutputLog(Arc<(Mutex<Buffer>, Condvar)>);

impl OutputLog {
    fn buffer(&self) -> MutexGuard<'_, Buffer> {
        crate::lock(&self.0.0)
    }

    pub fn push(&self, bytes: &[u8]) {
        let mut buffer = self.buffer();
        if buffer.bytes.is_empty() {
            self.0.1.notify_one();
        }
        let excess = (buffer.bytes.len() + bytes.len()).saturating_sub(MAX_PENDING);
        buffer.bytes.drain(..excess);
        buffer.dropped += excess;
        buffer.bytes.extend(bytes);
    }

    pub fn close(&self) {
        self.buffer().closed = true;
        self.0.1.notify_one();
    }

    pub fn write_until_closed(&self, run_folder: &Path, size: u64) {
        let mut held = Vec::new();
        let mut stream = redact::Stream::default();
        let mut delay = BATCH_DELAY;
        let mut last_output = Instant::now();
        loop {
            let idle = |buffer: &mut Buffer| held.is_empty() && buffer.bytes.is_empty() && !buffer.closed;
            let Ok(buffer) = self.0.1.wait_while(self.buffer(), idle) else { return };
            let Ok((mut buffer, _)) = self.0.1.wait_timeout_while(buffer, delay, |buffer| !buffer.closed) else {
                return;
            };
            let closed = buffer.closed;
            let Buffer { bytes, dropped, .. } = std::mem::replace(&mut *buffer, Buffer { closed, ..Buffer::default() });
            drop(buffer);
            delay = if dropped > 0 { FLOOD_BATCH_DELAY } else { BATCH_DELAY };
            if dropped > 0 {
                held.extend(format!("\n[loopwarden: {dropped} bytes came too fast to keep]\n").bytes());
            }
            if !bytes.is_empty() {
                last_output = Instant::now();
            }
            let more_may_follow = !closed && last_output.elapsed() < LONGEST_HOLD;
            held.append(&mut bytes.into());
            let ready = held.len() - if more_may_follow { unfinished(&held) } else { 0 };
            if ready > 0 {
                let _ = append(run_folder, &stream.redact(&held, ready), size / 2);
                held = held.split_off(ready);
            }
            if closed {
                return;
            }
        }
    }
}

/// How many of the last bytes may be the start of a secret, since their line has yet to end.
fn unfinished(bytes: &[u8]) -> usize {
    bytes.iter().rev().take(redact::LONGEST_SECRET).take_while(|byte| **byte != b'\n').count()
}

fn append(run_folder: &Path, mut bytes: &[u8], half: u64) -> io::Result<()> {
    let [older, newer] = files(run_folder);
    let half = usize::try_from(half).unwrap_or(usize::MAX).max(1);
    bytes = &bytes[bytes.len().saturating_sub(half.saturating_mul(2))..];
    while !bytes.is_empty() {
        let mut file = open_private(&newer)?;
        let room = half.saturating_sub(usize::try_from(file.metadata()?.len()).unwrap_or(half));
        let (fits, rest) = bytes.split_at(room.min(bytes.len()));
        file.write_all(fits)?;
        if !rest.is_empty() {
            fs::rename(&newer, &older)?;
        }
        bytes = rest;
    }
    Ok(())
}
