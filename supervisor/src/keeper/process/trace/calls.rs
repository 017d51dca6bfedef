//! Interprets traced system calls: which arguments are paths, and what access each path needs.

use loopwarden_probes::forensics::{FailedSyscall, Need};
use nix::errno::Errno;
use nix::libc::{self, c_long};
use nix::unistd::Pid;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

const LOADER_GAVE_UP: u64 = 127;
const SETUID_OR_SETGID: u32 = 0o6000;

pub struct Call {
    pub thread: Pid,
    pub number: c_long,
    pub arguments: [u64; 6],
}

pub enum Intent {
    Ordinary,
    /// A traced program does not get the privileges of its setuid bit, and cannot ask to be traced by its parent.
    Detach,
    /// The caller is about to trace `target`, which may be its own process.
    Debug {
        target: Pid,
        is_own: bool,
    },
}

/// Where a call names a file. The numbers count its arguments from 0.
#[derive(Clone, Copy)]
enum Place {
    Path(usize),
    /// A folder's descriptor, and then a path.
    At(usize),
    Descriptor,
    Socket,
}

impl Call {
    #[expect(clippy::cast_possible_truncation, reason = "the kernel reads only the low half of an int argument")]
    fn int(&self, argument: usize) -> i32 {
        self.arguments[argument] as i32
    }

    fn opening(flags: i32) -> Need {
        match flags & libc::O_ACCMODE {
            _ if flags & libc::O_PATH != 0 => Need::Reach,
            libc::O_RDONLY if flags & libc::O_CREAT == 0 => Need::Read,
            mode => Need::Write { also_read: mode != libc::O_WRONLY },
        }
    }

    fn shape(&self) -> Option<(&'static str, Vec<(Place, Need)>)> {
        use Need::{Enter, Execute, Reach, Rename};
        use Place::{At, Descriptor, Path, Socket};
        let write = Need::Write { also_read: false };
        Some(match self.number {
            libc::SYS_openat => ("openat", vec![(At(0), Self::opening(self.int(2)))]),
            libc::SYS_openat2 => {
                let flags = self.memory(2, 4)?.try_into().ok().map(i32::from_ne_bytes)?;
                ("openat2", vec![(At(0), Self::opening(flags))])
            }
            libc::SYS_mkdirat => ("mkdirat", vec![(At(0), Rename)]),
            libc::SYS_mknodat => ("mknodat", vec![(At(0), Rename)]),
            libc::SYS_unlinkat => ("unlinkat", vec![(At(0), Rename)]),
            libc::SYS_renameat | libc::SYS_renameat2 => ("renameat", vec![(At(2), Rename), (At(0), Rename)]),
            libc::SYS_linkat => ("linkat", vec![(At(2), Rename), (At(0), Reach)]),
            libc::SYS_symlinkat => ("symlinkat", vec![(At(1), Rename)]),
            libc::SYS_truncate => ("truncate", vec![(Path(0), write)]),
            libc::SYS_execve => ("execve", vec![(Path(0), Execute)]),
            libc::SYS_execveat => ("execveat", vec![(At(0), Execute)]),
            libc::SYS_chdir => ("chdir", vec![(Path(0), Enter)]),
            libc::SYS_newfstatat | libc::SYS_statx => ("stat", vec![(At(0), Reach)]),
            libc::SYS_faccessat | libc::SYS_faccessat2 => ("access", vec![(At(0), Self::asking(self.int(2)))]),
            libc::SYS_bind => ("bind", vec![(Socket, Rename)]),
            libc::SYS_connect => ("connect", vec![(Socket, write)]),
            libc::SYS_write | libc::SYS_writev | libc::SYS_pwrite64 | libc::SYS_fallocate => {
                ("write", vec![(Descriptor, write)])
            }
            libc::SYS_inotify_add_watch => ("inotify_add_watch", vec![]),
            libc::SYS_inotify_init1 => ("inotify_init", vec![]),
            libc::SYS_pipe2 | libc::SYS_socket | libc::SYS_socketpair | libc::SYS_accept4 | libc::SYS_dup => {
                ("a call for a new descriptor", vec![])
            }
            libc::SYS_mmap => ("mmap", vec![]),
            _ => return self.legacy_shape(),
        })
    }

    fn asking(mode: i32) -> Need {
        match mode {
            _ if mode & libc::W_OK != 0 => Need::Write { also_read: false },
            _ if mode & libc::X_OK != 0 => Need::Execute,
            _ if mode & libc::R_OK != 0 => Need::Read,
            _ => Need::Reach,
        }
    }

    /// Newer architectures have only the calls that take a folder's descriptor.
    #[cfg_attr(not(target_arch = "x86_64"), expect(clippy::unused_self, reason = "only x86-64 has such calls"))]
    fn legacy_shape(&self) -> Option<(&'static str, Vec<(Place, Need)>)> {
        #[cfg(target_arch = "x86_64")]
        {
            use {Need::Rename, Place::Path};
            Some(match self.number {
                libc::SYS_open => ("open", vec![(Path(0), Self::opening(self.int(1)))]),
                libc::SYS_creat => ("creat", vec![(Path(0), Need::Write { also_read: false })]),
                libc::SYS_mkdir => ("mkdir", vec![(Path(0), Rename)]),
                libc::SYS_unlink | libc::SYS_rmdir => ("unlink", vec![(Path(0), Rename)]),
                libc::SYS_rename => ("rename", vec![(Path(1), Rename), (Path(0), Rename)]),
                libc::SYS_link | libc::SYS_symlink => ("link", vec![(Path(1), Rename)]),
                libc::SYS_stat | libc::SYS_lstat => ("stat", vec![(Path(0), Need::Reach)]),
                libc::SYS_access => ("access", vec![(Path(0), Self::asking(self.int(1)))]),
                libc::SYS_inotify_init => ("inotify_init", vec![]),
                _ => return None,
            })
        }
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    /// Returns fewer bytes where the tracee's mapped memory ends.
    fn memory(&self, argument: usize, most: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; most];
        let length = File::open(format!("/proc/{}/mem", self.thread))
            .ok()?
            .read_at(&mut bytes, self.arguments[argument])
            .ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    fn link(&self, name: &str) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/{name}", self.thread)).ok()
    }

    /// The family and the rest of a socket address.
    fn address(&self) -> Option<(i32, Vec<u8>)> {
        let mut address = self.memory(1, usize::try_from(self.arguments[2]).ok()?.min(128))?;
        let family = u16::from_ne_bytes(*address.first_chunk()?);
        Some((family.into(), address.split_off(2)))
    }

    fn path(&self, place: Place) -> Option<PathBuf> {
        let longest = usize::try_from(libc::PATH_MAX).ok()?;
        let (base, bytes) = match place {
            Place::Descriptor => return self.link(&format!("fd/{}", self.int(0))),
            Place::Socket => (
                libc::AT_FDCWD,
                self.address().filter(|(family, name)| *family == libc::AF_UNIX && name.first() != Some(&0))?.1,
            ),
            Place::Path(path) => (libc::AT_FDCWD, self.memory(path, longest)?),
            Place::At(folder) => (self.int(folder), self.memory(folder + 1, longest)?),
        };
        let name = std::path::Path::new(OsStr::from_bytes(bytes.split(|byte| *byte == 0).next()?));
        let base = match base {
            _ if name.is_absolute() => PathBuf::new(),
            libc::AT_FDCWD => self.link("cwd")?,
            descriptor => self.link(&format!("fd/{descriptor}"))?,
        };
        Some(base.join(name).components().collect())
    }

    pub fn intent(&self) -> Intent {
        let is_privileged = |program: PathBuf| {
            let has_capabilities = || rustix::fs::getxattr(&program, "security.capability", &mut [0; 64]).is_ok();
            program.metadata().is_ok_and(|found| found.mode() & SETUID_OR_SETGID != 0 || has_capabilities())
        };
        match self.number {
            libc::SYS_execve if self.path(Place::Path(0)).is_none_or(is_privileged) => Intent::Detach,
            libc::SYS_execveat if self.path(Place::At(0)).is_none_or(is_privileged) => Intent::Detach,
            libc::SYS_ptrace if self.arguments[0] == u64::from(libc::PTRACE_TRACEME) => Intent::Detach,
            libc::SYS_ptrace
                if [libc::PTRACE_ATTACH, libc::PTRACE_SEIZE].map(u64::from).contains(&self.arguments[0]) =>
            {
                Intent::Debug { target: Pid::from_raw(self.int(1)), is_own: false }
            }
            // LeakSanitizer makes such a thread, to trace the others from.
            libc::SYS_clone if self.int(0) & libc::CLONE_UNTRACED != 0 => {
                Intent::Debug { target: self.thread, is_own: true }
            }
            _ => Intent::Ordinary,
        }
    }

    pub fn is_loaders_exit(&self) -> bool {
        self.number == libc::SYS_exit_group && self.arguments[0] == LOADER_GAVE_UP
    }

    /// Whether the kernel restarts this call after an interruption, unnoticed by the program.
    pub fn restarts_unnoticed(&self) -> bool {
        use libc::{
            SYS_clock_nanosleep, SYS_futex, SYS_nanosleep, SYS_ppoll, SYS_pselect6, SYS_rt_sigsuspend, SYS_wait4,
            SYS_waitid,
        };
        [
            SYS_clock_nanosleep,
            SYS_nanosleep,
            SYS_futex,
            SYS_ppoll,
            SYS_pselect6,
            SYS_rt_sigsuspend,
            SYS_wait4,
            SYS_waitid,
        ]
        .contains(&self.number)
    }

    /// `None` for the failures that programs cause all the time.
    pub fn refusal(&self, errno: Errno) -> Option<FailedSyscall> {
        use Errno::{EACCES, EADDRINUSE, EDQUOT, EEXIST, EMFILE, ENFILE, ENOENT, ENOMEM, ENOSPC, EPERM, EROFS};
        let (call, places) = self.shape()?;
        let path_ends = |test: fn(&[u8]) -> bool| {
            self.path(places[0].0).is_some_and(|path| path.file_name().is_some_and(|name| test(name.as_bytes())))
        };
        let is_open = call.starts_with("open");
        let is_library = errno == ENOENT
            && is_open
            && path_ends(|name| name.starts_with(b"lib") && name.windows(3).any(|part| part == b".so"));
        let matters = match errno {
            EACCES | EPERM | EROFS => call != "write",
            ENOSPC | EDQUOT | EMFILE | ENFILE | EADDRINUSE | ENOMEM => true,
            EEXIST => is_open && path_ends(|name| name == b"index.lock"),
            ENOENT => is_library || call == "execve" && self.path(Place::Path(0))?.exists(),
            _ => false,
        };
        let port = || {
            self.address()
                .filter(|(family, _)| *family != libc::AF_UNIX)
                .and_then(|(_, rest)| Some(u16::from_be_bytes(*rest.first_chunk()?)))
        };
        matters.then(|| FailedSyscall {
            program: fs::read_to_string(format!("/proc/{}/comm", self.process()))
                .unwrap_or_default()
                .trim_end()
                .to_owned(),
            call,
            errno,
            paths: places.iter().filter_map(|(place, need)| Some((self.path(*place)?, *need))).collect(),
            port: (errno == EADDRINUSE).then(port).flatten(),
            is_loader_failure: is_library,
        })
    }

    /// Names the thread's process, since a thread's own name says little.
    fn process(&self) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.thread)).unwrap_or_default();
        status.lines().find_map(|line| line.strip_prefix("Tgid:")).unwrap_or_default().trim().to_owned()
    }
}
