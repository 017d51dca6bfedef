//! A rate limit on the engine's time.

use crate::settings::units::Rate;
use governor::clock::FakeRelativeClock;
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use jiff::Timestamp;
use std::num::NonZeroU32;
use std::time::Duration;

type Limiter = RateLimiter<NotKeyed, InMemoryState, FakeRelativeClock, NoOpMiddleware<Nanos>>;

#[derive(Default)]
pub struct Pace(Option<(Rate, Limiter, Timestamp)>);

/// A tenth may go at once, and the rest is spread so that no period holds more than the count.
fn limiter(Rate { count, period }: Rate) -> Option<Limiter> {
    let burst = NonZeroU32::new(count.get() / 10).unwrap_or(NonZeroU32::MIN);
    let gap = (period / (count.get() - burst.get() + 1)).max(Duration::from_nanos(1));
    Some(RateLimiter::direct_with_clock(Quota::with_period(gap)?.allow_burst(burst), FakeRelativeClock::default()))
}

impl Pace {
    /// Takes one if there is one.
    pub fn take(&mut self, rate: Option<Rate>, now: Timestamp) -> bool {
        let Some(rate) = rate else { return true };
        if self.0.as_ref().is_none_or(|(known, ..)| *known != rate) {
            self.0 = limiter(rate).map(|limiter| (rate, limiter, now));
        }
        self.0.as_mut().is_none_or(|(_, limiter, last)| {
            limiter.clock().advance(now.duration_since(std::mem::replace(last, now)).try_into().unwrap_or_default());
            limiter.check().is_ok()
        })
    }
}
