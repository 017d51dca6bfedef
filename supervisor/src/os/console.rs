//! The user's terminal, while `--pty` or `attach` shows an agent's terminal on it.

use nix::poll::{PollFd, PollFlags, poll};
use rustix::termios::{OptionalActions, Termios, Winsize, tcgetattr, tcgetwinsize, tcsetattr};
use std::io::{stdin, stdout};
use std::os::fd::AsFd;

/// Passes every key through until it is dropped.
pub struct RawMode(Termios);

impl RawMode {
    /// `None` unless standard input is a terminal that we are in the foreground of.
    pub fn enter() -> Option<Self> {
        let before = tcgetattr(stdin()).ok().filter(|_| is_foreground())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

pub fn is_foreground() -> bool {
    // A group that lies outside our pid namespace shows as 0.
    nix::unistd::tcgetpgrp(stdin()).is_ok_and(|group| group.as_raw() != 0 && group == nix::unistd::getpgrp())
}

/// Rows and columns.
pub fn size() -> Option<(u16, u16)> {
    let size = tcgetwinsize(stdout()).or_else(|_| tcgetwinsize(stdin())).ok()?;
    (size.ws_row > 0 && size.ws_col > 0).then_some((size.ws_row, size.ws_col))
}

/// Whether a short write would go through without waiting.
pub fn has_room(destination: impl AsFd) -> bool {
    poll(&mut [PollFd::new(destination.as_fd(), PollFlags::POLLOUT)], 0u8) == Ok(1)
}

pub fn resize(terminal: impl AsFd, (ws_row, ws_col): (u16, u16)) {
    let _ = rustix::termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
}
