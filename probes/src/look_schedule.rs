//! How long to wait between looks at a run. A look at a quiet run is most of what supervision costs.

use std::time::{Duration, Instant};

pub const FASTEST_LOOK: Duration = Duration::from_millis(50);
pub const SLOWEST_LOOK: Duration = Duration::from_secs(1);

pub struct LookSchedule {
    attempt_began: Instant,
    last_activity_at: Instant,
    /// The time between the last two activities, which is the best guess at the time until the next.
    last_gap: Duration,
}

impl LookSchedule {
    pub fn new(attempt_began: Instant) -> Self {
        Self { attempt_began, last_activity_at: attempt_began, last_gap: Duration::ZERO }
    }

    /// A look has found that an agent did something.
    pub fn note_activity(&mut self, now: Instant) {
        (self.last_gap, self.last_activity_at) = (now - self.last_activity_at, now);
    }

    /// An agent is about to do something, as after a message, a hook or a model's answer.
    pub fn expect_activity(&mut self, now: Instant) {
        (self.last_gap, self.last_activity_at) = (Duration::ZERO, now);
    }

    pub fn pause(&self, now: Instant) -> Duration {
        let by_activity = ((now - self.last_activity_at) / 2).max(self.last_gap / 8);
        // An agent that has just started may be gone before a slow look has found it.
        by_activity.min((now - self.attempt_began) / 10).clamp(FASTEST_LOOK, SLOWEST_LOOK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_follow_the_pace_of_the_agent() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs_f64(seconds);
        let mut schedule = LookSchedule::new(start);
        assert_eq!(schedule.pause(at(0.2)), FASTEST_LOOK);
        for (activity, pause) in [(60.0, 1000), (70.0, 1000), (71.0, 125), (71.125, 50)] {
            schedule.note_activity(at(activity));
            assert_eq!(schedule.pause(at(activity)).as_millis(), pause, "{activity}");
        }
        assert_eq!(schedule.pause(at(80.0)), SLOWEST_LOOK);
        schedule.expect_activity(at(90.0));
        assert_eq!(schedule.pause(at(90.0)), FASTEST_LOOK);
    }
}
