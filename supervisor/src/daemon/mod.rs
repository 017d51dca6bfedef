//! The daemon's state, start and shutdown. It may be killed at any line: what it needs is on disk, or the live runs send
//! it again.
//!
//! It never signals an agent, and no run needs it to go on.

mod access;
mod api;
mod background;
mod cluster;
mod commands;
mod exports;
mod fleet_driver;
mod holds;
mod log;
mod metrics;
mod notifications;
mod own_spans;
mod page;
mod run_connections;
mod scrapes;
mod singleton_lock;
mod storage;
mod telegram;
mod triggers;

pub use access::generated_token;
pub use commands::ACTOR_VARIABLE;
pub use fleet_driver::stored_memory;
pub use storage::fleet_memory_corruption;

use crate::notify::ChannelRegistry;
use crate::os::stderr::print_message;
use crate::store::home::{Folder, Home};
use crate::store::ledger::{Audience, Ledger, repair};
use crate::store::secrets::Cluster;
use crate::store::{disk, journal, secrets, serve_policy};
use crate::{lock, recovery};
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_policies::{Loaded, Objective, Policy};
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::timeout;

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 9464);

const DRAIN_SEND_TIMEOUT: Duration = Duration::from_secs(3);

pub type PolicySource = Arc<dyn Fn() -> Result<Loaded> + Send + Sync>;

struct Daemon {
    home: Home,
    /// A run started this daemon, which exits when no run needs it.
    is_on_demand: bool,
    /// The options that give a loop's run this daemon's policy.
    policy_arguments: Vec<String>,
    started_at: Timestamp,
    /// Opened on first use, and again after a failure.
    ledger: Arc<tokio::sync::Mutex<Option<Ledger>>>,
    /// Orders the writes to the daemon's own files. It is taken before `state`, and never on the async thread.
    file_writes: Mutex<()>,
    /// The ledger's revision; `None` while it cannot be read.
    revision: watch::Sender<Option<(i64, u64)>>,
    is_policy_valid: AtomicBool,
    /// Set under `file_writes`, so that no thread publishes the policy once it has been withdrawn.
    has_ended: AtomicBool,
    /// Runs cannot be recorded, so the daemon is not ready and calls no heartbeat.
    is_disk_full: AtomicBool,
    registry: Arc<ChannelRegistry>,
    /// A notifier is owed a message, now or later.
    has_pending_messages: AtomicBool,
    /// Set at shutdown. The outbox thread drops the sender once nothing is left to deliver.
    outbox_drain: Mutex<Option<oneshot::Sender<()>>>,
    /// Never held during disk or network work, since every launch and every call through a gateway waits for it.
    state: Mutex<State>,
    shutdown: Notify,
    /// Woken by a scrape that found no live run, and got the true value of every counter.
    scraped_whole: Notify,
}

struct State {
    policy: Policy,
    /// The policy of `serve` as it was written, with which the next edit is compared.
    last_loaded: Loaded,
    /// The SLOs of runs' policies, by name. The daemon's own SLOs override them.
    objectives: BTreeMap<String, Objective>,
    /// How many connected runs need a daemon.
    dependent_runs: usize,
    driver: fleet_driver::FleetDriver,
    cluster: Option<Cluster>,
    /// Why the last exchange with Valkey failed.
    cluster_problem: Option<String>,
    heartbeats: BTreeSet<String>,
    own_heartbeat: Option<(notifications::Heartbeat, tokio::task::JoinHandle<()>)>,
    /// The HTTP address, once the port is open.
    address: Option<SocketAddr>,
    exports: exports::Exports,
}

/// Runs work that waits on the disk or on git, off the async thread.
async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await?
}

impl Daemon {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn recover_and_open_ledger(&self) -> Result<Ledger> {
        recovery::close_all(&self.home);
        Ledger::open_on_disk(&self.home)
    }

    async fn with_ledger<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Ledger) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let daemon = self.clone();
        // Waited for here, so that a slow ledger occupies one blocking thread and not all of them.
        let mut slot = self.ledger.clone().lock_owned().await;
        run_blocking(move || {
            let open = slot.take().map_or_else(|| daemon.recover_and_open_ledger(), Ok)?;
            work(slot.insert(open)).inspect_err(|error| {
                if repair::suggests_corruption(error) && repair::rebuild_if_corrupt(&daemon.home).unwrap_or_default() {
                    *slot = None;
                }
            })
        })
        .await
    }

    /// Like `with_ledger`, after reading what is new in the journals.
    async fn with_fresh_ledger<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Ledger) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let caught_up = self.with_ledger(|ledger| ledger.catch_up().and_then(|()| ledger.revision())).await;
        let revision = caught_up.as_ref().ok().copied();
        self.revision.send_if_modified(|known| std::mem::replace(known, revision) != revision);
        if caught_up.is_err() {
            // The file may have been deleted, and opening it again rebuilds it.
            let mut slot = self.ledger.clone().lock_owned().await;
            tokio::task::spawn_blocking(move || *slot = None).await?;
        }
        self.with_ledger(work).await
    }

    /// Only the policy of `serve` binds every run. An on-demand daemon follows each run's own policy.
    fn adopt_policy(self: &Arc<Self>, policy: Policy) -> Result<()> {
        if !self.is_on_demand {
            // All that can fail comes first, so that a bad edit changes nothing.
            let cluster = secrets::cluster(&policy.cluster)?;
            let heartbeat = policy.escalate.heartbeat.0.as_ref();
            let heartbeat = heartbeat.map(|url| secrets::address("escalate.heartbeat", url)).transpose()?;
            if let Some(cluster) = cluster {
                cluster::join(self, cluster, true)?;
            }
            notifications::change_own_heartbeat(self, heartbeat.map(|url| (url, policy.escalate.heartbeat_every.0)));
            self.registry.set_serve_policy(&policy);
            self.state().driver.fleet.own_policy = Some(policy.clone());
        }
        self.state().policy = policy;
        Ok(())
    }

    /// The page's address, ending in a slash.
    fn page_url(&self) -> Option<String> {
        let state = self.state();
        let own =
            state.address.filter(|address| !address.ip().is_unspecified()).map(|address| format!("http://{address}/"));
        state.policy.serve.url.0.as_ref().map(|url| url.as_str().to_owned()).or(own)
    }

    /// A name for this host and home, which differs with `role`.
    fn instance_name(&self, role: &str) -> String {
        let host = loopwarden_probes::host::name();
        let identity = format!("{} {role}", self.home.state.display());
        format!("{host}-{:08x}", xxhash_rust::xxh3::xxh3_64(identity.as_bytes()) >> 32)
    }

    fn objectives(&self) -> Vec<Objective> {
        let state = self.state();
        let mut all = state.objectives.clone();
        all.extend(state.policy.slo.0.iter().map(|objective| (objective.name.clone(), objective.clone())));
        all.into_values().collect()
    }
}

/// In a pod the runs get TERM when the daemon does, so it waits for their last records and then sends them.
async fn drain(daemon: &Arc<Daemon>) {
    let within = daemon.state().policy.serve.drain.0;
    let has_live_run = || {
        let home = daemon.home.clone();
        run_blocking(move || Ok(home.list(Folder::Live).iter().any(|run| journal::is_held(&home.journal(run)))))
    };
    let runs_end = async {
        while has_live_run().await.unwrap_or_default() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let is_open_to_cluster = daemon.state().address.is_some_and(|address| !address.ip().is_loopback());
    let last_scrape = async {
        runs_end.await;
        // A pod may end before its first scrape.
        if is_open_to_cluster || daemon.home.is_scraped() {
            daemon.scraped_whole.notified().await;
        }
    };
    let _ = timeout(within, last_scrape).await;
    let sent = async {
        let shared = daemon.clone();
        let _ = run_blocking(move || shared.recover_and_open_ledger()).await;
        tokio::join!(exports::drain(daemon), notifications::drain(daemon))
    };
    let _ = timeout(DRAIN_SEND_TIMEOUT, sent).await;
}

/// Returns on TERM or INT, or when an on-demand daemon is no longer needed.
pub fn serve(source: &PolicySource, policy_arguments: Vec<String>, is_on_demand: bool) -> Result<()> {
    let home = Home::locate()?;
    if is_on_demand {
        singleton_lock::detach_from_run(&home)?;
    }
    // The next run reports a mistake in the user's policy. Live runs must not lose their daemon over it.
    let loaded = match source() {
        Err(_) if is_on_demand => loopwarden_policies::load(&loopwarden_policies::Request::default())?,
        loaded => loaded?,
    };
    let policy = loaded.policy.clone();
    home.other_owner().into_iter().for_each(print_message);
    let address = policy.serve.listen.0.map_or(DEFAULT_ADDRESS, |address| address.0);
    let serve_settings = if is_on_demand {
        None
    } else {
        let token = policy.serve.token.0.as_ref().map(|secret| secrets::reveal("serve.token", secret)).transpose()?;
        Some((access::Access::new(&home, address, token, &policy.serve)?, secrets::otlp_target(&policy.otlp)?))
    };
    let Some((_singleton_lock, socket)) = singleton_lock::acquire(&home, is_on_demand)? else { return Ok(()) };
    let has_collector = serve_settings.as_ref().is_some_and(|(_, target)| target.is_some());
    let own_spans = own_spans::OwnSpans::default();
    let _log = log::start(policy.serve.log_format, has_collector.then(|| own_spans.clone()));
    if let Err(error) = storage::set_aside_corrupt_fleet_memory(&home) {
        print_message(format_args!("{error:#}"));
    }
    let state = State {
        policy: policy.clone(),
        last_loaded: loaded.clone(),
        objectives: BTreeMap::new(),
        dependent_runs: 0,
        driver: fleet_driver::FleetDriver::new(&home),
        cluster: None,
        cluster_problem: None,
        heartbeats: BTreeSet::new(),
        own_heartbeat: None,
        address: None,
        exports: exports::Exports::default(),
    };
    let daemon = Arc::new(Daemon {
        is_disk_full: disk::problem(&home, false).is_some().into(),
        home,
        is_on_demand,
        policy_arguments,
        started_at: Timestamp::now(),
        ledger: Arc::default(),
        file_writes: Mutex::default(),
        revision: watch::Sender::new(None),
        is_policy_valid: true.into(),
        has_ended: false.into(),
        registry: Arc::default(),
        has_pending_messages: true.into(),
        outbox_drain: Mutex::default(),
        state: Mutex::new(state),
        shutdown: Notify::new(),
        scraped_whole: Notify::new(),
    });
    let runtime = crate::runtime()?;
    let served = runtime.block_on(async {
        let (mut terminated, mut interrupted) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        daemon.adopt_policy(policy)?;
        if let Some((access, target)) = serve_settings {
            serve_policy::publish(&daemon.home, &loaded)
                .err()
                .into_iter()
                .for_each(|error| tracing::error!("{error:#}"));
            let address = api::open(&daemon, address, access)?;
            tracing::info!("serving on http://{address}");
            tokio::spawn(triggers::run_schedules(daemon.clone()));
            if let Some(target) = target {
                exports::start(&daemon, &target, &Audience::of(None), Some(&own_spans));
                exports::adopt(&daemon, &target);
            }
        }
        tokio::spawn(run_connections::accept_connections(daemon.clone(), tokio::net::UnixListener::from_std(socket)?));
        background::start(&daemon, source.clone());
        tokio::spawn(fleet_driver::run_timers(daemon.clone()));
        tokio::spawn(fleet_driver::sync_with_disk(daemon.clone()));
        notifications::start(daemon.clone())?;
        tokio::select! {
            _ = terminated.recv() => drain(&daemon).await,
            _ = interrupted.recv() => drain(&daemon).await,
            () = daemon.shutdown.notified() => {}
        }
        Ok(())
    });
    runtime.shutdown_background();
    if !is_on_demand {
        let _writing = lock(&daemon.file_writes);
        daemon.has_ended.store(true, std::sync::atomic::Ordering::Relaxed);
        // With a mistake in its policy `serve` cannot start again, and a restart must not lift the limits.
        if source().is_ok() {
            serve_policy::withdraw(&daemon.home);
        }
        tracing::info!("stopped");
        let _ = std::fs::remove_file(daemon.home.scrape_marker());
    }
    served
}
