//! The daemon's side of telling people: the outbox, the heartbeat, and answers from Telegram.

use super::Daemon;
use super::background::ErrorLog;
use super::telegram::Bot;
use crate::lock;
use crate::notify::{Backlog, OutboxSender};
use crate::store::ledger::{Ledger, repair};
use crate::store::secrets::Credentials;
use anyhow::Result;
use loopwarden_telemetry::web;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio::time::sleep;

/// A URL, and how often to call it.
pub type Heartbeat = (String, Duration);

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// On its own thread, the work may wait for the disk without delaying a call.
fn spawn_async_thread<F: Future<Output = ()>>(name: &str, work: impl FnOnce() -> F + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.to_owned());
    thread.spawn(move || crate::runtime().map(|runtime| runtime.block_on(work())))?;
    Ok(())
}

pub fn start(daemon: Arc<Daemon>) -> Result<()> {
    let shared = daemon.clone();
    spawn_async_thread("disk-watch", async move || super::storage::watch_disk(&shared).await)?;
    spawn_async_thread("outbox-sender", async move || {
        let mut error_log = ErrorLog::default();
        let mut bots = BTreeSet::new();
        loop {
            let failure = send_forever(&daemon, &mut error_log, &mut bots).await.err();
            if failure.as_ref().is_some_and(repair::suggests_corruption) {
                let _ = repair::rebuild_if_corrupt(&daemon.home);
            }
            error_log.set(failure.map(|error| format!("the outbox cannot be used: {error:#}")));
            daemon.has_pending_messages.store(false, Relaxed);
            sleep(RETRY_AFTER).await;
            // A message whose arrival cannot be stored would be sent again at every try.
            while daemon.is_disk_full.load(Relaxed) {
                sleep(RETRY_AFTER / 10).await;
            }
        }
    })
}

async fn send_forever(daemon: &Arc<Daemon>, error_log: &mut ErrorLog, bots: &mut BTreeSet<Credentials>) -> Result<()> {
    let mut sender = OutboxSender::new(Ledger::open_on_disk(&daemon.home)?, daemon.registry.clone(), None);
    loop {
        sender.is_draining |= lock(&daemon.outbox_drain).is_some();
        let backlog = sender.send_due()?;
        daemon.has_pending_messages.store(backlog > Backlog::Nothing, Relaxed);
        lock(&daemon.outbox_drain).take_if(|_| sender.is_draining && backlog < Backlog::Undelivered);
        let polled = daemon.registry.matching(|channel| !channel.notifier.answers_from.is_empty());
        let polled = polled.into_iter().filter_map(|channel| channel.credentials.ok());
        for credentials in polled.filter(|credentials| bots.insert(credentials.clone())) {
            let daemon = daemon.clone();
            spawn_async_thread("telegram-poll", async move || poll(&daemon, &credentials).await)?;
        }
        sender.wait_for_delivery().await?;
        error_log.set(sender.failure_summary().map(|trouble| format!("a message has not arrived at {trouble}")));
    }
}

/// Returns once every message that is due has arrived.
pub async fn drain(daemon: &Daemon) {
    let (drained, delivered) = tokio::sync::oneshot::channel();
    *lock(&daemon.outbox_drain) = Some(drained);
    let _ = delivered.await;
}

async fn poll(daemon: &Daemon, credentials: &Credentials) {
    let channels = || daemon.registry.matching(|channel| channel.credentials.as_ref() == Ok(credentials));
    let mut error_log = ErrorLog::default();
    loop {
        let polled = async { Bot::new(credentials)?.poll(&daemon.home, channels).await }.await;
        sleep(if polled.is_ok() { RETRY_AFTER / 10 } else { RETRY_AFTER * 3 }).await;
        error_log.set(polled.err().map(|error| format!("Telegram cannot be polled: {error:#}")));
    }
}

/// The heartbeat outlives the run that asked for it, since it shows that the daemon is alive.
pub fn start_run_heartbeat(daemon: &Arc<Daemon>, url: &str, every: Duration) {
    let is_own = daemon.state().own_heartbeat.as_ref().is_some_and(|((own, _), _)| own == url);
    if !is_own && daemon.state().heartbeats.insert(url.to_owned()) {
        spawn_heartbeat(daemon, (url.to_owned(), every));
    }
}

pub fn change_own_heartbeat(daemon: &Arc<Daemon>, wanted: Option<Heartbeat>) {
    let own = &mut daemon.state().own_heartbeat;
    if let Some((_, task)) = own.take_if(|(current, _)| Some(&*current) != wanted.as_ref()) {
        task.abort();
    }
    *own = own.take().or_else(|| wanted.map(|wanted| (wanted.clone(), spawn_heartbeat(daemon, wanted))));
}

/// Calls the URL for as long as the daemon lives, can read its ledger and has room on its disk.
fn spawn_heartbeat(daemon: &Arc<Daemon>, (url, every): Heartbeat) -> JoinHandle<()> {
    let daemon = daemon.clone();
    tokio::spawn(async move {
        let mut error_log = ErrorLog::default();
        while daemon.revision.subscribe().wait_for(Option::is_some).await.is_ok() {
            let call = async {
                let sent =
                    web::client_for(&url.parse()?).timeout(Duration::from_secs(10)).build()?.get(&url).send().await;
                sent.and_then(reqwest::Response::error_for_status).map_err(|error| anyhow::anyhow!(web::explain(error)))
            };
            if daemon.is_disk_full.load(Relaxed) {
                sleep(RETRY_AFTER / 10).await;
                continue;
            }
            error_log.set(call.await.err().map(|error| format!("the call to escalate.heartbeat failed: {error:#}")));
            sleep(every.max(RETRY_AFTER / 10)).await;
        }
    })
}
