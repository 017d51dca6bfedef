//! The socket between guard and keeper. When it closes, each knows that the other has died.

use crate::ipc::framing;
use crate::os::signals::ReceivedSignal;
use loopwarden_model::{Ending, ProcessId};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

#[derive(Debug, Serialize, Deserialize)]
pub enum GuardMessage {
    /// To the keeper: the guard got this signal.
    Signal(ReceivedSignal),
    /// To the guard: pass on every signal that has come. The guard then sends this message back.
    CatchUp,
    /// To the guard: the agent stopped, so stop too. With `whole_group`, so does the launcher's process group.
    Suspend { agent: ProcessId, signal: i32, whole_group: bool },
    /// To the guard: the run is closed.
    Finished(Ending),
}

pub enum Incoming {
    Message(GuardMessage),
    Nothing,
    Gone,
}

#[derive(Clone)]
pub struct GuardChannel(Arc<UnixStream>);

impl GuardChannel {
    pub fn pair() -> std::io::Result<(Self, Self)> {
        let (one, other) = UnixStream::pair()?;
        one.set_nonblocking(true).and_then(|()| other.set_nonblocking(true))?;
        Ok((Self(Arc::new(one)), Self(Arc::new(other))))
    }

    /// Never waits: a peer that is hundreds of messages behind is stopped or dead.
    pub fn send(&self, message: &GuardMessage) {
        let _ = framing::send(&self.0, message);
    }

    pub fn listen(&self) -> Incoming {
        let mut packet = [0; 4096];
        // One line at a time, so that the socket stays readable while more wait.
        let line = recv(self.0.as_raw_fd(), &mut packet, MsgFlags::MSG_PEEK).and_then(|waiting| {
            let end = framing::frame_length(&packet[..waiting]);
            if end == 0 { Ok(0) } else { recv(self.0.as_raw_fd(), &mut packet[..end], MsgFlags::empty()) }
        });
        match line {
            Ok(0) => Incoming::Gone,
            Ok(length) => framing::decode(&packet[..length]).map_or(Incoming::Nothing, Incoming::Message),
            // The peer died with messages unread. That error comes before the messages that the peer sent, so read on.
            Err(Errno::ECONNRESET) => self.listen(),
            Err(_) => Incoming::Nothing,
        }
    }
}

impl AsFd for GuardChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
