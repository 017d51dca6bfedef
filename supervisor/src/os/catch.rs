//! A signal handler that writes each signal and its sender to a pipe, for systems with no signalfd.
#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

/// The signal, the sender's pid and the `si_code`.
pub type Note = [[u8; 4]; 3];

static PIPE: AtomicI32 = AtomicI32::new(-1);

extern "C" fn write_note(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    let errno = Errno::last();
    // SAFETY: the kernel passes a valid `info`, and `write` is safe in a handler.
    unsafe {
        let note: Note = [signal, (*info).si_pid(), (*info).si_code].map(i32::to_ne_bytes);
        libc::write(PIPE.load(Relaxed), note.as_ptr().cast(), size_of::<Note>());
    }
    errno.set();
}

/// Returns whether the signal is now caught. An ignored signal stays ignored, for the agent to inherit.
/// The caller unblocks the signal only while the pipe is open.
pub fn catch(signal: Signal, pipe: BorrowedFd<'_>) -> bool {
    PIPE.store(pipe.as_raw_fd(), Relaxed);
    let action = SigAction::new(SigHandler::SigAction(write_note), SaFlags::SA_RESTART, SigSet::all());
    // SAFETY: the handler only reads an atomic and writes to a pipe.
    match unsafe { sigaction(signal, &action) } {
        Ok(before) if matches!(before.handler(), SigHandler::SigIgn) => {
            super::sys::set_ignored(signal as i32, true);
            false
        }
        result => result.is_ok(),
    }
}
