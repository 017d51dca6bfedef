//! Whether the state folder's disk can take another run's record.

use super::home::Home;
use std::io::{ErrorKind, Write};

/// Enough to record a run and to queue its messages.
const LEAST_BYTES: u64 = 128 << 10;
const LEAST_INODES: u64 = 8;

/// Why nothing more can be recorded. A disk that `was_full` needs twice the room, so that it does not flap.
pub fn problem(home: &Home, was_full: bool) -> Option<String> {
    let reason = shortage(home, if was_full { 2 } else { 1 }).or_else(|| refusal(home))?;
    Some(format!("runs cannot be recorded in {}: {reason}", home.state.display()))
}

fn shortage(home: &Home, factor: u64) -> Option<String> {
    let disk = home.state.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    let blocks = if nix::unistd::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    // A filesystem with no fixed number of blocks or inodes reports a total of zero.
    if disk.f_blocks > 0 && blocks.saturating_mul(disk.f_frsize) < LEAST_BYTES * factor {
        Some("the disk is full".to_owned())
    } else if disk.f_files > 0 && disk.f_ffree < LEAST_INODES * factor {
        Some("the disk is full, since it has no inodes left".to_owned())
    } else {
        None
    }
}

/// Of the space or of the inodes, whichever is fuller.
#[expect(clippy::cast_precision_loss, reason = "a share")]
pub fn used_share(home: &Home) -> Option<f64> {
    let disk = rustix::fs::statvfs(&home.state).ok()?;
    let counted =
        [(disk.f_bavail, disk.f_blocks - disk.f_bfree), (disk.f_ffree, disk.f_files.saturating_sub(disk.f_ffree))];
    counted
        .into_iter()
        .filter(|(_, used)| *used > 0)
        .map(|(free, used)| used as f64 / (free + used) as f64)
        .reduce(f64::max)
}

/// Only a write shows a quota, or a disk that has turned read-only.
fn refusal(home: &Home) -> Option<String> {
    let error = tempfile::tempfile_in(&home.state).and_then(|mut file| file.write_all(b"\n")).err()?;
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::ReadOnlyFilesystem)
        .then(|| error.kind().to_string())
}
