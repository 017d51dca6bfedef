//! Job control: which process group the agent is in, who holds the terminal, and which signals it still needs.
//!
//! On a terminal the agent shares it and leads the foreground group. A nested terminal would hide the agent from tmux
//! and from orchestrators.

use super::guard_channel::{GuardChannel, GuardMessage};
use crate::os::console;
use crate::os::signals::{self, ReceivedSignal};
use loopwarden_model::{Ending, ProcessId};
use nix::libc::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH};
use nix::sys::termios::{SetArg, tcsetattr};
use nix::unistd::{Pid, getpgrp, getsid, tcgetpgrp, tcsetpgrp};
use std::fs::File;
use std::io::{Write, stdin, stdout};
use std::os::fd::AsFd;

/// Leaves the alternate screen, shows the cursor, and turns off colours, mouse reports and bracketed paste.
pub const SCREEN_RESET: &[u8] =
    b"\x1b[?1047l\x1b[?25h\x1b[m\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[<u";

/// Where the launcher started us.
pub struct Origin {
    pub guard: ProcessId,
    pub group: Pid,
    leads_session: bool,
    /// We have a controlling terminal, in its foreground or not.
    pub has_terminal: bool,
    /// The terminal and its modes, if our group holds it and it is both our input and our output.
    terminal: Option<(File, nix::libc::termios)>,
}

impl Origin {
    pub fn note() -> Self {
        let held = console::is_foreground() && tcgetpgrp(stdout()) == Ok(getpgrp());
        let terminal = stdout().as_fd().try_clone_to_owned().ok().filter(|_| held).map(File::from);
        let terminal = terminal.zip(nix::sys::termios::tcgetattr(stdin()).ok().map(Into::into));
        Self {
            guard: crate::keeper::own_process(),
            group: getpgrp(),
            has_terminal: File::open("/dev/tty").is_ok(),
            leads_session: getsid(None) == Ok(Pid::this()),
            terminal,
        }
    }

    pub fn terminal(&self) -> Option<&File> {
        self.terminal.as_ref().map(|(terminal, _)| terminal)
    }

    /// The terminal, unless we have been put in the background.
    pub fn held_terminal(&self) -> Option<&File> {
        self.terminal().filter(|_| self.is_foreground(self.group))
    }

    fn is_foreground(&self, group: Pid) -> bool {
        self.terminal().is_some_and(|terminal| tcgetpgrp(terminal) == Ok(group))
    }

    fn give_terminal(&self, group: Pid) {
        if let Some(terminal) = self.terminal() {
            let _ = tcsetpgrp(terminal, group);
        }
    }

    /// Takes the terminal back from a group that has died, but never from a shell that has moved on.
    pub fn reclaim_terminal(&self) {
        let holder = self.terminal().and_then(|terminal| tcgetpgrp(terminal).ok());
        if holder.is_some_and(|holder| nix::sys::signal::killpg(holder, None) == Err(nix::errno::Errno::ESRCH)) {
            self.give_terminal(self.group);
        }
    }

    /// Restores the terminal's modes after a full-screen agent that we ended before it could do so.
    pub fn reset_terminal(&self) {
        if let Some((terminal, modes)) = self.terminal.as_ref().filter(|_| self.is_foreground(self.group))
            && nix::sys::termios::tcgetattr(terminal).is_ok_and(|now| now.local_flags.bits() != modes.c_lflag)
        {
            let _ = tcsetattr(terminal, SetArg::TCSANOW, &(*modes).into());
            let _ = (&*terminal).write_all(&[SCREEN_RESET, b"\r\n"].concat());
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AgentGroup {
    /// In the launcher's process group, where the terminal's signals reach the agent directly.
    WithLauncher,
    /// In a group of its own, to which we lend the launcher's terminal.
    Foreground,
    /// On a terminal of ours.
    OwnTerminal,
}

pub struct AgentProcess {
    pub id: ProcessId,
    group_kind: AgentGroup,
    guard_is_stopped: bool,
    passed_on: Vec<i32>,
}

impl AgentProcess {
    pub fn new(id: ProcessId, group_kind: AgentGroup) -> Self {
        Self { id, group_kind, guard_is_stopped: false, passed_on: Vec::new() }
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.id.pid)
    }

    pub fn pass_on(&mut self, received: &ReceivedSignal, origin: &Origin) {
        let number = received.number;
        // A hang-up goes to the session's leader alone; the terminal's other signals go to a whole group.
        let went_to_group = received.from_kernel
            && (matches!(number, SIGINT | SIGQUIT | SIGTSTP | SIGTTIN | SIGTTOU | SIGWINCH)
                || matches!(number, SIGHUP | SIGCONT) && !origin.leads_session);
        let has_received =
            went_to_group && self.group_kind == AgentGroup::WithLauncher || received.is_from(self.id.pid);
        if has_received {
            return;
        }
        if number == SIGCONT && self.group_kind == AgentGroup::Foreground && origin.is_foreground(origin.group) {
            origin.give_terminal(self.group());
        }
        let to_group =
            self.group_kind != AgentGroup::WithLauncher && (went_to_group || matches!(number, SIGCONT | SIGTSTP));
        let _ = if to_group {
            signals::send_to_group(self.id, self.group(), number)
        } else {
            signals::send_number(self.id, number)
        };
        if !self.passed_on.contains(&number) {
            self.passed_on.push(number);
        }
    }

    /// Shows the launcher's shell the stop that it would have seen. Returns whether the agent stays stopped.
    pub fn stopped(&mut self, signal: i32, origin: &Origin, guard: &GuardChannel) -> bool {
        let is_lent = self.group_kind == AgentGroup::Foreground;
        if is_lent && matches!(signal, SIGTTIN | SIGTTOU) && origin.is_foreground(origin.group) {
            // `fg` sends no signal to a command that is running, so this stop is our first sign of the `fg`.
            origin.give_terminal(self.group());
            let _ = signals::send_to_group(self.id, self.group(), SIGCONT);
            return false;
        }
        let held_terminal = is_lent && origin.is_foreground(self.group());
        if held_terminal {
            origin.give_terminal(origin.group);
        }
        if signal != SIGSTOP {
            guard.send(&GuardMessage::Suspend { agent: self.id, signal, whole_group: held_terminal });
        } else if held_terminal {
            let _ = signals::send_number(origin.guard, SIGSTOP);
        } else if self.group_kind == AgentGroup::OwnTerminal {
            guard.send(&GuardMessage::Suspend { agent: self.id, signal: SIGTSTP, whole_group: false });
        } else {
            return true;
        }
        self.guard_is_stopped = true;
        true
    }

    /// Continues a guard that had stopped along with the agent.
    fn wake_guard(&mut self, origin: &Origin) {
        if std::mem::take(&mut self.guard_is_stopped) {
            let _ = signals::send_number(origin.guard, SIGCONT);
        }
    }

    pub fn continued(&mut self, origin: &Origin) {
        if self.group_kind == AgentGroup::Foreground && origin.is_foreground(origin.group) {
            origin.give_terminal(self.group());
        }
        self.wake_guard(origin);
    }

    pub fn ended(&mut self, ending: &Ending, origin: &Origin) {
        self.wake_guard(origin);
        if self.group_kind != AgentGroup::Foreground || !origin.is_foreground(self.group()) {
            return;
        }
        origin.give_terminal(origin.group);
        // Ctrl-C reached only the agent's group. A script that runs us in a loop stops only if it gets the signal too.
        if let Ending::Signal(signal) = ending
            && let number @ (SIGINT | SIGQUIT) = signals::number(signal)
            && !self.passed_on.contains(&number)
        {
            let _ = signals::send_to_group(origin.guard, origin.group, number);
        }
    }
}
