//! Works out why a run ended. The first thing that ended it is the cause; what follows is only consequence.

use loopwarden_model::text::rounded;
use loopwarden_model::{Cause, CauseKind, Ending, Observation, Outcome, Process, Role, Signal, Verdict};
use std::time::Duration;

/// An ordinary exit this soon after TERM, HUP, INT or QUIT is an answer to that signal.
const ANSWER_WITHIN: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Circumstances {
    verdict: Option<Verdict>,
    /// The newest of each kind, oldest first.
    signals: Vec<Received>,
    /// The last time that we stopped an agent or a tool inside the run, and why.
    part_stopped: Option<(Duration, Cause)>,
    /// Something has ended the run that no further attempt may undo.
    is_sealed: bool,
}

struct Received {
    at: Duration,
    signal: Signal,
    sender: Option<Process>,
}

impl Received {
    fn describe(&self) -> String {
        let sender = self.sender.as_ref().map_or_else(|| "the terminal or the kernel".to_owned(), Process::to_string);
        format!("{} from {sender} after {}", self.signal, rounded(self.at))
    }
}

fn verdict(outcome: Outcome, kind: CauseKind, summary: String, exit: Ending) -> Verdict {
    Verdict { outcome, cause: Cause::new(kind, summary), exit }
}

impl Circumstances {
    pub fn is_running(&self) -> bool {
        self.verdict.is_none()
    }

    pub fn note(&mut self, now: Duration, observation: &Observation) {
        self.is_sealed |= matches!(observation, Observation::StartFailed { .. } | Observation::SupervisorDied { .. });
        let reached = match observation {
            Observation::SignalReceived { signal, sender } => {
                self.signals.retain(|earlier| earlier.signal != *signal);
                self.signals.push(Received { at: now, signal: signal.clone(), sender: sender.clone() });
                return;
            }
            Observation::StartFailed { reason, exit } => {
                verdict(Outcome::Failed, CauseKind::StartFailed, reason.clone(), exit.clone())
            }
            Observation::AttemptEnded { ending } => self.after_agent_ended(now, ending),
            Observation::SupervisorDied { role, ending, launcher } => {
                self.after_supervisor_died(now, *role, ending.as_ref(), launcher.as_ref())
            }
            Observation::WatchEnded { has_ended } => {
                let summary = if *has_ended {
                    "the watched process has ended; how is not known"
                } else {
                    "the watching was ended, and the process goes on"
                };
                verdict(Outcome::Stopped, CauseKind::Unobserved, summary.to_owned(), Ending::Code(0))
            }
            // Whatever was decided before, nobody saw it through.
            Observation::RunLost => return self.verdict = Some(lost()),
            _ => return,
        };
        self.verdict.get_or_insert(reached);
    }

    /// False when the run was ending already.
    pub fn stop(&mut self, cause: &Cause) -> bool {
        let was_running = self.is_running();
        self.is_sealed |=
            !matches!(cause.kind, CauseKind::Stall | CauseKind::Health | CauseKind::Limit | CauseKind::Scope);
        self.verdict.get_or_insert(Verdict { outcome: Outcome::Stopped, cause: cause.clone(), exit: Ending::STOPPED });
        was_running
    }

    /// The stop came before the agent was started.
    pub fn refuse(&mut self) {
        if let Some(verdict) = &mut self.verdict {
            verdict.exit = Ending::REFUSED;
        }
    }

    /// A signal from the launcher or the terminal ends a run, and so does an exit that only passes one on.
    pub fn is_final(&self, now: Duration) -> bool {
        let was_interrupted = |verdict: &Verdict| match &verdict.exit {
            Ending::Code(code) => matches!(code, 129..=131 | 141 | 143),
            Ending::Signal(signal) => signal.asks_to_end() || signal.0 == "SIGPIPE",
        };
        self.is_sealed
            || self.recent_request_to_end(now).is_some()
            || self.verdict.as_ref().is_some_and(was_interrupted)
    }

    pub fn was_terminated(&self) -> bool {
        self.terminator().is_some()
    }

    /// Who sent TERM.
    pub fn terminator(&self) -> Option<i32> {
        let received = self.signals.iter().find(|received| received.signal == Signal::TERM)?;
        Some(received.sender.as_ref().map_or(0, |sender| sender.pid))
    }

    /// The run goes on after its attempt, whose verdict this returns.
    pub fn reopen(&mut self) -> Option<Verdict> {
        self.part_stopped = None;
        self.verdict.take()
    }

    pub fn conclude(&mut self, verdict: Verdict) {
        self.verdict = Some(verdict);
    }

    /// For a signal that came while no agent ran.
    pub fn interruption(&self, now: Duration) -> Option<Verdict> {
        let received = self.recent_request_to_end(now)?;
        Some(verdict(
            Outcome::Stopped,
            CauseKind::Signalled,
            received.describe(),
            Ending::Signal(received.signal.clone()),
        ))
    }

    pub fn stop_part(&mut self, now: Duration, cause: &Cause) {
        self.part_stopped = Some((now, cause.clone()));
    }

    /// The agent that was just stopped had given its result already.
    pub fn credit_result(&mut self, has_succeeded: bool) {
        if let Some(verdict) = &mut self.verdict {
            verdict.outcome = if has_succeeded { Outcome::Done } else { Outcome::Failed };
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict.clone().unwrap_or_else(lost)
    }

    fn recent_request_to_end(&self, now: Duration) -> Option<&Received> {
        self.signals.iter().rfind(|received| received.signal.asks_to_end() && now <= received.at + ANSWER_WITHIN)
    }

    fn after_agent_ended(&self, now: Duration, ending: &Ending) -> Verdict {
        // A script that ends as its agent was ended has only passed our stop on.
        let echoes_a_stop = matches!(ending, Ending::Code(137 | 143)) && self.recent_request_to_end(now).is_none();
        if let Some((_, cause)) =
            self.part_stopped.clone().filter(|(at, _)| echoes_a_stop && now <= *at + ANSWER_WITHIN)
        {
            return Verdict { outcome: Outcome::Stopped, cause, exit: Ending::STOPPED };
        }
        let fatal = self.signals.iter().find(|received| *ending == Ending::Signal(received.signal.clone()));
        let (outcome, kind, summary) = match (fatal.or_else(|| self.recent_request_to_end(now)), ending) {
            (Some(received), _) => {
                let outcome = if received.signal.asks_to_end() { Outcome::Stopped } else { Outcome::Failed };
                (outcome, CauseKind::Signalled, format!("{}; the agent {ending}", received.describe()))
            }
            (None, Ending::Code(0)) => (Outcome::Done, CauseKind::Exited, format!("the agent {ending}")),
            (None, Ending::Code(_)) => (Outcome::Failed, CauseKind::Exited, format!("the agent {ending}")),
            (None, Ending::Signal(signal)) if signal.is_crash() => {
                (Outcome::Failed, CauseKind::Crashed, format!("the agent crashed with {signal} after {}", rounded(now)))
            }
            (None, Ending::Signal(signal)) => {
                let outcome = if signal.asks_to_end() { Outcome::Stopped } else { Outcome::Failed };
                let sender = match &*signal.0 {
                    "SIGPIPE" => "it wrote to a pipe that nobody reads any more",
                    "SIGINT" | "SIGQUIT" | "SIGHUP" => "it went straight to the agent, as it does from a terminal",
                    _ => "it went straight to the agent, so its sender is unknown",
                };
                (outcome, CauseKind::Signalled, format!("the agent {ending} after {}; {sender}", rounded(now)))
            }
        };
        verdict(outcome, kind, summary, ending.clone())
    }

    fn after_supervisor_died(
        &self,
        now: Duration,
        role: Role,
        ending: Option<&Ending>,
        launcher: Option<&Process>,
    ) -> Verdict {
        // The guard blocks every signal that can be blocked, so only SIGKILL takes it unannounced.
        let exit = ending.cloned().unwrap_or(Ending::Signal(Signal::KILL));
        let mut summary = format!("the {role} {exit} after {}", rounded(now));
        if matches!(exit, Ending::Code(_)) {
            return verdict(Outcome::Failed, CauseKind::Crashed, summary, Ending::REFUSED);
        }
        match (self.recent_request_to_end(now), launcher) {
            (Some(received), _) => summary = format!("{summary}, following {}", received.describe()),
            (None, Some(launcher)) => {
                summary = format!("{summary}; the sender is unknown, and the launcher was {launcher}");
            }
            (None, None) => {}
        }
        verdict(Outcome::Failed, CauseKind::Signalled, summary, exit)
    }
}

fn lost() -> Verdict {
    let summary = "guard and keeper both vanished without closing the run: killed together, or the host went down";
    verdict(Outcome::Lost, CauseKind::Lost, summary.to_owned(), Ending::REFUSED)
}
