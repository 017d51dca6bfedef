//! The daemon's periodic work: it reads journals and policy, closes lost runs, prunes, and exits when idle.

use super::{Daemon, PolicySource, exports, run_blocking};
use crate::os::stderr::print_message;
use crate::store::ledger::Ledger;
use crate::{recovery, retention};
use loopwarden_model::text::counted;
use loopwarden_policies::RetentionSettings;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::time::sleep;
use tracing::Instrument;

const FOLLOW_EVERY: Duration = Duration::from_millis(250);
const HOUSEKEEP_EVERY: Duration = Duration::from_secs(1);
const OBJECTIVES_EVERY: Duration = Duration::from_secs(15);
/// Shorter than `IDLE_TIMEOUT`. The wait is longer after a slow review.
const SIBLINGS_EVERY: Duration = Duration::from_secs(5);
const ADOPT_EVERY: Duration = Duration::from_hours(1);
const PRUNE_EVERY: Duration = Duration::from_hours(1);
/// Longer than a live run takes to find a new daemon, and than the gap in a shell loop.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

pub fn start(daemon: &Arc<Daemon>, source: PolicySource) {
    for target in crate::export::targets::kept(&daemon.home) {
        exports::adopt(daemon, &target);
    }
    tokio::spawn(follow_journals(daemon.clone()));
    tokio::spawn(review_objectives(daemon.clone()));
    tokio::spawn(review_siblings(daemon.home.clone()));
    if !daemon.is_on_demand {
        tokio::spawn(adopt_variants(source.clone()));
    }
    tokio::spawn(housekeep(daemon.clone(), source));
}

/// Prints an error once, and not again until it changes.
#[derive(Default)]
pub struct ErrorLog(Option<String>);

impl ErrorLog {
    pub fn set(&mut self, error: Option<String>) {
        if let Some(text) = &error
            && error != self.0
        {
            print_message(text);
        }
        self.0 = error;
    }
}

async fn follow_journals(daemon: Arc<Daemon>) {
    let mut error_log = ErrorLog::default();
    loop {
        error_log.set(daemon.with_fresh_ledger(|_| Ok(())).await.err().map(|error| format!("{error:#}")));
        sleep(FOLLOW_EVERY).await;
    }
}

async fn review_objectives(daemon: Arc<Daemon>) {
    loop {
        let objectives = daemon.objectives();
        if !objectives.is_empty() {
            let _ = daemon.with_ledger(move |ledger| ledger.review_standings(&objectives, None)).await;
        }
        sleep(OBJECTIVES_EVERY).await;
    }
}

/// Opens its own ledger, because the review waits for git.
async fn review_siblings(home: crate::store::home::Home) {
    loop {
        let home = home.clone();
        let began = Instant::now();
        let _ = run_blocking(move || crate::siblings::review(&Ledger::open_on_disk(&home)?)).await;
        sleep(SIBLINGS_EVERY.max(began.elapsed() * 100)).await;
    }
}

/// The automatic mode of evolution.
async fn adopt_variants(source: PolicySource) {
    let mut error_log = ErrorLog::default();
    loop {
        let source = source.clone();
        let adopted = run_blocking(move || {
            let Some(loaded) = Some(source()?).filter(|loaded| loaded.policy.evolution.automatic) else {
                return Ok(None);
            };
            let evolution = crate::evolution::Evolution::new(loaded)?;
            evolution.adopt_automatically(&evolution.published(|_, _| {})?, &evolution.past_runs()?)
        });
        error_log.set(adopted.await.unwrap_or_else(|error| Some(format!("no variant was adopted: {error:#}"))));
        sleep(ADOPT_EVERY).await;
    }
}

async fn housekeep(daemon: Arc<Daemon>, source: PolicySource) {
    let mut error_log = ErrorLog::default();
    let mut needed_at = Instant::now();
    loop {
        let (shared, source) = (daemon.clone(), source.clone());
        let checked = run_blocking(move || {
            if !shared.is_disk_full.load(Relaxed) {
                recovery::close_all(&shared.home);
            }
            let adopted = source().and_then(|loaded| shared.adopt_policy(loaded.policy));
            let retention = shared.state().policy.retention.clone();
            prune_if_due(&shared, retention);
            Ok((adopted, shared.home.daemon_lock().exists()))
        });
        let (adopted, has_lock_file) = checked.await.unwrap_or_else(|error| (Err(error), true));
        daemon.is_policy_valid.store(adopted.is_ok(), Relaxed);
        error_log.set(adopted.err().map(|error| format!("{error:#}; the last good policy stays in force")));
        if is_needed(&daemon).await {
            needed_at = Instant::now();
        }
        // With the lock file gone, a second daemon could start beside this one.
        if !has_lock_file || daemon.is_on_demand && needed_at.elapsed() > IDLE_TIMEOUT {
            daemon.shutdown.notify_one();
        }
        sleep(HOUSEKEEP_EVERY).await;
    }
}

async fn is_needed(daemon: &Arc<Daemon>) -> bool {
    let is_busy = {
        let state = daemon.state();
        let is_watched = state.address.is_some() || !state.heartbeats.is_empty();
        is_watched || state.dependent_runs > 0 || state.exports.is_busy() || state.driver.fleet.has_pending_work()
    };
    let takes_answers = !daemon.registry.matching(|channel| !channel.notifier.answers_from.is_empty()).is_empty();
    is_busy
        || daemon.has_pending_messages.load(Relaxed)
        || daemon.is_disk_full.load(Relaxed)
        || takes_answers && daemon.with_ledger(|ledger| ledger.open_causes()).await.is_ok_and(|open| !open.is_empty())
}

pub fn prune_if_due(daemon: &Arc<Daemon>, settings: RetentionSettings) {
    let (home, stamp) = (daemon.home.clone(), daemon.home.state.join("pruned"));
    let is_recent = || retention::file_age(&stamp).is_some_and(|age| age < PRUNE_EVERY);
    if !settings.is_set() || is_recent() {
        return;
    }
    let _writing = crate::lock(&daemon.file_writes);
    // Another thread may have written the stamp while this one waited.
    if is_recent() || std::fs::write(&stamp, "\n").is_err() {
        return;
    }
    let prune = async move {
        match run_blocking(move || retention::prune(&Ledger::open_on_disk(&home)?, &settings, false)).await {
            Ok(pruned) if pruned.removed.is_empty() => {}
            Ok(pruned) => print_message(format_args!("retention removed {}", counted(pruned.removed.len(), "run"))),
            Err(error) => print_message(format_args!("retention failed: {error:#}")),
        }
    };
    tokio::spawn(prune.instrument(tracing::info_span!("prune")));
}
