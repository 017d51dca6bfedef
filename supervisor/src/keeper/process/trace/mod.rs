//! Watches the agent's tree for refused system calls, with ptrace, and then lets go of it.
//!
//! No tracee is ever left waiting on us: each stop is answered at once, and the kernel frees them all if we die.
//!
//! A seccomp filter would be cheaper, but the filtered calls fail for good once the tracer dies. Preloading misses
//! static programs such as Codex, and eBPF needs root.

mod calls;

use crate::os::trace as os;
use crate::os::trace::{Resume, SyscallStop};
use calls::{Call, Intent};
use loopwarden_policies::TraceMode;
use loopwarden_probes::forensics::FailedSyscall;
use nix::errno::Errno;
use nix::libc;
use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use rustix::process::{WaitOptions, waitpid};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// The start-up window. The real CLIs open their credentials within their first 1,500 calls.
const WINDOW: Duration = Duration::from_secs(5);
const WINDOW_CALLS: u32 = 4000;
/// A debugger waits this long at most for us to let go of its targets.
const HANDOVER: Duration = Duration::from_secs(1);
const SYSCALL_TRAP: i32 = libc::SIGTRAP | 0x80;

#[derive(Default)]
struct Tracee {
    call: Option<Call>,
    /// The last library that the tracee failed to find.
    missing_library: Option<FailedSyscall>,
    must_detach: bool,
}

#[derive(Default)]
pub struct Tracer {
    tracees: HashMap<Pid, Tracee>,
    /// When the window closes, and the calls left in it. `None` when tracing goes on, or is over.
    window: Option<(Instant, u32)>,
    is_over: bool,
    /// Debuggers that wait for their targets to be free, and until when.
    waiting: Vec<(Pid, Instant)>,
    pub refusals: Vec<FailedSyscall>,
}

impl Tracer {
    /// The process must be waiting to start its program.
    pub fn attach(process: Pid, mode: TraceMode) -> nix::Result<Self> {
        if mode == TraceMode::Off {
            return Ok(Self::default());
        }
        if loopwarden_probes::processes::is_portable() {
            return Err(Errno::ENOTSUP);
        }
        let children = Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACEVFORK | Options::PTRACE_O_TRACECLONE;
        ptrace::seize(process, children | Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD)?;
        ptrace::interrupt(process)?;
        let window = (mode == TraceMode::Startup).then(|| (Instant::now() + WINDOW, WINDOW_CALLS));
        Ok(Self { tracees: HashMap::from([(process, Tracee::default())]), window, ..Self::default() })
    }

    /// For a later attempt, which has begun its program already.
    pub fn attach_another(&mut self, process: Pid, mode: TraceMode) {
        if let Ok(new) = Self::attach(process, mode) {
            self.tracees.extend(new.tracees);
            (self.window, self.is_over) = (new.window, false);
        }
    }

    /// If the child exits meanwhile, its status is left for the reaper.
    pub fn follow_until_exec(&mut self, child: Pid) {
        let peek = || waitid(Id::Pid(child), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
        while self.is_tracing(child)
            && !matches!(peek(), Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..)) | Err(Errno::ECHILD))
        {
            let Ok(Some((_, status))) = waitpid(rustix::process::Pid::from_raw(child.as_raw()), WaitOptions::empty())
            else {
                break;
            };
            self.take(child, status.as_raw());
            if status.as_raw() >> 16 == nix::libc::PTRACE_EVENT_EXEC {
                break;
            }
        }
        // These failures come from our own search along PATH.
        self.refusals.clear();
    }

    fn is_tracing(&self, process: Pid) -> bool {
        self.tracees.contains_key(&process)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.waiting.iter().map(|(_, until)| *until).chain(self.window.map(|(until, _)| until)).min()
    }

    pub fn keep_time(&mut self) {
        let now = Instant::now();
        if self.window.take_if(|(until, calls)| *until <= now || *calls == 0).is_some() {
            self.is_over = true;
            // Other tracees are detached at their next stop, since an interruption would cut a write short, or fail an epoll.
            let sleepers =
                self.tracees.iter().filter(|(_, tracee)| tracee.call.as_ref().is_some_and(Call::restarts_unnoticed));
            for (thread, _) in sleepers {
                let _ = ptrace::interrupt(*thread);
            }
        }
        let are_free = self.waiting.is_empty() || !self.tracees.values().any(|tracee| tracee.must_detach);
        for (debugger, _) in self.waiting.extract_if(.., |(_, until)| are_free || *until <= now) {
            let stays = self.tracees.contains_key(&debugger);
            os::resume_tracee(debugger, if stays { Resume::UntilSyscall } else { Resume::Detach }, 0);
        }
    }

    /// Takes a status from `wait`, and returns whether it was only a tracing stop.
    pub fn take(&mut self, thread: Pid, status: i32) -> bool {
        let (signal, event) = (libc::WSTOPSIG(status), status >> 16);
        if !libc::WIFSTOPPED(status) {
            if !libc::WIFCONTINUED(status) {
                self.tracees.remove(&thread);
            }
            return false;
        }
        // A new child may stop before its parent reports the fork.
        if event == 0 && !self.is_tracing(thread) {
            return false;
        }
        let mut tracee = self.tracees.remove(&thread).unwrap_or_default();
        let (mut stays, mut deliver) = (!self.is_over && !tracee.must_detach, 0);
        match (event, signal) {
            (0, SYSCALL_TRAP) => match self.at_syscall(thread, &mut tracee) {
                Intent::Ordinary => {}
                Intent::Detach => stays = false,
                Intent::Debug { target, is_own } => {
                    // A debugger stays traced, since it may attach to another of ours next.
                    self.tracees.extend((stays && !is_own).then_some((thread, tracee)));
                    return self.step_aside(thread, target);
                }
            },
            // Job control is left to the kernel and the parent.
            (0, libc::SIGSTOP | libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) => (stays, deliver) = (false, signal),
            (0, _) => deliver = signal,
            (libc::PTRACE_EVENT_STOP, _) => stays &= signal == libc::SIGTRAP,
            (libc::PTRACE_EVENT_EXEC, _) => {
                // The thread that called exec has taken over its leader's id.
                ptrace::getevent(thread)
                    .map(|former| self.tracees.remove(&Pid::from_raw(i32::try_from(former).unwrap_or(0))))
                    .ok();
                tracee.call = None;
            }
            _ => {}
        }
        os::resume_tracee(thread, if stays { Resume::UntilSyscall } else { Resume::Detach }, deliver);
        if stays {
            self.tracees.insert(thread, tracee);
        }
        true
    }

    fn at_syscall(&mut self, thread: Pid, tracee: &mut Tracee) -> Intent {
        match os::syscall_stop(thread) {
            Some(SyscallStop::Entry { number, arguments }) => {
                if let Some((_, calls)) = &mut self.window {
                    *calls = calls.saturating_sub(1);
                }
                let call = tracee.call.insert(Call { thread, number, arguments });
                if call.is_loaders_exit() {
                    self.refusals.extend(tracee.missing_library.take());
                }
                call.intent()
            }
            Some(SyscallStop::Exit { errno }) => {
                match tracee.call.take().zip(errno).and_then(|(call, errno)| call.refusal(errno)) {
                    Some(refusal) if refusal.is_loader_failure => tracee.missing_library = Some(refusal),
                    refusal => self.refusals.extend(refusal),
                }
                Intent::Ordinary
            }
            // A 32-bit program, or a kernel before 5.3: we cannot tell what it is about to do.
            None => Intent::Detach,
        }
    }

    /// A thread has one tracer at most, so a debugger or a sanitizer is held until we have let go of its target.
    fn step_aside(&mut self, debugger: Pid, target: Pid) -> bool {
        let threads = std::fs::read_dir(format!("/proc/{target}/task")).into_iter().flatten().flatten();
        for target in threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()).map(Pid::from_raw) {
            // The interrupt works only on our tracees, including a child that has yet to report its first stop.
            if target != debugger && ptrace::interrupt(target).is_ok() {
                self.tracees.entry(target).or_default().must_detach = true;
            }
        }
        self.waiting.push((debugger, Instant::now() + HANDOVER));
        true
    }
}
