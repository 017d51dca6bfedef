//! How loaded the host is. In a container, the cgroup's limits are the host.

use std::fs;
use sysinfo::System;

#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub total: u64,
    pub used: u64,
}

fn cgroup_file(name: &str) -> Option<String> {
    fs::read_to_string(format!("/sys/fs/cgroup/{name}")).ok()
}

/// `used` leaves out the page cache, which the kernel would give back.
pub fn memory() -> Option<Memory> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let host =
        Memory { total: system.total_memory(), used: system.total_memory().saturating_sub(system.available_memory()) };
    let container = system.cgroup_limits().filter(|limits| limits.total_memory < host.total);
    Some(container.map_or(host, |limits| Memory { total: limits.total_memory, used: limits.rss }))
        .filter(|memory| memory.total > 0)
}

/// Runnable threads per processor core.
pub fn load_per_core() -> Option<f64> {
    let cores = f64::from(u32::try_from(std::thread::available_parallelism().ok()?.get()).ok()?);
    if cgroup_file("cpu.max").is_none_or(|quota| quota.starts_with("max")) {
        return Some(System::load_average().ok()?.one / cores);
    }
    // The load average is the whole machine's, so count the container's own threads that are ready to run.
    let is_ready = |thread: &&str| {
        fs::read_to_string(format!("/proc/{thread}/stat"))
            .is_ok_and(|stat| stat.rsplit(") ").next().is_some_and(|rest| rest.starts_with('R')))
    };
    Some(f64::from(u32::try_from(cgroup_file("cgroup.threads")?.lines().filter(is_ready).count()).ok()?) / cores)
}

pub fn booted_at() -> Option<jiff::Timestamp> {
    jiff::Timestamp::from_second(System::boot_time().ok()?.try_into().ok()?).ok()
}

pub fn name() -> String {
    nix::sys::utsname::uname().map(|name| name.nodename().display().to_string()).unwrap_or_default()
}
