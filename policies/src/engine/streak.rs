//! The stall rule on steps: how long one agent has gone on without learning anything.

use crate::settings::schema::StallSettings;
use loopwarden_model::text::excerpt;
use loopwarden_model::{Reply, Step};
use std::time::Duration;

const QUOTED_STEPS: usize = 3;

/// What a step says about progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Yield {
    /// It learned something.
    News,
    /// A new call that was merely acknowledged, such as an edit. It is progress unless the same failure follows.
    Change,
    /// It waited for something else, or searched somewhere new in vain.
    Wait,
    /// A new call that brought back nine tenths known lines: going in circles, or a batch with a long banner.
    Little,
    Nothing,
}

#[derive(Default)]
pub struct Streak {
    failures: u32,
    /// Known answers that are no error message. The call may have had an effect that they do not show.
    repeats: u32,
    little: u32,
    previous: Option<Yield>,
    quotes: Vec<String>,
}

impl Streak {
    /// `pace` is the time that the step took. `awaits_work`: something that began before it is still at work.
    pub fn take(&mut self, step: &Step, pace: Duration, awaits_work: bool, settings: &StallSettings) -> Yield {
        let novelty = step.novelty;
        let failed = step.failed || novelty.reply == Reply::HiddenError;
        let tests_a_change = failed && self.previous == Some(Yield::Change);
        let is_slow = settings.slow_poll.0.is_some_and(|slow| pace >= slow);
        let is_mostly_known = novelty.new_call && u64::from(novelty.new_lines) * 10 <= u64::from(novelty.lines);
        let outcome = match () {
            () if !failed && novelty.lines <= 1 && novelty.new_call => Yield::Change,
            () if novelty.new_result && !is_mostly_known => Yield::News,
            () if novelty.new_call && novelty.reply == Reply::Silent => Yield::Wait,
            () if is_slow && !tests_a_change || awaits_work && !failed => Yield::Wait,
            () if novelty.new_result && novelty.new_lines > 0 => Yield::Little,
            () => Yield::Nothing,
        };
        match outcome {
            Yield::News => *self = Self::default(),
            Yield::Change if self.failures == 0 => *self = Self::default(),
            Yield::Change => (self.repeats, self.little) = (0, 0),
            Yield::Wait => {}
            Yield::Little => self.little += 1,
            Yield::Nothing if failed && novelty.reply != Reply::Silent => self.failures += 1,
            Yield::Nothing => self.repeats += 1,
        }
        if outcome == Yield::Nothing {
            self.quote(step);
        }
        // A long batch of little news must not hide a loop that follows it.
        if self.length() < settings.steps.0 && self.barren() + self.little >= settings.steps.0 {
            *self = Self::default();
        }
        self.previous = Some(outcome);
        outcome
    }

    pub fn forgive_repeats(&mut self) {
        self.repeats = 0;
    }

    /// Whether it would be a loop even if the files were changing.
    pub fn is_conclusive(&self, settings: &StallSettings) -> bool {
        self.failures >= settings.steps.0
    }

    fn quote(&mut self, step: &Step) {
        let quote = format!("`{}` → `{}`", excerpt(step.title(), 60), excerpt(&step.output, 80));
        if self.quotes.len() < QUOTED_STEPS && !self.quotes.contains(&quote) {
            self.quotes.push(quote);
        }
    }

    fn barren(&self) -> u32 {
        self.failures + self.repeats
    }

    /// Steps with little news count only while three in five bring nothing at all.
    pub fn length(&self) -> u32 {
        let nothing = self.barren();
        if nothing * 2 >= self.little * 3 { nothing + self.little } else { nothing }
    }

    pub fn quotes(&self) -> String {
        self.quotes.join(", ")
    }
}
