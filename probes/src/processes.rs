//! Reads processes from `/proc`. A subtree costs its own size, however many processes the host has.

use loopwarden_model::text::excerpt;
use loopwarden_model::{Process, ProcessId, TreeLine};
use procfs::FromRead;
use procfs::process::{Io, Stat, StatFlags};
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// What our processes are called when they are meant to outlive any run around them.
pub const BACKGROUND_NAME: &str = "loopwarden-bg";

const MOST_LINES: usize = 500;
const COMMAND_WIDTH: usize = 200;
const INTERPRETERS: [&str; 7] = ["node", "nodejs", "bun", "sh", "bash", "dash", "python3"];

/// One process at one moment.
#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts from the kernel")]
pub struct Entry {
    pub id: ProcessId,
    pub parent: i32,
    pub session: i32,
    /// The kernel's name for it, at most 15 bytes.
    pub name: String,
    pub is_stopped: bool,
    pub has_terminal: bool,
    /// A copy of its parent that has not started a program of its own.
    pub is_fork: bool,
    /// Processor time of its own, and of the children that it has collected.
    pub cpu: Duration,
    pub children_cpu: Duration,
    /// Dead, and waiting for its parent to collect it.
    pub is_zombie: bool,
}

/// The descendants of one process, parents before children.
#[derive(Default)]
pub struct Tree {
    pub entries: Vec<Entry>,
    /// Something ended while the tree was read, so its children may have been missed.
    pub in_flux: bool,
}

fn file(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

fn words(pid: i32, name: &str) -> Vec<OsString> {
    let bytes = fs::read(file(pid, name)).unwrap_or_default();
    let mut words: Vec<_> = bytes.split(|byte| *byte == 0).map(|word| OsStr::from_bytes(word).to_owned()).collect();
    while words.pop_if(|word| word.is_empty()).is_some() {}
    words
}

fn numbered(folder: impl AsRef<Path>) -> impl Iterator<Item = i32> {
    fs::read_dir(folder).into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn ticks(count: u64) -> Duration {
    Duration::from_millis(count * 1000 / procfs::ticks_per_second())
}

pub fn own_pid() -> i32 {
    nix::unistd::getpid().as_raw()
}

pub fn is_terminal(device: &Path) -> bool {
    device.starts_with("/dev/pts") || device.as_os_str().as_bytes().starts_with(b"/dev/tty")
}

/// False when `/proc` is missing or shows another pid namespace, where the same numbers are other processes.
pub fn proc_is_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*own_pid().to_string())
}

/// Names this boot and pid namespace.
pub fn pid_space() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{} {}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}

/// Every process that this user can see.
pub fn all() -> impl Iterator<Item = Entry> {
    numbered("/proc").filter_map(Entry::read)
}

/// For a process that may be gone already.
pub fn describe(pid: i32) -> Process {
    Process { pid, command: Entry::read(pid).map(|entry| entry.command()) }
}

pub fn is_running(id: ProcessId) -> bool {
    Entry::find(id).is_some_and(|entry| !entry.is_zombie)
}

impl Entry {
    pub fn read(pid: i32) -> Option<Self> {
        let stat = Stat::from_file(file(pid, "stat")).ok()?;
        Some(Self {
            id: ProcessId { pid, start: stat.starttime },
            parent: stat.ppid,
            session: stat.session,
            name: stat.comm,
            is_fork: stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
            has_terminal: stat.tty_nr != 0,
            cpu: ticks(stat.utime + stat.stime),
            children_cpu: ticks((stat.cutime + stat.cstime).cast_unsigned()),
            is_stopped: stat.state == 'T',
            // A process whose first thread has left shows as a zombie while its other threads run.
            is_zombie: matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1,
        })
    }

    /// The very same process, if it is still there.
    pub fn find(id: ProcessId) -> Option<Self> {
        Self::read(id.pid).filter(|entry| entry.id == id)
    }

    pub fn arguments(&self) -> Vec<OsString> {
        words(self.id.pid, "cmdline")
    }

    /// Redacted and short, for receipts and messages.
    pub fn command(&self) -> String {
        let command = excerpt(&crate::redact::arguments(&self.arguments()).join(" "), COMMAND_WIDTH);
        if command.is_empty() { self.name.clone() } else { command }
    }

    /// The program as a person would name it: for an interpreter, the script that it runs.
    pub fn program(&self) -> PathBuf {
        let mut arguments = self.arguments().into_iter().map(PathBuf::from);
        let first = arguments.next().unwrap_or_else(|| self.name.clone().into());
        let is_interpreter = INTERPRETERS.iter().any(|interpreter| first.ends_with(interpreter));
        let is_option = |word: &PathBuf| word.as_os_str().as_bytes().starts_with(b"-");
        let script = arguments.take_while(|word| word != Path::new("-c")).find(|word| !is_option(word));
        script.filter(|_| is_interpreter).unwrap_or(first)
    }

    /// As it was when the process started.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        let value = |pair: &OsString| {
            Some(OsStr::from_bytes(pair.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")?).to_owned())
        };
        words(self.id.pid, "environ").iter().find_map(value).filter(|value| !value.is_empty())
    }

    pub fn link(&self, name: &str) -> PathBuf {
        file(self.id.pid, name)
    }

    pub fn age(&self) -> Duration {
        let uptime = nix::time::ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
        uptime.saturating_sub(ticks(self.id.start))
    }

    /// What one of its descriptors is open on.
    pub fn descriptor(&self, number: i32) -> Option<PathBuf> {
        fs::read_link(self.link(&format!("fd/{number}"))).ok()
    }

    /// The terminal that its output goes to.
    pub fn screen_device(&self) -> Option<PathBuf> {
        self.descriptor(1).filter(|device| is_terminal(device))
    }

    pub fn threads(&self) -> impl Iterator<Item = PathBuf> {
        numbered(self.link("task")).map(|thread| self.link(&format!("task/{thread}")))
    }

    pub fn io(&self) -> Option<Io> {
        Io::from_file(self.link("io")).ok()
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (i32, PathBuf)> {
        numbered(self.link("fd")).filter_map(|number| Some((number, self.descriptor(number)?)))
    }
}

impl Tree {
    /// The process itself, then its parent, and so on while they are in the tree.
    pub fn ancestry<'a>(&'a self, process: &'a Entry) -> impl Iterator<Item = &'a Entry> {
        std::iter::successors(Some(process), |entry| self.get(entry.parent))
    }

    /// What this process supervises. Orphans are handed to its first thread, which also starts the agent,
    /// while helpers belong to the threads that started them and so stay out.
    pub fn supervised() -> Self {
        Self::grow(own_pid(), false)
    }

    pub fn below(pid: i32) -> Self {
        Self::grow(pid, true)
    }

    fn grow(root: i32, all_threads_of_root: bool) -> Self {
        let lists_children = Path::new("/proc/thread-self/children").exists();
        let everyone: Vec<Entry> = if lists_children { Vec::new() } else { all().collect() };
        let children = |parent: i32| -> Vec<i32> {
            if !lists_children {
                return everyone.iter().filter(|entry| entry.parent == parent).map(|entry| entry.id.pid).collect();
            }
            let threads = if parent != root || all_threads_of_root {
                numbered(file(parent, "task")).collect()
            } else {
                vec![root]
            };
            let lists = threads
                .iter()
                .filter_map(|thread| fs::read_to_string(file(parent, &format!("task/{thread}/children"))).ok());
            lists.collect::<String>().split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
        };
        let mut tree = Self::default();
        let mut parents = vec![root];
        while let Some(parent) = parents.pop() {
            for pid in children(parent) {
                // Had the pid been reused since it was listed, it would name another parent.
                match Entry::read(pid).filter(|entry| entry.parent == parent) {
                    Some(entry) if entry.is_zombie => tree.in_flux |= parent == root,
                    Some(entry) => {
                        parents.push(pid);
                        tree.entries.push(entry);
                    }
                    None => tree.in_flux = true,
                }
            }
        }
        tree
    }

    pub fn lines(&self) -> Vec<TreeLine> {
        self.entries
            .iter()
            .take(MOST_LINES)
            .map(|entry| TreeLine { pid: entry.id.pid, parent: entry.parent, command: entry.command() })
            .collect()
    }

    /// The processes that `is_root` picks, with their descendants.
    pub fn family(&self, is_root: impl Fn(&Entry) -> bool) -> Vec<&Entry> {
        let mut pids = HashSet::new();
        let belongs = |entry: &&Entry| (is_root(entry) || pids.contains(&entry.parent)) && pids.insert(entry.id.pid);
        self.entries.iter().filter(belongs).collect()
    }

    pub fn get(&self, pid: i32) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.id.pid == pid)
    }
}
