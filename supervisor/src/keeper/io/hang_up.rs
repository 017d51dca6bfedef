//! Reports that the launcher's terminal has closed.
//!
//! The kernel sends SIGHUP only to the session's leader and the foreground group. While the agent holds the terminal
//! under a script, no signal reaches us, and Claude Code and OpenCode answer theirs by exiting with status 0.

use crate::keeper::events::Events;
use loopwarden_model::Observation;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::fs::File;
use std::os::fd::AsFd;

/// The thread ends with the terminal or with the keeper.
pub fn watch(terminal: &File, events: Events) -> std::io::Result<()> {
    let terminal = terminal.try_clone()?;
    let wait = move || {
        let mut watched = [PollFd::new(terminal.as_fd(), PollFlags::empty())];
        while poll(&mut watched, PollTimeout::NONE) == Err(nix::errno::Errno::EINTR) {}
        let has_closed = watched[0].revents().is_some_and(|flags| flags.contains(PollFlags::POLLHUP));
        events.report(has_closed.then_some(Observation::TerminalClosed));
    };
    crate::keeper::spawn_thread("hang-up", wait).map(drop)
}
