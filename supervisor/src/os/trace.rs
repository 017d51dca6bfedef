//! The two ptrace requests that nix cannot make.
#![allow(unsafe_code)]

use nix::libc;
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub enum Resume {
    UntilSyscall,
    Detach,
}

/// Delivers `signal` unless it is 0. nix has no names for real-time signals.
pub fn resume_tracee(thread: Pid, how: Resume, signal: i32) {
    let request = match how {
        Resume::UntilSyscall => libc::PTRACE_SYSCALL,
        Resume::Detach => libc::PTRACE_DETACH,
    };
    // SAFETY: these two requests take a number and touch no memory of ours.
    unsafe { libc::ptrace(request, thread.as_raw(), 0usize, libc::c_long::from(signal)) };
}

pub enum SyscallStop {
    Entry { number: libc::c_long, arguments: [u64; 6] },
    Exit { errno: Option<nix::errno::Errno> },
}

/// `None` for a call whose numbers are not our own architecture's.
pub fn syscall_stop(thread: Pid) -> Option<SyscallStop> {
    const IS_64_BIT: u32 = 0x8000_0000;
    // SAFETY: all zeroes is a valid value of this plain struct, and the kernel writes no more than the size it is given.
    let info = unsafe {
        let mut info: libc::ptrace_syscall_info = std::mem::zeroed();
        (libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, thread.as_raw(), size_of_val(&info), &raw mut info) > 0)
            .then_some(info)?
    };
    // SAFETY: `op` says which member of the union the kernel filled, and both are plain numbers.
    unsafe {
        match info.op {
            _ if info.arch & IS_64_BIT == 0 => None,
            libc::PTRACE_SYSCALL_INFO_ENTRY => {
                Some(SyscallStop::Entry { number: info.u.entry.nr.cast_signed(), arguments: info.u.entry.args })
            }
            libc::PTRACE_SYSCALL_INFO_EXIT => {
                let errno = i32::try_from(info.u.exit.sval.wrapping_neg()).ok().filter(|_| info.u.exit.is_error != 0);
                Some(SyscallStop::Exit { errno: errno.map(nix::errno::Errno::from_raw) })
            }
            _ => None,
        }
    }
}
