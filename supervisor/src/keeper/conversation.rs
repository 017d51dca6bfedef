//! Carries the agent's conversation from one attempt to the next, and begins a new one if it cannot be resumed.

use super::Run;
use super::event_loop::EventLoop;
use crate::store::launch;
use crate::store::ledger::Ledger;
use loopwarden_model::text::counted;
use loopwarden_model::{Basis, CauseKind, Ending, Finding, FindingKind, Observation, RunReport};
use loopwarden_probes::{agents, excerpts};
use std::ffi::OsString;

/// The task becomes one argument, and Linux takes at most 128 KiB for that.
const TASK_KEPT: (usize, usize) = (80_000, 20_000);
/// How many earlier runs of a task, and how many commits, a new conversation is told of.
const MOST_LISTED: usize = 20;

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct Conversation {
    /// The conversation that the next attempt goes on with.
    id: Option<String>,
    /// The first prompt of this run, unredacted.
    pub task: Option<String>,
    /// The message that the newest attempt was started with.
    message: Option<String>,
    /// The conversation cannot be resumed, and the next attempt begins a new one.
    is_lost: bool,
    /// The conversation that was left for this attempt's new one.
    left: Option<String>,
    /// A new conversation has failed as this one did, and no call has been answered since.
    is_not_at_fault: bool,
    /// Whether a model call of this attempt was answered, and whether one was rejected as invalid.
    was_answered: bool,
    was_rejected: bool,
}

impl Conversation {
    pub fn new(id: Option<String>) -> Self {
        Self { id, ..Self::default() }
    }

    pub(super) fn note(&mut self, observation: &Observation) {
        if matches!(observation, Observation::AttemptStarted { .. }) {
            (self.was_answered, self.was_rejected) = (false, false);
        }
        // With the gateway on, a side call such as for a title is seen too, and is answered whatever the conversation holds.
        self.was_answered |= matches!(observation, Observation::ContextMeasured { .. } | Observation::StepTaken { .. });
        self.was_rejected |= *observation == Observation::RequestRejected;
    }
}

fn not_resumed(why: &str) -> Finding {
    Finding::new(FindingKind::Changed, Basis::Inferred, format!("the agent's conversation {why}"))
}

impl EventLoop {
    /// Notes which conversation the attempt had. Returns whether it failed to resume one, so that a new one is needed.
    pub fn update_conversation(&mut self) -> bool {
        self.run.keep_task();
        let (report, engine) = (&self.run.recorder.report, &self.run.recorder.engine);
        let conversation = &mut self.run.conversation;
        let agent =
            report.agents.iter().rfind(|agent| agent.is_command && agent.pid == report.pids.map(|pids| pids.agent));
        let prompted = agent.filter(|agent| agent.is_prompted_in_attempt);
        let has_failed = engine
            .attempt_verdict()
            .is_some_and(|verdict| verdict.cause.kind == CauseKind::Exited && verdict.exit != Ending::Code(0));
        let is_refused = has_failed
            && !conversation.was_answered
            && (prompted.is_none() || conversation.was_rejected)
            && !engine.has_provider_error();
        conversation.is_not_at_fault &= !conversation.was_answered;
        if is_refused && conversation.id.is_some() && !conversation.is_not_at_fault {
            (conversation.left, conversation.is_lost) = (conversation.id.take(), true);
            let why = if conversation.was_rejected { "is rejected by the provider" } else { "could not be resumed" };
            self.observe(Observation::FindingMade(not_resumed(why)));
            return self.streams.is_some();
        }
        let left = conversation.left.take();
        let is_new_and_failed = left.is_some() && has_failed;
        if is_refused && left.is_some() {
            // Whatever stops a new conversation too, such as a broken settings file, is no reason to give up the history.
            (conversation.id, conversation.is_not_at_fault) = (left, true);
        } else if !is_refused || !conversation.is_not_at_fault {
            conversation.id = prompted.and_then(|agent| agent.conversation.clone()).or(conversation.id.take());
        }
        if is_new_and_failed {
            self.observe(Observation::FindingsRuledOut { findings: vec![not_resumed("")] });
        }
        false
    }
}

impl Run {
    /// Stores the task for a later `retry`, unless the journal or the command line has the whole of it.
    fn keep_task(&self) {
        let task = self.conversation.task.as_deref().filter(|_| self.opening.follows.is_none());
        let Some((task, home)) = task.zip(self.recorder.home()) else { return };
        if agents::prompt_excerpt(task) != task && self.arguments.iter().all(|argument| argument != task) {
            // Without this file a new conversation still gets the journal's excerpt.
            let _ = launch::store_task(home, &self.opening.id, task);
        }
    }

    /// The command line that resumes the agent's conversation with this message, if that can be done.
    pub(super) fn resume_command(&self, message: &str) -> Option<Vec<OsString>> {
        agents::resumed(&self.arguments, Some(self.conversation.id.as_ref()?), message)
    }

    /// The next attempt's message, and the command line that gives it to the agent if there is one.
    pub(super) fn next_launch(&mut self, message: &str) -> (String, Option<Vec<OsString>>) {
        let unheard = self.conversation.message.take().or(self.briefing.clone()).filter(|_| message.is_empty());
        let message = unheard.unwrap_or_else(|| message.to_owned());
        self.conversation.message = Some(message.clone());
        let is_lost = std::mem::take(&mut self.conversation.is_lost);
        let command = if is_lost { self.fresh_command(&message) } else { self.resume_command(&message) };
        (message, command)
    }

    /// The command line that begins a new conversation with the task, what was done so far, and the message.
    fn fresh_command(&self, message: &str) -> Option<Vec<OsString>> {
        let runs = self.runs_of_task();
        // A run that follows another never saw the task, but the first run's record has its start.
        let start = runs.iter().rev().find_map(|run| run.prompt.clone());
        let is_task =
            |argument: &&OsString| start.as_deref() == Some(&agents::prompt_excerpt(&argument.to_string_lossy()));
        let argument =
            self.arguments[1..].iter().rfind(is_task).map(|argument| argument.to_string_lossy().into_owned());
        let stored = || launch::read_task(self.recorder.home()?, &runs.last()?.id);
        let own = self.conversation.task.clone().filter(|_| self.opening.follows.is_none());
        let task = own.or_else(stored).or(argument).or(start.clone())?;
        let is_old_prompt = |argument: &OsString| {
            let rest = argument.to_str().and_then(|argument| task.trim().strip_prefix(argument.trim()));
            argument == "-" || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('\n'))
        };
        let mut arguments = self.arguments.clone();
        if let Some(place) = arguments.iter().rposition(is_old_prompt).filter(|place| *place > 0) {
            arguments.remove(place);
        }
        let task = excerpts::both_ends(&task, TASK_KEPT);
        agents::resumed(&arguments, None, &format!("Your task:\n\n{task}\n\n{}\n\n{message}", progress(&runs)))
    }

    /// This run's report, and then those of the runs that it follows.
    fn runs_of_task(&self) -> Vec<RunReport> {
        let ledger = self.opening.follows.as_ref().and_then(|_| Ledger::open().ok());
        let earlier = ledger.iter().flat_map(|ledger| ledger.runs_back_from(self.opening.follows.as_ref()));
        [self.recorder.report.clone()].into_iter().chain(earlier).collect()
    }
}

/// `runs` has the newest first.
fn progress(runs: &[RunReport]) -> String {
    let agents = || runs.iter().flat_map(|run| run.agents.iter().rev());
    let steps = counted(agents().map(|agent| agent.steps).sum::<u64>(), "step");
    let opening = format!(
        "An earlier conversation on this task took {steps}, and cannot be continued. Its work is in this directory, \
        so look at what is there before you go on."
    );
    let commits = runs.iter().flat_map(|run| run.committed.iter().rev()).take(MOST_LISTED);
    let commits = commits.map(|commit| format!("It committed: {}", commit.subject));
    let step = agents().find_map(|agent| agent.last_step.as_ref()).map(|step| format!("Its last step: {step}"));
    let words = runs.iter().find_map(|run| run.last_message.as_ref()).map(|words| format!("Its last words: {words}"));
    [opening].into_iter().chain(commits).chain(step).chain(words).collect::<Vec<_>>().join("\n")
}
