//! What people, the agent and the operating system may do at any moment.

use super::keeper::{Pending, World};
use crate::engine::escalation_tests::{agent, at_the_limit, doing, used};
use crate::engine::phase::{FollowUp, Phase};
use loopwarden_model::{
    Activity, AgentRequest, Answer, Ending, ForbiddenCommand, Health, Mode, Novelty, Observation, ProposedCall, Quota,
    Role, SensitiveText, Signal, Step,
};

pub const SECRET: &str = "hunter2";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Input {
    Signal,
    Stop,
    Pause,
    Resume,
    Reply,
    Approve,
    Reject,
    Fail,
    Death,
    SharedBudget,
    Breach,
    /// A hook announces a call that is forbidden, or that needs approval.
    Call,
    ApproveCall,
    /// The agent does something, if there is one.
    Work,
}

/// Most inputs end a run, so they are rare early on, or few runs would get far.
pub fn choose(random: &mut fastrand::Rng, phase: &Phase) -> Input {
    use strum::VariantArray;
    let disturbance_percent = match phase {
        // Few runs reach a mediator.
        Phase::FollowUp(_, FollowUp::Mediating) => 80,
        Phase::FollowUp(..) => 40,
        Phase::Queued(_) | Phase::Starting | Phase::Running | Phase::Settling(_) | Phase::Closed(_) => 8,
    };
    if random.u8(..100) >= disturbance_percent { Input::Work } else { *random.choice(Input::VARIANTS).unwrap() }
}

fn text() -> SensitiveText {
    SensitiveText::new(format!("password: {SECRET}"), "password: [redacted]".to_owned())
}

impl World {
    pub fn receive(&mut self, input: Input) {
        let answer = |answer| Observation::Answered { incident: String::new(), answer, by: String::new() };
        match input {
            Input::Signal => {
                let name = self.random.choice(["SIGTERM", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"]).unwrap();
                self.signal(&Signal(name.into()));
            }
            Input::Stop => self.command(Observation::StopRequested { by: None, person: None }),
            Input::Pause => self.command(Observation::PauseRequested { by: None, person: None }),
            Input::Resume => self.command(Observation::ResumeRequested),
            Input::Reply => self.command(answer(Answer::Reply(text()))),
            Input::Approve => self.command(answer(Answer::Approve)),
            Input::Reject => self.command(answer(Answer::Reject)),
            Input::Fail => self.command(Observation::FailureReported { log: text() }),
            Input::Death => self.kill_a_supervisor(),
            Input::SharedBudget => {
                self.observe(Observation::BudgetReached { summary: String::new(), is_spent: true, is_shared: true });
            }
            // Before the first start there is no baseline, and after the last reading of the files nobody looks.
            Input::Breach if self.truth.attempts == 0 || self.truth.is_closed => {}
            Input::Breach => {
                self.truth.has_stray_file = true;
                self.after_delay(Pending::ScopeReading);
            }
            Input::Call => self.propose_call(),
            Input::ApproveCall => {
                let request = self.truth.open_calls.first().copied().unwrap_or_default();
                self.command(Observation::RequestAnswered { request, answer: Answer::Approve, by: String::new() });
            }
            Input::Work if self.is_agent_live && !self.is_frozen => self.work(),
            Input::Work => {}
        }
    }

    pub fn command(&mut self, command: Observation) {
        if self.engine.refusal(&command).is_none() {
            self.observe(command);
        }
    }

    pub fn signal(&mut self, signal: &Signal) {
        self.observe(Observation::SignalReceived { signal: signal.clone(), sender: None });
        if signal.asks_to_end() {
            self.thaw();
            // An agent may die by the signal, answer it with any status, or ignore it.
            let endings = [Ending::Signal(signal.clone()), Ending::Code(0), Ending::Code(1)];
            if let Some(ending) = endings.get(self.random.usize(..4)).filter(|_| self.is_agent_live) {
                self.after_delay(Pending::Exit(ending.clone()));
            }
        }
    }

    /// A hook's event may be read after its agent has been frozen or has ended.
    fn propose_call(&mut self) {
        let has_hooks =
            self.mode == Mode::Enforce && self.engine.policy.has_call_rules() && !self.has_lost_a_supervisor;
        if !has_hooks || self.truth.attempts == 0 || self.truth.is_closed {
            return;
        }
        let mut call = ProposedCall { id: self.journal.len() as u64, ..ProposedCall::default() };
        if self.random.bool() {
            call.forbidden.push(ForbiddenCommand { command: format!("push {}", call.id), destruction: None });
        } else {
            call.needs_approval = Some(AgentRequest { id: call.id, ..AgentRequest::default() });
        }
        self.observe(Observation::CallProposed(call));
    }

    fn kill_a_supervisor(&mut self) {
        if std::mem::replace(&mut self.has_lost_a_supervisor, true) {
            return;
        }
        let role = if self.random.bool() { Role::Guard } else { Role::Keeper };
        if role == Role::Keeper {
            self.take_over();
        }
        self.observe(Observation::SupervisorDied { role, ending: None, launcher: None });
    }

    fn work(&mut self) {
        if self.is_interactive && !self.is_in_turn && self.random.u8(..8) > 0 {
            return self.start_turn();
        }
        match self.random.u8(..20) {
            0..=4 if self.is_in_turn || !self.is_interactive => self.truth.version += 1,
            0..=9 if self.is_interactive && self.random.u8(..8) > 0 => {
                self.is_in_turn = false;
                self.observe(doing(Activity::Idle));
            }
            0..=9 => {
                let endings = [Ending::Code(0), Ending::Code(0), Ending::Code(1), Ending::Signal(Signal::KILL)];
                let ending = self.random.choice(endings).unwrap();
                self.exit(ending);
            }
            10 => self.observe(used(self.random.clone().u64(..3000))),
            11 | 12 => {
                self.observe(at_the_limit());
                if self.is_interactive {
                    self.observe(doing(Activity::IdleAfterError { error: String::new() }));
                } else {
                    self.exit(Ending::Code(1));
                }
            }
            13 => {
                let resets_at = jiff::Timestamp::UNIX_EPOCH.checked_add(self.now).ok();
                self.observe(Observation::QuotaRead(Quota {
                    window: loopwarden_model::QuotaWindow::Session,
                    used: 0.99,
                    resets_at,
                }));
            }
            14 => {
                self.observe(Observation::HealthChecked { check: 0, result: Health::Unhealthy, reason: String::new() });
            }
            15 if self.mode == Mode::Enforce => {
                self.is_frozen = true;
                let signal = Signal(self.random.choice(["SIGTTIN", "SIGTSTP"]).unwrap().into());
                self.observe(Observation::AgentSuspended { signal, is_attended: !self.is_detached });
                self.after_delay(Pending::Continue);
            }
            16 if !self.is_interactive && self.random.u8(..4) == 0 => {
                self.observe(Observation::OwnLimitReached { limit: String::new() });
                self.exit(Ending::Code(1));
            }
            _ => {
                let step =
                    Step { failed: true, novelty: Novelty { lines: 2, ..Novelty::default() }, ..Step::default() };
                self.observe(Observation::StepTaken { agent: agent(), step });
            }
        }
    }

    pub fn start_turn(&mut self) {
        self.is_in_turn = true;
        self.observe(Observation::PromptReceived { agent: agent(), text: String::new() });
        self.observe(doing(Activity::Thinking));
    }
}
