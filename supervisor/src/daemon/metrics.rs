//! The metrics at one moment, for a scrape or for a collector.

use super::Daemon;
use crate::store::ledger::Audience;
use crate::store::ledger::outbox::DeliveryState;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_policies::fleet::{BreakerState, Breakers};
use loopwarden_telemetry::metrics::{Snapshot, catalog};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A collector gets the series of its own runs. A scrape gets those of all runs, and the daemon's own.
pub async fn snapshot(daemon: &Arc<Daemon>, audience: Audience) -> Result<Snapshot> {
    let objectives = daemon.objectives();
    let is_scrape = audience == Audience::everyone();
    let read = daemon.with_fresh_ledger(move |ledger| {
        let mut snapshot = ledger.snapshot(&audience)?;
        for (objective, counts) in objectives.iter().zip(ledger.lifetime_counts(&audience, &objectives)?) {
            snapshot.add_objective(objective, counts);
        }
        if is_scrape {
            let results = ledger.recent_results(&objectives)?;
            for objective in &objectives {
                snapshot.add_error_budget(objective, &results, Timestamp::now());
            }
            let undelivered = ledger.undelivered()?;
            for state in [DeliveryState::Waiting, DeliveryState::Dead] {
                let rows = undelivered.iter().filter(|row| row.state == state);
                snapshot.set(&catalog::UNDELIVERED, &[&state.to_string()], rows.fold(0.0, |count, _| count + 1.0));
            }
        }
        Ok(snapshot)
    });
    let mut snapshot = read.await?;
    if is_scrape {
        let state = daemon.state();
        let exports = &state.exports;
        let mut breakers = state.driver.fleet.memory.breakers.report(Timestamp::now());
        breakers.retain(|breaker| breaker.state != BreakerState::Closed);
        for scope in Breakers::SCOPES {
            let open = breakers.iter().filter(|breaker| breaker.name.starts_with(scope));
            snapshot.set(&catalog::BREAKERS, &[scope], open.fold(0.0, |count, _| count + 1.0));
        }
        snapshot.set(&catalog::DAEMON_STARTED, &[], daemon.started_at.as_duration().as_secs_f64());
        snapshot.set(&catalog::POLICY_VALID, &[], daemon.is_policy_valid.load(Relaxed).into());
        snapshot.set(&catalog::EXPORT_FAILURES, &["retried"], exports.retried.into());
        snapshot.set(&catalog::EXPORT_FAILURES, &["dropped"], exports.dropped.into());
    }
    Ok(snapshot)
}
