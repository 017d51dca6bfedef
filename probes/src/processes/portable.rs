//! Reads processes through sysinfo and `lsof`, as macOS allows. A process's start is known to the second.

use super::{BACKGROUND_NAME, Backend, Entry, Io, Tree, descendants, lsof};
use loopwarden_model::ProcessId;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind::Always};

pub struct Portable;

fn bare() -> ProcessRefreshKind {
    ProcessRefreshKind::nothing().without_tasks()
}

/// Uses a new `System` each time, since sysinfo caches a process's first name and parent.
fn refresh(at: ProcessesToUpdate<'_>, wanted: ProcessRefreshKind) -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(at, true, wanted);
    Some(system)
}

fn query<T>(pid: i32, wanted: ProcessRefreshKind, take: impl FnOnce(&Process) -> Option<T>) -> Option<T> {
    let pid = Pid::from_u32(pid.try_into().ok()?);
    take(refresh(ProcessesToUpdate::Some(&[pid]), wanted)?.process(pid)?)
}

fn entry(process: &Process) -> Entry {
    let number = |pid: Option<Pid>| pid.map_or(0, |pid| pid.as_u32().cast_signed());
    let pid = number(Some(process.pid()));
    let parent = number(process.parent());
    let session = number(process.session_id());
    let is_background = || {
        let arguments = Portable.arguments(pid);
        arguments.iter().take_while(|word| *word != "--").any(|word| word == "--detach" || word == "--on-demand")
    };
    // Only on Linux can a process rename itself.
    let name = match &*process.name().to_string_lossy() {
        "loopwarden" if is_background() => BACKGROUND_NAME.to_owned(),
        "tmux" if parent == 1 && session == pid => "tmux: server".to_owned(),
        name => name.to_owned(),
    };
    Entry {
        id: ProcessId { pid, start: process.start_time() },
        parent,
        session,
        name,
        is_stopped: process.status() == ProcessStatus::Stop,
        has_terminal: false,
        has_one_thread: false,
        is_fork: false,
        cpu: Duration::from_millis(process.accumulated_cpu_time()),
        children_cpu: Duration::ZERO,
        is_zombie: matches!(process.status(), ProcessStatus::Zombie | ProcessStatus::Dead),
    }
}

impl Backend for Portable {
    fn read(&self, pid: i32) -> Option<Entry> {
        query(pid, bare().with_cpu(), |process| Some(entry(process)))
    }

    fn all(&self) -> Vec<Entry> {
        let system = refresh(ProcessesToUpdate::All, bare().with_cpu());
        system.iter().flat_map(|system| system.processes().values()).map(entry).collect()
    }

    fn supervised(&self) -> Tree {
        let mut entries = descendants::members(&self.all());
        let command_lines: Vec<_> = entries.iter().map(|entry| (entry.id.pid, entry.arguments())).collect();
        for (entry, (_, arguments)) in entries.iter_mut().zip(&command_lines) {
            entry.is_fork = command_lines.iter().any(|(pid, line)| *pid == entry.parent && line == arguments);
        }
        Tree { entries, in_flux: false }
    }

    fn below(&self, pid: i32) -> Tree {
        Tree::among(&self.all(), pid)
    }

    /// macOS has no record of a process that has already exited.
    fn adopt(&self, pid: i32) -> Option<ProcessId> {
        let id = self.read(pid).map_or(ProcessId { pid, start: 0 }, |entry| entry.id);
        descendants::adopt(id);
        Some(id)
    }

    fn pid_space(&self) -> String {
        let first = self.read(1).map(|first| first.id.start).unwrap_or_default();
        format!("portable {} {first}", System::boot_time().unwrap_or_default())
    }

    fn arguments(&self, pid: i32) -> Vec<OsString> {
        query(pid, bare().with_cmd(Always), |process| Some(process.cmd().to_vec())).unwrap_or_default()
    }

    fn environment(&self, pid: i32) -> Vec<OsString> {
        query(pid, bare().with_environ(Always), |process| Some(process.environ().to_vec())).unwrap_or_default()
    }

    fn directory(&self, pid: i32) -> Option<PathBuf> {
        query(pid, bare().with_cwd(Always), |process| process.cwd().map(Path::to_owned))
    }

    fn executable(&self, pid: i32) -> Option<PathBuf> {
        query(pid, bare().with_exe(Always), |process| process.exe().map(Path::to_owned))
    }

    fn age(&self, id: ProcessId) -> Duration {
        (SystemTime::UNIX_EPOCH + Duration::from_secs(id.start)).elapsed().unwrap_or_default()
    }

    fn memory(&self, pid: i32, _is_exact: bool) -> Option<u64> {
        query(pid, bare().with_memory(), |process| Some(process.memory()))
    }

    fn io(&self, pid: i32) -> Option<Io> {
        let disk = query(pid, bare().with_disk_usage(), |process| Some(process.disk_usage()))?;
        Some(Io { written: None, stored: disk.total_written_bytes, loaded: disk.total_read_bytes })
    }

    fn descriptor(&self, process: &Entry, number: i32) -> Option<PathBuf> {
        Some(lsof::open_files(process).remove(&number)?.target)
    }

    fn descriptors(&self, process: &Entry) -> Vec<(i32, PathBuf)> {
        lsof::open_files(process).into_iter().map(|(number, file)| (number, file.target)).collect()
    }

    fn writes_to(&self, process: &Entry, number: i32) -> bool {
        lsof::open_files(process).get(&number).is_some_and(|file| file.is_written)
    }

    fn position(&self, process: &Entry, number: i32) -> Option<u64> {
        lsof::open_files(process).get(&number)?.position
    }
}
