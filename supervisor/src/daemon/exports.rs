//! Sends runs' telemetry to their collectors, with one task for each collector and signal so that none blocks another.

use super::background::ErrorLog;
use super::own_spans::OwnSpans;
use super::{Daemon, run_blocking};
use crate::export::Batcher;
use crate::store::ledger::Audience;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::Export;
use loopwarden_policies::Period;
use loopwarden_telemetry::otlp::{Client, Payload, SentSeries, Signal, Target};
use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const BATCH_DELAY: Duration = Duration::from_millis(500);
const FIRST_BACKOFF: Period = Period(Duration::from_millis(500));
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
/// After this long, a collector with no runs gets no more metrics, and a failing collector stops keeping the daemon up.
const GIVE_UP_AFTER: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Exports {
    /// Each sender, and since when it has had something to send.
    senders: BTreeMap<(Audience, Signal), Option<Instant>>,
    pub retried: u32,
    pub dropped: u32,
}

impl Exports {
    pub fn is_busy(&self) -> bool {
        self.senders.values().flatten().any(|since| since.elapsed() < GIVE_UP_AFTER)
    }
}

/// Starts exporting the runs that named this collector.
pub fn adopt(daemon: &Arc<Daemon>, target: &Target) {
    start(daemon, target, &Audience::of(Some(&Export::ByDaemon { target: target.digest() })), None);
}

pub fn start(daemon: &Arc<Daemon>, target: &Target, audience: &Audience, own_spans: Option<&OwnSpans>) {
    let instance = daemon.instance_name(&format!("{} {}", audience.name(), target.digest()));
    for signal in [Signal::Traces, Signal::Metrics, Signal::Logs] {
        let key = (audience.clone(), signal);
        let Some(client) = Client::new(target, signal, "daemon", &instance) else { continue };
        match daemon.state().exports.senders.entry(key.clone()) {
            Entry::Occupied(_) => continue,
            Entry::Vacant(slot) => slot.insert(Some(Instant::now())),
        };
        let mut sender = Sender { daemon: daemon.clone(), key, client, error_log: ErrorLog::default() };
        let target = target.clone();
        let memo = format!("pushed {instance}");
        let own_spans = own_spans.cloned();
        tokio::spawn(async move {
            // `follow_journals` reports an unusable ledger.
            loop {
                let ended = match signal {
                    Signal::Metrics => sender.push_metrics(&memo, target.metrics_every).await,
                    Signal::Traces => sender.send_records(target.with_content, own_spans.as_ref()).await,
                    Signal::Logs => sender.send_records(target.with_content, None).await,
                };
                if ended.is_ok() {
                    break;
                }
                sleep(LONGEST_BACKOFF).await;
            }
        });
    }
}

/// Returns once all that the ledger holds has been sent.
pub async fn drain(daemon: &Daemon) {
    daemon.state().exports.senders.values_mut().for_each(|since| *since = Some(Instant::now()));
    daemon.revision.send_modify(|_| {});
    while daemon.state().exports.is_busy() {
        sleep(BATCH_DELAY / 10).await;
    }
}

struct Sender {
    daemon: Arc<Daemon>,
    key: (Audience, Signal),
    client: Client,
    error_log: ErrorLog,
}

impl Sender {
    fn set_busy(&self, is_busy: bool) {
        self.daemon.state().exports.senders.insert(self.key.clone(), is_busy.then(Instant::now));
    }

    /// Retries until the payload arrives or is refused for good. Returns whether it arrived.
    async fn send(&mut self, payload: Payload) -> bool {
        let mut retries = 0;
        loop {
            let failure = self.client.send(payload.clone()).await.err();
            let reason = failure.as_ref().map(|failure| &failure.reason);
            self.error_log.set(reason.map(|reason| format!("OTLP {} are not arriving: {reason}", self.key.1)));
            let Some(failure) = failure else { return true };
            if failure.is_final {
                self.daemon.state().exports.dropped += 1;
                return failure.is_partial;
            }
            self.daemon.state().exports.retried += 1;
            sleep(FIRST_BACKOFF.doubled_up_to(retries, LONGEST_BACKOFF).max(failure.retry_after.unwrap_or_default()))
                .await;
            retries += 1;
        }
    }

    async fn send_records(&mut self, with_content: bool, own_spans: Option<&OwnSpans>) -> Result<()> {
        let (daemon, signal) = (self.daemon.clone(), self.key.1);
        let mut batcher = Batcher::new(daemon.home.clone(), signal, with_content);
        let mut changes = daemon.revision.subscribe();
        loop {
            let audience = self.key.0.clone();
            let unsent = daemon.with_ledger(move |ledger| ledger.unsent(&audience, signal)).await?;
            let mut is_idle = unsent.is_empty();
            if !is_idle {
                self.set_busy(true);
                let (payload, reached);
                let wanted = unsent.clone();
                ((payload, reached), batcher) =
                    run_blocking(move || Ok((batcher.next_batch(&wanted), batcher))).await?;
                is_idle = reached == unsent;
                self.send(payload).await;
                daemon.with_ledger(move |ledger| ledger.mark_sent(signal, &reached)).await?;
            }
            if let Some(own_spans) = own_spans {
                self.send(own_spans.take()).await;
            }
            if is_idle {
                self.set_busy(false);
                let _ = timeout(BATCH_DELAY * 10, changes.changed()).await;
                sleep(BATCH_DELAY).await;
            }
        }
    }

    /// Pushes at each interval, and soon after any run begins or ends.
    async fn push_metrics(&mut self, memo: &str, every: Duration) -> Result<()> {
        let daemon = self.daemon.clone();
        let audience = self.key.0.clone();
        let name = memo.to_owned();
        let mut pushed: SentSeries = daemon.with_ledger(move |ledger| ledger.memo(&name)).await?;
        let (mut changes, mut last): (_, Option<(Instant, _)>) = (daemon.revision.subscribe(), None);
        loop {
            let asked = audience.clone();
            let (run_activity, quiet_for) = daemon.with_ledger(move |ledger| ledger.run_activity(&asked)).await?;
            let is_wanted = quiet_for < GIVE_UP_AFTER || audience == Audience::of(None);
            let is_news = last.is_none_or(|(_, before)| before != run_activity);
            if is_news || is_wanted && last.is_some_and(|(at, _)| at.elapsed() >= every) {
                self.set_busy(is_news);
                let snapshot = super::metrics::snapshot(&daemon, audience.clone()).await?;
                if self.send(Payload::Metrics(pushed.points(snapshot, Timestamp::now()))).await && pushed.confirm() {
                    let name = memo.to_owned();
                    let pushed = pushed.clone();
                    daemon.with_ledger(move |ledger| ledger.store_memo(&name, &pushed)).await?;
                }
                last = Some((Instant::now(), run_activity));
            }
            self.set_busy(false);
            let _ = timeout(every.saturating_sub(BATCH_DELAY), changes.changed()).await;
            sleep(BATCH_DELAY).await;
        }
    }
}
