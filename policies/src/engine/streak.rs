//! The stall rule on steps: how long one agent has gone on without learning anything.

use crate::settings::schema::StallSettings;
use loopwarden_model::text::excerpt;
use loopwarden_model::{Reply, Step};
use std::time::Duration;

const QUOTED_STEPS: usize = 3;

/// What a step says about progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// The agent learned something.
    New,
    /// A new call that was merely acknowledged, such as an edit. It is progress unless the same failure follows.
    Change,
    /// The agent waited for something else, or searched somewhere new in vain.
    Wait,
    /// A new call that brought back nine tenths known lines: going in circles, or a batch with a long banner.
    Little,
    Nothing,
}

#[derive(Default)]
pub struct Streak {
    failures: u32,
    /// Known results that are not errors. Such a call may have had an effect that its output does not show.
    repeats: u32,
    little: u32,
    previous: Option<Progress>,
    quotes: Vec<String>,
}

impl Streak {
    /// `pace` is the time that the step took. `awaits_work`: something that began before it is still at work.
    pub fn take(&mut self, step: &Step, pace: Duration, awaits_work: bool, settings: &StallSettings) -> Progress {
        let novelty = step.novelty;
        let failed = step.failed || novelty.reply == Reply::HiddenError;
        let tests_a_change = failed && self.previous == Some(Progress::Change);
        let is_slow = settings.slow_poll.0.is_some_and(|slow| pace >= slow);
        let is_mostly_known = novelty.new_call && u64::from(novelty.new_lines) * 10 <= u64::from(novelty.lines);
        let outcome = if !failed && novelty.lines <= 1 && novelty.new_call {
            Progress::Change
        } else if novelty.new_result && !is_mostly_known {
            Progress::New
        } else if novelty.new_call && novelty.reply == Reply::Silent
            || is_slow && !tests_a_change
            || awaits_work && !failed
        {
            Progress::Wait
        } else if novelty.new_result && novelty.new_lines > 0 {
            Progress::Little
        } else {
            Progress::Nothing
        };
        match outcome {
            Progress::New => *self = Self::default(),
            Progress::Change if self.failures == 0 => *self = Self::default(),
            Progress::Change => (self.repeats, self.little) = (0, 0),
            Progress::Wait => {}
            Progress::Little => self.little += 1,
            Progress::Nothing if failed && novelty.reply != Reply::Silent => self.failures += 1,
            Progress::Nothing => self.repeats += 1,
        }
        if outcome == Progress::Nothing {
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
        self.repeats = 0;
    }

    /// Whether the streak would be a loop even if the files were changing.
    pub fn is_certain(&self, settings: &StallSettings) -> bool {
        self.failures >= settings.steps.0
    }

    fn quote(&mut self, step: &Step) {
        let quote = format!("`{}` → `{}`", excerpt(step.title(), 60), excerpt(&step.output, 80));
        if self.quotes.len() < QUOTED_STEPS && !self.quotes.contains(&quote) {
            self.quotes.push(quote);
        }
    }

    fn with_nothing_new(&self) -> u32 {
        self.failures + self.repeats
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
