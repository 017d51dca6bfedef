//! Runs a helper program, such as git, without ever waiting past a deadline.

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

#[derive(Debug)]
pub enum CommandError {
    Failed { name: String, code: Option<i32>, stderr: String },
    TimedOut { name: String },
}

impl std::fmt::Display for CommandError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Failed { name, stderr, .. } => write!(formatter, "{name} failed: {stderr}"),
            Self::TimedOut { name } => write!(formatter, "{name} ran out of time"),
        }
    }
}

/// An anonymous file, which cannot fill up and block as a pipe does. On Linux it takes no disk space.
pub fn file_of(content: &[u8]) -> std::io::Result<File> {
    #[cfg(target_os = "linux")]
    let mut file = File::from(rustix::fs::memfd_create("helper", rustix::fs::MemfdFlags::CLOEXEC)?);
    #[cfg(not(target_os = "linux"))]
    let mut file = tempfile::tempfile()?;
    file.write_all(content).and_then(|()| file.rewind())?;
    Ok(file)
}

/// Returns the command's stdout, or fails with its stderr.
pub fn output(command: &mut Command, input: &[u8], deadline: Instant) -> Result<Vec<u8>> {
    let name = command.get_program().display().to_string();
    let (stdin, mut stdout, mut stderr) = (file_of(input)?, file_of(b"")?, file_of(b"")?);
    command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).process_group(0);
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let pid = Pid::from_child(&child);
    let exit = crate::processes::handle(pid.as_raw_pid());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if Instant::now() >= deadline {
            kill_process_group(pid, Signal::KILL)?;
            child.wait()?;
            bail!(CommandError::TimedOut { name });
        }
        let mut watched: Vec<_> = exit.iter().map(|exit| PollFd::new(exit.as_fd(), PollFlags::POLLIN)).collect();
        let _ = poll(&mut watched, if exit.is_some() { 20u8 } else { 2 });
    };
    let printed = if status.success() { &mut stdout } else { &mut stderr };
    let mut bytes = Vec::new();
    printed.rewind()?;
    printed.read_to_end(&mut bytes)?;
    if !status.success() {
        let stderr = crate::redact::quote(&String::from_utf8_lossy(&bytes), 300);
        bail!(CommandError::Failed { name, code: status.code(), stderr });
    }
    Ok(bytes)
}
