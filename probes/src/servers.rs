//! Finds out whether a server inside a run also serves someone outside it.

use crate::command;
use crate::processes::Entry;
use crate::screen::TMUX_ANSWERS_WITHIN;
use anyhow::{Context, Result};
use procfs::net::{TcpState, UnixState};
use procfs::process::{FDTarget, Process};
use std::collections::HashSet;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

pub struct Pane {
    pub pid: i32,
    /// In the session that the server was started for, to which nobody has ever attached.
    /// tmux does not record who asked for a later session, so those may be anyone's.
    pub is_founders: bool,
}

fn sockets(process: &Process) -> Result<HashSet<u64>> {
    let inode = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    Ok(process.fd()?.flatten().filter_map(|descriptor| inode(descriptor.target)).collect())
}

/// Whether a connection that the server accepted is open.
pub fn has_clients(server: &Entry) -> Result<bool> {
    let process = Process::new(server.id.pid)?;
    let own = sockets(&process)?;
    // An accepted Unix socket bears its listener's name; one that dialled out has none.
    let mut unix = process.unix()?.into_iter().filter(|socket| own.contains(&socket.inode));
    let mut tcp = process.tcp()?;
    tcp.extend(process.tcp6().unwrap_or_default());
    tcp.retain(|socket| own.contains(&socket.inode));
    let ports =
        |state| tcp.iter().filter(move |socket| socket.state == state).map(|socket| socket.local_address.port());
    Ok(unix.any(|socket| socket.state == UnixState::CONNECTED && socket.path.is_some())
        || ports(TcpState::Established).any(|port| ports(TcpState::Listen).any(|listening| listening == port)))
}

/// The path on which a server listens.
pub fn socket_path(server: &Entry) -> Result<PathBuf> {
    let process = Process::new(server.id.pid)?;
    let own = sockets(&process)?;
    let named = process.unix()?.into_iter().filter(|socket| own.contains(&socket.inode)).find_map(|socket| socket.path);
    Ok(server.link("cwd").join(named.context("it has no socket")?))
}

pub fn tmux_panes(server: &Entry) -> Result<Vec<Pane>> {
    // The server's own binary is sure to speak its protocol.
    let mut tmux = Command::new(server.link("exe"));
    tmux.arg("-S").arg(socket_path(server)?);
    tmux.args(["list-panes", "-a", "-F", "#{pane_pid} #{session_id} #{?session_last_attached,attached,never}"]);
    let listing = command::output(&mut tmux, b"", Instant::now() + TMUX_ANSWERS_WITHIN)?;
    let pane = |line: &str| {
        let (pid, session) = line.split_once(' ')?;
        Some(Pane { pid: pid.parse().ok()?, is_founders: session == "$0 never" })
    };
    String::from_utf8_lossy(&listing).lines().map(pane).collect::<Option<_>>().context("its answer made no sense")
}
