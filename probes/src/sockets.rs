//! Reads Linux's socket tables for a process's network namespace.

use crate::processes::Entry;
use anyhow::{Context, Result};
use procfs_core::net::{TcpNetEntries, TcpNetEntry, UdpNetEntries, UdpNetEntry, UnixNetEntries, UnixNetEntry};
use procfs_core::{ExplicitSystemInfo, FromRead, FromReadSI};
use std::path::Path;

/// Only the byte order matters to these tables.
const SYSTEM: ExplicitSystemInfo = ExplicitSystemInfo {
    boot_time_secs: 0,
    ticks_per_second: 0,
    page_size: 0,
    is_little_endian: cfg!(target_endian = "little"),
};

/// The inodes of the sockets that the process holds.
pub fn inodes(process: &Entry) -> Vec<u64> {
    let descriptors = process.detail("fd").into_iter().flat_map(|_| process.descriptors());
    descriptors.filter_map(|(_, target)| inode(&target)).collect()
}

/// The inode of the socket that a descriptor points to.
pub fn inode(target: &Path) -> Option<u64> {
    target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn both_families<T: FromReadSI>(process: &Entry, protocol: &str) -> impl Iterator<Item = T> {
    let read = move |family| T::from_file(process.detail(&format!("net/{protocol}{family}"))?, &SYSTEM).ok();
    ["", "6"].into_iter().filter_map(read)
}

pub fn tcp(process: &Entry) -> Vec<TcpNetEntry> {
    both_families(process, "tcp").flat_map(|TcpNetEntries(sockets)| sockets).collect()
}

pub fn udp(process: &Entry) -> Vec<UdpNetEntry> {
    both_families(process, "udp").flat_map(|UdpNetEntries(sockets)| sockets).collect()
}

/// The Unix sockets that the process holds. Fails if they cannot be read.
pub fn held_unix(process: &Entry) -> Result<Vec<UnixNetEntry>> {
    let (table, descriptors) =
        process.detail("net/unix").zip(process.detail("fd")).context("cannot list sockets without /proc")?;
    descriptors.read_dir()?;
    let held = inodes(process);
    Ok(UnixNetEntries::from_file(table)?.0.into_iter().filter(|socket| held.contains(&socket.inode)).collect())
}
