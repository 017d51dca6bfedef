//! The stall rule on steps: how long one agent has gone on without learning anything.

use crate::settings::schema::StallSettings;
use loopwarden_model::text::{counted, excerpt, rounded};
use loopwarden_model::{Step, Tokens};
use std::time::Duration;

const QUOTED_STEPS: usize = 3;

pub struct Streak {
    since: Duration,
    tokens: Option<Tokens>,
    stale: u32,
    quotes: Vec<String>,
    verdict: Option<String>,
}

impl Streak {
    pub fn new(now: Duration) -> Self {
        Self { since: now, tokens: None, stale: 0, quotes: Vec::new(), verdict: None }
    }

    pub fn spend(&mut self, tokens: Tokens) {
        *self.tokens.get_or_insert_default() += tokens;
    }

    pub fn verdict(&self) -> Option<&str> {
        self.verdict.as_deref()
    }

    /// Returns the verdict at the step that makes a stall, and only then.
    pub fn take(&mut self, step: &Step, now: Duration, settings: &StallSettings) -> Option<String> {
        let novelty = step.novelty;
        let only_acknowledges = !step.failed && novelty.lines <= 1;
        if novelty.new_result || only_acknowledges && novelty.new_call {
            *self = Self::new(now);
            return None;
        }
        if settings.slow_poll.0.is_some_and(|slow| step.duration >= slow) {
            return None;
        }
        self.stale += 1;
        let quote = format!("`{}` → `{}`", excerpt(&step.input, 60), excerpt(&step.output, 80));
        if self.quotes.len() < QUOTED_STEPS && !self.quotes.contains(&quote) {
            self.quotes.push(quote);
        }
        if self.stale != settings.steps.0 {
            return None;
        }
        let tokens = self.tokens.map(|tokens| format!(" and {}", counted(tokens.spent(), "token"))).unwrap_or_default();
        let spent = rounded(now.saturating_sub(self.since));
        let quotes = self.quotes.join(", ");
        self.verdict = Some(format!("{} steps with nothing new, in {spent}{tokens}: {quotes}", self.stale));
        self.verdict.clone()
    }
}
