//! Works out why an attempt ended. The first thing that ended it is the cause, and what follows is only consequence.

use loopwarden_model::text::rounded;
use loopwarden_model::{AttemptReview, Cause, CauseKind, Ending, Outcome, Process, Role, Signal, Verdict};
use std::time::Duration;

/// An ordinary exit this soon after TERM, HUP, INT or QUIT is the agent's answer to that signal.
pub const ANSWER_WITHIN: Duration = Duration::from_mins(1);

/// Earlier events that may explain an exit.
#[derive(Default)]
pub struct EndCauses {
    /// The newest signal of each kind, oldest first.
    signals: Vec<Received>,
    /// When we last stopped one agent inside this attempt, and why.
    pub agent_stopped: Option<(Duration, Cause)>,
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

    fn verdict(&self) -> Verdict {
        new(Outcome::Stopped, CauseKind::Signalled, self.describe(), Ending::Signal(self.signal.clone()))
    }
}

pub fn new(outcome: Outcome, kind: CauseKind, summary: impl Into<String>, exit: Ending) -> Verdict {
    Verdict { outcome, cause: Cause::new(kind, summary), exit }
}

pub fn lost() -> Verdict {
    let summary = "the machine restarted while this run was active, or both of its loopwarden processes were killed";
    new(Outcome::Lost, CauseKind::Lost, summary, Ending::REFUSED)
}

pub fn unobserved(has_ended: bool) -> Verdict {
    let summary = if has_ended {
        "the watched process has ended, and its exit status is not known"
    } else {
        "watching was stopped, and the process goes on"
    };
    new(Outcome::Stopped, CauseKind::Unobserved, summary, Ending::Code(0))
}

/// The verdict of a run that was interrupted before its checks. Neither its outcome nor its status may say success.
pub fn unchecked(claim: Verdict, interruption: Verdict) -> Verdict {
    if !claim.outcome.is_success() && claim.exit != Ending::Code(0) {
        return claim;
    }
    let summary = format!("{}; the agent {}, but its work was not checked", interruption.cause.summary, claim.exit);
    new(interruption.outcome, interruption.cause.kind, summary, interruption.exit)
}

/// Whether the agent ended by a signal that means "stop", or with the status that a shell gives for one.
pub fn passes_on_a_signal(ending: &Ending) -> bool {
    match ending {
        Ending::Code(code) => matches!(code, 129..=131 | 141 | 143),
        Ending::Signal(signal) => signal.asks_to_end() || signal.0 == "SIGPIPE",
    }
}

impl EndCauses {
    /// Returns the run's verdict, if this signal asks it to end.
    pub fn note_signal(&mut self, now: Duration, signal: &Signal, sender: Option<&Process>) -> Option<Verdict> {
        let received = Received { at: now, signal: signal.clone(), sender: sender.cloned() };
        let verdict = signal.asks_to_end().then(|| received.verdict());
        self.signals.retain(|earlier| earlier.signal != *signal);
        self.signals.push(received);
        verdict
    }

    /// The verdict of a signal that still asks the run to end. TERM does so for good. Agents go on after Ctrl-C or HUP.
    pub fn request_to_end(&self, now: Duration) -> Option<Verdict> {
        self.recent_request(now).or(self.term()).map(Received::verdict)
    }

    /// The pid that sent TERM, or 0 for the kernel.
    pub fn sender_of_term(&self) -> Option<i32> {
        Some(self.term()?.sender.as_ref().map_or(0, |sender| sender.pid))
    }

    fn term(&self) -> Option<&Received> {
        self.signals.iter().find(|received| received.signal == Signal::TERM)
    }

    fn recent_request(&self, now: Duration) -> Option<&Received> {
        self.signals.iter().rfind(|received| received.signal.asks_to_end() && now <= received.at + ANSWER_WITHIN)
    }

    pub fn verdict_of_exit(&self, now: Duration, ending: &Ending) -> Verdict {
        // A script that exits with 137 or 143 just after we stopped its agent only passes our stop on.
        let may_be_our_stop = matches!(ending, Ending::Code(137 | 143)) && self.recent_request(now).is_none();
        if let Some((_, cause)) =
            self.agent_stopped.clone().filter(|(at, _)| may_be_our_stop && now <= *at + ANSWER_WITHIN)
        {
            return Verdict { outcome: Outcome::Stopped, cause, exit: Ending::STOPPED };
        }
        let outcome_of = |signal: &Signal| if signal.asks_to_end() { Outcome::Stopped } else { Outcome::Failed };
        let fatal = self.signals.iter().find(|received| *ending == Ending::Signal(received.signal.clone()));
        let (outcome, kind, summary) = match (fatal.or_else(|| self.recent_request(now)), ending) {
            (Some(received), _) => (
                outcome_of(&received.signal),
                CauseKind::Signalled,
                format!("{}; the agent {ending}", received.describe()),
            ),
            (None, Ending::Code(0)) => (Outcome::Done, CauseKind::Exited, describe_exit(ending)),
            (None, Ending::Code(_)) => (Outcome::Failed, CauseKind::Exited, describe_exit(ending)),
            (None, Ending::Signal(signal)) if signal.is_crash() => {
                (Outcome::Failed, CauseKind::Crashed, format!("{} after {}", describe_exit(ending), rounded(now)))
            }
            (None, Ending::Signal(signal)) => {
                let source = match &*signal.0 {
                    "SIGPIPE" => "it wrote to a pipe that nobody reads any more",
                    "SIGINT" | "SIGQUIT" | "SIGHUP" => {
                        "the signal went straight to the agent, as it does from a terminal"
                    }
                    _ => "the signal went straight to the agent, so its sender is unknown",
                };
                let summary = format!("{} after {}; {source}", describe_exit(ending), rounded(now));
                (outcome_of(signal), CauseKind::Signalled, summary)
            }
        };
        new(outcome, kind, summary, ending.clone())
    }

    pub fn verdict_of_death(
        &self,
        now: Duration,
        role: Role,
        ending: Option<&Ending>,
        launcher: Option<&Process>,
    ) -> Verdict {
        // The guard blocks every signal that can be blocked, so only SIGKILL ends it unannounced.
        let exit = ending.cloned().unwrap_or(Ending::Signal(Signal::KILL));
        let summary = format!("the {role} {exit} after {}", rounded(now));
        if matches!(exit, Ending::Code(_)) {
            return new(Outcome::Failed, CauseKind::Crashed, summary, Ending::REFUSED);
        }
        let summary = match (self.recent_request(now), launcher) {
            (Some(received), _) => format!("{summary}, following {}", received.describe()),
            (None, Some(launcher)) => format!("{summary}; the sender is unknown, and the launcher was {launcher}"),
            (None, None) => summary,
        };
        new(Outcome::Failed, CauseKind::Signalled, summary, exit)
    }
}

/// Quotes the agent's reason after the bare status of an exit or a crash.
pub fn add_stated_reason(Verdict { outcome, cause, .. }: &mut Verdict, review: &AttemptReview) {
    let is_own_failure = *outcome == Outcome::Failed && matches!(cause.kind, CauseKind::Exited | CauseKind::Crashed);
    if let Some(reason) = review.stated_reason.as_ref().filter(|_| is_own_failure) {
        cause.summary = format!("{}: {reason}", cause.summary);
    }
}

/// How the agent ended, with no time or sender, so that equal endings read the same.
pub fn describe_exit(ending: &Ending) -> String {
    match ending {
        Ending::Signal(signal) if signal.is_crash() => format!("the agent crashed with {signal}"),
        Ending::Signal(_) | Ending::Code(_) => format!("the agent {ending}"),
    }
}
