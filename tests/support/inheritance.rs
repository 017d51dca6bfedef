//! Keeps the way that the tests were started from affecting the processes that they start.
#![expect(unsafe_code, reason = "no safe call sets how a signal is handled, or runs code between fork and exec")]

use nix::sys::signal::{self, SigHandler, Signal};
use nix::sys::stat::{fstat, stat};
use nix::unistd::{dup2_stderr, dup2_stdout};
use std::fs::File;
use std::io::{stderr, stdout};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

/// `nohup` and a shell's `&` leave signals ignored, which children inherit. A handler is not inherited.
pub fn stop_children_ignoring_signals() {
    extern "C" fn do_nothing(_: i32) {}
    for kind in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
        // SAFETY: the handler does nothing, and the one that it replaces is only compared.
        let set = |handler| unsafe { signal::signal(kind, handler) }.unwrap();
        if !matches!(set(SigHandler::Handler(do_nothing)), SigHandler::SigIgn) {
            set(SigHandler::SigDfl);
        }
    }
}

/// Sends to `file` whichever of stdout and stderr `command` would inherit.
/// A run that shared our log would take the results of other tests for its agent's progress.
pub fn redirect_inherited_output(command: &mut Command, file: Arc<File>) {
    let identity = |found: nix::libc::stat| (found.st_dev, found.st_ino);
    let current_output = move || [stdout().as_fd(), stderr().as_fd()].map(|stream| fstat(stream).map(identity));
    // /dev/null needs no redirection, and cannot be told from a `Stdio::null()` that the test chose.
    let (ours, null) = (current_output(), stat("/dev/null").map(identity));
    let redirect = move || {
        let is_inherited = |stream: usize| current_output()[stream] == ours[stream] && ours[stream] != null;
        if is_inherited(0) {
            dup2_stdout(&file)?;
        }
        if is_inherited(1) {
            dup2_stderr(&file)?;
        }
        Ok(())
    };
    // SAFETY: the call above has set up both streams, so the closure only calls fstat and dup2.
    unsafe { command.pre_exec(redirect) };
}
