//! Finds out whether a server inside a run also serves someone outside it.

use crate::processes::{Entry, is_portable};
use crate::screen::TMUX_TIMEOUT;
use crate::{command, sockets};
use anyhow::{Context, Result};
use procfs_core::net::{TcpState, UnixState};
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

pub struct Pane {
    pub pid: i32,
    /// The pane is in the server's first session, and nobody has ever attached to that session.
    /// tmux does not record who asked for a later session, so a later session may be anyone's.
    pub is_in_first_session: bool,
}

/// Whether a connection that the server accepted is open.
pub fn has_clients(server: &Entry) -> Result<bool> {
    let held = sockets::inodes(server);
    // An accepted Unix socket has its listener's path; an outgoing socket has none.
    let (mut unix, mut tcp) = (sockets::held_unix(server)?.into_iter(), sockets::tcp(server));
    tcp.retain(|socket| held.contains(&socket.inode));
    let ports =
        |state| tcp.iter().filter(move |socket| socket.state == state).map(|socket| socket.local_address.port());
    Ok(unix.any(|socket| socket.state == UnixState::CONNECTED && socket.path.is_some())
        || ports(TcpState::Established).any(|port| ports(TcpState::Listen).any(|listening| listening == port)))
}

/// The path on which a server listens.
pub fn socket_path(server: &Entry) -> Result<PathBuf> {
    let named = if is_portable() {
        let path = |target: PathBuf| Some(format!("/{}", target.to_str()?.strip_prefix("socket:/")?).into());
        server.descriptors().find_map(|(_, target)| path(target))
    } else {
        sockets::held_unix(server)?.into_iter().find_map(|socket| socket.path)
    };
    Ok(server.directory().unwrap_or_default().join::<PathBuf>(named.context("the server has no socket")?))
}

pub fn tmux_panes(server: &Entry) -> Result<Vec<Pane>> {
    // The server's own binary is sure to speak its protocol.
    let program = server.detail("exe").or_else(|| server.executable());
    let mut tmux = Command::new(program.context("cannot find the tmux server's program")?);
    tmux.arg("-S").arg(socket_path(server)?);
    tmux.args(["list-panes", "-a", "-F", "#{pane_pid} #{session_id} #{?session_last_attached,attached,never}"]);
    let listing = command::output(&mut tmux, b"", Instant::now() + TMUX_TIMEOUT)?;
    let pane = |line: &str| {
        let (pid, session) = line.split_once(' ')?;
        Some(Pane { pid: pid.parse().ok()?, is_in_first_session: session == "$0 never" })
    };
    let panes: Option<_> = String::from_utf8_lossy(&listing).lines().map(pane).collect();
    panes.context("cannot parse tmux's list of panes")
}
