//! `hook`: what an agent CLI runs at its events. It passes the event to the run's keeper, and prints the reply.
//!
//! It never fails and prints no error, since a CLI may take either for a refusal.

use crate::ipc::control::{self, HookReply, LARGEST_HOOK_EVENT, Request};
use crate::ipc::framing;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

/// What a keeper that hangs costs each hook.
const KEEPER_ANSWERS_WITHIN: Duration = Duration::from_secs(5);

pub fn pass_on(run_folder: &Path) {
    let _ = ask_keeper(run_folder).and_then(|output| io::stdout().write_all(output.as_bytes()));
}

fn ask_keeper(run_folder: &Path) -> io::Result<String> {
    let mut event = Vec::new();
    io::stdin().take(LARGEST_HOOK_EVENT).read_to_end(&mut event)?;
    let keeper = control::connect(run_folder)?;
    keeper.set_write_timeout(Some(KEEPER_ANSWERS_WITHIN))?;
    keeper.set_read_timeout(Some(KEEPER_ANSWERS_WITHIN))?;
    (&keeper).write_all(&[framing::encode(&Request::Hook { length: event.len() as u64 })?, event].concat())?;
    let (mut replies, mut output) = (BufReader::new(&keeper), String::new());
    loop {
        match framing::receive(&mut replies) {
            Some(HookReply::Wait { at_most, otherwise }) => {
                output = otherwise;
                let _ = keeper.set_read_timeout(Some(at_most));
            }
            Some(HookReply::Print(text)) => return Ok(text),
            None => return Ok(output),
        }
    }
}
