//! The metrics at one moment, for a scrape or for a collector.

use super::Daemon;
use crate::store::ledger::outbox::DeliveryState;
use crate::store::ledger::{Audience, Ledger};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::Spend;
use loopwarden_policies::fleet::{BreakerState, Breakers, Capacity};
use loopwarden_telemetry::metrics::{Origin, Snapshot, catalog};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A collector gets the series of its own runs. A scrape gets those of all runs, and the daemon's own.
pub async fn snapshot(daemon: &Arc<Daemon>, audience: Audience) -> Result<Snapshot> {
    let objectives = daemon.objectives();
    let is_scrape = audience == Audience::everyone();
    let origin = Origin { host: loopwarden_probes::host::name(), page: daemon.page_url() };
    let capacity = daemon.state().driver.fleet.capacity();
    let read = daemon.with_fresh_ledger(move |ledger| {
        let mut snapshot = ledger.snapshot(&audience, &origin)?;
        for (objective, counts) in objectives.iter().zip(ledger.lifetime_counts(&audience, &objectives)?) {
            snapshot.add_objective(objective, counts);
        }
        if is_scrape {
            add_saturation(&mut snapshot, ledger, &capacity)?;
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
        if state.cluster.is_some() {
            snapshot.set(&catalog::CLUSTER_UP, &[], state.cluster_problem.is_none().into());
        }
        snapshot.set(&catalog::DAEMON_STARTED, &[], daemon.started_at.as_duration().as_secs_f64());
        snapshot.set(&catalog::POLICY_VALID, &[], daemon.is_policy_valid.load(Relaxed).into());
        snapshot.set(&catalog::EXPORT_FAILURES, &["retried"], exports.retried.into());
        snapshot.set(&catalog::EXPORT_FAILURES, &["dropped"], exports.dropped.into());
    }
    Ok(snapshot)
}

fn add_saturation(snapshot: &mut Snapshot, ledger: &Ledger, capacity: &Capacity) -> Result<()> {
    snapshot.set(&catalog::PLACES_USED, &[], capacity.places_used.into());
    if let Some(limit) = capacity.places {
        snapshot.set(&catalog::PLACES_LIMIT, &[], limit.into());
    }
    if let Some(share) = crate::store::disk::used_share(&ledger.home) {
        snapshot.set(&catalog::DISK_USED, &[], share);
    }
    let spent = ledger.spent(capacity.shared_budgets.iter().map(|(query, _)| query.clone()).collect(), 1)?;
    let of_shared = capacity.shared_budgets.iter().filter_map(|(query, ceiling)| {
        Some((if query.0.is_some() { "task" } else { "fleet" }, ceiling.share(*spent.get(query)?)?))
    });
    let live = ledger.runs(false)?;
    let of_runs = live.iter().filter_map(|run| {
        let usage = run.usage.as_ref()?;
        let cost = usage.cost.as_ref().map_or(0.0, |cost| cost.amount);
        let used = Spend { tokens: usage.tokens.spent(), cost, calls: run.model_calls };
        Some(("run", capacity.run_budgets.get(&run.id)?.share(used)?))
    });
    let shares: Vec<_> = of_shared.chain(of_runs).collect();
    for scope in ["run", "task", "fleet"] {
        if let Some(fullest) = shares.iter().filter(|(own, _)| *own == scope).map(|(_, share)| *share).reduce(f64::max)
        {
            snapshot.set(&catalog::BUDGET_USED, &[scope], fullest);
        }
    }
    Ok(())
}
