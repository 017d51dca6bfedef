//! Finds the process that holds a port or a git lock.

use super::file_info::quoted;
use crate::processes::{self, Entry, lsof};
use crate::sockets;
use loopwarden_model::text::rounded;
use loopwarden_model::{Basis, Finding, FindingKind, RunId};
use procfs_core::net::TcpState;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

/// File and process ages are only this precise.
const AGE_PRECISION: Duration = Duration::from_millis(20);

pub fn port(port: u16, basis: Basis) -> Finding {
    let this_process = Entry::read(processes::own_pid());
    let listeners = this_process.iter().flat_map(sockets::tcp).filter(|socket| socket.state == TcpState::Listen);
    let bound = this_process.iter().flat_map(sockets::udp).map(|socket| (socket.local_address, socket.inode));
    let sockets = listeners.map(|socket| (socket.local_address, socket.inode)).chain(bound);
    let inodes: Vec<u64> = sockets.filter(|(address, _)| address.port() == port).map(|(_, inode)| inode).collect();
    let holds = |process: &Entry| sockets::inodes(process).iter().any(|inode| inodes.contains(inode));
    let finding = |by: &str| Finding::new(FindingKind::PortHeld, basis, format!("port {port} is held by {by}"));
    let holder = if processes::is_portable() {
        lsof::listener(port)
    } else {
        inodes.first().and_then(|_| processes::all().find(holds))
    };
    let Some(holder) = holder else {
        let by = match inodes.is_empty() {
            _ if processes::is_portable() => "a process that cannot be seen",
            true => "a process that has since released it",
            false => "another user's process",
        };
        return finding(by).fixed_by("use another port");
    };
    let (pid, by) = (holder.id.pid, format!("pid {} ({})", holder.id.pid, holder.command()));
    match holder.variable("LOOPWARDEN_RUN").and_then(|id| RunId::parse(id.to_str()?)) {
        Some(run) => finding(&format!("{by} of run {run}"))
            .fixed_by(format!("use another port, or end it with `loopwarden stop {run}` or `kill {pid}`")),
        None => finding(&by).fixed_by(format!("use another port, or `kill {pid}`")),
    }
}

/// Git may hold its lock with no file open, so the lock is stale only if no older git process works in the repository.
pub fn stale_lock(lock: &Path, basis: Basis) -> Option<Finding> {
    let age = lock.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
    let git_dir = lock.parent()?.canonicalize().ok()?;
    let owner = |path: &Path| path.metadata().ok().map(|found| found.uid());
    let git_dir_of = |directory: &Path| crate::worktree::discover(directory)?.git_dir.canonicalize().ok();
    let works_here = |process: &Entry| match process.directory() {
        Some(directory) => git_dir_of(&directory).as_ref() == Some(&git_dir),
        None => {
            process.detail("stat").is_none_or(|its| owner(&its) == owner(lock))
                && owner(lock) != Some(super::file_info::our_uid())
        }
    };
    let may_hold = |process: &Entry| {
        process.name == "git" && !process.is_zombie && process.age() + AGE_PRECISION >= age && works_here(process)
    };
    let summary = format!("{} is {} old, and no git that could have made it is running", lock.display(), rounded(age));
    let finding =
        Finding::new(FindingKind::StaleLock, basis, summary).at(lock).fixed_by(format!("`rm {}`", quoted(lock)));
    (!processes::all().any(|process| may_hold(&process))).then_some(finding)
}
