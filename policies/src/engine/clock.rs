//! The run's own time, which stands still while the run is paused.

use std::time::Duration;

#[derive(Default)]
pub struct Clock {
    now: Duration,
    active: Duration,
    /// Active time in which nobody was watching, as when the host was frozen.
    lost: Duration,
    paused: Option<String>,
    /// No agent runs, and the run waits for a reset or a person.
    is_resting: bool,
}

impl Clock {
    pub fn advance(&mut self, now: Duration) {
        if self.is_running() {
            self.active += now.saturating_sub(self.now);
        }
        self.now = self.now.max(now);
    }

    fn is_running(&self) -> bool {
        self.paused.is_none() && !self.is_resting
    }

    pub fn rest(&mut self, is_resting: bool) {
        self.is_resting = is_resting;
    }

    pub fn pause(&mut self, reason: &str) {
        self.paused = Some(reason.to_owned());
    }

    pub fn resume(&mut self) {
        self.paused = None;
    }

    pub fn paused_because(&self) -> Option<&str> {
        self.paused.as_deref()
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn active(&self) -> Duration {
        self.active
    }

    pub fn lose(&mut self, duration: Duration) {
        if self.is_running() {
            self.lost = self.active.min(self.lost + duration);
        }
    }

    /// The time that counts toward a stall.
    pub fn watched(&self) -> Duration {
        self.active.saturating_sub(self.lost)
    }

    pub fn when_watched_reaches(&self, target: Duration) -> Option<Duration> {
        self.when_active_reaches(target + self.lost)
    }

    /// The elapsed time at which the active time will be `target`; never, while paused.
    pub fn when_active_reaches(&self, target: Duration) -> Option<Duration> {
        self.is_running().then(|| self.now + target.saturating_sub(self.active))
    }
}
