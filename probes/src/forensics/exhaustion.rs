//! Works out which resource ran out, since several share one error message.

use super::file_info::{mount_point, quoted};
use loopwarden_model::text::{bytes, counted};
use loopwarden_model::{Basis, Confidence, Finding, FindingKind};
use nix::errno::Errno;
use rustix::process::{Resource, getrlimit};
use std::fs;
use std::path::Path;

/// A filesystem with less free space counts as full.
const MIN_FREE_BYTES: u64 = 64 << 10;

fn setting(path: &str) -> String {
    fs::read_to_string(path).map_or_else(|_| "unknown".to_owned(), |value| value.trim().to_owned())
}

/// With no `errno`, there is a finding only if the filesystem is full now.
pub fn disk(path: &Path, what: &str, errno: Option<Errno>) -> Option<Finding> {
    let place = path.ancestors().find_map(|place| place.canonicalize().ok())?;
    let (filesystem, mount) = (rustix::fs::statvfs(&place).ok()?, mount_point(&place));
    let basis = if errno.is_some() { Basis::Observed } else { Basis::Inferred };
    let name = quoted(mount);
    let free = filesystem.f_bavail * filesystem.f_frsize;
    let size = filesystem.f_blocks * filesystem.f_frsize;
    let is_writable = !filesystem.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
    let (kind, state, fix) = match errno {
        _ if !is_writable || size == 0 => return None,
        Some(Errno::EDQUOT) => (
            FindingKind::NoBlocks,
            "has no room left in your quota".to_owned(),
            "delete files of yours there; `quota -s` shows the limit".to_owned(),
        ),
        _ if filesystem.f_files > 0 && filesystem.f_favail == 0 => {
            let state = format!("has no inodes left of {}, though {} is free", filesystem.f_files, bytes(free));
            let fix = format!("delete many small files; `du --inodes -x {name} | sort -n | tail` finds them");
            (FindingKind::NoInodes, state, fix)
        }
        None if free >= MIN_FREE_BYTES => return None,
        _ => (
            FindingKind::NoBlocks,
            format!("has {} free of {}", bytes(free), bytes(size)),
            format!("free some space; `du -x {name} | sort -n | tail` finds what takes it"),
        ),
    };
    let summary = format!("{what}: the filesystem at {} {state}", mount.display());
    Some(Finding::new(kind, basis, summary).at(mount).fixed_by(fix))
}

pub fn descriptors(what: &str, basis: Basis) -> Finding {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let summary = format!("{what}: it ran out of file descriptors; the run began with a limit of {limit}");
    Finding::new(FindingKind::NoDescriptors, basis, summary)
        .fixed_by("raise the limit with `ulimit -n` before the run, or find what leaks them")
}

pub fn inotify(what: &str, basis: Basis) -> Finding {
    let [watches, instances] =
        ["watches", "instances"].map(|name| setting(&format!("/proc/sys/user/max_inotify_{name}")));
    let summary = format!(
        "{what}: this user has no inotify watches or instances left, of {watches} and {instances}; the disk is not the cause"
    );
    let fix = "end other file watchers, or `sudo sysctl fs.inotify.max_user_watches=1048576 fs.inotify.max_user_instances=1024`";
    Finding::new(FindingKind::NoInotify, basis, summary).fixed_by(fix)
}

pub fn terminals(what: &str, basis: Basis) -> Finding {
    let (used, most) = (setting("/proc/sys/kernel/pty/nr"), setting("/proc/sys/kernel/pty/max"));
    let summary =
        format!("{what}: no pseudo-terminal is left; the host uses {used} of {most}, and a container may allow fewer");
    let fix = "close idle terminals and tmux panes, or raise kernel.pty.max or the `max` option of /dev/pts";
    Finding::new(FindingKind::NoTerminals, basis, summary).at(Path::new("/dev/ptmx")).fixed_by(fix)
}

pub fn address_space(what: &str, basis: Basis) -> Finding {
    let limit =
        getrlimit(Resource::As).current.map(|limit| format!("; the run began with `ulimit -v` at {}", bytes(limit)));
    let summary = format!("{what}: it was refused more memory{}", limit.unwrap_or_default());
    Finding::new(FindingKind::OutOfMemory, basis, summary)
        .fixed_by("raise its memory limit, or give it less to hold at once")
}

/// Kills for lack of memory so far: in our cgroup, or else on the host.
pub fn oom_kills() -> Option<u64> {
    let count = |file: String| {
        fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    let cgroup = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let in_cgroup =
        cgroup.lines().find_map(|line| count(format!("/sys/fs/cgroup{}/memory.events", line.strip_prefix("0::")?)));
    in_cgroup.or_else(|| count("/proc/vmstat".to_owned()))
}

pub fn oom_since(before: Option<u64>) -> Option<Finding> {
    let kills = oom_kills()?.checked_sub(before?).filter(|kills| *kills > 0)?;
    let killed = counted(kills, "process");
    let summary =
        format!("the agent died by SIGKILL, and the kernel killed {killed} for lack of memory during the run");
    let fix =
        "run fewer agents at once, raise the container's memory, or set limits.memory so that a tool is ended first";
    Some(Finding::new(FindingKind::OutOfMemory, Basis::Inferred, summary).fixed_by(fix).with(Confidence::High))
}
