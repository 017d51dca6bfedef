//! What Prometheus is given, which differs from the true values in one way: a new counter is zero in its first scrape.
//!
//! Prometheus takes a series' first sample as its baseline, so whatever was counted before that would be in no graph.

use super::{Daemon, metrics};
use crate::store::ledger::{Audience, Ledger};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_telemetry::metrics::Snapshot;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

/// Prometheus and the programs that scrape as it does send this.
pub const HEADER: &str = "x-prometheus-scrape-timeout-seconds";
const SCRAPED_SERIES: &str = "scraped series";
/// At the first scrape of an older ledger, the counters hold history that must not show as one burst.
const YOUNG_LEDGER: Duration = Duration::from_hours(1);

fn zero_new_series(ledger: &Ledger, snapshot: &mut Snapshot) -> Result<bool> {
    let stored: Option<BTreeSet<u64>> = ledger.memo(SCRAPED_SERIES)?;
    let is_old = ledger.oldest_start()?.is_some_and(|start| start < Timestamp::now() - YOUNG_LEDGER);
    let mut known = stored.clone().unwrap_or_else(|| if is_old { snapshot.counter_keys() } else { BTreeSet::new() });
    // Stored first: a second zero for one series would read as a reset, and count its value twice.
    let all = Some(&known | &snapshot.counter_keys());
    if all != stored {
        ledger.store_memo(SCRAPED_SERIES, &all)?;
    }
    Ok(snapshot.zero_new_series(&mut known))
}

pub async fn snapshot(daemon: &Arc<Daemon>) -> Result<Snapshot> {
    let was_quiet = daemon.home.list(crate::store::home::Folder::Live).is_empty();
    let mut snapshot = metrics::snapshot(daemon, Audience::everyone()).await?;
    let is_serve = !daemon.is_on_demand;
    let adjust = daemon.with_ledger(move |ledger| {
        if is_serve {
            let _ = std::fs::write(ledger.home.scrape_marker(), "\n");
        }
        // A full disk must not stop the scrape that tells of it.
        Ok((zero_new_series(ledger, &mut snapshot).unwrap_or_default(), snapshot))
    });
    let (has_hidden, snapshot) = adjust.await?;
    if was_quiet && !has_hidden {
        daemon.scraped_whole.notify_waiters();
    }
    Ok(snapshot)
}
