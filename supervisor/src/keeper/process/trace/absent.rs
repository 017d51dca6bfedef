//! The tracer of a system whose ptrace cannot follow system calls: it never has a tracee.
#![expect(clippy::unused_self, reason = "it stands where Linux's tracer does")]

use loopwarden_policies::TraceMode;
use loopwarden_probes::forensics::FailedSyscall;
use nix::unistd::Pid;
use std::time::Instant;

#[derive(Default)]
pub struct Tracer {
    pub refusals: Vec<FailedSyscall>,
}

impl Tracer {
    pub fn attach(_: Pid, mode: TraceMode) -> nix::Result<Self> {
        if mode == TraceMode::Off { Ok(Self::default()) } else { Err(nix::errno::Errno::ENOTSUP) }
    }

    pub fn attach_another(&mut self, _: Pid, _: TraceMode) {}

    pub fn follow_until_exec(&mut self, _: Pid) {}

    pub fn keep_time(&mut self) {}

    pub fn next_deadline(&self) -> Option<Instant> {
        None
    }

    pub fn take(&mut self, _: Pid, _: i32) -> bool {
        false
    }
}
