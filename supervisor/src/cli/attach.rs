//! `attach`: connects this terminal to a detached run's terminal.

use super::control::ask;
use super::{Target, print};
use crate::ipc::control::{Request, Typing};
use crate::ipc::framing;
use crate::keeper::SCREEN_RESET;
use crate::os::console::{self, RawMode};
use crate::os::stderr::print_message;
use crate::os::{self, signals};
use crate::store::ledger::Ledger;
use anyhow::Result;
use loopwarden_model::RunReport;
use nix::libc::{SIGCONT, SIGWINCH};
use nix::poll::PollTimeout;
use std::io::{BufRead, BufReader, IsTerminal, Write, stdin, stdout};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

/// Ctrl-], as a plain terminal sends it and as the two extended keyboard protocols do.
const DETACH_KEYS: [&[u8]; 3] = [b"\x1d", b"\x1b[93;5u", b"\x1b[27;5;93~"];

pub fn attach(target: &Target) -> Result<()> {
    let (id, mut keeper) = ask(target, &Request::Attach).map_err(|error| pane_of(target).unwrap_or(error))?;
    os::take_over_signals()?;
    let raw = RawMode::enter();
    let has_detached = relay(&mut keeper);
    if stdout().is_terminal() {
        stdout().write_all(&[SCREEN_RESET, b"\r\n"].concat())?;
    }
    drop(raw);
    print_message(if has_detached? {
        format!("detached from run {id}, which is still running")
    } else {
        format!("run {id} closed its terminal")
    });
    Ok(())
}

/// Where to look instead, for a live run that has no terminal of ours.
fn pane_of(target: &Target) -> Option<anyhow::Error> {
    let run = Ledger::open().ok()?.find(&target.run).ok().filter(RunReport::is_live)?;
    let pane = run.pane?;
    Some(anyhow::anyhow!("run {} has no terminal of ours, but it is in {pane}: `{}`", run.id, pane.attach))
}

/// Relays keys and output. Returns true if the user detached, and false if the run closed its terminal.
fn relay(keeper: &mut BufReader<UnixStream>) -> Result<bool> {
    let signals = signals::Receiver::new()?;
    let socket = keeper.get_ref().try_clone()?;
    let keyboard = stdin();
    let resize = || {
        if let Some((rows, columns)) = console::size() {
            let _ = framing::send(&socket, &Typing::Resize { rows, columns });
        }
    };
    resize();
    let mut input = Some(keyboard.as_fd());
    loop {
        let has_buffered = !keeper.buffer().is_empty();
        let timeout = if has_buffered { PollTimeout::ZERO } else { PollTimeout::NONE };
        let [has_output, has_keys] = signals.wait([Some(socket.as_fd()), input], timeout);
        if has_output || has_buffered {
            let output = keeper.fill_buf().unwrap_or_default();
            if output.is_empty() {
                return Ok(false);
            }
            print::raw(output)?;
            let length = output.len();
            keeper.consume(length);
        }
        if let Some(received) = signals.take() {
            match received.number {
                SIGWINCH | SIGCONT => resize(),
                _ => return Ok(true),
            }
        }
        if has_keys {
            let mut keys = [0; 4096];
            let length = nix::unistd::read(&keyboard, &mut keys).unwrap_or(0);
            let keys = &keys[..length];
            let detach_at = (0..length).find(|at| DETACH_KEYS.iter().any(|key| keys[*at..].starts_with(key)));
            let _ = framing::send(&socket, &Typing::Keys(keys[..detach_at.unwrap_or(length)].to_vec()));
            if detach_at.is_some() {
                return Ok(true);
            }
            // When piped input ends, stop polling it and keep showing output.
            input = input.filter(|_| length > 0);
        }
    }
}
