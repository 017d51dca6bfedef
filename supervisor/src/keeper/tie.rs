//! The line between guard and keeper. Its closing tells each that the other has died.

use crate::signals::Arrival;
use loopwarden_model::{Ending, ProcessId};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

#[derive(Debug, Serialize, Deserialize)]
pub enum Word {
    /// To the keeper: the guard got this signal.
    Signal(Arrival),
    /// To the guard: pass on every signal that has come. The guard then says it back.
    CatchUp,
    /// To the guard: the agent stopped, so stop too. With `whole_group`, so does the launcher's process group.
    Suspend { agent: ProcessId, signal: i32, whole_group: bool },
    /// To the guard: the run is closed.
    Finished(Ending),
}

pub enum Heard {
    Word(Word),
    Nothing,
    Gone,
}

#[derive(Clone)]
pub struct Tie(Arc<OwnedFd>);

impl Tie {
    pub fn pair() -> nix::Result<(Self, Self)> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let (one, other) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok((Self(Arc::new(one)), Self(Arc::new(other))))
    }

    /// Never waits: a peer that is hundreds of words behind is stopped or dead.
    pub fn send(&self, word: &Word) {
        let _ = send(self.0.as_raw_fd(), &serde_json::to_vec(word).unwrap_or_default(), MsgFlags::MSG_NOSIGNAL);
    }

    pub fn listen(&self) -> Heard {
        let mut packet = [0; 4096];
        match recv(self.0.as_raw_fd(), &mut packet, MsgFlags::empty()) {
            Ok(0) => Heard::Gone,
            Ok(length) => serde_json::from_slice(&packet[..length]).map_or(Heard::Nothing, Heard::Word),
            // The peer died with words unread, which is reported ahead of the words that it sent.
            Err(Errno::ECONNRESET) => self.listen(),
            Err(_) => Heard::Nothing,
        }
    }
}

impl AsFd for Tie {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
