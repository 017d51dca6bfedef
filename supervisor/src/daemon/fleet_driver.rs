//! Connects the fleet engine to the runs, the clock and the ledger.

use super::background::ErrorLog;
use super::{Daemon, run_blocking};
use crate::ipc::daemon::{FromDaemon, KEEP_ALIVE_EVERY};
use crate::store::home::{Folder, Home};
use crate::store::journal;
use crate::store::ledger::Ledger;
use jiff::Timestamp;
use loopwarden_model::{Member, RunId, RunMessage};
use loopwarden_policies::Policy;
use loopwarden_policies::fleet::{Effect, Fleet, StoredState};
use loopwarden_probes::files;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Notify;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::timeout;

/// Longer than a live run takes to find a new daemon.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const READ_SPEND_EVERY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct FleetDriver {
    pub fleet: Fleet,
    connections: BTreeMap<RunId, UnboundedSender<FromDaemon>>,
    /// Runs that were connected to the previous daemon, and may still count toward its limits.
    expected: BTreeSet<RunId>,
    /// Incidents to raise and clear, which wait for the ledger.
    incident_changes: VecDeque<Effect>,
    wake_timer: Arc<Notify>,
    wake_disk_sync: Arc<Notify>,
    pub wake_cluster: Option<std::sync::mpsc::SyncSender<()>>,
}

pub fn stored_memory(home: &Home) -> StoredState {
    files::read_json(&home.fleet_memory()).unwrap_or_default()
}

impl FleetDriver {
    pub fn new(home: &Home) -> Self {
        let was_connected = |run: &RunId| home.daemon_marker(run).exists() && journal::is_held(&home.journal(run));
        let expected: BTreeSet<_> = home.list(Folder::Live).into_iter().filter(was_connected).collect();
        let mut driver = Self { expected, ..Self::default() };
        driver.fleet.memory = stored_memory(home);
        driver.fleet.awaits_reconnects = !driver.expected.is_empty();
        driver
    }

    pub fn add_run(
        &mut self,
        member: Member,
        policy: Policy,
        is_admitted: bool,
        connection: UnboundedSender<FromDaemon>,
    ) {
        self.expected.remove(&member.run);
        self.connections.insert(member.run.clone(), connection);
        self.fleet.add_run(member, policy, is_admitted);
        self.wake_disk_sync.notify_one();
        self.advance();
    }

    /// Does nothing if the run has already reconnected.
    pub fn remove_run(&mut self, run: &RunId, connection: &UnboundedSender<FromDaemon>) {
        if self.connections.get(run).is_some_and(|newest| newest.same_channel(connection)) {
            self.connections.remove(run);
            self.fleet.remove_run(run);
            self.request_cluster_sync();
            self.advance();
        }
    }

    pub fn handle_message(&mut self, run: &RunId, message: RunMessage) {
        let effects = self.fleet.handle_message(Timestamp::now(), run, message);
        self.carry_out(effects);
        if self.fleet.next_deadline().is_some() {
            self.wake_timer.notify_one();
        }
        self.request_cluster_sync();
    }

    fn request_cluster_sync(&self) {
        if let Some(wake) = &self.wake_cluster {
            let _ = wake.try_send(());
        }
    }

    pub fn carry_out(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Tell(run, directive) => {
                    if let Some(connection) = self.connections.get(&run) {
                        let _ = connection.send(FromDaemon::Directive(directive));
                    }
                }
                change => {
                    self.incident_changes.push_back(change);
                    self.wake_disk_sync.notify_one();
                }
            }
        }
    }

    fn advance(&mut self) {
        self.fleet.awaits_reconnects = !self.expected.is_empty();
        let effects = self.fleet.advance(Timestamp::now());
        self.carry_out(effects);
    }
}

pub async fn run_timers(daemon: Arc<Daemon>) {
    let began = Instant::now();
    let wake = daemon.state().driver.wake_timer.clone();
    let mut last_keep_alive = Instant::now();
    loop {
        let due = {
            let driver = &mut daemon.state().driver;
            driver.expected.retain(|_| began.elapsed() < RECONNECT_TIMEOUT);
            driver.advance();
            if last_keep_alive.elapsed() >= KEEP_ALIVE_EVERY {
                last_keep_alive = Instant::now();
                for connection in driver.connections.values() {
                    let _ = connection.send(FromDaemon::KeepAlive);
                }
            }
            driver.fleet.next_deadline()
        };
        let wait = due
            .map_or(Duration::from_secs(1), |due| due.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let _ = timeout(wait, wake.notified()).await;
    }
}

/// Does the fleet engine's disk work, so that no call waits for it.
pub async fn sync_with_disk(daemon: Arc<Daemon>) {
    let wake = daemon.state().driver.wake_disk_sync.clone();
    let home = daemon.home.clone();
    let mut stored = run_blocking(move || Ok(stored_memory(&home))).await.unwrap_or_default();
    let mut error_log = ErrorLog::default();
    loop {
        let (spend_queries, runs) = daemon.state().driver.fleet.spend_queries();
        if !spend_queries.is_empty() {
            let limit_divisor = daemon.state().driver.fleet.limit_divisor();
            // An unreadable ledger must not hold back launches.
            let read = daemon.with_fresh_ledger(move |ledger| ledger.spent(spend_queries, limit_divisor));
            let spent = read.await.unwrap_or_default();
            let driver = &mut daemon.state().driver;
            let effects = driver.fleet.record_spend(Timestamp::now(), spent, &runs);
            driver.carry_out(effects);
        }
        let (has_changes, memory) = {
            let driver = &daemon.state().driver;
            (!driver.incident_changes.is_empty(), driver.fleet.memory.clone())
        };
        if has_changes || memory != stored {
            let shared = daemon.clone();
            let done = daemon.with_ledger(move |ledger| store_changes(&shared, ledger)).await;
            if done.is_ok() {
                stored = memory;
            }
            let error = done.err();
            error_log.set(error.map(|error| format!("breakers and their incidents could not be stored: {error:#}")));
        }
        let _ = timeout(READ_SPEND_EVERY, wake.notified()).await;
    }
}

/// A change stays queued until the ledger has stored it, since the engine raises a topic only once.
fn store_changes(daemon: &Daemon, ledger: &Ledger) -> anyhow::Result<()> {
    while let Some(change) = { daemon.state().driver.incident_changes.front().cloned() } {
        match change {
            Effect::Raise { topic, kind, run, group, summary } => {
                ledger.raise(&topic, kind, Some(&run), group, &summary)?;
            }
            Effect::Update { topic, kind, summary } => ledger.update_raised(&topic, kind, &summary)?,
            Effect::Clear(topic) => ledger.clear(&topic)?,
            Effect::Tell(..) => {}
        }
        daemon.state().driver.incident_changes.pop_front();
    }
    store_memory(daemon)
}

/// Writes `fleet.json`. The copy is taken under the write lock, so an older copy never replaces a newer one.
pub fn store_memory(daemon: &Daemon) -> anyhow::Result<()> {
    let _writing = crate::lock(&daemon.file_writes);
    let memory = {
        let driver = &mut daemon.state().driver;
        driver.advance();
        driver.fleet.memory.clone()
    };
    files::replace_json(&daemon.home.fleet_memory(), &memory)
}
