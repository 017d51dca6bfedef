//! Processes, signals and the ways a process ends.

use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::fmt;

/// A pid with its start time in clock ticks since boot. A pid alone is reused; the pair is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub start: u64,
}

/// A process as a person knows it. The command is redacted, and unknown once the process has gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    pub command: Option<String>,
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "pid {} ({})", self.pid, self.command.as_deref().unwrap_or("already gone"))
    }
}

/// A signal by name, such as `SIGTERM`, because the numbers differ between systems.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal(pub Cow<'static, str>);

impl Signal {
    pub const HUP: Self = Self(Cow::Borrowed("SIGHUP"));
    pub const KILL: Self = Self(Cow::Borrowed("SIGKILL"));
    pub const STOP: Self = Self(Cow::Borrowed("SIGSTOP"));
    pub const TSTP: Self = Self(Cow::Borrowed("SIGTSTP"));
    pub const TERM: Self = Self(Cow::Borrowed("SIGTERM"));

    /// Whether the signal asks a program to end. Programs often answer such a signal with an ordinary exit.
    pub fn asks_to_end(&self) -> bool {
        matches!(&*self.0, "SIGTERM" | "SIGHUP" | "SIGINT" | "SIGQUIT")
    }

    /// Whether the signal comes from a fault in the program itself.
    pub fn is_crash(&self) -> bool {
        matches!(&*self.0, "SIGSEGV" | "SIGBUS" | "SIGILL" | "SIGFPE" | "SIGABRT" | "SIGTRAP" | "SIGSYS")
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Code(u8),
    Signal(Signal),
}

impl Ending {
    /// Verification failed, or the run was handed over to a person.
    pub const HANDED_OVER: Self = Self::Code(123);
    pub const STOPPED: Self = Self::Code(124);
    pub const REFUSED: Self = Self::Code(125);
    pub const NOT_EXECUTABLE: Self = Self::Code(126);
    pub const NOT_FOUND: Self = Self::Code(127);

    /// Whether this is death by SIGHUP, or the status that a shell gives for it.
    pub fn is_hang_up(&self) -> bool {
        *self == Self::Code(129) || *self == Self::Signal(Signal::HUP)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(formatter, "exited with status {code}"),
            Self::Signal(signal) => write!(formatter, "died by {signal}"),
        }
    }
}

/// Proof that we signalled a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub pid: i32,
    pub command: String,
    pub signal: Signal,
}

/// A process of the run that was left alive, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spared {
    pub pid: i32,
    pub command: String,
    pub reason: String,
}
