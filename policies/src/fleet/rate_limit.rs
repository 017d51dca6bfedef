//! A rate limiter on the engine's time. Its whole state is one timestamp, so that hosts can share it.

use crate::settings::units::Rate;
use governor::clock::FakeRelativeClock;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{NotKeyed, StateStore};
use governor::{Quota, RateLimiter};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::num::NonZeroU32;
use std::time::Duration;

/// GCRA's theoretical arrival time: when all permits taken so far are replenished, in nanoseconds since 1970.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RateLimit(u64);

struct Store<'a>(&'a Cell<u64>);

impl StateStore for Store<'_> {
    type Key = NotKeyed;

    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, measure: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let (outcome, full_at) = measure(Some(self.0.get().into()))?;
        self.0.set(full_at.into());
        Ok(outcome)
    }
}

/// A tenth of the count may go in a burst. The rest is spread so that no period exceeds the count.
fn quota(Rate { count, period }: Rate) -> Option<Quota> {
    let burst = NonZeroU32::new(count.get() / 10).unwrap_or(NonZeroU32::MIN);
    let gap = (period / (count.get() - burst.get() + 1)).max(Duration::from_nanos(1));
    Some(Quota::with_period(gap)?.allow_burst(burst))
}

impl RateLimit {
    /// Takes a permit if one is free. With no rate, one always is.
    pub fn take(&mut self, rate: Option<Rate>, now: Timestamp) -> bool {
        let Some(quota) = rate.and_then(quota) else { return true };
        let now = now.as_duration().unsigned_abs();
        let clock = FakeRelativeClock::default();
        // Cap the backlog at what this rate could cause, in case the rate was slower before or the clock was set back.
        let full_at = Cell::new(self.0.min(Nanos::from(now + quota.burst_size_replenished_in()).into()));
        let limiter = RateLimiter::<_, _, _, NoOpMiddleware<Nanos>>::new(quota, Store(&full_at), clock.clone());
        clock.advance(now);
        let is_taken = limiter.check().is_ok();
        self.0 = full_at.get();
        is_taken
    }
}
