//! The run's clocks. Active time counts toward the deadline, and watched time counts toward a stall.

use std::time::Duration;

/// Why the run's processes do not run.
pub enum Halt {
    /// Policy, a person or their shell wants this, so both clocks stop.
    Paused(String),
    /// Nobody asked for this, so the deadline runs on.
    Stuck(String),
}

#[derive(Default)]
pub struct Clock {
    now: Duration,
    active: Duration,
    /// Active time in which silence meant nothing, as when the host was frozen.
    unwatched: Duration,
    pub halt: Option<Halt>,
    /// The run waits for admission, a usage limit or a person, so both clocks stop.
    pub is_waiting: bool,
}

impl Clock {
    pub fn waiting() -> Self {
        Self { is_waiting: true, ..Self::default() }
    }

    pub fn advance(&mut self, now: Duration) {
        let passed = now.saturating_sub(self.now);
        self.now += passed;
        if self.is_active() {
            self.active += passed;
        }
        if self.halt.is_some() {
            self.discount(passed);
        }
    }

    fn is_active(&self) -> bool {
        !matches!(self.halt, Some(Halt::Paused(_))) && !self.is_waiting
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn active(&self) -> Duration {
        self.active
    }

    /// Takes time that has just passed out of the watched time.
    pub fn discount(&mut self, duration: Duration) {
        if self.is_active() {
            self.unwatched = self.active.min(self.unwatched + duration);
        }
    }

    pub fn watched(&self) -> Duration {
        self.active.saturating_sub(self.unwatched)
    }

    /// The elapsed time at which the watched time will be `target`, unless that clock is stopped.
    pub fn when_watched_reaches(&self, target: Duration) -> Option<Duration> {
        self.when_active_reaches(target + self.unwatched).filter(|_| self.halt.is_none())
    }

    /// The elapsed time at which the active time will be `target`, unless that clock is stopped.
    pub fn when_active_reaches(&self, target: Duration) -> Option<Duration> {
        self.is_active().then(|| self.now + target.saturating_sub(self.active))
    }
}
