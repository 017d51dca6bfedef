//! Watches the daemon's own storage: room on the state disk, and a `fleet.json` that can be read.

use super::Daemon;
use super::background::ErrorLog;
use crate::notify::{Backlog, DiskPage};
use crate::os::stderr::print_message;
use crate::store::disk;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use anyhow::Result;
use loopwarden_policies::fleet::StoredState;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::time::sleep;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long an undelivered message about the disk is still tried once there is room again.
const LAST_TRIES_FOR: Duration = Duration::from_secs(15);
const CORRUPT_FLEET_MEMORY: &str = "corrupt fleet.json";

pub async fn watch_disk(daemon: &Daemon) {
    let mut error_log = ErrorLog::default();
    loop {
        if let Some(problem) = disk::problem(&daemon.home, false) {
            tracing::error!("{problem}");
            daemon.is_disk_full.store(true, Relaxed);
            let paged = page_until_there_is_room(daemon, &problem).await;
            error_log.set(paged.err().map(|error| format!("the full disk could not be reported: {error:#}")));
        } else {
            daemon.is_disk_full.store(false, Relaxed);
        }
        sleep(CHECK_EVERY).await;
    }
}

async fn page_until_there_is_room(daemon: &Daemon, problem: &str) -> Result<()> {
    let mut page = DiskPage::open(&daemon.home, problem)?;
    // The notifiers of `serve` may be others than those that an earlier daemon or a run has told.
    let is_told = daemon.is_on_demand && daemon.home.full_disk_marker().exists();
    let channels = || daemon.registry.matching(|channel| !is_told && channel.credentials.is_ok());
    page.send(channels()).await?;
    while disk::problem(&daemon.home, true).is_some() {
        page.send(channels()).await?;
    }
    daemon.is_disk_full.store(false, Relaxed);
    let _ = std::fs::remove_file(daemon.home.full_disk_marker());
    tracing::info!("the state disk has room again");
    page.resolve()?;
    let began = Instant::now();
    while page.send(Vec::new()).await? == Backlog::Undelivered && began.elapsed() < LAST_TRIES_FOR {}
    page.store(&Ledger::open_on_disk(&daemon.home)?)
}

/// What is wrong with `fleet.json`, if it is there and cannot be parsed.
pub fn fleet_memory_corruption(home: &Home) -> Option<String> {
    // The parser's error may quote the file, so it is left out.
    serde_json::from_slice::<StoredState>(&std::fs::read(home.fleet_memory()).ok()?).err()?;
    Some(format!("{} is corrupt, so no breaker is known to be open", home.fleet_memory().display()))
}

/// Call this before the daemon first writes `fleet.json`.
pub fn set_aside_corrupt_fleet_memory(home: &Home) -> Result<()> {
    let Some(corruption) = fleet_memory_corruption(home) else { return Ok(()) };
    let copy = home.fleet_memory().with_extension("json.corrupt");
    std::fs::rename(home.fleet_memory(), &copy)?;
    let summary = format!("{corruption}; it was set aside as {}", copy.display());
    print_message(&summary);
    let ledger = Ledger::open_on_disk(home)?;
    ledger.clear(CORRUPT_FLEET_MEMORY)?;
    ledger.raise_storage_incident(CORRUPT_FLEET_MEMORY, &summary)
}
