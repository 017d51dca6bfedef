//! Carries the agent's output to the launcher unchanged, and shows each chunk to a listener on the way.

use loopwarden_probes::processes::BACKGROUND_NAME;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

const CHUNK: usize = 64 << 10;
/// More than a pipe or a terminal holds. What comes after that is from a process that was spared.
const MOST_AFTER_THE_END: usize = 2 << 20;

/// The end of a pipe or a terminal that the agent's output is read from.
pub struct AgentOutput {
    file: File,
    /// Held from the reading of a chunk until the listener has seen it.
    reading: Mutex<()>,
}

impl AgentOutput {
    pub fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, reading: Mutex::default() })
    }

    /// Whether the listener has seen all that was written.
    pub fn is_drained(&self) -> bool {
        // Unlike FIONREAD, `poll` also finds the bytes that a terminal has yet to pass to its master side.
        let mut watched = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
        self.reading.try_lock().is_ok_and(|_held| poll(&mut watched, PollTimeout::ZERO) == Ok(0))
    }

    /// Returns the length of the chunk, which is zero at the end of the output.
    fn read(&self, chunk: &mut [u8], listener: impl FnOnce(&[u8])) -> usize {
        let _held = self.reading.lock();
        // At its end a terminal gives an error, and a pipe gives zero bytes.
        let length = (&self.file).read(chunk).unwrap_or(0);
        if length > 0 {
            listener(&chunk[..length]);
        }
        length
    }
}

pub struct Stream {
    pub source: Arc<AgentOutput>,
    pub destination: Option<File>,
    /// The stream carries stderr and nothing else.
    pub is_errors: bool,
}

/// Where standard output goes, if it goes there directly and so stays out of the log.
pub fn direct_output() -> Option<String> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned().ok()?);
    let place = || crate::os::platform::path_of(output.as_fd()).unwrap_or_default().display().to_string();
    (!needs_relay(&output)).then(place)
}

/// Only pipes, sockets and /dev/null are relayed. The agent must see a terminal, a file or another device as it is.
fn needs_relay(destination: &File) -> bool {
    destination.metadata().is_ok_and(|found| {
        let is_null = found.file_type().is_char_device()
            && std::fs::metadata("/dev/null").is_ok_and(|null| null.rdev() == found.rdev());
        !destination.is_terminal() && (found.file_type().is_fifo() || found.file_type().is_socket() || is_null)
    })
}

/// Puts our pipes in front of the launcher's stdout and stderr, and returns the two files that the agent writes to.
pub fn interpose() -> io::Result<(Vec<Stream>, [File; 2])> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let errors = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let identity = |file: &File| file.metadata().map(|found| (found.dev(), found.ino()));
    // Two pipes to one place would put lines out of order.
    let is_shared = identity(&output)? == identity(&errors)?;
    let mut streams = Vec::new();
    let mut pipe_to = |destination: File, is_errors: bool| {
        let (source, entry) = io::pipe()?;
        // After `3>&1`, what goes to 3 must not overtake what goes to 1.
        if destination.metadata()?.file_type().is_fifo() {
            crate::os::redirect_inherited(destination.as_fd(), entry.as_fd());
        }
        let source = AgentOutput::new(OwnedFd::from(source).into());
        streams.push(Stream { source, destination: Some(destination), is_errors });
        io::Result::Ok(File::from(OwnedFd::from(entry)))
    };
    let is_relayed = needs_relay(&output);
    let output = if is_relayed { pipe_to(output, false)? } else { output };
    let errors = match (is_shared && is_relayed, needs_relay(&errors)) {
        (true, _) => output.try_clone()?,
        (false, true) => pipe_to(errors, true)?,
        (false, false) => errors,
    };
    Ok((streams, [output, errors]))
}

impl Stream {
    /// Relays until the output ends, or until `run_ended` closes and what was written has been passed on.
    /// Fails when the reader has gone. Dropping the stream then breaks the agent's pipe too.
    pub fn relay(&mut self, run_ended: &PipeReader, mut listener: impl FnMut(&[u8])) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK];
        let mut after_the_end = 0;
        loop {
            let readable =
                [self.source.file.as_fd(), run_ended.as_fd()].map(|source| PollFd::new(source, PollFlags::POLLIN));
            let reader =
                self.destination.iter().map(|destination| PollFd::new(destination.as_fd(), PollFlags::empty()));
            let mut watched: Vec<_> = readable.into_iter().chain(reader).collect();
            let _ = poll(&mut watched, PollTimeout::NONE);
            let [has_output, has_ended, reader_left] =
                [0, 1, 2].map(|at| watched.get(at).and_then(PollFd::any) == Some(true));
            if has_output && after_the_end < MOST_AFTER_THE_END {
                let length = self.source.read(&mut chunk, &mut listener);
                if length == 0 {
                    return Ok(());
                }
                self.destination.as_ref().map(|destination| write_all(destination, &chunk[..length])).transpose()?;
                after_the_end += if has_ended { length } else { 0 };
            } else if reader_left {
                return Err(ErrorKind::BrokenPipe.into());
            } else if has_ended {
                // The last bytes and the end may have come after the source was looked at.
                if after_the_end >= MOST_AFTER_THE_END || poll(&mut watched[..1], PollTimeout::ZERO) == Ok(0) {
                    return self.spawn_drain();
                }
            }
        }
    }

    /// A process that was spared still holds the other end, and would die of SIGPIPE with nobody reading.
    fn spawn_drain(&self) -> io::Result<()> {
        let mut drain = crate::os::platform::own_command();
        drain.arg0(BACKGROUND_NAME).arg("drain").current_dir("/").env_clear().process_group(0);
        let _ = drain.stdin(self.source.file.try_clone()?).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        Ok(())
    }
}

/// Reads and discards until the last writer has gone.
pub fn drain() {
    // The keeper that started us had every signal blocked.
    let _ = SigSet::empty().thread_set_mask();
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
}

/// The launcher may have made its end non-blocking.
fn write_all(mut destination: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match destination.write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                let _ = poll(&mut [PollFd::new(destination.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipe_or_a_terminal_is_drained_only_once_the_listener_has_seen_the_output() {
        let (pipe, terminal) = (io::pipe().unwrap(), nix::pty::openpty(None, None).unwrap());
        for (reader, writer) in [(pipe.0.into(), pipe.1.into()), (terminal.master, terminal.slave)] {
            let (output, mut writer) = (AgentOutput::new(reader.into()), File::from(writer));
            for _ in 0..100 {
                writer.write_all(b"refused").unwrap();
                assert!(!output.is_drained());
                assert_eq!(output.read(&mut [0; 64], |_| assert!(!output.is_drained())), 7);
                assert!(output.is_drained());
            }
        }
    }
}
