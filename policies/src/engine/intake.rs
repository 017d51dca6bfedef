//! Routes each observation to the part of the engine that it concerns.

use super::Engine;
use super::agent_state::AgentState;
use super::clock::Halt;
use super::incidents::Topic;
use loopwarden_model::{
    Action, Activity, AgentId, Cancellable, Cause, CauseKind, Confidence, Evidence, Finding, FindingKind, IncidentKind,
    Observation, ProviderErrorKind, State, Status,
};
use std::time::Duration;

/// Such as " by pid 7 (loopwarden stop)", or nothing.
fn asker(process: Option<&loopwarden_model::Process>, person: Option<&str>) -> String {
    person.map(str::to_owned).or(process.map(ToString::to_string)).map(|name| format!(" by {name}")).unwrap_or_default()
}

impl Engine {
    #[expect(clippy::too_many_lines, reason = "one match, so that a new observation cannot be overlooked")]
    pub(super) fn route(&mut self, observation: &Observation) {
        let now = self.clock.watched();
        match observation {
            Observation::TaskRecalled { runs_with_nothing_new, spent } => {
                self.judge_task(*runs_with_nothing_new, *spent);
            }
            Observation::ErrorBudgetSpent { slo, summary } => self.on_error_budget_spent(slo, summary),
            Observation::HostMeasured(reading) => self.on_host_measured(*reading),
            Observation::RunQueued { reason, .. } => self.on_queued(reason),
            Observation::LaunchRefused(cause) => self.refuse_launch(cause.clone()),
            Observation::Admitted => {
                if self.finish(Cancellable::Admission) {
                    self.on_admitted();
                }
            }
            Observation::AttemptStarted { process, .. } => self.on_attempt_started(*process),
            Observation::StartFailed { reason, exit } => self.on_start_failed(reason, exit),
            Observation::AttemptEnded { ending } => self.on_agent_exited(ending),
            Observation::AttemptSettled(review) => self.on_settled(review),
            Observation::SignalReceived { signal, sender } => self.on_signal(signal, sender.as_ref()),
            Observation::TerminalClosed => self.on_terminal_closed(),
            Observation::StopRequested { by, person } => {
                let by = asker(by.as_ref(), person.as_deref());
                self.stop_run(Cause::new(CauseKind::Requested, format!("stop was requested{by}")));
            }
            Observation::SupervisorDied { role, ending, launcher } => {
                self.on_supervisor_died(*role, ending.as_ref(), launcher.as_ref());
            }
            Observation::RunLost => self.on_run_lost(),
            Observation::WatchEnded { has_ended } => self.on_watch_ended(*has_ended),

            Observation::PauseRequested { by, person } => {
                self.on_pause_requested(format!("paused{}", asker(by.as_ref(), person.as_deref())));
            }
            Observation::ResumeRequested => self.on_resume_requested(),
            Observation::AgentSuspended { signal, is_attended } => self.on_agent_suspended(signal, *is_attended),
            Observation::RunPaused { reason } => self.clock.halt = Some(Halt::Paused(reason.clone())),
            Observation::RunResumed => self.on_resumed(),
            Observation::TimeLost { duration } => self.clock.discount(*duration),

            Observation::FilesChanged { changed, restored } => self.on_files_changed(changed, restored),
            Observation::ChangesUnreadable { reason } => self.on_changes_unreadable(reason),
            Observation::RiskyCommandSeen { command, destruction } => self.on_risky_command(command, *destruction),
            Observation::UnapprovedCommandSeen { command } => self.on_unapproved_command(command),
            Observation::CallProposed(call) => self.on_call_proposed(call),
            Observation::CallWithdrawn { call } => drop(self.release_call(*call)),
            Observation::CallEnded { call } => self.give_hint(*call),
            Observation::RequestAnswered { request, answer, .. } => self.on_request_answered(*request, answer),
            Observation::DialogChanged { agent, request } => {
                self.update(Some(agent), |agent| agent.change_dialog(now, request.clone()));
            }
            Observation::ScopeChecked { breaches, is_whole } => self.on_recorded_breaches(breaches, *is_whole),
            Observation::Verified { results } => self.on_verified(results),
            Observation::LastMessageSeen { text, .. } => self.doubts.note_last_message(text),
            Observation::ToolDenied { call, .. } => self.doubts.note_denial(call),
            Observation::WorkLeftUnfinished { work, .. } => self.doubts.note_unfinished(work),
            Observation::StartVerified { results } => self.on_start_verified(results),
            Observation::WorkReviewed { has_changes, weakened } => self.on_work_reviewed(*has_changes, weakened),
            Observation::FailureReported { log } => self.on_failure_reported(log),
            Observation::MediatorAnswered(mediation) => self.on_mediated(mediation),
            Observation::Answered { incident, answer, .. } => self.on_answer(incident, answer),
            Observation::MessageSent { problem: Some(problem), .. } => self.on_message_unsent(problem),
            Observation::NotifierFound => self.has_notifier = true,
            Observation::FindingMade(finding) => self.on_finding(finding),
            Observation::FindingsRuledOut { findings } => {
                for finding in findings {
                    finding.rule_out_among(&mut self.findings);
                }
            }
            Observation::HealthChecked { check, result, reason } => self.judge_check(*check, *result, reason),
            Observation::ResourcesMeasured(reading) => self.judge_resources(reading),
            Observation::CheckpointSaved(_) => self.resolve(&Topic::Checkpoint),
            Observation::FilesLeftOut { files, .. } => match files.iter().find(|file| file.reason.needs_attention()) {
                Some(file) => {
                    let summary = format!("the checkpoint leaves out {}: {}", file.path, file.reason);
                    self.open_lasting(Topic::LeftOut, IncidentKind::Checkpoint, summary);
                }
                None => self.resolve(&Topic::LeftOut),
            },
            Observation::CheckpointFailed { reason } => {
                let summary = format!("no checkpoint was saved: {reason}");
                self.open_lasting(Topic::Checkpoint, IncidentKind::Checkpoint, summary);
            }

            Observation::TokensUsed { agent, call } => {
                self.parking.provider_error = None;
                self.update(Some(agent), |agent| {
                    agent.spend(call.tokens);
                    agent.is_error_handled = false;
                });
                self.note_work();
                self.count_call(call);
            }
            Observation::CallUnmetered { reason } => self.count_unmetered_call(reason),
            Observation::ApiFailed { agent, trouble: Some(error), .. } => self.on_provider_error(agent, *error),
            Observation::QuotaRead(quota) => self.on_quota_read(quota),
            Observation::BudgetReached { summary, is_spent, is_shared } => {
                self.reach_budget(summary.clone(), *is_spent, *is_shared);
            }
            Observation::CallsHeld { reason } => {
                self.calls_held.clone_from(reason);
                for agent in self.agents.values_mut().chain([&mut self.command]) {
                    agent.sign_of_life(now, "a call that the gateway held");
                }
            }

            Observation::AgentFound { agent, kind, process, is_command, is_interactive, .. } => {
                let mut found = AgentState::new(now);
                found.is_successor = self.extend_sequence();
                (found.kind, found.process, found.is_command) = (Some(*kind), *process, *is_command);
                found.is_interactive = *is_interactive;
                self.verification.is_interactive |= *is_interactive;
                self.agents.insert(agent.clone(), found);
            }
            Observation::AgentLeft { agent, had_nothing_new } => self.on_agent_left(agent, *had_nothing_new),
            Observation::ConversationFound { agent, .. } => {
                self.spending.has_meter = true;
                self.update(Some(agent), |agent| agent.has_conversation = true);
            }
            Observation::PromptReceived { agent, text } => {
                self.update(Some(agent), |agent| {
                    agent.reset(now, "a prompt");
                    agent.is_in_turn = true;
                });
                self.answer_doubts_with_prompt(text);
                self.on_turn_started();
            }
            Observation::TurnContinued { agent, by, is_new } => {
                self.withdraw_unanswered_doubts();
                self.on_turn_continued(agent, by, *is_new);
            }
            Observation::OwnLimitReached { limit } => {
                self.escalation.own_limit.get_or_insert_with(|| limit.clone());
            }
            Observation::StepTaken { agent, step } => {
                self.take_step(agent, step);
                self.doubts.note_step(step);
                self.note_work();
            }
            // Only a replay sees these, and must not take them for silence.
            Observation::StepsTallied { agent, .. } => {
                self.update(Some(agent), |agent| agent.reset(now, "steps that were only counted"));
            }
            Observation::ReadingMissed { agent, .. } => {
                self.update(agent.as_ref(), |agent| agent.reset(now, "something that could not be read"));
            }
            Observation::ActivityChanged { agent, activity, is_unseen } => {
                self.on_activity(agent.as_ref(), activity, *is_unseen);
            }
            Observation::EvidenceSeen { evidence, age, .. } => self.on_evidence(*evidence, *age),
            Observation::NoteTaken { is_new: true, .. } => {
                self.credit_all("a note");
                self.escalation.has_new_evidence = true;
                // A note does not name its agent, so it counts for an agent only if there is no other.
                if let Some(agent) = self.sole_agent() {
                    agent.reset(now, "a note");
                }
            }
            Observation::WorkSeen { agent, resource, age } => {
                let owners =
                    self.agents.iter_mut().filter(|(name, _)| agent.as_ref().is_none_or(|agent| agent == *name));
                for owner in owners.map(|(_, owner)| owner).chain([&mut self.command]) {
                    owner.work(now, *age, format!("sustained use of {resource}"));
                }
            }
            Observation::LookTaken => self.on_look_taken(),

            // These are only for the report.
            Observation::ApiFailed { trouble: None, .. }
            | Observation::AccountFound { .. }
            | Observation::BaselineTaken(_)
            | Observation::BranchRead { .. }
            | Observation::ContextCompacted { .. }
            | Observation::ContextMeasured { .. }
            | Observation::ChangesCounted { .. }
            | Observation::HooksWanted { .. }
            | Observation::HooksAttached
            | Observation::PaneFound(_)
            | Observation::StartRead { .. }
            | Observation::HeadRead { .. }
            | Observation::RequestRejected
            | Observation::MessageSent { problem: None, .. }
            | Observation::NoteTaken { is_new: false, .. }
            | Observation::ProcessSpared(_)
            | Observation::ProcessSwept(_)
            | Observation::ScreenRecorded { .. }
            | Observation::TreeRecorded { .. }
            | Observation::WorktreeEntered(_) => {}
        }
    }

    fn on_finding(&mut self, finding: &Finding) {
        let is_new = finding.clone().rank_among(&mut self.findings);
        let has_fleet_incident =
            finding.kind == FindingKind::LoginExpired && self.is_fleet_incident(ProviderErrorKind::LoginLost);
        if is_new && finding.confidence == Confidence::High && !has_fleet_incident {
            self.open_incident(IncidentKind::Finding, finding.with_fix());
        }
    }

    fn on_agent_left(&mut self, name: &AgentId, had_nothing_new: bool) {
        let now = self.clock.watched();
        self.hang_up.last_activity =
            self.agents.get(name).filter(|agent| agent.is_command).map(|agent| agent.activity.clone());
        if self.agents.remove(name).is_some_and(|agent| agent.is_successor && had_nothing_new) {
            self.sequence.with_nothing_new += 1;
        } else {
            (self.sequence.with_nothing_new, self.sequence.since) = (0, now);
        }
        self.sequence.last_ended = Some(now);
        self.command.sign_of_life(now, "an agent ended");
        let status = Status::new(State::Ended, "its process ended");
        self.actions.push(Action::SetStatus { agent: Some(name.clone()), status });
    }

    fn on_activity(&mut self, name: Option<&AgentId>, activity: &Activity, is_unseen: bool) {
        let now = self.clock.watched();
        if let Some(agent) = name.and_then(|name| self.agents.get_mut(name)) {
            agent.forgive_long_rest(now, &self.policy.stall);
        }
        let Some(agent) = self.agent_or_command(name) else { return };
        agent.change_activity(now, activity, is_unseen);
        if agent.is_interactive {
            let is_in_turn = agent.is_in_turn;
            self.doubts.note_activity(now, activity, is_in_turn);
        }
        let Some(agent) = self.agent_or_command(name) else { return };
        if *activity == Activity::Idle {
            agent.end_turn(now);
            let ends_turn = std::mem::take(&mut agent.is_in_turn) && agent.is_interactive;
            if ends_turn {
                // Some CLIs leave the hook waiting when a person interrupts the turn.
                self.refuse_held_calls();
            }
            if ends_turn && self.calls.hand_over_at.is_some() {
                self.hand_over_for_refusal();
            } else if ends_turn && (self.needs_verification() || self.has_lower_tiers()) {
                self.verification.is_turn_over = true;
                self.actions.push(Action::Look);
            }
        }
    }

    fn on_evidence(&mut self, evidence: Evidence, age: Duration) {
        self.credit_all(&evidence.to_string());
        if evidence == Evidence::Output {
            return;
        }
        self.sequence.with_nothing_new = 0;
        let changed_at = self.clock.watched().saturating_sub(age);
        // Among several agents, a change is most likely not the looping agent's.
        if let Some(agent) = self.sole_agent() {
            agent.files_changed(changed_at);
        }
        if !self.verification.expects_own_changes || self.agents.values().any(|agent| agent.is_in_turn) {
            self.verification.has_unverified_changes = true;
            self.escalation.has_new_evidence = true;
            self.doubts.note_changes();
        }
    }

    fn on_look_taken(&mut self) {
        for name in self.possible_loops() {
            self.handle_loop(&name);
        }
        if let Some(asked_at) = self.look_asked_at.take().filter(|_| self.phase.is_open()) {
            self.judge_silence(asked_at.min(self.clock.watched()));
        }
        self.verification.expects_own_changes &= self.phase.is_verifying();
        self.judge_turn();
    }

    fn sole_agent(&mut self) -> Option<&mut AgentState> {
        let is_alone = self.agents.len() == 1;
        self.agents.values_mut().next().filter(|_| is_alone)
    }
}
