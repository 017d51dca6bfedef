//! The keeper's one loop. It turns events into observations, and carries out the actions that the engine decides on.
//!
//! It keeps no lifecycle state. An action that takes time is a list of steps, each of which says what to wait for.

use super::admission::directives::AdmissionWait;
use super::events::{Event, Events, Work};
use super::io::hooks::Hooks;
use super::process::guard_channel::GuardChannel;
use super::process::job_control::{AgentGroup, AgentProcess, Origin};
use super::process::pause::Pause;
use super::process::sparing::Sparing;
use super::process::spawn::Descriptors;
use super::process::sweep::Sweep;
use super::workers::helper_run::HelperRun;
use super::workers::{Workers, probes};
use super::{Run, attempts, settle};
use crate::checkpoint::SaveTrigger;
use crate::gateway::Gateway;
use crate::os::signals::ReceivedSignal;
use loopwarden_model::{
    Action, AgentId, AttemptEnd, AttemptReview, Cancellable, Ending, Observation, ProcessId, Role, SensitiveText,
};
use loopwarden_probes::agents::hooks::HookOutput;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

const NO_STEPS_NOTICE_AFTER: Duration = Duration::from_secs(30);

pub type Step = fn(&mut EventLoop) -> Wait;

/// What must happen before the next step. Events and timers are served in the meantime.
pub struct Wait {
    is_pending: Box<dyn Fn(&EventLoop) -> bool + Send>,
    until: Option<Instant>,
    /// For a condition that changes without an event.
    poll_every: Option<Duration>,
}

impl Wait {
    pub fn none() -> Self {
        Self::as_long_as(|_| false)
    }

    pub fn as_long_as(is_pending: impl Fn(&EventLoop) -> bool + Send + 'static) -> Self {
        Self { is_pending: Box::new(is_pending), until: None, poll_every: None }
    }

    pub fn for_work(work: Work, limit: Duration) -> Self {
        Self::as_long_as(move |keeper| keeper.workers.is_busy_with(work)).at_most(limit)
    }

    pub fn at_most(self, limit: Duration) -> Self {
        Self { until: Some(Instant::now() + limit), ..self }
    }

    pub fn polling(self, every: Duration) -> Self {
        Self { poll_every: Some(every), ..self }
    }
}

pub struct EventLoop {
    pub run: Run,
    pub origin: Origin,
    pub workers: Workers,
    pub hooks: Hooks,
    pub guard: Option<GuardChannel>,
    pub gateway: Option<Arc<Gateway>>,
    pub agent: Option<AgentProcess>,
    /// The agent's exit, which waits until this time at most for the guard to report any signal that caused it.
    pub unreported_exit: Option<(Ending, Instant)>,
    /// Signals that wait until this time at most for a checkpoint, before they go to the agent.
    pub held_signals: Option<(Vec<ReceivedSignal>, Instant)>,
    pub sparing: Sparing,
    pub sweeps: Vec<Sweep>,
    pub pause: Option<Pause>,
    pub streams: Option<Descriptors>,
    pub admission: Option<AdmissionWait>,
    pub helper: Option<HelperRun>,
    /// `Teardown` once a signal or a supervisor's death suggests that the worktree is about to be removed.
    pub trigger: SaveTrigger,
    /// Somebody wants the run over, so a slow reader of its output is not waited for.
    pub is_hurried: bool,
    /// An agent has taken a step or had an answer.
    pub has_progressed: bool,
    /// The account of each live agent CLI that is not the wrapped command.
    pub accounts: BTreeMap<AgentId, String>,
    /// When to say that no steps are seen, if that is still so.
    no_steps_notice: Option<Instant>,

    steps: &'static [Step],
    wait: Wait,
    // What the steps pass to each other.
    pub message: SensitiveText,
    pub next_group: AgentGroup,
    pub ended_by: AttemptEnd,
    pub review: Option<AttemptReview>,
    pub exit: Option<Ending>,
}

impl EventLoop {
    pub fn new(run: Run, origin: Origin, events: Events, guard: Option<GuardChannel>) -> Self {
        let by_policy = run.policy.sweep.spare.clone();
        let may_advise_gateway = !run.is_helper && !run.is_watched && !run.policy.gateway.enabled;
        let no_steps_notice = may_advise_gateway.then(|| Instant::now() + NO_STEPS_NOTICE_AFTER);
        Self {
            sparing: Sparing { by_policy, private_tmux: run.private_tmux.clone(), agent: None, foreign: Vec::new() },
            run,
            origin,
            workers: Workers::new(events),
            hooks: Hooks::default(),
            guard,
            gateway: None,
            agent: None,
            unreported_exit: None,
            held_signals: None,
            sweeps: Vec::new(),
            pause: None,
            streams: None,
            admission: None,
            helper: None,
            trigger: SaveTrigger::Routine,
            is_hurried: false,
            has_progressed: false,
            accounts: BTreeMap::new(),
            no_steps_notice,
            steps: &[],
            wait: Wait::none(),
            message: SensitiveText::default(),
            next_group: AgentGroup::WithLauncher,
            ended_by: AttemptEnd::AgentExit,
            review: None,
            exit: None,
        }
    }

    /// Runs until the run is closed, and returns how the launcher should see it end.
    pub fn run_to_close(mut self) -> Ending {
        self.run.recorder.start_syncing();
        loop {
            self.fire_timers();
            self.carry_out_actions();
            if let Some((step, rest)) = self.steps.split_first().filter(|_| !self.is_waiting()) {
                self.steps = rest;
                self.wait = step(&mut self);
            } else if let Some(exit) = self.exit.take() {
                return exit;
            } else if let Some(event) = self.workers.events.receive(self.time_to_next_timer()) {
                self.take_event(event);
            }
        }
    }

    fn is_waiting(&self) -> bool {
        (self.wait.is_pending)(self) && self.wait.until.is_none_or(|until| Instant::now() < until)
    }

    fn time_to_next_timer(&self) -> Duration {
        let now = Instant::now();
        let of_wait = [self.wait.until, self.wait.poll_every.map(|every| now + every)];
        let timers = [
            self.run.recorder.next_deadline(),
            self.admission_timer(),
            self.no_steps_notice,
            self.held_signals.as_ref().map(|(_, until)| *until),
            self.unreported_exit.as_ref().map(|(_, until)| *until),
        ];
        let timers = timers.into_iter().chain(of_wait.into_iter().filter(|_| !self.steps.is_empty()));
        let next = timers.chain(self.sweeps.iter().map(|sweep| sweep.due)).flatten().min();
        next.map_or(Duration::MAX, |next| next.saturating_duration_since(now))
    }

    fn fire_timers(&mut self) {
        let now = Instant::now();
        if self.run.recorder.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.run.recorder.advance();
        }
        self.ask_for_admission_if_due();
        self.release_signals_if_due();
        self.report_exit_if_due();
        if self.no_steps_notice.take_if(|due| *due <= now).is_some()
            && self.agent.is_some()
            && self.run.recorder.report.shows_no_steps()
        {
            self.run.recorder.stderr.print(crate::views::NO_STEPS.to_owned());
        }
        let due = self.sweeps.iter_mut().filter(|sweep| sweep.due.is_some_and(|due| due <= now));
        let receipts: Vec<_> = due.flat_map(Sweep::step).collect();
        self.sweeps.retain(|sweep| sweep.due.is_some());
        for receipt in receipts {
            self.observe(receipt);
        }
    }

    fn take_event(&mut self, event: Event) {
        match event {
            Event::Observed(observation) => self.observe(observation),
            Event::Signal(signal) => self.take_signal(signal),
            Event::AgentChanged(status) => self.take_agent_status(status),
            Event::Spawned(spawned) => self.take_spawned(spawned),
            Event::SystemCallRefused(refusal) => self.workers.ask_probes(probes::Request::Examine(refusal)),
            Event::GuardDied => {
                self.guard = None;
                self.workers.finished(Work::GuardCatchUp);
                self.supervisor_died(Role::Guard, None);
            }
            Event::Directed(directive) => self.take_directive(directive),
            Event::Reviewed(review, task) => (self.review, self.run.conversation.task) = (Some(review), task),
            Event::HelperEnded(helper, result) => {
                if !helper.is_cancelled() {
                    self.observe(result);
                }
            }
            Event::Command { request, by, client } => self.take_request(request, by, client),
            Event::ConsoleLost => {
                self.pass_on(&ReceivedSignal { number: nix::libc::SIGHUP, sender: None, from_kernel: true });
            }
            Event::HookCalled(hook) => self.take_hook(*hook),
            Event::HookEnded(call) => self.check_held_call(call),
            Event::Finished(work) => {
                self.workers.finished(work);
                self.release_calls_if_saved();
            }
        }
    }

    /// The engine's actions wait in the recorder until `carry_out_actions`.
    pub fn observe(&mut self, observation: Observation) {
        if let Observation::WorktreeEntered(repository) = &observation {
            self.run.enter_worktree(repository);
            self.workers.move_to_worktree(&self.run);
        }
        // The branch is read as the run goes, since an orchestrator may remove the worktree before its end.
        if matches!(
            observation,
            Observation::StepTaken { .. }
                | Observation::EvidenceSeen { .. }
                | Observation::SignalReceived { .. }
                | Observation::AttemptEnded { .. }
                | Observation::WatchEnded { .. }
                | Observation::SupervisorDied { .. }
                | Observation::RunPaused { .. }
                | Observation::AttemptSettled(_)
        ) {
            self.run.read_branch();
        }
        if matches!(observation, Observation::RunPaused { .. } | Observation::AttemptSettled(_)) {
            self.run.begin_idle_time();
        }
        if let (Observation::TokensUsed { call, .. }, Some(gateway)) = (&observation, &self.gateway)
            && !call.is_relayed
        {
            let cost = self.run.policy.cost_of(call).map_or(0.0, |cost| cost.amount);
            gateway.count_unrelayed(loopwarden_model::Spend { cost, ..call.into() });
        }
        self.run.conversation.note(&observation);
        self.tell_the_fleet(&observation);
        let has_moved = matches!(observation, Observation::WorktreeEntered(_));
        self.run.recorder.observe(observation);
        if has_moved {
            super::workers::changes::record_start_in_new_worktree(&mut self.run);
        }
    }

    pub fn carry_out_actions(&mut self) {
        while let Some(action) = self.run.next_action() {
            match action {
                Action::AwaitAdmission { from, wait } => {
                    self.admission = Some(AdmissionWait::Until(from.unwrap_or_else(jiff::Timestamp::now) + wait));
                }
                Action::StartAttempt { message, .. } => {
                    self.message = message;
                    self.begin_steps(attempts::START_AGAIN);
                }
                Action::Settle { ended_by } => {
                    self.ended_by = ended_by;
                    self.begin_steps(if ended_by == AttemptEnd::EndOfWatch { settle::END_WATCH } else { settle::SETTLE });
                }
                Action::Close => self.begin_steps(settle::CLOSE),
                Action::Send { agent, text } => self.send_to_agent(agent, &text),
                Action::AllowCall { call, needs_checkpoint } => self.allow_call(call, needs_checkpoint),
                Action::RefuseCall { call, message, .. } => self.finish_hook(call, &HookOutput::Refusal(message.original())),
                Action::HoldCall { call, otherwise } => self.hold_call(call, &otherwise),
                Action::GiveHint { call, text } => self.finish_hook(call, &HookOutput::Hint(&text)),
                Action::Verify => self.verify(),
                Action::ReviewWork => self.review_work(),
                Action::AskMediator { incident } => self.ask_mediator(&incident),
                Action::Cancel { work: Cancellable::Admission } => self.admission = None,
                Action::Cancel { work: Cancellable::Verification | Cancellable::Mediation } => self.cancel_helper(),
                Action::Freeze { reason } => self.freeze(reason),
                Action::Thaw => self.thaw(),
                Action::Look => self.workers.look(),
                Action::StopRun { .. } => self.is_hurried = true,
                Action::StopProcess { process, .. } => self.stop_process(process, Some(process)),
                Action::StopTool { process, .. } => self.stop_process(process, None),
                // The queue carries these out, before there is a keeper.
                Action::SlowDown(_) | Action::AwaitHost { .. } | Action::VerifyStart | Action::StartFirstAttempt
                // These are only recorded.
                | Action::OpenIncident(_) | Action::MoveIncident { .. } | Action::ResolveIncident { .. }
                | Action::SetStatus { .. } | Action::SetDoubts { .. } | Action::SetHealth { .. } | Action::Withhold { .. }
                | Action::CreditHint => {}
            }
        }
    }

    /// Drops any steps that are left, such as those of a start that a signal has overtaken.
    fn begin_steps(&mut self, steps: &'static [Step]) {
        (self.steps, self.wait) = (steps, Wait::none());
    }

    fn stop_process(&mut self, process: ProcessId, never_spared: Option<ProcessId>) {
        let sparing = Sparing { agent: never_spared, ..self.sparing.clone() };
        self.workers.checkpoint(SaveTrigger::Routine);
        self.sweeps.push(Sweep::new(sparing, Some(process), Duration::ZERO, self.run.policy.run.grace.0));
    }

    pub fn supervisor_died(&mut self, role: Role, ending: Option<Ending>) {
        (self.trigger, self.is_hurried) = (SaveTrigger::Teardown, true);
        self.observe(Observation::SupervisorDied { role, ending, launcher: self.run.opening.launcher.clone() });
    }
}
