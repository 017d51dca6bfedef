//! Starts the agent as the launcher would have, apart from a few variables and the pipes that we relay.

use super::Run;
use super::job::{Job, Origin, Seat};
use super::relay::{self, Stream};
use super::terminal::Pty;
use crate::os::{self, Placement};
use loopwarden_model::Ending;
use loopwarden_probes::processes::Entry;
use nix::unistd::{Pid, dup2_stdin, dup2_stdout, setpgid};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::Command;

pub struct Started {
    pub job: Job,
    pub streams: Vec<Stream>,
    pub pty: Option<Pty>,
    pub at: jiff::Timestamp,
}

pub struct Failure {
    pub reason: String,
    pub exit: Ending,
}

pub fn agent(run: &Run, origin: &Origin, pty: Option<Pty>) -> Result<Started, Failure> {
    let program = run.arguments[0].display();
    let own_failure =
        |error| Failure { reason: format!("cannot prepare to start {program}: {error}"), exit: Ending::REFUSED };
    let mut command = command(run);
    let (streams, seat) = connect(&mut command, run, origin, pty.as_ref()).map_err(own_failure)?;
    let at = jiff::Timestamp::now();
    let child = command.spawn().map_err(|error| {
        let (why, exit) = match error.kind() {
            io::ErrorKind::NotFound => ("not found".to_owned(), Ending::NOT_FOUND),
            _ => (error.to_string(), Ending::NOT_EXECUTABLE),
        };
        Failure { reason: format!("cannot start {program}: {why}"), exit }
    })?;
    let_go_of_descriptors(false);
    let agent = Entry::read(child.id().cast_signed()).ok_or_else(|| own_failure(io::Error::other("/proc hides it")))?;
    Ok(Started { job: Job::new(agent.id, seat), streams, pty, at })
}

fn command(run: &Run) -> Command {
    let mut command = Command::new(&run.arguments[0]);
    let steps = run.recorder.home().map_or_else(|| "/dev/null".into(), |home| home.steps_file(&run.opening.id));
    command.args(&run.arguments[1..]).env("LOOPWARDEN_STEPS", steps).envs([
        ("LOOPWARDEN_RUN", run.opening.id.as_str()),
        ("LOOPWARDEN_TASK", &run.opening.task),
        ("LOOPWARDEN_ATTEMPT", "1"),
        ("TRACEPARENT", &run.opening.traceparent),
    ]);
    if let Some(folder) = &run.private_tmux {
        // Inside a pane, TMUX would lead back to the user's server.
        command.env("TMUX_TMPDIR", folder).env_remove("TMUX").env_remove("TMUX_PANE");
    }
    if run.wants_pty && std::env::var_os("TERM").is_none() {
        command.env("TERM", "xterm-256color");
    }
    command
}

/// Also moves the keeper out of the launcher's group, so that a KILL to that group leaves it to sweep.
fn connect(command: &mut Command, run: &Run, origin: &Origin, pty: Option<&Pty>) -> io::Result<(Vec<Stream>, Seat)> {
    if let Some(pty) = pty {
        nix::unistd::setsid()?;
        rustix::process::ioctl_tiocsctty(&pty.slave)?;
        command.stdin(pty.slave.try_clone()?).stdout(pty.slave.try_clone()?).stderr(pty.slave.try_clone()?);
        os::start_as_inherited(command, run.inherited, Placement::Lead(pty.slave.as_fd()), true);
        let destination = (!run.opening.detached).then(|| io::stdout().as_fd().try_clone_to_owned()).transpose()?;
        return Ok((
            vec![Stream { source: pty.master.try_clone()?, destination: destination.map(File::from) }],
            Seat::OwnTerminal,
        ));
    }
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    let (placement, seat) = match origin.terminal() {
        Some(terminal) => (Placement::Lead(terminal.as_fd()), Seat::Foreground),
        None => (Placement::Join(origin.group), Seat::WithLauncher),
    };
    os::start_as_inherited(command, run.inherited, placement, false);
    Ok((relay::interpose(command)?, seat))
}

/// Leaves the launcher's descriptors to the agent, so that their other ends see it close them.
/// Standard error stays, for our own messages.
pub fn let_go_of_descriptors(keep_console: bool) {
    os::close_inherited_descriptors();
    if !keep_console && let Ok(nothing) = File::options().read(true).write(true).open("/dev/null") {
        let _ = dup2_stdin(&nothing).and_then(|()| dup2_stdout(&nothing));
    }
}
