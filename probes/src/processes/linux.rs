//! Reads processes from `/proc`. A subtree costs its own size, however many processes the host has.

use super::{Backend, Entry, Io, Tree, own_pid};
use loopwarden_model::ProcessId;
use procfs_core::FromRead;
use procfs_core::process::{self, SmapsRollup, Stat, StatFlags};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

pub struct Linux;

fn file(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

/// These files claim to be empty, so `fs::read` would ask for the size and then read in small, growing pieces.
/// A file's own `read_to_end` asks for the size too, which `take` hides from it.
fn content(pid: i32, name: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    fs::File::open(file(pid, name)).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

fn words(pid: i32, name: &str) -> Vec<OsString> {
    let bytes = content(pid, name).unwrap_or_default();
    let mut words: Vec<_> = bytes.split(|byte| *byte == 0).map(|word| OsStr::from_bytes(word).to_owned()).collect();
    while words.pop_if(|word| word.is_empty()).is_some() {}
    words
}

fn numbered(folder: impl AsRef<Path>) -> impl Iterator<Item = i32> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn ticks(count: u64) -> Duration {
    Duration::from_millis(count * 1000 / rustix::param::clock_ticks_per_second())
}

fn read_subtree(root: i32, all_threads_of_root: bool) -> Tree {
    static LISTS_CHILDREN: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/thread-self/children").exists());
    if !*LISTS_CHILDREN {
        return Tree::among(&Linux.all(), root);
    }
    let (mut tree, mut parents) = (Tree::default(), vec![(root, all_threads_of_root)]);
    while let Some((parent, all_threads)) = parents.pop() {
        let threads = if all_threads { numbered(file(parent, "task")).collect() } else { vec![parent] };
        let list = |thread: &i32| String::from_utf8(content(parent, &format!("task/{thread}/children"))?).ok();
        for pid in threads.iter().filter_map(list).collect::<String>().split_whitespace().flat_map(str::parse) {
            // A pid that was reused since the listing would have another parent.
            match Linux.read(pid).filter(|entry| entry.parent == parent) {
                Some(entry) if entry.is_zombie => tree.in_flux |= parent == root,
                Some(entry) => {
                    parents.push((pid, !entry.has_one_thread));
                    tree.entries.push(entry);
                }
                None => tree.in_flux = true,
            }
        }
    }
    tree
}

impl Backend for Linux {
    fn read(&self, pid: i32) -> Option<Entry> {
        let stat = Stat::from_read(&*content(pid, "stat")?).ok()?;
        Some(Entry {
            id: ProcessId { pid, start: stat.starttime },
            parent: stat.ppid,
            session: stat.session,
            name: stat.comm,
            is_fork: stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
            has_one_thread: stat.num_threads == 1,
            has_terminal: stat.tty_nr != 0,
            cpu: ticks(stat.utime + stat.stime),
            children_cpu: ticks((stat.cutime + stat.cstime).cast_unsigned()),
            is_stopped: stat.state == 'T',
            // A process whose first thread has exited shows as a zombie while its other threads run.
            is_zombie: matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1,
        })
    }

    fn all(&self) -> Vec<Entry> {
        numbered("/proc").filter_map(|pid| self.read(pid)).collect()
    }

    /// Reads only our first thread's children: the agent and adopted orphans. Helpers such as git are children of
    /// other threads, and so stay out.
    fn supervised(&self) -> Tree {
        read_subtree(own_pid(), false)
    }

    fn below(&self, pid: i32) -> Tree {
        read_subtree(pid, true)
    }

    fn adopt(&self, pid: i32) -> Option<ProcessId> {
        Some(self.read(pid)?.id)
    }

    fn pid_space(&self) -> String {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
    }

    fn arguments(&self, pid: i32) -> Vec<OsString> {
        words(pid, "cmdline")
    }

    fn environment(&self, pid: i32) -> Vec<OsString> {
        words(pid, "environ")
    }

    fn directory(&self, pid: i32) -> Option<PathBuf> {
        fs::read_link(file(pid, "cwd")).ok()
    }

    fn executable(&self, pid: i32) -> Option<PathBuf> {
        fs::read_link(file(pid, "exe")).ok()
    }

    fn age(&self, id: ProcessId) -> Duration {
        let uptime = nix::time::ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
        uptime.saturating_sub(ticks(id.start))
    }

    fn memory(&self, pid: i32, is_exact: bool) -> Option<u64> {
        let exact = || {
            let rollup = SmapsRollup::from_file(file(pid, "smaps_rollup")).ok()?;
            let sizes = &rollup.memory_map_rollup.0.first()?.extension.map;
            Some(sizes.get("Pss")? + sizes.get("SwapPss").unwrap_or(&0))
        };
        is_exact.then(exact).flatten().or_else(|| {
            // Parsing every field would cost several times as much as reading the file.
            let status = content(pid, "status")?;
            let kibibytes = |line: &str| {
                let size = line.strip_prefix("VmRSS:").or_else(|| line.strip_prefix("VmSwap:"))?;
                size.split_whitespace().next()?.parse::<u64>().ok()
            };
            Some(1024 * String::from_utf8_lossy(&status).lines().filter_map(kibibytes).sum::<u64>())
        })
    }

    fn io(&self, pid: i32) -> Option<Io> {
        let io = process::Io::from_file(file(pid, "io")).ok()?;
        let stored = io.write_bytes.saturating_sub(io.cancelled_write_bytes);
        Some(Io { written: Some(io.wchar), stored, loaded: io.read_bytes })
    }

    fn descriptor(&self, process: &Entry, number: i32) -> Option<PathBuf> {
        fs::read_link(file(process.id.pid, &format!("fd/{number}"))).ok()
    }

    fn descriptors(&self, process: &Entry) -> Vec<(i32, PathBuf)> {
        let numbers = numbered(file(process.id.pid, "fd"));
        numbers.filter_map(|number| Some((number, self.descriptor(process, number)?))).collect()
    }

    /// The link's own mode is that of the descriptor.
    fn writes_to(&self, process: &Entry, number: i32) -> bool {
        let link = file(process.id.pid, &format!("fd/{number}")).symlink_metadata();
        link.is_ok_and(|link| !link.permissions().readonly())
    }

    fn position(&self, process: &Entry, number: i32) -> Option<u64> {
        let handle = fs::read_to_string(file(process.id.pid, &format!("fdinfo/{number}"))).ok()?;
        handle.strip_prefix("pos:")?.split_whitespace().next()?.parse().ok()
    }
}
