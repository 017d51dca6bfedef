//! What the engine knows of one agent, or of the wrapped command: its activity, its signs of life and its stall timer.

use super::streak::{Pace, Progress, Streak};
use crate::settings::schema::StallSettings;
use loopwarden_model::text::{counted, rounded};
use loopwarden_model::{Activity, AgentKind, ProcessId, State, Status, Step, Tokens};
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
    repeating_since: Option<Duration>,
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
        (self.last_sign, self.sign, self.overdue) = (now, Some(sign.into()), None);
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
    }

    pub fn change_activity(&mut self, now: Duration, activity: &Activity, is_unseen: bool) {
        if self.activity != *activity {
            (self.activity_since, self.last_sign, self.overdue) = (now, now, None);
        }
        (self.activity, self.is_unseen) = (activity.clone(), is_unseen);
    }

    pub fn take_step(&mut self, now: Duration, step: &Step, settings: &StallSettings) {
        // A framework may sleep between its steps, where no adapter sees it.
        let gap = now.saturating_sub(self.last_step);
        let duration = if self.kind == Some(AgentKind::Custom) { step.duration.max(gap) } else { step.duration };
        let awaits_work =
            self.work.is_some_and(|(seen, began)| now <= seen + WORK_LASTS && began + QUICK_STEP < self.last_step);
        self.last_step = now;
        self.sign_of_life(now, "a step");
        let outcome = self.streak.take(step, Pace { duration, since_last_step: gap, awaits_work }, settings);
        let length = self.streak.length();
        if length == 0 && matches!(outcome, Progress::New | Progress::Change) {
            self.evidence(now, "a step with something new");
        }
        self.repeating_since = (length > 0).then(|| self.repeating_since.unwrap_or(now));
        if length < settings.steps.0 {
            (self.looping, self.was_stopped) = (None, false);
        }
    }

    /// Whether the agent has taken `stall.steps` steps with nothing new, and is not yet marked as looping.
    pub fn may_be_looping(&self, settings: &StallSettings) -> bool {
        self.looping.is_none() && self.streak.length() >= settings.steps.0
    }

    pub fn mark_looping(&mut self, now: Duration) {
        self.looping = Some(format!(
            "{} steps with nothing new, {}: {}",
            self.streak.steps(),
            self.spent(now),
            self.streak.quotes()
        ));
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
            Activity::RunningTool { .. } => (self.last_sign, patience.tool),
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
            Activity::Retrying { error, .. } => format!("retrying after an API error: {error}"),
            Activity::Dialog { text } => format!("a dialog waits for an answer: {text}"),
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
            (Activity::RunningTool { .. }, _) => State::WaitingOnTool,
            (Activity::Unknown, _) => State::Unknown,
        };
        (Status::new(state, self.describe()), None)
    }
}
