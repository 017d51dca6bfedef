//! Small things that Linux and the portable back end each do their own way.

use loopwarden_probes::processes::{self, is_portable, own_pid};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The shorter of the limits of Linux and macOS.
const LONGEST_SOCKET_PATH: usize = 103;

/// Starts our own program. On Linux that is this very version, even after an upgrade has replaced the file.
pub fn own_command() -> Command {
    let program = if is_portable() { std::env::current_exe().unwrap_or_default() } else { "/proc/self/exe".into() };
    let mut command = Command::new(program);
    command.arg0(env!("CARGO_BIN_NAME"));
    command
}

/// Makes this process the new parent of its orphaned descendants, where the system allows that.
#[cfg_attr(not(target_os = "linux"), expect(clippy::unnecessary_wraps, reason = "it can fail on Linux"))]
pub fn become_subreaper() -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if !is_portable() {
        nix::sys::prctl::set_child_subreaper(true)?;
    }
    Ok(())
}

/// Names this process so that an enclosing run's sweep spares it. The portable back end goes by its arguments instead.
pub fn name_as_background() {
    #[cfg(target_os = "linux")]
    if !is_portable() {
        let _ = std::ffi::CString::new(processes::BACKGROUND_NAME).map(|name| nix::sys::prctl::set_name(&name));
    }
}

/// What one of our descriptors is open on.
pub fn path_of(descriptor: BorrowedFd<'_>) -> Option<PathBuf> {
    #[cfg(target_os = "linux")]
    return std::fs::read_link(format!("/proc/self/fd/{}", descriptor.as_raw_fd())).ok();
    #[cfg(not(target_os = "linux"))]
    return Some(
        <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(
            rustix::fs::getpath(descriptor).ok()?.into_bytes(),
        )
        .into(),
    );
}

pub fn pid_of_peer(client: &UnixStream) -> Option<i32> {
    use nix::sys::socket::{getsockopt, sockopt};
    #[cfg(target_os = "linux")]
    return Some(getsockopt(client, sockopt::PeerCredentials).ok()?.pid());
    #[cfg(not(target_os = "linux"))]
    return getsockopt(client, sockopt::LocalPeerPid).ok();
}

/// A socket's path must be short, so it is reached through a handle on its folder, or through a link to that.
pub fn by_short_path<T>(folder: &Path, name: &str, open: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let handle = File::open(folder)?;
    if let Some(short) = processes::detail(own_pid(), &format!("fd/{}/{name}", handle.as_raw_fd())) {
        return open(short);
    }
    if folder.join(name).as_os_str().len() <= LONGEST_SOCKET_PATH {
        return open(folder.join(name));
    }
    let scratch = tempfile::tempdir_in("/tmp")?;
    std::os::unix::fs::symlink(std::path::absolute(folder)?, scratch.path().join("to"))?;
    open(scratch.path().join("to").join(name))
}
