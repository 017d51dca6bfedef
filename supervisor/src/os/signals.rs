//! Names signals, receives them with their senders, and sends them only to proven processes.

use super::{catch, sys};
use loopwarden_model::{Ending, Observation, Process, ProcessId};
use loopwarden_probes::processes::{self, Entry};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
#[cfg(target_os = "linux")]
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::process::WaitStatus;
use serde::{Deserialize, Serialize};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// These are never caught: the fault would repeat as soon as the handler returned.
const FAULTS: [Signal; 4] = [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL];

/// A signal that came to the guard or the keeper.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReceivedSignal {
    pub number: i32,
    pub sender: Option<Process>,
    /// The kernel sends a terminal's signals to a whole process group.
    pub from_kernel: bool,
}

impl ReceivedSignal {
    /// A CONT of our own making.
    pub const CONTINUE: Self = Self { number: libc::SIGCONT, sender: None, from_kernel: false };

    #[cfg_attr(not(target_os = "linux"), expect(unused_variables, reason = "only Linux has a code for the kernel"))]
    fn new(number: i32, pid: i32, code: i32) -> Self {
        #[cfg(target_os = "linux")]
        let from_kernel = code == libc::SI_KERNEL;
        #[cfg(not(target_os = "linux"))]
        let from_kernel = pid == 0;
        let sender = match pid {
            _ if from_kernel || number == libc::SIGCHLD => None,
            0 => Some(Process { pid: 0, command: Some("a process outside this container".to_owned()) }),
            pid => Some(processes::describe(pid)),
        };
        Self { number, sender, from_kernel }
    }

    /// Under `nohup`, a hang-up means nothing to the run.
    fn is_ignored_hang_up(&self) -> bool {
        self.number == libc::SIGHUP && sys::is_ignored(libc::SIGHUP)
    }

    pub fn asks_to_end(&self) -> bool {
        name(self.number).asks_to_end() && !self.is_ignored_hang_up()
    }

    /// `None` for the signals that the engine has no use for, such as those of job control.
    pub fn observation(&self) -> Option<Observation> {
        use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
        let is_routine = matches!(self.number, SIGCHLD | SIGWINCH | SIGURG | SIGCONT | SIGTSTP | SIGTTIN | SIGTTOU);
        (!is_routine && !self.is_ignored_hang_up())
            .then(|| Observation::SignalReceived { signal: name(self.number), sender: self.sender.clone() })
    }

    pub fn is_from(&self, pid: i32) -> bool {
        self.sender.as_ref().is_some_and(|sender| sender.pid == pid)
    }
}

/// Receives the signals, which must all be blocked.
pub enum Receiver {
    #[cfg(target_os = "linux")]
    Descriptor(SignalFd),
    /// The handler runs only inside our own calls, which unblock the signals for that long.
    Handler { reading: UnixStream, writing: UnixStream, caught: SigSet },
}

impl Receiver {
    pub fn new() -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if !processes::is_portable() {
            let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
            return Ok(Self::Descriptor(SignalFd::with_flags(&SigSet::all(), flags)?));
        }
        let (reading, writing) = UnixStream::pair()?;
        reading.set_nonblocking(true).and_then(|()| writing.set_nonblocking(true))?;
        let is_caught = |signal: &Signal| !FAULTS.contains(signal) && catch::catch(*signal, writing.as_fd());
        Ok(Self::Handler { caught: Signal::iterator().filter(is_caught).collect(), reading, writing })
    }

    /// The next signal that has arrived. Never waits.
    pub fn take(&self) -> Option<ReceivedSignal> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Descriptor(signals) => {
                let info = signals.read_signal().ok()??;
                Some(ReceivedSignal::new(info.ssi_signo.cast_signed(), info.ssi_pid.cast_signed(), info.ssi_code))
            }
            Self::Handler { reading, caught, .. } => {
                let (mut note, mut reading) = (catch::Note::default(), reading);
                unblocked(*caught, || ());
                reading.read_exact(note.as_flattened_mut()).ok()?;
                let [number, pid, code] = note.map(i32::from_ne_bytes);
                Some(ReceivedSignal::new(number, pid, code))
            }
        }
    }

    /// Waits for a signal or for one of the sources, and says which sources can be read.
    pub fn wait<const N: usize>(
        &self,
        sources: [Option<BorrowedFd<'_>>; N],
        timeout: impl Into<PollTimeout>,
    ) -> [bool; N] {
        let (own, caught) = match self {
            #[cfg(target_os = "linux")]
            Self::Descriptor(signals) => (signals.as_fd(), None),
            Self::Handler { reading, caught, .. } => (reading.as_fd(), Some(caught)),
        };
        let all = sources.iter().flatten().chain([&own]);
        let mut watched: Vec<_> = all.map(|source| PollFd::new(*source, PollFlags::POLLIN)).collect();
        let wait = || poll(&mut watched, timeout).is_ok();
        let is_answered = if let Some(caught) = caught { unblocked(*caught, wait) } else { wait() };
        let mut answers = watched.iter().map(|source| is_answered && source.any() == Some(true));
        sources.map(|source| source.is_some() && answers.next() == Some(true))
    }

    /// Lets a signal that is pending have the effect that it would have had without us.
    pub fn deliver(&self, signal: Signal) {
        let let_through = || unblocked(signal.into(), || ());
        match self {
            Self::Handler { writing, caught, .. } if caught.contains(signal) => {
                sys::set_ignored(signal as i32, false);
                let_through();
                catch::catch(signal, writing.as_fd());
            }
            Self::Handler { .. } => let_through(),
            #[cfg(target_os = "linux")]
            Self::Descriptor(_) => let_through(),
        }
    }
}

fn unblocked<T>(signals: SigSet, work: impl FnOnce() -> T) -> T {
    let _ = signals.thread_unblock();
    let result = work();
    let _ = signals.thread_block();
    result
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
    send_number(process, signal as i32)
}

/// Like `send`, and also for real-time signals, which have no names.
pub fn send_number(process: ProcessId, signal: i32) -> Result<(), Errno> {
    // The handle is taken before the check, so the process that passes the check is the one signalled.
    #[cfg(target_os = "linux")]
    let handle = processes::handle(process.pid);
    Entry::find(process).ok_or(Errno::ESRCH)?;
    #[cfg(target_os = "linux")]
    if let Some(handle) = handle {
        return sys::signal_by_handle(handle.as_fd(), signal);
    }
    sys::kill(Pid::from_raw(process.pid), signal)
}

/// Signals a process group only while `member` is in it, since a group's id cannot be reused until it is empty.
pub fn send_to_group(member: ProcessId, group: Pid, signal: i32) -> Result<(), Errno> {
    let is_member = nix::unistd::getpgid(Some(Pid::from_raw(member.pid))) == Ok(group) && Entry::find(member).is_some();
    if is_member && group.as_raw() > 0 { sys::kill(Pid::from_raw(-group.as_raw()), signal) } else { Err(Errno::ESRCH) }
}

/// Exits with the status, or dies by the signal.
pub fn end_as(ending: &Ending) -> ! {
    match ending {
        Ending::Code(code) => std::process::exit(i32::from(*code)),
        Ending::Signal(signal) => sys::die_by(number(signal)),
    }
}
