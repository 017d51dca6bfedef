//! The daemon's periodic work: it reads journals and policy, closes lost runs, prunes, and exits when idle.

use super::{Daemon, PolicySource, exports, run_blocking};
use crate::os::stderr::print_message;
use crate::restart::lost_runs;
use crate::store::home::Folder;
use crate::store::ledger::{Ledger, repair};
use crate::store::{audit, home, serve_policy};
use crate::{recovery, retention, siblings};
use loopwarden_model::text::{counted, printable};
use loopwarden_policies::{Loaded, Request, RetentionSettings};
use nix::time::ClockId;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::time::sleep;
use tracing::Instrument;

const FOLLOW_EVERY: Duration = Duration::from_millis(250);
/// Each round checks every live run's journal, so with many runs the rounds are further apart.
const FOLLOW_PAUSE_PER_RUN: Duration = Duration::from_millis(1);
const HOUSEKEEP_EVERY: Duration = Duration::from_secs(1);
const OBJECTIVES_EVERY: Duration = Duration::from_secs(15);
/// Shorter than `IDLE_TIMEOUT`. The wait is longer after a slow review.
const SIBLINGS_EVERY: Duration = Duration::from_secs(5);
const ADOPT_EVERY: Duration = Duration::from_hours(1);
const PRUNE_EVERY: Duration = Duration::from_hours(1);
/// Longer than a live run takes to find a new daemon, and than the gap in a shell loop.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const READ_AT_START: [&str; 5] = ["serve.listen", "serve.token", "serve.hosts", "serve.log_format", "otlp."];

pub fn start(daemon: &Arc<Daemon>, source: PolicySource) {
    for target in crate::export::targets::kept(&daemon.home) {
        exports::adopt(daemon, &target);
    }
    tokio::spawn(follow_journals(daemon.clone()));
    tokio::spawn(review_objectives(daemon.clone()));
    tokio::spawn(review_siblings(daemon.home.clone()));
    if !daemon.is_on_demand {
        tokio::spawn(adopt_variants(source.clone()));
        tokio::spawn(recall_objectives(daemon.clone()));
        if daemon.state().policy.serve.recover {
            let home = daemon.home.clone();
            // A thread of its own, since the runtime would wait for a blocking task before it lets the daemon end.
            let _ = std::thread::Builder::new().name("recover".to_owned()).spawn(move || recover_lost_runs(&home));
        }
    }
    tokio::spawn(housekeep(daemon.clone(), source));
}

/// Logs an error once, and not again until it changes or ends.
#[derive(Default)]
pub struct ErrorLog(Option<String>);

impl ErrorLog {
    pub fn set(&mut self, error: Option<String>) {
        match (&self.0, &error) {
            (old, Some(text)) if *old != error => tracing::error!("{}", printable(text)),
            (Some(text), None) => tracing::info!("this error has ended: {}", printable(text)),
            _ => {}
        }
        self.0 = error;
    }
}

async fn follow_journals(daemon: Arc<Daemon>) {
    let mut error_log = ErrorLog::default();
    loop {
        let live = daemon.with_fresh_ledger(|ledger| Ok(u32::try_from(ledger.home.list(Folder::Live).len())?)).await;
        error_log.set(live.as_ref().err().map(|error| format!("{error:#}")));
        sleep(FOLLOW_EVERY.max(FOLLOW_PAUSE_PER_RUN * live.unwrap_or(0))).await;
    }
}

/// Takes in the SLOs of the runs that came before this daemon.
async fn recall_objectives(daemon: Arc<Daemon>) {
    let read = daemon.with_fresh_ledger(|ledger| ledger.recent_objectives());
    for objective in read.await.unwrap_or_default() {
        daemon.state().objectives.entry(objective.name.clone()).or_insert(objective);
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

/// Opens its own ledger, because a full review waits for git. Each kind of review gets at most 1% of a core, so with many
/// worktrees the full ones are minutes apart.
async fn review_siblings(home: crate::store::home::Home) {
    let mut full_review_at = Instant::now();
    loop {
        let (for_quick, for_full) = (home.clone(), home.clone());
        // Timed by the processor, so that a busy host does not space the quick reviews out.
        let cost = run_blocking(move || {
            let before = ClockId::CLOCK_THREAD_CPUTIME_ID.now()?;
            siblings::review_quickly(&Ledger::open_on_disk(&for_quick)?)?;
            Ok(Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now()? - before))
        });
        let pause = SIBLINGS_EVERY.max(cost.await.unwrap_or_default() * 100);
        let began = Instant::now();
        if began >= full_review_at {
            let _ = run_blocking(move || siblings::review(&Ledger::open_on_disk(&for_full)?)).await;
            full_review_at = began + began.elapsed() * 100;
        }
        sleep(pause).await;
    }
}

fn recover_lost_runs(home: &crate::store::home::Home) {
    recovery::close_all(home);
    let since = jiff::Timestamp::now() - lost_runs::DEFAULT_AGE;
    let log = |done: lost_runs::Recovery| tracing::info!("{}", printable(&format!("{}: {}", done.task, done.result)));
    if let Err(error) = lost_runs::recover(home, since, Some(lost_runs::DEFAULT_GAP), log) {
        print_message(format_args!("lost runs were not recovered: {error:#}"));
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
        let adopted = adopted.await;
        if let Ok(Some(done)) = &adopted {
            tracing::info!("{}", printable(done));
        }
        error_log.set(adopted.err().map(|error| format!("no variant was adopted: {error:#}")));
        sleep(ADOPT_EVERY).await;
    }
}

/// Names the keys that an edit has changed. Their values are left out, since one may be a secret.
fn record_edit(daemon: &Daemon, loaded: &Loaded) {
    let earlier = std::mem::replace(&mut daemon.state().last_loaded, loaded.clone());
    let keys: Vec<_> = loaded.differences_from(&earlier).map(|new| &*new.key).collect();
    if !keys.is_empty() {
        audit::record(&daemon.home, "a policy file", "edit", &loaded.name, Some(&keys.join(", ")));
        tracing::info!("the policy has changed in {}", keys.join(", "));
    }
    for key in keys.iter().filter(|key| READ_AT_START.iter().any(|start| key.starts_with(start))) {
        tracing::warn!("{key} takes effect when `serve` is restarted");
    }
}

/// Returns a warning about the keys that bind nothing.
fn adopt(daemon: &Arc<Daemon>, loaded: &Loaded) -> anyhow::Result<Option<String>> {
    daemon.adopt_policy(loaded.policy.clone())?;
    if daemon.is_on_demand {
        return Ok(None);
    }
    record_edit(daemon, loaded);
    let writing = crate::lock(&daemon.file_writes);
    if !daemon.has_ended.load(Relaxed) && !daemon.is_disk_full.load(Relaxed) {
        serve_policy::publish(&daemon.home, loaded)?;
    }
    drop(writing);
    let plain = loopwarden_policies::load(&Request { user_file: home::user_policy(), ..Request::default() })?;
    let keys = loaded.keys_that_bind_nothing(&plain).join(", ");
    let bound = if loaded.policy.loops.is_empty() { "a run that is" } else { "its loops and a run that is" };
    Ok((!keys.is_empty()).then(|| {
        format!("these keys of the policy bind only {bound} given the same policy: {keys}; [require] binds every run")
    }))
}

async fn housekeep(daemon: Arc<Daemon>, source: PolicySource) {
    let mut error_log = ErrorLog::default();
    let mut needed_at = Instant::now();
    let mut last_warning = None;
    loop {
        let (shared, source) = (daemon.clone(), source.clone());
        let checked = run_blocking(move || {
            if !shared.is_disk_full.load(Relaxed) {
                recovery::close_all(&shared.home);
                let _ = repair::finish_interrupted(&shared.home);
            }
            let adopted = source().and_then(|loaded| adopt(&shared, &loaded));
            let retention = shared.state().policy.retention.clone();
            prune_if_due(&shared, retention);
            Ok((adopted, shared.home.daemon_lock().exists()))
        });
        let (adopted, has_lock_file) = checked.await.unwrap_or_else(|error| (Err(error), true));
        if let Ok(warning) = &adopted
            && std::mem::replace(&mut last_warning, warning.clone()) != *warning
        {
            warning.iter().for_each(print_message);
        }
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
            Ok(pruned) => tracing::info!("retention removed {}", counted(pruned.removed.len(), "run")),
            Err(error) => print_message(format_args!("retention failed: {error:#}")),
        }
    };
    tokio::spawn(prune.instrument(tracing::info_span!("prune")));
}
