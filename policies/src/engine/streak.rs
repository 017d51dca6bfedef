//! The stall rule on steps: how long one agent has gone on without learning anything.

use crate::settings::schema::StallSettings;
use loopwarden_model::text::excerpt;
use loopwarden_model::{Novelty, Purpose, Reply, Step};
use std::time::Duration;

const QUOTED_STEPS: usize = 3;
/// A sleep or a poll that takes this long is patient waiting.
const PATIENT_WAIT: Duration = Duration::from_secs(10);
/// A faster poll of something that is under way counts only once in this many times.
const FAST_POLLS_PER_REPEAT: u32 = 3;

/// What a step says about progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// The agent learned something.
    New,
    /// A new call that succeeded with a short or familiar result, such as an edit. It is progress unless the same failure follows.
    Change,
    /// The agent slept, or waited for something that is under way.
    Pause,
    /// The step was slow, or searched somewhere new in vain.
    Neutral,
    /// A new call that failed with nine tenths known lines: going in circles, or a batch with a long banner.
    Little,
    /// The same long edit again. Its result may differ, but only because the file grows.
    RepeatedEdit,
    Nothing,
}

/// How long a step took, and what went on around it.
#[derive(Clone, Copy)]
pub struct Pace {
    /// The step's own time. For a framework's agent this includes the time since its last step.
    pub duration: Duration,
    pub since_last_step: Duration,
    /// Something that began before the step is still at work.
    pub awaits_work: bool,
}

#[derive(Default)]
pub struct Streak {
    failures: u32,
    /// Known results that are not errors. Such a call may have had an effect that its output does not show.
    repeats: u32,
    little: u32,
    repeated_edits: u32,
    /// Repeated edits that failed, which are also among `failures`.
    failed_edits: u32,
    fast_polls: u32,
    previous: Option<Progress>,
    quotes: Vec<String>,
}

impl Streak {
    fn classify(&self, step: &Step, pace: Pace, has_failed: bool, settings: &StallSettings) -> Progress {
        let Novelty { lines, new_lines, new_call, new_result, reply, purpose } = step.novelty;
        let tests_a_change = has_failed && self.previous == Some(Progress::Change);
        let is_mostly_known = new_call && u64::from(new_lines) * 10 <= u64::from(lines);
        let is_new = new_result && !is_mostly_known;
        let is_slow = settings.slow_poll.0.is_some_and(|slow| pace.duration >= slow);
        let is_patient = match purpose {
            Some(Purpose::Sleep) => pace.duration >= PATIENT_WAIT,
            Some(Purpose::Poll) => pace.duration.max(pace.since_last_step) >= PATIENT_WAIT,
            Some(Purpose::LongEdit) | None => false,
        };
        if purpose == Some(Purpose::LongEdit) && !new_call && !(has_failed && is_new) {
            Progress::RepeatedEdit
        } else if is_new && (has_failed || !new_call || lines > 1) {
            Progress::New
        } else if is_patient && !tests_a_change && settings.slow_poll.0.is_some() {
            Progress::Pause
        } else if new_call && !has_failed {
            Progress::Change
        } else if new_call && reply == Reply::Silent
            || is_slow && !tests_a_change
            || pace.awaits_work && !has_failed
            || self.previous == Some(Progress::Pause)
        {
            Progress::Neutral
        } else if new_result && new_lines > 0 {
            Progress::Little
        } else {
            Progress::Nothing
        }
    }

    pub fn take(&mut self, step: &Step, pace: Pace, settings: &StallSettings) -> Progress {
        let Novelty { reply, purpose, .. } = step.novelty;
        let has_failed = step.failed || reply == Reply::HiddenError;
        let outcome = self.classify(step, pace, has_failed, settings);
        match outcome {
            Progress::New => *self = Self::default(),
            Progress::Change if self.failures == 0 => *self = Self::default(),
            Progress::Change => (self.repeats, self.little, self.repeated_edits, self.fast_polls) = (0, 0, 0, 0),
            Progress::Pause => (self.repeats, self.fast_polls) = (0, 0),
            Progress::Neutral => {}
            Progress::Little => self.little += 1,
            Progress::RepeatedEdit if has_failed => {
                (self.failures, self.failed_edits) = (self.failures + 1, self.failed_edits + 1);
            }
            Progress::RepeatedEdit => self.repeated_edits += 1,
            Progress::Nothing if purpose == Some(Purpose::Poll) && self.previous != Some(Progress::Change) => {
                self.fast_polls += 1;
            }
            Progress::Nothing if has_failed && reply != Reply::Silent => self.failures += 1,
            Progress::Nothing => self.repeats += 1,
        }
        if matches!(outcome, Progress::Nothing | Progress::RepeatedEdit) {
            self.quote(step);
        }
        // A long batch of little news must not hide a loop that follows it.
        if self.length() < settings.steps.0 && self.with_nothing_new() + self.little >= settings.steps.0 {
            *self = Self::default();
        }
        self.previous = Some(outcome);
        outcome
    }

    pub fn forget_repeats(&mut self) {
        (self.repeats, self.fast_polls) = (0, 0);
    }

    /// Whether the streak would be a loop even if the files were changing.
    pub fn is_certain(&self, settings: &StallSettings) -> bool {
        self.failures + self.edit_weight() >= settings.steps.0
    }

    fn quote(&mut self, step: &Step) {
        let quote = format!("`{}` → `{}`", excerpt(step.title(), 60), excerpt(&step.output, 80));
        if self.quotes.len() < QUOTED_STEPS && !self.quotes.contains(&quote) {
            self.quotes.push(quote);
        }
    }

    fn with_nothing_new(&self) -> u32 {
        self.failures + self.repeats + self.edit_weight() + self.fast_polls / FAST_POLLS_PER_REPEAT
    }

    /// A repeated edit counts twice, since it is never useful, and may damage the file.
    fn edit_weight(&self) -> u32 {
        self.repeated_edits * 2 + self.failed_edits
    }

    /// The number of steps behind `length`.
    pub fn steps(&self) -> u32 {
        self.length() - self.repeated_edits - self.failed_edits + self.fast_polls
            - self.fast_polls / FAST_POLLS_PER_REPEAT
    }

    /// Steps with little news count only while three in five bring nothing at all.
    pub fn length(&self) -> u32 {
        let nothing = self.with_nothing_new();
        if nothing * 2 >= self.little * 3 { nothing + self.little } else { nothing }
    }

    pub fn quotes(&self) -> String {
        self.quotes.join(", ")
    }
}
