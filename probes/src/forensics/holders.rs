//! Finds who holds a port or a git lock.

use super::facts::quoted;
use crate::evidence::network::socket_inodes;
use crate::processes::{self, Entry};
use loopwarden_model::text::rounded;
use loopwarden_model::{Basis, Finding, FindingKind, RunId};
use procfs::net::{TcpState, tcp, tcp6, udp, udp6};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

/// The ages of a file and of a process are both this coarse.
const TICK: Duration = Duration::from_millis(20);

pub fn port(port: u16, basis: Basis) -> Finding {
    let listeners = [tcp(), tcp6()].into_iter().flatten().flatten().filter(|socket| socket.state == TcpState::Listen);
    let bound = [udp(), udp6()].into_iter().flatten().flatten().map(|socket| (socket.local_address, socket.inode));
    let sockets = listeners.map(|socket| (socket.local_address, socket.inode)).chain(bound);
    let inodes: Vec<u64> = sockets.filter(|(address, _)| address.port() == port).map(|(_, inode)| inode).collect();
    let holds = |process: &Entry| socket_inodes(process).iter().any(|inode| inodes.contains(inode));
    let finding = |by: &str| Finding::new(FindingKind::PortHeld, basis, format!("port {port} is held by {by}"));
    let Some(holder) = (!inodes.is_empty()).then(|| processes::all().find(holds)).flatten() else {
        let by = if inodes.is_empty() { "something that has let go of it since" } else { "another user's process" };
        return finding(by).fixed_by("use another port");
    };
    let (pid, by) = (holder.id.pid, format!("pid {} ({})", holder.id.pid, holder.command()));
    match holder.variable("LOOPWARDEN_RUN").and_then(|id| RunId::parse(id.to_str()?)) {
        Some(run) => finding(&format!("{by} of run {run}"))
            .fixed_by(format!("use another port, or end it with `loopwarden stop {run}` or `kill {pid}`")),
        None => finding(&by).fixed_by(format!("use another port, or `kill {pid}`")),
    }
}

/// A live git may hold its lock with no file open, so any git at work in the repository gets the benefit of the doubt.
pub fn stale_lock(lock: &Path, basis: Basis) -> Option<Finding> {
    let age = lock.metadata().ok()?.modified().ok()?.elapsed().unwrap_or_default();
    let git_dir = lock.parent()?.canonicalize().ok()?;
    let owner = |path: &Path| path.metadata().ok().map(|found| found.uid());
    let works_here = |process: &Entry| match std::fs::read_link(process.link("cwd")) {
        Ok(directory) => {
            crate::worktree::discover(&directory).and_then(|found| found.git_dir.canonicalize().ok()).as_ref()
                == Some(&git_dir)
        }
        Err(_) => owner(&process.link("stat")) == owner(lock) && owner(lock) != Some(super::facts::our_uid()),
    };
    let may_hold = |process: &Entry| {
        process.name == "git" && !process.is_zombie && process.age() + TICK >= age && works_here(process)
    };
    let summary = format!("{} is {} old, and no git that could have made it is running", lock.display(), rounded(age));
    let finding =
        Finding::new(FindingKind::StaleLock, basis, summary).at(lock).fixed_by(format!("`rm {}`", quoted(lock)));
    (!processes::all().any(|process| may_hold(&process))).then_some(finding)
}
