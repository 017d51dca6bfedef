//! What each start, exit, signal, stop and death does in each phase. One function takes one input.

use super::Engine;
use super::agent_state::AgentState;
use super::hang_up::HangUp;
use super::incidents::{Description, Topic};
use super::phase::{AfterSettling, Attempt, FollowUp, Phase, Settling};
use super::verdicts;
use loopwarden_model::{
    Action, AttemptEnd, AttemptReview, Cause, CauseKind, Ending, IncidentKind, Outcome, Process, ProcessId, Role,
    Signal, Verdict,
};

impl Engine {
    pub(super) fn on_attempt_started(&mut self, process: ProcessId) {
        self.command = AgentState::new(self.clock.watched());
        self.command.process = Some(process);
        match self.phase {
            Phase::Queued(_) | Phase::Starting | Phase::Running | Phase::FollowUp(..) => self.enter(Phase::Running),
            // The start was under way when the run was ended, and the sweep takes the new process.
            Phase::Settling(_) | Phase::Closed(_) => return,
        }
        (self.checks, self.parking.provider_error, self.verification.is_interactive, self.sequence) =
            Default::default();
        self.scope.unreadable = None;
        self.calls.hand_over_at = None;
        self.forget_doubts();
        self.hang_up = HangUp::default();
        self.resolve_stalls();
        self.announce_checks();
        if let Some(reason) = self.pause_request.clone() {
            self.actions.push(Action::Freeze { reason });
        }
    }

    pub(super) fn on_start_failed(&mut self, reason: &str, exit: &Ending) {
        match self.phase {
            Phase::Queued(_) | Phase::Starting | Phase::Running | Phase::FollowUp(..) => {
                let verdict = verdicts::new(Outcome::Failed, CauseKind::StartFailed, reason, exit.clone());
                self.settle(verdict, AfterSettling::Close, AttemptEnd::FailedStart);
            }
            Phase::Settling(_) | Phase::Closed(_) => {}
        }
    }

    pub(super) fn on_agent_exited(&mut self, ending: &Ending) {
        match self.phase {
            Phase::Starting | Phase::Running | Phase::FollowUp(Attempt::Live, _) => {
                self.note_hang_up_in_exit(ending);
                let verdict = self.end_causes.verdict_of_exit(self.clock.now(), ending);
                let next = self.next_after(verdicts::passes_on_a_signal(ending).then(|| verdict.clone()));
                self.settle(verdict, next, AttemptEnd::AgentExit);
            }
            Phase::Queued(_) | Phase::Settling(_) | Phase::FollowUp(Attempt::Ended(_), _) | Phase::Closed(_) => {}
        }
    }

    pub(super) fn on_signal(&mut self, signal: &Signal, sender: Option<&Process>) {
        self.note_hang_up(signal);
        let Some(verdict) = self.end_causes.note_signal(self.clock.now(), signal, sender) else { return };
        match self.phase {
            Phase::Queued(_) => self.close(verdict),
            Phase::Starting => self.settle(verdict.clone(), AfterSettling::JudgeAndClose(verdict), AttemptEnd::Stop),
            // The keeper passes the signal on, and the agent decides whether to exit.
            Phase::Running | Phase::FollowUp(Attempt::Live, _) | Phase::Closed(_) => {}
            Phase::Settling(_) => self.close_after_settling(verdict),
            Phase::FollowUp(Attempt::Ended(_), FollowUp::HandedOver(_)) => self.close(self.handed_over()),
            Phase::FollowUp(Attempt::Ended(_), _) => self.close_interrupted(verdict),
        }
    }

    pub(super) fn stop_run(&mut self, cause: Cause) {
        // The agent has outlived any hang-up.
        if self.phase.is_open() {
            self.hang_up = HangUp::default();
        }
        let verdict = Verdict { outcome: Outcome::Stopped, cause: cause.clone(), exit: Ending::STOPPED };
        let may_go_on =
            matches!(cause.kind, CauseKind::Stall | CauseKind::Health | CauseKind::Limit | CauseKind::Scope);
        match self.phase {
            Phase::FollowUp(Attempt::Ended(_), FollowUp::HandedOver(_)) if cause.kind == CauseKind::Requested => {
                self.close(self.handed_over());
            }
            Phase::Queued(_) | Phase::FollowUp(Attempt::Ended(_), _) => {
                self.actions.push(Action::StopRun { cause });
                self.close(verdict);
            }
            Phase::Starting | Phase::Running | Phase::FollowUp(Attempt::Live, _) => {
                self.actions.push(Action::StopRun { cause });
                let next = self.next_after((!may_go_on).then(|| verdict.clone()));
                self.settle(verdict, next, AttemptEnd::Stop);
            }
            Phase::Settling(_) if !may_go_on => self.close_after_settling(verdict),
            Phase::Settling(_) | Phase::Closed(_) => {}
        }
    }

    pub(super) fn on_supervisor_died(&mut self, role: Role, ending: Option<&Ending>, launcher: Option<&Process>) {
        let death = self.end_causes.verdict_of_death(self.clock.now(), role, ending, launcher);
        let headline = Some(format!("the {role} {}", ending.unwrap_or(&Ending::Signal(Signal::KILL))));
        let description = Description { summary: death.cause.summary.clone(), headline };
        self.open_lasting(Topic::Supervisor, IncidentKind::Supervisor, description);
        let verdict = match &self.phase {
            Phase::Queued(_) | Phase::Starting | Phase::Running | Phase::FollowUp(..) => death,
            Phase::Settling(settling) => self.verdict_without_judging(settling, death),
            Phase::Closed(verdict) => verdict.clone(),
        };
        // A guard that takes over from the keeper has to settle anew, however far the keeper had got.
        if self.phase.is_open() || role == Role::Keeper {
            self.settle(verdict, AfterSettling::Close, AttemptEnd::SupervisorDeath);
        } else if let Phase::Settling(settling) = &mut self.phase {
            (settling.verdict, settling.next) = (verdict, AfterSettling::Close);
        }
    }

    /// Guard and keeper are both gone, so whatever was decided before, nobody carried it out.
    pub(super) fn on_run_lost(&mut self) {
        let verdict = verdicts::lost();
        let summary = verdict.cause.summary.clone();
        let description = Description { headline: Some(summary.clone()), summary };
        self.open_lasting(Topic::Supervisor, IncidentKind::Supervisor, description);
        self.close(verdict);
    }

    pub(super) fn on_watch_ended(&mut self, has_ended: bool) {
        match self.phase {
            Phase::Queued(_) | Phase::Starting | Phase::Running | Phase::FollowUp(..) => {
                let verdict = verdicts::unobserved(has_ended);
                if has_ended && self.has_notifier {
                    let summary = verdict.cause.summary.clone();
                    self.open_incident(IncidentKind::Failure, Description { headline: Some(summary.clone()), summary });
                }
                self.settle(verdict, AfterSettling::Close, AttemptEnd::EndOfWatch);
            }
            Phase::Settling(_) | Phase::Closed(_) => {}
        }
    }

    pub(super) fn on_settled(&mut self, review: &AttemptReview) {
        match self.phase.clone() {
            Phase::Settling(Settling { verdict, next: AfterSettling::Close, .. }) => self.close(verdict),
            Phase::Settling(mut settling) => {
                verdicts::add_stated_reason(&mut settling.verdict, review);
                self.name_usage_limit(&mut settling.verdict, review);
                self.phase = Phase::Settling(settling.clone());
                self.judge_attempt(settling, review);
            }
            Phase::Queued(_) | Phase::Starting | Phase::Running | Phase::FollowUp(..) | Phase::Closed(_) => {}
        }
    }

    /// Closes a run that was ended from outside. A launcher's TERM is worth a message, and a person's Ctrl-C is not.
    pub(super) fn close_interrupted(&mut self, mut verdict: Verdict) {
        let is_worth_telling = self.has_notifier && !verdict.outcome.is_success();
        if self.hang_up.has_cut_work_off() {
            self.report_hang_up(&mut verdict);
        } else if let Some(sender) = self.end_causes.sender_of_term().filter(|_| is_worth_telling) {
            let headline = Some(format!("the run was ended by SIGTERM from pid {sender}"));
            self.open_incident(IncidentKind::Failure, Description { summary: verdict.cause.summary.clone(), headline });
        }
        self.close(verdict);
    }

    /// The verdict of a run that ends before its attempt is judged. A claim of success needs its checks.
    pub(super) fn verdict_without_judging(&self, settling: &Settling, interruption: Verdict) -> Verdict {
        let claim = settling.verdict.clone();
        match &settling.next {
            AfterSettling::Judge if self.has_checks() => verdicts::unchecked(claim, interruption),
            AfterSettling::JudgeAndClose(first) if self.has_checks() => verdicts::unchecked(claim, first.clone()),
            AfterSettling::Judge | AfterSettling::JudgeAndClose(_) | AfterSettling::Close => claim,
        }
    }

    fn settle(&mut self, verdict: Verdict, next: AfterSettling, ended_by: AttemptEnd) {
        let was_handed_over = self.phase.is_handed_over();
        self.refuse_held_calls();
        self.enter(Phase::Settling(Settling { verdict, next, was_handed_over }));
        self.actions.push(Action::Settle { ended_by });
    }

    /// A signal that the agent was sent before it ended also ends the run.
    fn next_after(&self, interruption: Option<Verdict>) -> AfterSettling {
        let interruption = interruption.or_else(|| self.end_causes.request_to_end(self.clock.now()));
        interruption.map_or(AfterSettling::Judge, AfterSettling::JudgeAndClose)
    }

    fn close_after_settling(&mut self, interruption: Verdict) {
        if let Phase::Settling(Settling { next: next @ AfterSettling::Judge, .. }) = &mut self.phase {
            *next = AfterSettling::JudgeAndClose(interruption);
        }
    }
}
