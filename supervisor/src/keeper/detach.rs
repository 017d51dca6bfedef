//! Moves a run out of its launcher's reach: another session, and none of its descriptors.

use super::process::spawn;
use super::workers::probe_setup::ProbeSetup;
use super::{Run, supervise};
use crate::ipc::framing;
use crate::os;
use crate::os::stderr::print_message;
use crate::store::launch;
use anyhow::{Context, Result};
use loopwarden_model::Ending;
use loopwarden_probes::command;
use std::fs::File;
use std::io::{BufReader, IsTerminal, Seek, Write, stdin};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

/// What the launcher is told: that the agent started, or why not.
pub type Start = Result<(), (String, Ending)>;

/// A text of up to this size is copied, so that the file may change or go, and is kept for a later `retry`.
const LARGEST_COPIED_INPUT: u64 = 1 << 20;

/// Standard input, if it is a whole file. A pipe, or a file that is partly read, may feed the loop that starts the runs.
fn take_input(run: &Run) -> Result<Option<File>> {
    let Ok(mut input) = stdin().as_fd().try_clone_to_owned().map(File::from) else { return Ok(None) };
    let found = input.metadata()?;
    if !found.is_file() || input.stream_position()? > 0 {
        if rustix::io::ioctl_fionread(&input).is_ok_and(|waiting| waiting > 0) && !input.is_terminal() {
            print_message("a detached run takes only a whole file as its input, as in: run --detach -- CMD <FILE");
        }
        return Ok(None);
    }
    if found.len() > LARGEST_COPIED_INPUT {
        return Ok(Some(input));
    }
    let mut content = vec![0; usize::try_from(found.len())?];
    input.read_exact_at(&mut content, 0).context("cannot read standard input")?;
    if let Some((home, text)) = run.recorder.home().zip(str::from_utf8(&content).ok()) {
        // Without the copy, only a `retry` that cannot resume the conversation lacks its input.
        let _ = launch::store_input(home, &run.opening.id, text);
    }
    Ok(Some(command::file_of(&content)?))
}

/// Prints the run's id once the agent has started.
pub fn detach(mut run: Run, probe_setup: ProbeSetup) -> Result<Ending> {
    run.connections.input = take_input(&run)?;
    let (launchers_end, keepers_end) = UnixStream::pair()?;
    if os::fork()?.is_none() {
        drop(launchers_end);
        nix::unistd::setsid()?;
        crate::os::platform::name_as_background();
        spawn::release_descriptors(false);
        nix::unistd::dup2_stderr(std::io::stdout())?;
        run.connections.launcher = Some(keepers_end);
        return supervise(run, probe_setup);
    }
    drop(keepers_end);
    match framing::receive::<Start>(&mut BufReader::new(launchers_end)).context("the detached run could not start")? {
        Ok(()) => {
            let _ = writeln!(std::io::stdout(), "{}", run.opening.id);
            Ok(Ending::Code(0))
        }
        Err((reason, exit)) => {
            print_message(reason);
            Ok(exit)
        }
    }
}
