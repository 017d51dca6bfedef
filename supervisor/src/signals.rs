//! Names signals, receives them with their senders, and sends them only to proven processes.

use loopwarden_model::{Ending, Process, ProcessId};
use loopwarden_probes::processes::{self, Entry};
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use rustix::process::{Pid, PidfdFlags, WaitStatus, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// A signal that came to the guard or the keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Arrival {
    pub number: i32,
    pub sender: Option<Process>,
    /// The kernel sends a terminal's signals to a whole process group.
    pub from_kernel: bool,
}

impl From<siginfo> for Arrival {
    fn from(info: siginfo) -> Self {
        let from_kernel = info.ssi_code == libc::SI_KERNEL;
        let sender = match info.ssi_pid.cast_signed() {
            _ if from_kernel => None,
            0 => Some(Process { pid: 0, command: Some("a process outside this container".to_owned()) }),
            pid => Some(processes::describe(pid)),
        };
        Self { number: info.ssi_signo.cast_signed(), sender, from_kernel }
    }
}

impl Arrival {
    pub fn is_from(&self, pid: i32) -> bool {
        self.sender.as_ref().is_some_and(|sender| sender.pid == pid)
    }
}

/// Receives every signal that is blocked.
pub fn receiver() -> nix::Result<SignalFd> {
    SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}

pub fn name(number: i32) -> loopwarden_model::Signal {
    let known = Signal::try_from(number).map(|signal| signal.as_str().into());
    loopwarden_model::Signal(known.unwrap_or_else(|_| format!("SIG{number}").into()))
}

pub fn number(signal: &loopwarden_model::Signal) -> i32 {
    let known = signal.0.parse::<Signal>().map(|signal| signal as i32).ok();
    known.or_else(|| signal.0.strip_prefix("SIG")?.parse().ok()).unwrap_or(libc::SIGKILL)
}

/// `None` for a process that only stopped or continued.
pub fn ending(status: WaitStatus) -> Option<Ending> {
    let code = status.exit_status().and_then(|code| u8::try_from(code).ok());
    code.map(Ending::Code).or_else(|| Some(Ending::Signal(name(status.terminating_signal()?))))
}

/// Signals this very process and no later owner of its pid. `ESRCH` means that it has gone.
pub fn send(process: ProcessId, signal: Signal) -> Result<(), Errno> {
    // The handle is taken before the check, so the process that passes the check is the one signalled.
    let handle = Pid::from_raw(process.pid).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    Entry::find(process).ok_or(Errno::ESRCH)?;
    match handle.zip(rustix::process::Signal::from_named_raw(signal as i32)) {
        Some((handle, signal)) => {
            pidfd_send_signal(handle, signal).map_err(|error| Errno::from_raw(error.raw_os_error()))
        }
        // Kernels before 5.3 and some sandboxes have no pidfds.
        None => nix::sys::signal::kill(nix::unistd::Pid::from_raw(process.pid), signal),
    }
}
