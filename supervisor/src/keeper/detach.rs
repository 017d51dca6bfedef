//! Moves a run out of its launcher's reach: another session, and none of its descriptors.

use super::process::spawn;
use super::workers::probe_setup::ProbeSetup;
use super::{Run, supervise};
use crate::ipc::framing;
use crate::os;
use crate::os::stderr::print_message;
use anyhow::{Context, Result};
use loopwarden_model::Ending;
use std::io::{BufReader, IsTerminal, Write, stdin};
use std::os::unix::net::UnixStream;

/// What the launcher is told: that the agent started, or why not.
pub type Start = Result<(), (String, Ending)>;

/// Prints the run's id once the agent has started.
pub fn detach(mut run: Run, probe_setup: ProbeSetup) -> Result<Ending> {
    if rustix::io::ioctl_fionread(stdin()).is_ok_and(|waiting| waiting > 0) && !stdin().is_terminal() {
        print_message("standard input does not reach a detached run; redirect it inside, as in: -- sh -c 'CMD <FILE'");
    }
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
