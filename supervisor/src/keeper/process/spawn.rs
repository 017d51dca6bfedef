//! Starts the agent as the launcher would have, apart from a few variables and the pipes that we relay.

use super::job_control::{AgentGroup, AgentProcess, Origin};
use super::trace::Tracer;
use crate::keeper::Run;
use crate::keeper::io::relay::{self, AgentOutput, Stream};
use crate::keeper::io::terminal::Pty;
use crate::os::{self, Placement};
use loopwarden_model::{AgentKind, Ending, Finding, Mode};
use loopwarden_policies::TraceMode;
use loopwarden_probes::forensics::FailedSyscall;
use loopwarden_probes::processes;
use nix::errno::Errno;
use nix::unistd::{Pid, dup2_stdin, dup2_stdout, setpgid};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

pub struct Started {
    pub agent: AgentProcess,
    pub streams: Vec<Stream>,
    pub pty: Option<Pty>,
    pub kept: Option<Descriptors>,
    pub at: jiff::Timestamp,
    /// Why there is no trace, though policy wants one.
    pub untraced: Option<Errno>,
}

/// The agent's standard descriptors, kept for its later attempts.
pub struct Descriptors {
    files: [File; 3],
    /// The position of a file on standard input, to which each attempt goes back.
    input_offset: Option<u64>,
}

impl Descriptors {
    pub fn keep(mut files: [File; 3]) -> Self {
        Self { input_offset: files[0].stream_position().ok(), files }
    }

    pub fn output(&self) -> &File {
        &self.files[1]
    }

    /// A resumed conversation has already read its input, so it gets none unless that is a terminal.
    pub fn connect(&mut self, command: &mut Command, is_resumed: bool) -> io::Result<()> {
        let [input, output, errors] = &mut self.files;
        if let Some(offset) = self.input_offset {
            let _ = input.seek(io::SeekFrom::Start(offset));
        }
        let input = if is_resumed && !input.is_terminal() { Stdio::null() } else { input.try_clone()?.into() };
        command.stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        Ok(())
    }
}

pub struct SpawnError {
    pub reason: String,
    pub exit: Ending,
    pub finding: Option<Box<Finding>>,
}

pub fn first_attempt(run: &Run, origin: &Origin, pty: Option<Pty>, tracer: &mut Tracer) -> Result<Started, SpawnError> {
    let program = run.arguments[0].display();
    let setup_error = |error| SpawnError {
        reason: format!("cannot prepare to start {program}: {error}"),
        exit: Ending::REFUSED,
        finding: None,
    };
    let resumed = run.briefing.as_ref().and_then(|message| run.resume_command(message));
    let mut command = command(run, resumed.as_ref().unwrap_or(&run.arguments), 1);
    command.envs(run.briefing.iter().flat_map(|message| run.write_feedback(message)));
    let (streams, mut standard, agent_group) = connect(&mut command, run, origin, pty.as_ref()).map_err(setup_error)?;
    standard.connect(&mut command, resumed.is_some()).map_err(setup_error)?;
    // The descriptors are kept only if needed, since their readers see no end of file while we hold them.
    let can_be_told = run.policy.restart.any_command || run.opening.agent != AgentKind::Custom;
    let may_start_again = run.opening.mode == Mode::Enforce && can_be_told && run.policy.may_start_again();
    let kept = Some(standard).filter(|_| may_start_again || run.opening.detached);
    let at = jiff::Timestamp::now();
    let (child, go, mut exec_error) = fork_waiting(command).map_err(setup_error)?;
    // Out of the launcher's group, so that a KILL to that group leaves the keeper to sweep.
    let _leads_a_session = setpgid(Pid::from_raw(0), Pid::from_raw(0));
    let mode = if run.connections.has_skipped_trace { TraceMode::Off } else { run.policy.trace.mode };
    let untraced = Tracer::attach(child, mode).map(|attached| *tracer = attached).err();
    drop(go);
    tracer.follow_until_exec(child);
    let mut errno = [0; 4];
    if exec_error.read_exact(&mut errno).is_ok() {
        let errno = Errno::from_raw(i32::from_ne_bytes(errno));
        let (why, exit) = if errno == Errno::ENOENT {
            ("not found", Ending::NOT_FOUND)
        } else {
            (errno.desc(), Ending::NOT_EXECUTABLE)
        };
        let finding = FailedSyscall::of_start(&run.arguments[0], errno).map(Box::new);
        // Collected here, so that the terminal can be taken back from its group.
        let _ = nix::sys::wait::waitpid(child, None);
        return Err(SpawnError { reason: format!("cannot start {program}: {why}"), exit, finding });
    }
    release_descriptors(false);
    let agent = processes::adopt(child.as_raw()).ok_or_else(|| setup_error(io::Error::other("/proc hides it")))?;
    Ok(Started { agent: AgentProcess::new(agent, agent_group), streams, pty, kept, at, untraced })
}

/// The child execs once the first pipe closes, so that the trace misses nothing. The second pipe brings exec's errno.
fn fork_waiting(mut command: Command) -> io::Result<(Pid, io::PipeWriter, io::PipeReader)> {
    let ((mut wait, go), (exec_error, mut report)) = (io::pipe()?, io::pipe()?);
    if let Some(child) = os::fork()? {
        return Ok((child, go, exec_error));
    }
    drop(go);
    let _ = wait.read(&mut [0]);
    let _ = report.write_all(&command.exec().raw_os_error().unwrap_or(nix::libc::EINVAL).to_ne_bytes());
    os::abandon_child()
}

/// Variables to set. One with no value is removed.
pub type Environment = Vec<(OsString, Option<OsString>)>;

/// The variables that every process of the run gets. A helper run's processes keep those of the run that started it.
pub fn environment(run: &Run, attempt: u32) -> Environment {
    let steps = run.recorder.home().map_or_else(|| "/dev/null".into(), |home| home.steps_file(&run.opening.id));
    let own = [
        ("LOOPWARDEN_RUN", Some(run.opening.id.as_str().into())),
        ("LOOPWARDEN_TASK", Some(run.opening.task.clone().into())),
        ("LOOPWARDEN_ATTEMPT", Some(attempt.to_string().into())),
        ("LOOPWARDEN_STEPS", Some(steps.into())),
        (
            "LOOPWARDEN_PAYLOAD",
            run.recorder.home().map(|home| home.payload(&run.opening.id)).filter(|file| file.exists()).map(Into::into),
        ),
        ("LOOPWARDEN_FEEDBACK", None),
        ("LOOPWARDEN_MESSAGE", None),
        ("TRACEPARENT", Some(loopwarden_telemetry::trace_context::for_agent(&run.opening, attempt).into())),
    ];
    // A detached run outlives the gateway of the run around it.
    let restored = crate::gateway::restored_variables().into_iter().filter(|_| run.opening.detached);
    let own = own.into_iter().filter(|_| !run.is_helper).map(|(name, value)| (name.into(), value));
    own.chain(restored.map(|(name, value)| (name.into(), value.map(Into::into)))).collect()
}

pub fn apply(command: &mut Command, environment: Environment) {
    for (name, value) in environment {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

pub fn command(run: &Run, arguments: &[OsString], attempt: u32) -> Command {
    let mut command = Command::new(&arguments[0]);
    apply(command.args(&arguments[1..]), environment(run, attempt));
    command.envs(run.connections.routing.clone());
    if processes::is_portable() {
        // A detached run's orphans do not belong to the runs around it.
        let around = std::env::var(processes::MARK).ok().filter(|_| !run.opening.detached);
        command.env(processes::MARK, format!("{} {}", run.opening.id, around.unwrap_or_default()).trim_end());
    }
    if let Some(folder) = &run.private_tmux {
        // Inside a pane, TMUX would lead back to the user's server.
        command.env("TMUX_TMPDIR", folder).env_remove("TMUX").env_remove("TMUX_PANE");
    }
    if run.wants_pty && std::env::var_os("TERM").is_none() {
        command.env("TERM", "xterm-256color");
    }
    command
}

fn connect(
    command: &mut Command,
    run: &Run,
    origin: &Origin,
    pty: Option<&Pty>,
) -> io::Result<(Vec<Stream>, Descriptors, AgentGroup)> {
    if let Some(pty) = pty {
        nix::unistd::setsid()?;
        rustix::process::ioctl_tiocsctty(&pty.slave)?;
        let input = run.connections.input.as_ref().unwrap_or(&pty.slave).try_clone()?;
        let standard = Descriptors::keep([input, pty.slave.try_clone()?, pty.slave.try_clone()?]);
        os::start_as_inherited(command, run.inherited, Placement::Lead(pty.slave.as_fd()), true);
        let destination = (!run.opening.detached).then(|| io::stdout().as_fd().try_clone_to_owned()).transpose()?;
        return Ok((
            vec![Stream {
                source: AgentOutput::new(pty.master.try_clone()?),
                destination: destination.map(File::from),
                is_errors: false,
            }],
            standard,
            AgentGroup::OwnTerminal,
        ));
    }
    let (placement, agent_group) = match origin.terminal() {
        Some(terminal) => (Placement::Lead(terminal.as_fd()), AgentGroup::Foreground),
        None => (Placement::Join(origin.group), AgentGroup::WithLauncher),
    };
    os::start_as_inherited(command, run.inherited, placement, false);
    let (streams, [output, errors]) = relay::interpose()?;
    Ok((streams, Descriptors::keep([io::stdin().as_fd().try_clone_to_owned()?.into(), output, errors]), agent_group))
}

/// Leaves the launcher's descriptors to the agent, so that their other ends see it close them.
/// Standard error stays, for our own messages.
pub fn release_descriptors(keep_console: bool) {
    os::close_inherited_descriptors();
    if !keep_console && let Ok(nothing) = File::options().read(true).write(true).open("/dev/null") {
        let _ = dup2_stdin(&nothing).and_then(|()| dup2_stdout(&nothing));
    }
}
