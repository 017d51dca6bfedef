//! One hook's connection. Its own thread reads and examines the event, so that no call holds up the event loop.

use super::call_reader::CallReader;
use crate::ipc::control::{HookReply, LARGEST_HOOK_EVENT};
use crate::ipc::framing;
use crate::keeper::events::{Event, Events};
use loopwarden_model::ProposedCall;
use loopwarden_probes::agents::hooks::{EventKind, HookEvent, HookOutput};
use loopwarden_probes::isolation::{Panics, Probe};
use loopwarden_probes::processes::{Entry, own_pid};
use nix::poll::{PollFd, PollFlags, poll};
use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// The event loop writes the replies, and a hook that is stopped does not read them.
const WRITE_WITHIN: Duration = Duration::from_secs(1);
const MOST_ANCESTORS: usize = 16;

/// A hook that waits for the keeper. Dropping it ends the wait.
pub struct Hook {
    pub event: HookEvent,
    pub call: ProposedCall,
    /// The commands of the call that are in `risk.ask`, redacted.
    pub asked: Vec<String>,
    /// The hook's ancestors, nearest first, for an event that is about one agent.
    pub callers: Vec<i32>,
    client: UnixStream,
}

impl Hook {
    /// Returns whether the hook was still there.
    pub fn finish(self, output: Option<&HookOutput<'_>>) -> bool {
        let text = output.map(|output| self.event.output(output)).unwrap_or_default();
        !self.is_gone() && framing::send(&self.client, &HookReply::Print(text)).is_ok()
    }

    pub fn keep_waiting(&self, at_most: Duration, otherwise: Option<&HookOutput<'_>>) {
        let otherwise = otherwise.map(|output| self.event.output(output)).unwrap_or_default();
        let _ = framing::send(&self.client, &HookReply::Wait { at_most, otherwise });
    }

    /// A hook sends nothing after its event, so its socket is readable only once it has closed.
    pub fn is_gone(&self) -> bool {
        poll(&mut [PollFd::new(self.client.as_fd(), PollFlags::POLLIN)], 0u8) == Ok(1)
    }
}

impl Drop for Hook {
    fn drop(&mut self) {
        let _ = self.client.shutdown(Shutdown::Write);
    }
}

fn ancestors(client: &UnixStream) -> Vec<i32> {
    let parent = |pid: &i32| Some(Entry::read(*pid)?.parent).filter(|parent| *parent != own_pid());
    std::iter::successors(crate::os::platform::pid_of_peer(client), parent).take(MOST_ANCESTORS).collect()
}

pub fn serve(mut stream: BufReader<UnixStream>, length: u64, reader: &CallReader, events: &Events) -> io::Result<()> {
    let mut payload = Vec::new();
    stream.by_ref().take(length.min(LARGEST_HOOK_EVENT)).read_to_end(&mut payload)?;
    let Some(event) = HookEvent::parse(&payload) else { return Ok(()) };
    let (kind, client) = (event.kind, stream.get_ref().try_clone()?);
    client.set_write_timeout(Some(WRITE_WITHIN))?;
    // A bug in the reader lets the call through.
    let (call, asked) = Panics::default().catch(Probe::RISKY_COMMANDS, || reader.read(&event)).unwrap_or_default();
    let is_about_agent = matches!(kind, EventKind::SessionStarted | EventKind::DialogOpened);
    let (id, callers) = (call.id, if is_about_agent { ancestors(&client) } else { Vec::new() });
    let may_be_held = call.needs_approval.is_some();
    events.send(Event::HookCalled(Box::new(Hook { event, call, asked, callers, client })));
    if may_be_held {
        stream.get_ref().set_read_timeout(None)?;
        let _until_it_closes = io::copy(&mut stream, &mut io::sink());
        events.send(Event::HookEnded(id));
    }
    Ok(())
}
