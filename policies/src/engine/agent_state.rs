//! What the engine knows of one agent, or of the wrapped command: its activity, its signs of life and its stall timer.

use super::hints::Hint;
use super::streak::{Pace, Progress, Streak};
use crate::settings::schema::StallSettings;
use loopwarden_model::text::{counted, rounded};
use loopwarden_model::{Activity, AgentKind, AgentRequest, ProcessId, State, Status, Step, Tokens};
use std::time::Duration;

/// An agent that moves between model and tools faster than this is simply working.
const QUICK_STEP: Duration = Duration::from_secs(3);
/// How long generic evidence counts as a sign that the command is working now.
const EVIDENCE_LASTS: Duration = Duration::from_mins(1);
/// Work is reported every ten seconds at least while it lasts.
const WORK_LASTS: Duration = Duration::from_secs(25);

/// Times are on the watched clock.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct AgentState {
    pub kind: Option<AgentKind>,
    pub process: Option<ProcessId>,
    pub is_command: bool,
    pub activity: Activity,
    /// The agent may be waiting for a person on a screen that we cannot see.
    pub is_unseen: bool,
    activity_since: Duration,
    last_sign: Duration,
    sign: Option<String>,
    last_evidence: Duration,
    tokens_since_evidence: Option<Tokens>,
    last_step: Duration,
    /// When work that is going on was last seen, and when it began.
    work: Option<(Duration, Duration)>,
    pub streak: Streak,
    pub hint: Hint,
    pub dialog: Option<AgentRequest>,
    repeating_since: Option<Duration>,
    /// The model calls in a row that brought no step and nothing new, and what asked for the last of them.
    empty_calls: (u32, String),
    /// Something other than a person has made the agent go on, since a person's last prompt.
    was_continued: bool,
    /// The agent started soon after the previous agent ended.
    pub is_successor: bool,
    /// A description of the loop, while the agent is in one.
    pub looping: Option<String>,
    /// A description of the silence, from when it outlasts its patience until the next sign of life.
    pub overdue: Option<String>,
    pub was_stopped: bool,
    /// The agent waits for its usage limit to reset.
    pub is_parked: bool,
    /// The last API error needs no incident here: the fleet has one, or the agent was told to go on.
    pub is_error_handled: bool,
    pub is_interactive: bool,
    pub has_conversation: bool,
    /// The agent has had a prompt, and has not been idle since.
    pub is_in_turn: bool,
    pub status: Status,
}

impl AgentState {
    pub fn new(now: Duration) -> Self {
        Self { activity_since: now, last_sign: now, last_evidence: now, last_step: now, ..Self::default() }
    }

    /// Something shows that the agent is not hung. It may still be looping.
    pub fn sign_of_life(&mut self, now: Duration, sign: impl Into<String>) {
        (self.last_sign, self.sign) = (now, Some(sign.into()));
        // A dialog that is redrawn still waits, and keeps its incident.
        self.overdue.take_if(|_| self.dialog.is_none());
    }

    pub fn evidence(&mut self, now: Duration, sign: impl Into<String>) {
        self.sign_of_life(now, sign);
        (self.last_evidence, self.tokens_since_evidence) = (now, None);
    }

    pub fn work(&mut self, now: Duration, age: Duration, sign: String) {
        self.work = Some((now, now.saturating_sub(age)));
        if !self.waits_for_a_person() {
            self.sign_of_life(now, sign);
        }
    }

    pub fn spend(&mut self, tokens: Tokens) {
        *self.tokens_since_evidence.get_or_insert_default() += tokens;
    }

    /// Forgets all repeats and silence so far.
    pub fn reset(&mut self, now: Duration, why: &str) {
        self.evidence(now, why);
        (self.streak, self.repeating_since, self.looping, self.was_stopped) = Default::default();
        (self.empty_calls, self.was_continued, self.hint) = Default::default();
    }

    /// A loop is over with its turn, unless something keeps starting the next. Its count stays, for that case.
    pub fn end_turn(&mut self, now: Duration) {
        self.sign_of_life(now, "the end of a turn");
        if !self.was_continued {
            (self.looping, self.was_stopped) = (None, false);
        }
    }

    /// An agent that sits idle between events, such as a monitor's, is waiting and not looping.
    pub fn forgive_long_rest(&mut self, now: Duration, settings: &StallSettings) {
        let is_resting =
            matches!(self.activity, Activity::Idle | Activity::Unsent { .. } | Activity::AwaitingBackground { .. });
        let rest = now.saturating_sub(self.activity_since.max(self.last_step));
        if is_resting && settings.slow_poll.0.is_some_and(|slow| rest >= slow) {
            self.reset(now, "the end of a long wait");
        }
    }

    /// Counts a model call that answers neither a tool nor a person. Returns whether such calls have become a loop.
    pub fn take_continuation(&mut self, now: Duration, by: &str, is_new: bool, settings: &StallSettings) -> bool {
        self.forgive_long_rest(now, settings);
        // The first of the equal calls is new, and belongs to the loop all the same.
        let earlier = if is_new { 0 } else { self.empty_calls.0 };
        self.empty_calls = (earlier + 1, by.to_owned());
        (self.last_step, self.was_continued) = (now, true);
        self.empty_calls.0 >= settings.steps.0.max(2)
    }

    pub fn change_activity(&mut self, now: Duration, activity: &Activity, is_unseen: bool) {
        if self.activity != *activity {
            (self.activity_since, self.last_sign, self.overdue) = (now, now, None);
        }
        (self.activity, self.is_unseen) = (activity.clone(), is_unseen);
    }

    /// A new dialog starts its own wait, and resolves the incident of the dialog before it.
    pub fn change_dialog(&mut self, now: Duration, dialog: Option<AgentRequest>) {
        (self.dialog, self.activity_since, self.overdue) = (dialog, now, None);
    }

    /// Returns whether the step was evidence.
    pub fn take_step(&mut self, now: Duration, step: &Step, settings: &StallSettings) -> bool {
        self.forgive_long_rest(now, settings);
        self.empty_calls.0 = 0;
        // A framework may sleep between its steps, where no adapter sees it.
        let gap = now.saturating_sub(self.last_step);
        let duration = if self.kind == Some(AgentKind::Custom) { step.duration.max(gap) } else { step.duration };
        let awaits_work =
            self.work.is_some_and(|(seen, began)| now <= seen + WORK_LASTS && began + QUICK_STEP < self.last_step);
        self.last_step = now;
        self.sign_of_life(now, "a step");
        let outcome = self.streak.take(step, Pace { duration, since_last_step: gap, awaits_work }, settings);
        let length = self.streak.length();
        let is_evidence = length == 0 && matches!(outcome, Progress::New | Progress::Change);
        if is_evidence {
            self.evidence(now, "a step with something new");
        }
        self.repeating_since = (length > 0).then(|| self.repeating_since.unwrap_or(now));
        if length < settings.steps.0 {
            (self.looping, self.was_stopped) = (None, false);
        }
        is_evidence
    }

    /// Whether the agent has taken `stall.steps` steps with nothing new, and is not yet marked as looping.
    pub fn may_be_looping(&self, settings: &StallSettings) -> bool {
        let is_resting = self.activity.is_at_rest() || matches!(self.activity, Activity::Unsent { .. });
        self.looping.is_none() && !is_resting && self.streak.length() >= settings.steps.0
    }

    pub fn mark_looping(&mut self, now: Duration) {
        let (calls, steps) = (self.empty_calls.0, self.streak.steps());
        let what = if self.has_empty_loop() {
            format!("{calls} model calls with no step and")
        } else {
            format!("{steps} steps with")
        };
        self.looping = Some(format!("{what} nothing new, {}: {}", self.spent(now), self.repeated()));
    }

    fn has_empty_loop(&self) -> bool {
        self.empty_calls.0 > self.streak.length()
    }

    /// What the agent is repeating.
    pub fn repeated(&self) -> String {
        if self.has_empty_loop() {
            format!("each was asked for by {}", self.empty_calls.1)
        } else {
            self.streak.quotes()
        }
    }

    /// A change explains the agent's repeats only if it came after they began.
    pub fn files_changed(&mut self, at: Duration) {
        if self.repeating_since.is_some_and(|since| since < at) {
            self.streak.forget_repeats();
            self.repeating_since = None;
        }
    }

    fn spent(&self, now: Duration) -> String {
        let tokens = self.tokens_since_evidence.map(|tokens| format!(" and {}", counted(tokens.spent(), "token")));
        format!(
            "{}{} since the last evidence",
            rounded(now.saturating_sub(self.last_evidence)),
            tokens.unwrap_or_default()
        )
    }

    pub fn waits_for_a_person(&self) -> bool {
        matches!(self.activity, Activity::Dialog { .. } | Activity::IdleAfterError { .. } | Activity::Unsent { .. })
    }

    /// When the agent's silence outlasts its patience, unless a sign of life comes first.
    pub fn due(&self, settings: &StallSettings) -> Option<Duration> {
        let patience = &settings.patience;
        let (since, limit) = match self.activity {
            _ if self.overdue.is_some() => return None,
            Activity::Idle | Activity::Retrying { .. } => return None,
            Activity::IdleAfterError { .. } if self.is_parked || self.is_error_handled => return None,
            Activity::Unknown => (self.last_sign, settings.quiet),
            Activity::Blocked { .. } if self.kind.is_none() => (self.last_sign, settings.quiet),
            Activity::Blocked { .. } => (self.activity_since, patience.prompt),
            Activity::Starting { .. } => (self.last_sign, patience.start),
            Activity::Thinking => (self.last_sign, patience.model),
            Activity::RunningTool { .. } | Activity::AwaitingBackground { .. } => (self.last_sign, patience.tool),
            Activity::Finished { .. } => (self.last_sign, patience.exit),
            Activity::Dialog { .. } | Activity::IdleAfterError { .. } | Activity::Unsent { .. } => {
                (self.activity_since, patience.person)
            }
        };
        Some(since + limit.0?)
    }

    pub fn mark_overdue(&mut self, now: Duration) -> String {
        let (silent, waited) =
            (rounded(now.saturating_sub(self.last_sign)), rounded(now.saturating_sub(self.activity_since)));
        let summary = if self.activity == Activity::Unknown {
            format!("no new evidence and no sign of work for {silent}")
        } else if matches!(self.activity, Activity::Starting { .. } | Activity::Thinking | Activity::RunningTool { .. })
        {
            format!("{}, with no sign of work for {silent}; {}", self.describe(), self.spent(now))
        } else {
            format!("for {waited}, {}", self.describe())
        };
        self.overdue.insert(summary).clone()
    }

    fn describe(&self) -> String {
        match &self.activity {
            Activity::Unknown if self.is_unseen => "its screen cannot be seen, and nothing else shows work".to_owned(),
            Activity::Unknown => "no recent evidence or sign of work".to_owned(),
            Activity::Starting { reads_stdin: true } => {
                "it has not begun, and is waiting to read its standard input".to_owned()
            }
            Activity::Starting { reads_stdin: false } => "it has not called the model yet".to_owned(),
            Activity::Thinking => "waiting for the model".to_owned(),
            Activity::RunningTool { call } => format!("running `{call}`"),
            Activity::AwaitingBackground { command } => format!("it has ended its turn, and waits for `{command}`"),
            Activity::Retrying { error, .. } => format!("retrying after an API error: {error}"),
            Activity::Dialog { text } => {
                let request = self.dialog.as_ref().map(AgentRequest::summary).filter(|summary| !summary.is_empty());
                format!("a dialog waits for an answer: {}", request.as_ref().unwrap_or(text))
            }
            Activity::Blocked { command, process } => {
                format!("`{command}` (pid {}) waits for input at a prompt", process.pid)
            }
            Activity::Idle => "at its prompt".to_owned(),
            Activity::IdleAfterError { error } => format!("at its prompt after an API error: {error}"),
            Activity::Unsent { text } => format!("a message was typed and not sent: {text}"),
            Activity::Finished { error: None } => "it has given its result and has not exited".to_owned(),
            Activity::Finished { error: Some(error) } => format!("it has failed and has not exited: {error}"),
        }
    }

    /// The agent's status, and when time alone will change it.
    pub fn assess(&self, now: Duration) -> (Status, Option<Duration>) {
        let working_until = if matches!(self.activity, Activity::Thinking | Activity::RunningTool { .. }) {
            self.activity_since + QUICK_STEP
        } else if self.activity == Activity::Unknown && self.sign.is_some() {
            self.last_sign + EVIDENCE_LASTS
        } else {
            Duration::ZERO
        };
        let state = match (&self.activity, self.looping.as_ref().or(self.overdue.as_ref())) {
            _ if self.is_parked => State::Parked,
            (Activity::Unsent { .. }, _) if self.overdue.is_none() => State::Idle,
            (
                Activity::Dialog { .. }
                | Activity::Blocked { .. }
                | Activity::IdleAfterError { .. }
                | Activity::Unsent { .. },
                _,
            ) => State::NeedsHuman,
            (Activity::Idle, _) => State::Idle,
            (_, Some(verdict)) if self.looping.is_some() || !self.is_unseen => {
                return (Status::new(State::Stalled, verdict), None);
            }
            _ if now < working_until && self.overdue.is_none() => {
                let sign = self.sign.as_deref().filter(|_| self.activity == Activity::Unknown);
                return (Status::new(State::Working, sign.unwrap_or("taking steps")), Some(working_until));
            }
            (Activity::Finished { .. }, _) => State::Idle,
            (Activity::Starting { .. }, _) => State::Working,
            (Activity::Retrying { is_throttled: true, .. }, _) => State::Throttled,
            (Activity::Thinking | Activity::Retrying { .. }, _) => State::WaitingOnModel,
            (Activity::RunningTool { .. } | Activity::AwaitingBackground { .. }, _) => State::WaitingOnTool,
            (Activity::Unknown, _) => State::Unknown,
        };
        (Status::new(state, self.describe()), None)
    }
}
