//! Serves the run's socket, on which commands such as `stop` and `attach` reach it.

use super::hooks::{self, CallReader};
use super::terminal::Terminal;
use crate::ipc::control::{ANSWER_WITHIN, Reply, Request};
use crate::ipc::framing;
use crate::keeper::events::{Event, Events};
use loopwarden_probes::processes;
use std::io::{self, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;

pub fn serve(
    listener: &UnixListener,
    events: &Events,
    terminal: Option<&Arc<Terminal>>,
    calls: Option<&Arc<CallReader>>,
) {
    for client in listener.incoming() {
        let Ok(client) = client else {
            // Most likely out of descriptors, and trying again at once would fail too.
            thread::sleep(ANSWER_WITHIN / 10);
            continue;
        };
        let (events, terminal, calls) = (events.clone(), terminal.cloned(), calls.cloned());
        let serve = move || serve_one(client, &events, terminal.as_deref(), calls.as_deref());
        let _ = crate::keeper::spawn_thread("control client", serve);
    }
}

pub fn sender(client: &UnixStream) -> Option<loopwarden_model::Process> {
    crate::os::platform::pid_of_peer(client).map(processes::describe)
}

fn serve_one(
    client: UnixStream,
    events: &Events,
    terminal: Option<&Terminal>,
    calls: Option<&CallReader>,
) -> io::Result<()> {
    client.set_read_timeout(Some(ANSWER_WITHIN))?;
    let mut stream = BufReader::new(client.try_clone()?);
    match (framing::receive(&mut stream), terminal) {
        (Some(Request::Attach), Some(terminal)) => {
            framing::send(&client, &Reply::Ok(()))?;
            terminal.attach(stream)
        }
        (Some(Request::Hook { length }), _) => {
            calls.map_or(Ok(()), |calls| hooks::serve(stream, length, calls, events))
        }
        (Some(request), _) => {
            let by = sender(&client);
            events.send(Event::Command { request, by, client });
            Ok(())
        }
        (None, _) => framing::send(&client, &Reply::Err("the run's keeper does not know this request".to_owned())),
    }
}
