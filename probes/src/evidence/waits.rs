//! Finds processes whose quiet is explained: they wait for another program's lock, or use a socket that has no counters.

use crate::processes::{Entry, SystemCall, Tree};
use crate::sockets;
use std::fs;

/// A line of `/proc/locks` or of a descriptor's `fdinfo`, as the pid and the locked file.
fn parse_lock(line: &str) -> Option<(i32, &str)> {
    let mut fields = line.split_whitespace().skip_while(|field| !matches!(*field, "READ" | "WRITE")).skip(1);
    Some((fields.next()?.parse().ok()?, fields.next()?))
}

fn holds_lock(process: &Entry, file: &str) -> bool {
    let details = process
        .descriptors()
        .filter_map(|(number, _)| fs::read_to_string(process.detail(&format!("fdinfo/{number}"))?).ok());
    details.into_iter().any(|details| details.lines().filter_map(parse_lock).any(|(_, locked)| locked == file))
}

/// Whether a thread is in a system call that takes a lock, or in one that we are not allowed to see.
fn may_wait_for_lock(process: &Entry) -> bool {
    process.system_calls().any(|call| matches!(call, None | Some(SystemCall::Lock)))
}

/// The pids that wait for a file lock which is held outside the run. A holder inside the run must show work itself.
pub fn waiting_for_outside_lock(tree: &Tree) -> Vec<i32> {
    // The list has a line for every lock on the host, and the kernel holds up all locking while it is read.
    let locks = tree.entries.iter().any(may_wait_for_lock).then(|| fs::read_to_string("/proc/locks").ok()).flatten();
    let waiters =
        locks.iter().flat_map(|locks| locks.lines()).filter(|line| line.contains("->")).filter_map(parse_lock);
    let is_held_outside = |file| !tree.entries.iter().any(|process| holds_lock(process, file));
    waiters.filter(|(pid, file)| tree.get(*pid).is_some() && is_held_outside(file)).map(|(pid, _)| pid).collect()
}

/// Whether the process has a UDP socket or a connected Unix socket. Linux counts the bytes of neither.
pub fn has_uncounted_socket(process: &Entry, tree: &Tree) -> bool {
    let held = sockets::inodes(process);
    let standard: Vec<_> = tree
        .entries
        .iter()
        .flat_map(|entry| (0..3).filter_map(|number| sockets::inode(&entry.descriptor(number)?)))
        .collect();
    // The two ends of a socket pair have neighbouring inodes. Event loops use a pair to wake themselves, and Node for a child's stdio.
    let is_plumbing =
        |inode: u64| standard.contains(&inode) || held.iter().chain(&standard).any(|other| other.abs_diff(inode) == 1);
    let unix = sockets::held_unix(process).unwrap_or_default();
    unix.iter().any(|socket| socket.state == procfs_core::net::UnixState::CONNECTED && !is_plumbing(socket.inode))
        || sockets::udp(process).iter().any(|socket| held.contains(&socket.inode))
}
