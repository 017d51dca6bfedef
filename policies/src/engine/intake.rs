//! Takes each observation to the part of the engine that it concerns.

use super::Engine;
use super::incidents::Topic;
use super::ladder::Phase;
use super::subject::Subject;
use loopwarden_model::{
    Action, Activity, AgentId, Cause, CauseKind, Confidence, Evidence, FindingKind, IncidentKind, Observation, State,
    Status,
};

impl Engine {
    pub(super) fn follow_run(&mut self, observation: &Observation) {
        match observation {
            Observation::StopRequested { .. }
                if matches!(self.ladder.phase, Phase::HandedOver { .. }) && !self.ladder.is_agent_live() =>
            {
                self.conclude(Some(self.handed_over()));
            }
            Observation::StopRequested { by } => {
                let by = by.as_ref().map(|process| format!(" by {process}")).unwrap_or_default();
                self.stop_run(Cause::new(CauseKind::Requested, format!("stop was requested{by}")));
            }
            Observation::RunQueued { reason, .. } => {
                self.is_queued = true;
                self.clock.pause(reason);
            }
            Observation::NotifierFound => self.has_notifier = true,
            Observation::AttemptStarted { process, .. } => {
                self.whole = Subject::new(self.clock.watched());
                self.whole.process = Some(*process);
                std::mem::take(&mut self.is_queued).then(|| self.clock.resume());
                (self.checks, self.parking.trouble, self.claims.is_interactive, self.succession) = Default::default();
                self.resolve_the_last_attempts();
                self.announce_checks();
            }
            Observation::FindingMade(finding) => {
                let is_new = finding.clone().rank_among(&mut self.findings);
                // Twenty lost logins are the provider's one incident.
                let is_the_fleets =
                    finding.kind == FindingKind::LoginExpired && self.policy.breaker.provider_errors.0.is_some();
                if is_new && finding.confidence == Confidence::High && !is_the_fleets {
                    self.open_incident(IncidentKind::Finding, finding.with_fix());
                }
            }
            Observation::HealthChecked { check, result, reason } => self.judge_check(*check, *result, reason),
            Observation::ResourcesMeasured(reading) => self.judge_resources(reading),
            Observation::RunPaused { reason } => self.clock.pause(reason),
            Observation::RunResumed => {
                self.clock.resume();
                self.resumed_at = self.clock.active();
                if matches!(self.ladder.phase, Phase::Frozen { .. }) {
                    self.enter(Phase::Working);
                }
            }
            Observation::TimeLost { duration } => self.clock.lose(*duration),
            Observation::SupervisorDied { .. } | Observation::RunLost => {
                self.open_lasting(Topic::Supervisor, IncidentKind::Supervisor, self.verdict().cause.summary);
            }
            Observation::WatchEnded { has_ended: true } if self.has_notifier => {
                self.open_incident(IncidentKind::Failure, self.verdict().cause.summary);
            }
            Observation::CheckpointFailed { reason } => {
                self.open_lasting(
                    Topic::Checkpoint,
                    IncidentKind::Checkpoint,
                    format!("no checkpoint was saved: {reason}"),
                );
            }
            Observation::LaunchRefused(cause) => {
                self.enforce(Action::StopRun { cause: cause.clone() });
                self.whole.process.is_none().then(|| self.circumstances.refuse());
            }

            Observation::CheckpointSaved(_) => self.resolve(&Topic::Checkpoint),
            Observation::TaskRecalled { runs_with_nothing_new, spent } => {
                self.judge_task(*runs_with_nothing_new, *spent);
            }
            Observation::LookTaken => {
                for suspect in self.suspects() {
                    self.treat_loop(&suspect);
                }
                if let Some(asked_at) = self.looking_since.take().filter(|_| self.circumstances.is_running()) {
                    self.judge_silence(asked_at.min(self.clock.watched()));
                }
            }
            _ => {}
        }
    }

    /// Budgets, limits, claims and answers.
    pub(super) fn follow_sequel(&mut self, observation: &Observation) {
        match observation {
            Observation::TokensUsed { agent, call } => {
                self.parking.trouble = None;
                self.update(Some(agent), |agent| agent.is_excused = false);
                self.note_work();
                self.count_call(call);
            }
            Observation::StepTaken { .. } => self.note_work(),
            Observation::CallUnmetered { reason } => self.count_blindly(reason),
            Observation::ConversationFound { agent, .. } => {
                self.spending.has_meter = true;
                self.update(Some(agent), |agent| agent.has_conversation = true);
            }
            Observation::ApiFailed { agent, trouble: Some(trouble), .. } => self.note_trouble(agent, *trouble),
            Observation::QuotaRead(quota) => self.judge_quota(quota),
            Observation::BudgetReached { summary, is_spent, is_shared } => {
                self.reach_budget(summary.clone(), *is_spent, *is_shared);
            }
            Observation::CallsHeld { reason } => {
                let now = self.clock.watched();
                self.calls_held.clone_from(reason);
                self.agents
                    .values_mut()
                    .chain([&mut self.whole])
                    .for_each(|subject| subject.sign_of_life(now, "a call that we held"));
            }
            Observation::EvidenceSeen { evidence: Evidence::Files | Evidence::Commit, .. }
                if !self.claims.is_absorbing || self.agents.values().any(|agent| agent.is_in_turn) =>
            {
                (self.claims.is_dirty, self.ladder.has_news) = (true, true);
            }
            Observation::NoteTaken { is_new: true, .. } => self.ladder.has_news = true,
            Observation::LookTaken => {
                self.claims.is_absorbing &= self.ladder.phase == Phase::Verifying;
                self.end_turn();
            }
            Observation::SignalReceived { .. } if !self.ladder.is_agent_live() => {
                if let Some(verdict) = self.circumstances.interruption(self.clock.now()) {
                    let is_handed_over = matches!(self.ladder.phase, Phase::HandedOver { .. });
                    self.conclude(Some(if is_handed_over { self.handed_over() } else { verdict }));
                }
            }
            Observation::AttemptSettled(aftermath) => self.settle_attempt(aftermath),
            Observation::ScopeChecked { breaches, is_whole } => self.judge_scope(breaches, *is_whole),
            _ if !self.circumstances.is_running() => {}
            Observation::Admitted => {
                std::mem::take(&mut self.is_queued).then(|| self.clock.resume());
                self.take_turn();
            }
            Observation::Verified { results } => self.take_verification(results),
            Observation::MessageSent { problem: Some(problem), .. } => self.note_unsent(problem),
            Observation::MediatorAnswered(mediation) => self.take_mediation(mediation),
            Observation::Answered { incident, answer, .. } => self.take_answer(incident, answer),
            Observation::FailureReported { log } => self.take_report(log),
            _ => {}
        }
    }

    pub(super) fn follow_agents(&mut self, observation: &Observation) {
        let now = self.clock.watched();
        match observation {
            Observation::AgentFound { agent, kind, process, is_command, is_interactive, .. } => {
                let mut found = Subject::new(now);
                found.is_successor = self.follow_succession();
                (found.kind, found.process, found.is_command) = (Some(*kind), *process, *is_command);
                found.is_interactive = *is_interactive;
                self.claims.is_interactive |= *is_interactive;
                self.agents.insert(agent.clone(), found);
            }
            Observation::AgentLeft { agent, had_nothing_new } => {
                if self.agents.remove(agent).is_some_and(|agent| agent.is_successor && *had_nothing_new) {
                    self.succession.barren += 1;
                } else {
                    (self.succession.barren, self.succession.since) = (0, now);
                }
                self.succession.last_left = Some(now);
                self.whole.sign_of_life(now, "an agent ended");
                let status = Status::new(State::Ended, "its process ended");
                self.actions.push(Action::SetStatus { agent: Some(agent.clone()), status });
            }
            Observation::StepTaken { agent, step } => self.take_step(agent, step),
            Observation::TokensUsed { agent, call } => self.update(Some(agent), |agent| agent.spend(call.tokens)),
            Observation::PromptReceived { agent, .. } => {
                self.update(Some(agent), |agent| {
                    agent.start_afresh(now, "a prompt");
                    agent.is_in_turn = true;
                });
            }
            Observation::ReadingMissed { agent, .. } => {
                self.update(agent.as_ref(), |subject| subject.start_afresh(now, "something that could not be read"));
            }
            // Only a replay sees these, and must not take them for silence.
            Observation::StepsTallied { agent, .. } => {
                self.update(Some(agent), |agent| agent.start_afresh(now, "steps that were only counted"));
            }
            Observation::ActivityChanged { agent, activity, is_unseen } => {
                self.follow_activity(agent.as_ref(), activity, *is_unseen);
            }
            Observation::EvidenceSeen { evidence, age, .. } => {
                self.credit_all(&evidence.to_string());
                if *evidence != Evidence::Output {
                    self.succession.barren = 0;
                    // Among several agents, a change would most likely be another's.
                    self.sole_agent().into_iter().for_each(|agent| agent.files_changed(now.saturating_sub(*age)));
                }
            }
            Observation::NoteTaken { is_new: true, .. } => {
                self.credit_all("a note");
                // A note does not say whose it is, so it speaks for an agent only if there is no other.
                if let Some(agent) = self.sole_agent() {
                    agent.start_afresh(now, "a note");
                }
            }
            Observation::WorkSeen { agent, resource, age } => {
                let concerned =
                    self.agents.iter_mut().filter(|(name, _)| agent.as_ref().is_none_or(|agent| agent == *name));
                for subject in concerned.map(|(_, subject)| subject).chain([&mut self.whole]) {
                    subject.work(now, *age, format!("sustained use of {resource}"));
                }
            }
            _ => {}
        }
    }

    fn follow_activity(&mut self, name: Option<&AgentId>, activity: &Activity, is_unseen: bool) {
        let now = self.clock.watched();
        let Some(subject) = self.subject(name) else { return };
        subject.change_activity(now, activity, is_unseen);
        if *activity == Activity::Idle {
            subject.start_afresh(now, "the end of a turn");
            let ends_turn = std::mem::take(&mut subject.is_in_turn) && subject.is_interactive;
            if ends_turn && (!self.policy.verify.is_empty() || self.has_lower_tiers() || self.claims.has_report()) {
                self.claims.is_turn_over = true;
                self.actions.push(Action::Look);
            }
        }
    }

    fn sole_agent(&mut self) -> Option<&mut Subject> {
        let is_alone = self.agents.len() == 1;
        self.agents.values_mut().next().filter(|_| is_alone)
    }
}
