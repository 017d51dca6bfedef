//! The one loop that owns a run's state. Other threads send it events; it tells the engine and does as that decides.

use super::Run;
use super::admission::directives::Turn;
use super::process::guard_channel::{GuardChannel, GuardMessage};
use super::process::job_control::{AgentGroup, AgentProcess, Origin};
use super::process::pause::Pause;
use super::process::sparing::Sparing;
use super::process::sweep::Sweep;
use super::restart::Descriptors;
use super::workers::Workers;
use super::workers::helper_run::HelperRun;
use super::workers::probes;
use crate::checkpoint::Occasion;
use crate::gateway::Gateway;
use crate::ipc::control::Request;
use crate::os::signals::{self, ReceivedSignal};
use loopwarden_model::{
    Action, AttemptReview, Directive, Ending, Incident, IncidentKind, Mode, Observation, Process, ProcessId, Role,
    State,
};
use loopwarden_probes::forensics::Refusal;
use nix::libc::{SIGCONT, SIGHUP, SIGINT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
use rustix::process::WaitStatus;
use std::io::IsTerminal;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

const MOST_EVENTS_WAITING: usize = 256;
/// TERM and HUP wait this long at most for the checkpoint that goes first.
const LONGEST_HOLD: Duration = Duration::from_secs(2);

pub enum Event {
    Signal(ReceivedSignal),
    AgentChanged(WaitStatus),
    Refused(Refusal),
    GuardCaughtUp,
    GuardDied,
    Observed(Observation),
    Directed(Directive),
    StartedAgain(std::io::Result<(ProcessId, jiff::Timestamp)>),
    Reviewed(AttemptReview),
    Command {
        request: Request,
        by: Option<Process>,
        client: UnixStream,
    },
    /// Under `--pty`, nobody reads the output any more.
    ConsoleLost,
    Finished(Work),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Checkpoint,
    Check,
    Watcher,
    Look,
    Relay,
    Log,
    GuardsAnswer,
    Scope,
    HelperRun,
    Start,
}

#[derive(Clone)]
pub struct Events(SyncSender<Event>);

impl Events {
    pub fn send(&self, event: Event) {
        // The conductor leaves only when the run is closed.
        let _ = self.0.send(event);
    }

    pub fn report(&self, observations: impl IntoIterator<Item = Observation>) {
        for observation in observations {
            self.send(Event::Observed(observation));
        }
    }

    /// For what is better lost than waited for.
    pub fn offer(&self, event: Event) {
        let _ = self.0.try_send(event);
    }
}

pub fn channel() -> (Events, Receiver<Event>) {
    let (sender, inbox) = sync_channel(MOST_EVENTS_WAITING);
    (Events(sender), inbox)
}

/// What first brought the attempt to its end.
#[derive(Clone, PartialEq)]
pub enum End {
    NeverStarted,
    AgentEnded(Ending),
    Stopped,
    SupervisorDied,
}

pub struct EventLoop {
    pub run: Run,
    pub origin: Origin,
    inbox: Receiver<Event>,
    pub workers: Workers,
    pub guard: Option<GuardChannel>,
    pub agent_process: Option<AgentProcess>,
    pub sparing: Sparing,
    pub sweeps: Vec<Sweep>,
    pub end: Option<End>,
    /// When someone outside last asked the run to end.
    pub asked_to_end: Option<Instant>,
    pub pause: Option<Pause>,
    pub gateway: Option<Arc<Gateway>>,
    pub streams: Option<Descriptors>,
    /// Where the attempt that is being started sits.
    pub agent_group: AgentGroup,
    pub turn: Option<Turn>,
    pub helper: Option<HelperRun>,
    pub aftermath: Option<AttemptReview>,
    /// What the next attempt is told, once the engine wants one.
    pub next_message: Option<String>,
    /// An agent has taken a step or had an answer.
    pub has_progressed: bool,
    /// Signals that wait for a checkpoint or a start, and when they stop waiting.
    held: Option<(Vec<ReceivedSignal>, Instant)>,
}

impl EventLoop {
    pub fn new(
        run: Run,
        origin: Origin,
        (events, inbox): (Events, Receiver<Event>),
        guard: Option<GuardChannel>,
    ) -> Self {
        let (by_policy, private_tmux) = (run.policy.sweep.spare.clone(), run.private_tmux.clone());
        let sparing = Sparing { by_policy, private_tmux, agent: None, foreign: Vec::new() };
        let (workers, sweeps) = (Workers::new(events), Vec::new());
        Self {
            run,
            origin,
            inbox,
            workers,
            guard,
            agent_process: None,
            sparing,
            sweeps,
            end: None,
            asked_to_end: None,
            pause: None,
            gateway: None,
            streams: None,
            agent_group: AgentGroup::WithLauncher,
            turn: None,
            helper: None,
            aftermath: None,
            next_message: None,
            has_progressed: false,
            held: None,
        }
    }

    /// Takes events and keeps the timers while `condition` holds, for `limit` at most.
    pub fn work_while(&mut self, limit: Option<Duration>, condition: impl Fn(&Self) -> bool) {
        let give_up_at = limit.map(|limit| Instant::now() + limit);
        loop {
            self.keep_timers();
            let now = Instant::now();
            if !condition(self) || give_up_at.is_some_and(|at| at <= now) {
                return;
            }
            let timers = [
                give_up_at,
                self.turn_is_due(),
                self.run.recorder.next_deadline(),
                self.held.as_ref().map(|(_, until)| *until),
            ];
            let next = timers.into_iter().chain(self.sweeps.iter().map(|sweep| sweep.due)).flatten().min();
            if let Ok(event) =
                self.inbox.recv_timeout(next.map_or(Duration::MAX, |next| next.saturating_duration_since(now)))
            {
                self.take(event);
            }
        }
    }

    fn keep_timers(&mut self) {
        let now = Instant::now();
        if self.run.recorder.next_deadline().is_some_and(|deadline| deadline <= now) {
            let actions = self.run.recorder.advance();
            self.carry_out(actions);
        }
        self.ask_for_admission_if_due();
        let is_ready = !self.workers.is_busy_with(Work::Checkpoint) && !self.workers.is_busy_with(Work::Start);
        if let Some((signals, _)) = self.held.take_if(|(_, until)| is_ready || *until <= now) {
            for received in &signals {
                self.pass_on(received);
            }
        }
        let due = self.sweeps.iter_mut().filter(|sweep| sweep.due.is_some_and(|due| due <= now));
        let receipts: Vec<_> = due.flat_map(Sweep::step).collect();
        self.sweeps.retain(|sweep| sweep.due.is_some());
        for receipt in receipts {
            self.observe(receipt);
        }
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Signal(received) => self.take_signal(received),
            Event::AgentChanged(status) => self.follow_agent(status),
            Event::Refused(refusal) => self.workers.ask_watcher(probes::Request::Examine(refusal)),
            Event::GuardCaughtUp => self.workers.finished(Work::GuardsAnswer),
            Event::GuardDied => {
                self.guard = None;
                self.workers.finished(Work::GuardsAnswer);
                self.supervisor_died(Role::Guard, None);
            }
            Event::Observed(observation) => self.observe(observation),
            Event::Directed(directive) => self.follow(directive),
            Event::StartedAgain(started) => self.started_again(started),
            Event::Reviewed(aftermath) => self.aftermath = Some(aftermath),
            Event::Command { request, by, client } => self.obey(request, by, client),
            Event::ConsoleLost => self.pass_on(&ReceivedSignal { number: SIGHUP, sender: None, from_kernel: true }),
            Event::Finished(work) => self.workers.finished(work),
        }
    }

    pub fn observe(&mut self, observation: Observation) {
        if let Observation::WorktreeEntered(repository) = &observation {
            self.run.enter_worktree(repository);
            self.workers.move_checkpoints(&self.run);
        }
        // Not only at the end, when an orchestrator may have removed the worktree.
        if matches!(
            observation,
            Observation::StepTaken { .. }
                | Observation::EvidenceSeen { .. }
                | Observation::SignalReceived { .. }
                | Observation::AttemptEnded { .. }
                | Observation::SupervisorDied { .. }
        ) {
            self.run.read_branch();
        }
        self.tell_the_fleet(&observation);
        let actions = self.run.recorder.observe(observation);
        self.carry_out(actions);
    }

    fn carry_out(&mut self, actions: Vec<Action>) {
        for action in actions {
            match action {
                Action::OpenIncident(Incident { kind, summary, .. })
                | Action::MoveIncident { kind, summary, tier: 1, .. }
                    if self.run.opening.mode != Mode::Child =>
                {
                    // Whoever is at the terminal can see for themselves what waits for them there.
                    let is_on_screen = matches!(kind, IncidentKind::NeedsHuman | IncidentKind::Silence);
                    if !is_on_screen || !std::io::stderr().is_terminal() {
                        self.run.recorder.stderr.print(summary);
                    }
                }
                Action::SetStatus { agent: None, status } if status.state == State::Parked => {
                    self.run.recorder.stderr.print(format!("the run is parked: {}", status.reason));
                }
                Action::AwaitAdmission { from, wait } => {
                    self.turn = Some(Turn::NotBefore(from.unwrap_or_else(jiff::Timestamp::now) + wait));
                }
                Action::StartAttempt { message, .. } => self.next_message = Some(message),
                Action::Send { agent, text } => self.send(agent, text),
                Action::Verify => self.verify(),
                Action::AskMediator { incident } => self.ask_mediator(&incident),
                Action::Freeze { reason } => self.freeze(reason),
                Action::Thaw => self.resume(),
                Action::Look => {
                    self.workers.expect(Work::Look);
                    self.workers.ask_watcher(probes::Request::Look);
                }
                Action::StopRun { .. } => self.end = self.end.take().or(Some(End::Stopped)),
                Action::StopProcess { process, .. } | Action::StopTool { process, .. } => {
                    let agent = matches!(action, Action::StopProcess { .. }).then_some(process);
                    let sparing = Sparing { agent, ..self.sparing.clone() };
                    self.workers.checkpoint(Occasion::Routine);
                    self.sweeps.push(Sweep::new(sparing, Some(process), Duration::ZERO, self.run.policy.run.grace.0));
                }
                Action::OpenIncident(_)
                | Action::MoveIncident { .. }
                | Action::ResolveIncident { .. }
                | Action::SetStatus { .. }
                | Action::SetHealth { .. }
                | Action::Withhold { .. } => {}
            }
        }
    }

    pub fn supervisor_died(&mut self, role: Role, ending: Option<Ending>) {
        self.asked_to_end = Some(Instant::now());
        self.observe(Observation::SupervisorDied { role, ending, launcher: self.run.opening.launcher.clone() });
        self.end.get_or_insert(End::SupervisorDied);
    }

    fn take_signal(&mut self, received: ReceivedSignal) {
        if !matches!(received.number, SIGWINCH | SIGURG | SIGCONT | SIGTSTP | SIGTTIN | SIGTTOU) {
            self.observe(Observation::SignalReceived {
                signal: signals::name(received.number),
                sender: received.sender.clone(),
            });
        }
        if signals::name(received.number).asks_to_end() {
            self.asked_to_end = Some(Instant::now());
        }
        if matches!(received.number, SIGTERM | SIGHUP)
            && self.held.is_none()
            && self.workers.checkpoint(Occasion::Teardown)
        {
            self.hold_signals();
        }
        match &mut self.held {
            Some((signals, _)) => signals.push(received),
            None => self.pass_on(&received),
        }
    }

    pub fn hold_signals(&mut self) {
        self.held.get_or_insert((Vec::new(), Instant::now() + LONGEST_HOLD));
    }

    pub fn pass_on(&mut self, received: &ReceivedSignal) {
        if let Some(agent_process) = &mut self.agent_process {
            agent_process.pass_on(received, &self.origin);
        }
        // A frozen agent could not answer.
        if matches!(received.number, SIGTERM | SIGHUP | SIGINT | SIGCONT) {
            self.resume();
        }
    }

    fn follow_agent(&mut self, status: WaitStatus) {
        let Some(agent_process) = &mut self.agent_process else { return };
        if let Some(ending) = signals::ending(status) {
            agent_process.ended(&ending, &self.origin);
            self.agent_process = None;
            if self.end.is_some() {
                return self.observe(Observation::AttemptEnded { ending });
            }
            // A signal to the launcher's whole group may have ended the agent before the guard could report it.
            if let Some(guard) = &self.guard {
                guard.send(&GuardMessage::CatchUp);
                self.workers.expect(Work::GuardsAnswer);
            }
            self.end = Some(End::AgentEnded(ending));
        } else if let Some(signal) = status.stopping_signal() {
            if self.pause.is_none() && self.end.is_none() {
                if let Some(guard) = self.guard.as_ref().filter(|_| !self.run.opening.detached) {
                    agent_process.stopped(signal, &self.origin, guard);
                }
                self.pause = Some(Pause::default());
                self.observe(Observation::RunPaused {
                    reason: format!("the agent was stopped by {}", signals::name(signal)),
                });
            }
        } else {
            agent_process.continued(&self.origin);
            self.resume();
        }
    }

    pub fn resume(&mut self) {
        if let Some(pause) = self.pause.take() {
            pause.end();
            self.observe(Observation::RunResumed);
            self.workers.restart_checks();
        }
    }
}
