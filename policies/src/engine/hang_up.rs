//! Tells a closed terminal that cut work off from one that a person closed on an idle agent.

use super::Engine;
use super::agent_state::AgentState;
use super::incidents::Description;
use super::phase::{FollowUp, Phase};
use loopwarden_model::text::excerpt;
use loopwarden_model::{Activity, AgentKind, Ending, IncidentKind, Signal, Verdict};

const HEADLINE: &str = "the run's terminal was closed, or it got SIGHUP, before its work was done";

#[derive(Default)]
pub struct HangUp {
    /// What the agent that ended last was doing. Its end may be seen before the signal or the exit is.
    pub last_activity: Option<Activity>,
    /// What was under way at the hang-up, if anything was.
    cut_off: Option<String>,
    has_terminal_closed: bool,
}

impl HangUp {
    pub fn has_cut_work_off(&self) -> bool {
        self.cut_off.is_some()
    }
}

fn work_in(activity: &Activity) -> Option<String> {
    match activity {
        Activity::RunningTool { call }
        | Activity::AwaitingBackground { command: call }
        | Activity::Blocked { command: call, .. } => {
            Some(format!("the agent was in the middle of `{}`", excerpt(call, 100)))
        }
        Activity::Thinking | Activity::Retrying { .. } => Some("the agent was waiting for the model".to_owned()),
        Activity::Unknown | Activity::Starting { .. } => Some("the agent had not finished".to_owned()),
        Activity::Dialog { .. }
        | Activity::Idle
        | Activity::IdleAfterError { .. }
        | Activity::Unsent { .. }
        | Activity::Finished { .. } => None,
    }
}

impl Engine {
    /// Takes any signal to the run. A later request to end, such as Ctrl-C, is the cause in place of a hang-up.
    pub(super) fn note_hang_up(&mut self, signal: &Signal) {
        if *signal == Signal::HUP {
            self.hang_up.cut_off = self.hang_up.cut_off.take().or_else(|| self.work_under_way());
        } else if signal.asks_to_end() {
            self.hang_up.cut_off = None;
        }
    }

    /// Stands for the SIGHUP that a working agent CLI got. Any other command shows a fatal hang-up by its exit.
    pub(super) fn on_terminal_closed(&mut self) {
        self.hang_up.has_terminal_closed = true;
        let is_cli_at_work = |agent: &AgentState| {
            agent.kind.is_some_and(|kind| kind != AgentKind::Custom) && work_in(&agent.activity).is_some()
        };
        let is_known = self.end_causes.request_to_end(self.clock.now()).is_some();
        if matches!(self.phase, Phase::Running) && self.agents.values().any(is_cli_at_work) && !is_known {
            self.on_signal(&Signal::HUP, None);
        }
    }

    /// The kernel may hang up on the agent alone, so that only its exit shows the signal.
    pub(super) fn note_hang_up_in_exit(&mut self, ending: &Ending) {
        let was_signalled = self.end_causes.request_to_end(self.clock.now()).is_some();
        if !was_signalled && ending.is_hang_up() {
            self.note_hang_up(&Signal::HUP);
        } else if !was_signalled
            && self.hang_up.has_terminal_closed
            && self.verification.is_interactive
            && *ending != Ending::Code(0)
        {
            // Node may abort when its terminal goes, and an interface cannot be started again without one.
            self.on_signal(&Signal::HUP, None);
        } else if !was_signalled {
            // The agent has outlived any hang-up.
            self.hang_up.cut_off = None;
        }
    }

    fn work_under_way(&self) -> Option<String> {
        match &self.phase {
            Phase::Running if self.agents.is_empty() => {
                work_in(self.hang_up.last_activity.as_ref().unwrap_or(&self.command.activity))
            }
            Phase::Running => self.agents.values().find_map(|agent: &AgentState| work_in(&agent.activity)),
            // A person has been told already, the agent has not started, or its exit has shown what was cut off.
            Phase::FollowUp(_, FollowUp::HandedOver(_)) | Phase::Queued(_) | Phase::Settling(_) | Phase::Closed(_) => {
                None
            }
            Phase::Starting | Phase::FollowUp(..) => Some("the run had not finished".to_owned()),
        }
    }

    /// Opens an incident with or without a notifier, since nobody is left at the terminal to read the exit status.
    pub(super) fn report_hang_up(&mut self, verdict: &mut Verdict) {
        let Some(work) = self.hang_up.cut_off.as_ref().filter(|_| !verdict.outcome.is_success()) else { return };
        verdict.cause.summary =
            format!("its terminal was closed, or it got SIGHUP, while {work}: {}", verdict.cause.summary);
        let description = Description { summary: verdict.cause.summary.clone(), headline: Some(HEADLINE.to_owned()) };
        self.open_incident(IncidentKind::Failure, description);
    }
}
