//! Runs a helper program, such as git, without ever waiting past a deadline.

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

#[derive(Debug)]
pub enum Unsuccessful {
    Failed { name: String, code: Option<i32>, complaint: String },
    OutOfTime { name: String },
}

impl std::fmt::Display for Unsuccessful {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Failed { name, complaint, .. } => write!(formatter, "{name} failed: {complaint}"),
            Self::OutOfTime { name } => write!(formatter, "{name} ran out of time"),
        }
    }
}

/// Returns what the helper printed, or fails with what it complained of.
pub fn output(command: &mut Command, input: &[u8], deadline: Instant) -> Result<Vec<u8>> {
    let name = command.get_program().display().to_string();
    // Files in memory never fill as pipes do, and need no room on a disk.
    let in_memory = || memfd_create("helper", MFdFlags::MFD_CLOEXEC).map(File::from);
    let (mut stdin, mut stdout, mut stderr) = (in_memory()?, in_memory()?, in_memory()?);
    stdin.write_all(input)?;
    stdin.rewind()?;
    command.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).process_group(0);
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let pid = Pid::from_child(&child);
    let exit = pidfd_open(pid, PidfdFlags::empty()).ok();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if Instant::now() >= deadline {
            kill_process_group(pid, Signal::KILL)?;
            child.wait()?;
            bail!(Unsuccessful::OutOfTime { name });
        }
        let mut watched: Vec<_> = exit.iter().map(|exit| PollFd::new(exit.as_fd(), PollFlags::POLLIN)).collect();
        let _ = poll(&mut watched, 20u8);
    };
    let printed = if status.success() { &mut stdout } else { &mut stderr };
    let mut bytes = Vec::new();
    printed.rewind()?;
    printed.read_to_end(&mut bytes)?;
    if !status.success() {
        let complaint = crate::redact::quote(&String::from_utf8_lossy(&bytes), 300);
        bail!(Unsuccessful::Failed { name, code: status.code(), complaint });
    }
    Ok(bytes)
}
