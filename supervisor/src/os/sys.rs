//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{ForkResult, Pid};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static STARTED_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];
static STARTED_IGNORING_SIGPIPE: AtomicBool = AtomicBool::new(false);

/// Before `main`, Rust ignores SIGPIPE and reopens closed standard descriptors. The agent must inherit neither.
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
static BEFORE_RUST_STARTS: extern "C" fn() = {
    extern "C" fn note_what_was_inherited() {
        for (descriptor, closed) in (0..).zip(&STARTED_CLOSED) {
            // SAFETY: F_GETFD only asks about a descriptor, and any number may be asked about.
            closed.store(unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == -1, Relaxed);
        }
        STARTED_IGNORING_SIGPIPE.store(set_ignored(libc::SIGPIPE, true), Relaxed);
    }
    note_what_was_inherited
};

/// Sets a signal to be ignored or to take its default action, and returns whether it was ignored.
pub fn set_ignored(signal: i32, ignored: bool) -> bool {
    // SAFETY: neither disposition runs any code of ours.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) == libc::SIG_IGN }
}

/// `kill(2)`, for real-time signals too, which nix has no names for.
pub fn kill(target: Pid, signal: i32) -> Result<(), Errno> {
    // SAFETY: it takes two numbers and touches no memory.
    Errno::result(unsafe { libc::kill(target.as_raw(), signal) }).map(drop)
}

/// `pidfd_send_signal(2)`, for real-time signals too.
#[cfg(target_os = "linux")]
pub fn signal_by_handle(process: BorrowedFd<'_>, signal: i32) -> Result<(), Errno> {
    let no_info = std::ptr::null::<libc::siginfo_t>();
    // SAFETY: the descriptor is borrowed, and with a null `info` the call touches no memory.
    Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, process.as_raw_fd(), signal, no_info, 0) })
        .map(drop)
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns the child's pid in the parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    assert_eq!(
        std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count),
        1,
        "a process with threads must not fork"
    );
    // SAFETY: with one thread, the child inherits no lock that another thread holds.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// What the launcher passed down beyond the standard three. All that Rust code here owns is close-on-exec.
fn inherited_descriptors() -> Vec<RawFd> {
    let listed = std::fs::read_dir(if cfg!(target_os = "linux") { "/proc/self/fd" } else { "/dev/fd" })
        .into_iter()
        .flatten()
        .flatten();
    let descriptors = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // SAFETY: F_GETFD only asks about a descriptor.
    descriptors
        .filter(|descriptor| *descriptor > 2 && unsafe { libc::fcntl(*descriptor, libc::F_GETFD) } == 0)
        .collect()
}

pub fn close_inherited_descriptors() {
    for descriptor in inherited_descriptors() {
        // SAFETY: an inherited descriptor has no owner.
        unsafe { libc::close(descriptor) };
    }
}

/// Makes each inherited descriptor that writes to `pipe` write to `other` instead.
pub fn redirect_inherited(pipe: BorrowedFd<'_>, other: BorrowedFd<'_>) {
    let name = |descriptor: RawFd| {
        // SAFETY: the pipe is borrowed, and nothing closes an inherited descriptor meanwhile.
        nix::sys::stat::fstat(unsafe { BorrowedFd::borrow_raw(descriptor) })
            .ok()
            .map(|found| (found.st_dev, found.st_ino))
    };
    for descriptor in
        inherited_descriptors().into_iter().filter(|descriptor| name(*descriptor) == name(pipe.as_raw_fd()))
    {
        // SAFETY: an inherited descriptor has no owner.
        unsafe {
            if libc::fcntl(descriptor, libc::F_GETFL) & libc::O_ACCMODE == libc::O_WRONLY {
                libc::dup2(other.as_raw_fd(), descriptor);
            }
        }
    }
}

/// The signal state that the launcher gave us, which the agent gets back.
#[derive(Clone, Copy)]
pub struct InheritedSignals {
    mask: SigSet,
    ignored_sigchld: bool,
}

/// From here on, signals arrive only through a `signals::Receiver`. A real fault of ours still kills us.
pub fn take_over_signals() -> io::Result<InheritedSignals> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    Ok(InheritedSignals { mask, ignored_sigchld: set_ignored(libc::SIGCHLD, false) })
}

/// The process group that the agent starts in.
#[derive(Clone, Copy)]
pub enum Placement<'a> {
    /// 0 is a group outside our pid namespace, which can only be inherited.
    Join(Pid),
    /// A new group, in the foreground of this terminal.
    Lead(BorrowedFd<'a>),
}

/// Makes `command` start as it would have without us. `own_stdio`: its standard descriptors are not the launcher's.
pub fn start_as_inherited(command: &mut Command, signals: InheritedSignals, placement: Placement<'_>, own_stdio: bool) {
    let (group, terminal) = match placement {
        Placement::Join(group) => (Some(group.as_raw()).filter(|group| *group != 0), None),
        Placement::Lead(terminal) => (Some(0), Some(terminal.as_raw_fd())),
    };
    // SAFETY: between fork and exec this only makes system calls and reads atomics; it neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            if let Some(group) = group {
                libc::setpgid(0, group);
            }
            if let Some(terminal) = terminal {
                libc::tcsetpgrp(terminal, libc::getpid());
            }
            for (descriptor, closed) in (0..).zip(&STARTED_CLOSED) {
                if closed.load(Relaxed) && !own_stdio {
                    libc::close(descriptor);
                }
            }
            set_ignored(libc::SIGPIPE, STARTED_IGNORING_SIGPIPE.load(Relaxed));
            set_ignored(libc::SIGCHLD, signals.ignored_sigchld);
            Ok(signals.mask.thread_set_mask()?)
        });
    }
}

/// Ends this process by the signal.
pub fn die_by(signal: i32) -> ! {
    // Our core dump would only hide the agent's.
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_dumpable(false);
    let _ = rustix::process::setrlimit(
        rustix::process::Resource::Core,
        rustix::process::Rlimit { current: Some(0), maximum: Some(0) },
    );
    set_ignored(signal, false);
    let mut others = *SigSet::all().as_ref();
    // SAFETY: `others` is an initialised set that outlives both calls.
    unsafe {
        libc::sigdelset(&raw mut others, signal);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const others, std::ptr::null_mut());
    }
    let _ = kill(Pid::this(), signal);
    // PID 1 cannot die by its own signal, so it exits with the status that a shell would report.
    std::process::exit(128 + signal)
}

/// Leaves a child of `fork` at once, without running anything of its parent's.
pub fn abandon_child() -> ! {
    // SAFETY: it only ends this process.
    unsafe { libc::_exit(1) }
}
