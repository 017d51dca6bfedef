//! Starts the agent again: in the same conversation where it can be resumed, and with a file that says why.

use super::event_loop::{End, EventLoop, Work};
use super::process::job_control::{AgentGroup, AgentProcess};
use super::process::spawn;
use crate::notify::Message;
use crate::os::{self, Placement};
use loopwarden_model::{Ending, Finding, FindingKind, Observation, ProcessId};
use loopwarden_probes::agents;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Seek};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

/// The agent's standard descriptors, kept for its later attempts.
pub struct Descriptors {
    files: [File; 3],
    /// Where a file on standard input stood.
    input_offset: Option<u64>,
}

impl Descriptors {
    pub fn keep(mut files: [File; 3]) -> Self {
        Self { input_offset: files[0].stream_position().ok(), files }
    }

    /// Whether the relays have taken all that was written.
    pub fn are_drained(&self) -> bool {
        let is_pipe = |file: &&File| {
            file.metadata().is_ok_and(|found| std::os::unix::fs::FileTypeExt::is_fifo(&found.file_type()))
        };
        self.files[1..]
            .iter()
            .filter(is_pipe)
            .all(|pipe| rustix::io::ioctl_fionread(pipe).is_ok_and(|waiting| waiting == 0))
    }

    /// A resumed conversation has had its input.
    pub fn connect(&mut self, command: &mut Command, is_resumed: bool) -> io::Result<()> {
        let [input, output, errors] = &mut self.files;
        self.input_offset.map(|offset| input.seek(io::SeekFrom::Start(offset)));
        let input = if is_resumed && !input.is_terminal() { Stdio::null() } else { input.try_clone()?.into() };
        command.stdin(input).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        Ok(())
    }
}

impl EventLoop {
    /// Notes which conversation the attempt had, and returns whether another attempt can go on with it or start it over.
    pub fn review_conversation(&mut self) -> bool {
        let report = &self.run.recorder.report;
        let own =
            report.agents.iter().rfind(|agent| agent.is_command && agent.pid == report.pids.map(|pids| pids.agent));
        let has_spoken = own.is_some_and(|agent| agent.prompts > 0);
        if self.run.conversation.is_some()
            && report.attempts > 1
            && !has_spoken
            && matches!(self.end, Some(End::AgentEnded(Ending::Code(1..))))
        {
            self.run.conversation = None;
            let lost = Finding::new(
                FindingKind::Changed,
                loopwarden_model::Basis::Inferred,
                "its conversation could not be resumed, so its history is lost",
            );
            self.observe(Observation::FindingMade(lost));
            return self.streams.is_some();
        }
        self.run.conversation =
            own.filter(|_| has_spoken).and_then(|agent| agent.conversation.clone()).or(self.run.conversation.take());
        self.streams.is_some() && self.run.resumed("").is_some()
    }

    /// The start is left to the first thread, whose children are the run's tree.
    pub fn start_again(&mut self, message: &str) {
        self.end = None;
        match self.next_command(message) {
            Ok(order) => {
                self.hold_signals();
                self.workers.expect(Work::Start);
                self.workers.spawner.as_ref().inspect(|spawner| spawner.start(order, self.run.policy.trace.mode));
                self.work_while(None, |run| run.workers.is_busy_with(Work::Start));
            }
            Err(error) => self.started_again(Err(error)),
        }
    }

    fn next_command(&mut self, message: &str) -> io::Result<Command> {
        let resumed = self.run.resumed(message);
        let mut command = spawn::command(
            &self.run,
            resumed.as_ref().unwrap_or(&self.run.arguments),
            self.run.recorder.report.attempts + 1,
        );
        command.envs(self.run.write_feedback(message));
        // An agent that moved to another worktree has its conversation there.
        self.run.moved_to().filter(|_| resumed.is_some()).map(|worktree| command.current_dir(worktree));
        let streams = self.streams.as_mut().ok_or_else(|| io::Error::other("its input and output were not kept"))?;
        streams.connect(&mut command, resumed.is_some())?;
        let terminal = if self.run.wants_pty { Some(&streams.files[0]) } else { self.origin.held_terminal() };
        self.agent_group = match terminal {
            Some(_) if self.run.wants_pty => AgentGroup::OwnTerminal,
            Some(_) => AgentGroup::Foreground,
            None => AgentGroup::WithLauncher,
        };
        let placement =
            terminal.map_or(Placement::Join(self.origin.group), |terminal| Placement::Lead(terminal.as_fd()));
        os::start_as_inherited(&mut command, self.run.inherited, placement, true);
        Ok(command)
    }

    pub fn started_again(&mut self, started: io::Result<(ProcessId, jiff::Timestamp)>) {
        self.workers.finished(Work::Start);
        match started {
            Ok((process, at)) => {
                self.workers.ask_watcher(super::workers::probes::Request::Follow(process, at));
                self.attempt_started(AgentProcess::new(process, self.agent_group));
            }
            Err(error) => {
                let reason = format!("cannot start {} again: {error}", self.run.arguments[0].display());
                self.run.recorder.stderr.print(reason.clone());
                self.observe(Observation::StartFailed { reason, exit: Ending::REFUSED });
                self.end = Some(End::NeverStarted);
            }
        }
    }
}

impl super::Run {
    pub(super) fn resumed(&self, message: &str) -> Option<Vec<OsString>> {
        agents::resumed(&self.arguments, self.conversation.as_ref()?, message)
    }

    /// Writes why the agent is started again, as text and as a message, and returns the variables that name the files.
    pub(super) fn write_feedback(&self, text: &str) -> Vec<(&'static str, OsString)> {
        let report = &self.recorder.report;
        let message = report.incidents.last().map(|incident| Message::of_run(report, incident, "retry", true));
        let message =
            message.and_then(|message| serde_json::to_string(&Message { text: text.to_owned(), ..message }).ok());
        let write = |(variable, name, content): (_, &str, Option<String>)| {
            let file = self.folder()?.join(name);
            std::fs::write(&file, content? + "\n").ok().map(|()| (variable, file.into()))
        };
        [
            ("LOOPWARDEN_FEEDBACK", "feedback.txt", Some(text.to_owned())),
            ("LOOPWARDEN_MESSAGE", "feedback.json", message),
        ]
        .into_iter()
        .filter_map(write)
        .collect()
    }
}
