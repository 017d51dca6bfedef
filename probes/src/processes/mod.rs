//! Reads processes, through Linux's `/proc` or through the portable back end.

mod descendants;
#[cfg(target_os = "linux")]
mod linux;
pub mod lsof;
mod portable;
mod system_call;

pub use descendants::{MARK, claim};
pub use system_call::SystemCall;

use loopwarden_model::text::excerpt;
use loopwarden_model::{Process, ProcessId, TreeLine};
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

/// Set to `portable`, it makes Linux work as macOS does.
pub const BACKEND: &str = "LOOPWARDEN_BACKEND";
/// The name of a loopwarden process that is meant to outlive the run that started it.
pub const BACKGROUND_NAME: &str = "loopwarden-bg";

const MAX_TREE_LINES: usize = 500;
const COMMAND_WIDTH: usize = 200;
const INTERPRETERS: [&str; 7] = ["node", "nodejs", "bun", "sh", "bash", "dash", "python3"];

/// One process at one moment.
#[derive(Clone, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts from the kernel")]
pub struct Entry {
    pub id: ProcessId,
    pub parent: i32,
    pub session: i32,
    /// The kernel's name for the process, at most 15 bytes.
    pub name: String,
    pub is_stopped: bool,
    pub has_terminal: bool,
    /// Known to have no thread but its first, so that its threads need not be listed.
    has_one_thread: bool,
    /// A copy of its parent that has not started a program of its own.
    pub is_fork: bool,
    /// Processor time of the process itself, and then of the children that it has reaped.
    pub cpu: Duration,
    pub children_cpu: Duration,
    /// Dead, and not yet reaped by its parent.
    pub is_zombie: bool,
}

/// The descendants of one process, parents before children.
#[derive(Default)]
pub struct Tree {
    pub entries: Vec<Entry>,
    /// A process ended while the tree was read, so its children may have been missed.
    pub in_flux: bool,
}

/// The bytes that a process has moved.
pub struct Io {
    /// Bytes written to anything, terminals included.
    pub written: Option<u64>,
    /// Bytes written to disks, and then bytes read from them.
    pub stored: u64,
    pub loaded: u64,
}

/// Each method is documented at the public function of the same name below.
trait Backend {
    fn read(&self, pid: i32) -> Option<Entry>;
    fn all(&self) -> Vec<Entry>;
    fn supervised(&self) -> Tree;
    fn below(&self, pid: i32) -> Tree;
    fn adopt(&self, pid: i32) -> Option<ProcessId>;
    fn pid_space(&self) -> String;
    fn arguments(&self, pid: i32) -> Vec<OsString>;
    fn environment(&self, pid: i32) -> Vec<OsString>;
    fn directory(&self, pid: i32) -> Option<PathBuf>;
    fn executable(&self, pid: i32) -> Option<PathBuf>;
    fn age(&self, id: ProcessId) -> Duration;
    fn memory(&self, pid: i32, is_exact: bool) -> Option<u64>;
    fn io(&self, pid: i32) -> Option<Io>;
    fn descriptor(&self, process: &Entry, number: i32) -> Option<PathBuf>;
    fn descriptors(&self, process: &Entry) -> Vec<(i32, PathBuf)>;
    fn position(&self, process: &Entry, number: i32) -> Option<u64>;
    fn writes_to(&self, process: &Entry, number: i32) -> bool;
}

/// Whether we do without subreapers, ptrace and the details in `/proc`.
pub fn is_portable() -> bool {
    static IS_CHOSEN: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os(BACKEND).is_some_and(|name| name == "portable"));
    !cfg!(target_os = "linux") || *IS_CHOSEN
}

fn backend() -> &'static dyn Backend {
    #[cfg(target_os = "linux")]
    if !is_portable() {
        return &linux::Linux;
    }
    &portable::Portable
}

pub fn own_pid() -> i32 {
    nix::unistd::getpid().as_raw()
}

pub fn is_terminal(device: &Path) -> bool {
    device.starts_with("/dev/pts") || device.as_os_str().as_bytes().starts_with(b"/dev/tty")
}

/// False when `/proc` is missing or shows another pid namespace, where the same numbers are other processes.
pub fn proc_is_ours() -> bool {
    !cfg!(target_os = "linux")
        || std::fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*own_pid().to_string())
}

/// Names this boot and pid namespace.
pub fn pid_space() -> String {
    backend().pid_space()
}

/// Every process that this user can see.
pub fn all() -> impl Iterator<Item = Entry> {
    backend().all().into_iter()
}

/// Makes the agent a part of [`Tree::supervised`]. `None` if it is hidden from us.
pub fn adopt(pid: i32) -> Option<ProcessId> {
    backend().adopt(pid)
}

/// A pidfd. Kernels before 5.3 and some sandboxes have none.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables, reason = "nor have other systems"))]
pub fn handle(pid: i32) -> Option<std::os::fd::OwnedFd> {
    #[cfg(target_os = "linux")]
    if !is_portable() {
        use rustix::process::{Pid, PidfdFlags, pidfd_open};
        return pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok();
    }
    None
}

/// The path of a file in `/proc/<pid>`. `None` on the portable back end.
pub fn detail(pid: i32, name: &str) -> Option<PathBuf> {
    (!is_portable()).then(|| format!("/proc/{pid}/{name}").into())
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
        backend().read(pid)
    }

    /// The process with this pid and start time, if it still exists.
    pub fn find(id: ProcessId) -> Option<Self> {
        Self::read(id.pid).filter(|entry| entry.id == id)
    }

    pub fn arguments(&self) -> Vec<OsString> {
        backend().arguments(self.id.pid)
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

    /// An environment variable as it was when the process started. An empty value counts as unset.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        let value = |pair: &OsString| {
            Some(OsStr::from_bytes(pair.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")?).to_owned())
        };
        backend().environment(self.id.pid).iter().find_map(value).filter(|value| !value.is_empty())
    }

    /// From now on this process redacts the secrets in that process's variables.
    pub fn learn_secrets(&self) {
        for pair in backend().environment(self.id.pid) {
            if let Some((name, value)) = pair.to_string_lossy().split_once('=') {
                crate::redact::add_variable(name, value);
            }
        }
    }

    pub fn detail(&self, name: &str) -> Option<PathBuf> {
        detail(self.id.pid, name)
    }

    pub fn directory(&self) -> Option<PathBuf> {
        backend().directory(self.id.pid)
    }

    pub fn executable(&self) -> Option<PathBuf> {
        backend().executable(self.id.pid)
    }

    pub fn age(&self) -> Duration {
        backend().age(self.id)
    }

    /// In bytes, swap included. `is_exact` counts shared pages once, where that can be done, and is slower.
    pub fn memory(&self, is_exact: bool) -> Option<u64> {
        backend().memory(self.id.pid, is_exact)
    }

    /// The file that a descriptor is open on.
    pub fn descriptor(&self, number: i32) -> Option<PathBuf> {
        backend().descriptor(self, number)
    }

    /// How far into its file a descriptor is.
    pub fn position(&self, number: i32) -> Option<u64> {
        backend().position(self, number)
    }

    /// Whether a descriptor is open for writing.
    pub fn writes_to(&self, number: i32) -> bool {
        backend().writes_to(self, number)
    }

    /// The terminal that its output goes to.
    pub fn screen_device(&self) -> Option<PathBuf> {
        self.descriptor(1).filter(|device| is_terminal(device))
    }

    /// Whether the descriptor is known to be something other than a terminal.
    pub fn is_redirected(&self, number: i32) -> bool {
        self.descriptor(number).is_some_and(|target| !is_terminal(&target))
    }

    /// Each thread's folder in `/proc`.
    pub fn threads(&self) -> impl Iterator<Item = PathBuf> {
        let (only, folder) = if self.has_one_thread { (self.detail(""), None) } else { (None, self.detail("task")) };
        let listed = folder.and_then(|folder| folder.read_dir().ok());
        only.into_iter().chain(listed.into_iter().flatten().flatten().map(|thread| thread.path()))
    }

    pub fn io(&self) -> Option<Io> {
        backend().io(self.id.pid)
    }

    /// Each descriptor with its target. A socket's target starts with `socket:`.
    pub fn descriptors(&self) -> impl Iterator<Item = (i32, PathBuf)> {
        backend().descriptors(self).into_iter()
    }
}

impl Tree {
    /// The process itself, then its parent, and so on while they are in the tree.
    pub fn ancestry<'a>(&'a self, process: &'a Entry) -> impl Iterator<Item = &'a Entry> {
        std::iter::successors(Some(process), |entry| self.get(entry.parent))
    }

    /// What this process supervises, without its helpers.
    pub fn supervised() -> Self {
        backend().supervised()
    }

    pub fn below(pid: i32) -> Self {
        backend().below(pid)
    }

    /// The descendants of `root` in a listing of all processes.
    fn among(everyone: &[Entry], root: i32) -> Self {
        let (mut tree, mut parents) = (Self::default(), vec![root]);
        while let Some(parent) = parents.pop() {
            for child in everyone.iter().filter(|entry| entry.parent == parent && entry.id.pid != parent) {
                tree.in_flux |= child.is_zombie && parent == root;
                if !child.is_zombie {
                    parents.push(child.id.pid);
                    tree.entries.push(child.clone());
                }
            }
        }
        tree
    }

    pub fn lines(&self) -> Vec<TreeLine> {
        let line = |entry: &Entry| TreeLine { pid: entry.id.pid, parent: entry.parent, command: entry.command() };
        self.entries.iter().take(MAX_TREE_LINES).map(line).collect()
    }

    pub fn only(&self, ids: &[ProcessId]) -> Vec<&Entry> {
        self.entries.iter().filter(|entry| ids.contains(&entry.id)).collect()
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
