//! Shares spend, results, admissions, breakers and the list of runs with other hosts through Valkey, on a thread of its own.

use super::Daemon;
use super::background::ErrorLog;
use crate::hosts::{self, TIMEOUT};
use crate::store::ledger::Ledger;
use crate::store::ledger::results::ResultRow;
use crate::store::ledger::spend::SpendRow;
use crate::store::secrets::Cluster;
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use loopwarden_policies::fleet::HostState;
use redis::streams::{StreamMaxlen, StreamRangeReply};
use redis::{Commands, Connection, ExistenceCheck, SetExpiry, SetOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

const SYNC_EVERY: Duration = Duration::from_millis(250);
/// Finding what is new among the results and the runs takes a while, so it is done no more often than this.
const NEWS_EVERY: Duration = Duration::from_secs(1);
/// A host that dies while it holds the cluster's lock blocks the others this long.
const LOCK_EXPIRY_MS: u64 = 1000;
const REPORTS_KEPT: usize = 200_000;
const REPORTS_AT_ONCE: usize = 500;
/// Writes nothing if the lock has expired, since another host may have taken it.
const STORE_AND_UNLOCK: &str = "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
    redis.call('HSET', KEYS[2], ARGV[1], ARGV[2])
    redis.call('SET', KEYS[3], ARGV[3])
    return redis.call('DEL', KEYS[1])";

/// A daemon belongs to one cluster. Only the policy of `serve` may move it to another.
pub fn join(daemon: &Arc<Daemon>, cluster: Cluster, may_move: bool) -> Result<()> {
    let mut state = daemon.state();
    let is_other = state.cluster.as_ref().is_some_and(|joined| *joined != cluster);
    ensure!(may_move || !is_other, "the daemon is in another cluster than cluster.url names, so this run counts there");
    if state.cluster.replace(cluster).is_none() {
        let (wake, woken) = mpsc::sync_channel(1);
        let daemon = daemon.clone();
        state.driver.fleet.join_cluster(Timestamp::now());
        state.driver.wake_cluster = Some(wake);
        std::thread::Builder::new().name("cluster-sync".to_owned()).spawn(move || sync_forever(&daemon, &woken))?;
    }
    Ok(())
}

fn sync_forever(daemon: &Daemon, woken: &mpsc::Receiver<()>) {
    let mut error_log = ErrorLog::default();
    let mut open = None::<Session>;
    while let Some(cluster) = { daemon.state().cluster.clone() } {
        let session = open.take().filter(|session| session.cluster == cluster);
        let shared = session.map_or_else(|| Session::open(daemon, cluster), Ok).and_then(|mut session| {
            session.share_spend(daemon)?;
            session.share_results_and_runs(daemon)?;
            session.sync_fleet(daemon)?;
            Ok(session)
        });
        let error = shared.as_ref().err().map(ToString::to_string);
        open = shared.ok();
        daemon.state().cluster_problem.clone_from(&error);
        if let Some(why) = &error {
            let mut state = daemon.state();
            let effects = state.driver.fleet.record_failed_sync(Timestamp::now(), why);
            state.driver.carry_out(effects);
            drop(state);
            std::thread::sleep(SYNC_EVERY);
        }
        error_log.set(error.map(|why| format!("Valkey cannot be used: {why}")));
        let is_waiting = daemon.state().driver.fleet.next_deadline().is_some();
        let _ = woken.recv_timeout(if is_waiting { SYNC_EVERY / 5 } else { SYNC_EVERY });
    }
}

struct Session {
    cluster: Cluster,
    host: String,
    valkey: Connection,
    ledger: Ledger,
    /// When results and runs were last shared, and the ledger's newest event at that time.
    last_news: Option<(Instant, i64)>,
}

impl Session {
    fn open(daemon: &Daemon, cluster: Cluster) -> Result<Self> {
        let (valkey, ledger) = (hosts::connect(&cluster)?, Ledger::open_on_disk(&daemon.home)?);
        Ok(Self { cluster, host: daemon.instance_name(""), valkey, ledger, last_news: None })
    }

    fn key(&self, part: &str) -> String {
        hosts::key(&self.cluster, part)
    }

    /// Adds our rows to a stream, and stores what is new in it by host, our own included. Returns whether anything was.
    fn exchange<Row: Serialize + DeserializeOwned>(
        &mut self,
        part: &str,
        own: &[Row],
        store: impl Fn(&Self, &[(&String, Vec<Row>)]) -> Result<()>,
    ) -> Result<bool> {
        let stream = self.key(part);
        if !own.is_empty() {
            let report = [(&self.host, serde_json::to_string(&own)?)];
            let _: String = self.valkey.xadd_maxlen(&stream, StreamMaxlen::Approx(REPORTS_KEPT), "*", &report)?;
        }
        let mut has_news = false;
        loop {
            let cursor = self.ledger.memo::<Option<String>>(&stream)?.map_or("-".to_owned(), |id| format!("({id}"));
            let read: StreamRangeReply = self.valkey.xrange_count(&stream, cursor, "+", REPORTS_AT_ONCE)?;
            let Some(last) = read.ids.last() else { return Ok(has_news) };
            let reports =
                read.ids.iter().flat_map(|entry| entry.map.keys().map(|host| (host, entry.get::<String>(host))));
            let reports: Vec<_> =
                reports.filter_map(|(host, json)| Some((host, serde_json::from_str(&json?).ok()?))).collect();
            store(self, &reports)?;
            self.ledger.store_memo(&stream, &last.id)?;
            has_news = true;
        }
    }

    fn share_results_and_runs(&mut self, daemon: &Daemon) -> Result<()> {
        let event = self.ledger.last_event()?;
        let is_due = self
            .last_news
            .is_none_or(|(at, seen)| at.elapsed() > if seen == event { hosts::LIST_EVERY } else { NEWS_EVERY });
        let own = if is_due { self.ledger.unshared_results()? } else { Vec::new() };
        self.exchange::<ResultRow>("results", &own, |session, reports| {
            session.ledger.store_cluster_results(reports.iter().flat_map(|(_, rows)| rows))
        })?;
        if is_due {
            let runs = hosts::own_runs(&self.ledger, daemon.page_url().as_deref())?;
            hosts::publish(&mut self.valkey, &self.cluster, &self.host, runs)?;
            // There may be more results than one batch holds.
            self.last_news = Some((Instant::now(), if own.is_empty() { event } else { 0 }));
        }
        Ok(())
    }

    fn share_spend(&mut self, daemon: &Daemon) -> Result<()> {
        let has_news = self.exchange::<SpendRow>("spend", &self.ledger.unshared_spend()?, |session, reports| {
            let rows = reports.iter().flat_map(|(host, rows)| {
                rows.iter().map(|tally| (Some(host.as_str()).filter(|host| *host != session.host), tally))
            });
            session.ledger.store_shared_spend(rows)
        })?;
        // The launches that the next sync admits must be judged by the new spend.
        if has_news {
            let (spend_queries, mut runs) = daemon.state().driver.fleet.spend_queries();
            // This reading does not catch up with the journals, so it may lack a departed run's last calls.
            runs.departed.clear();
            let spent = self.ledger.spent(spend_queries, 1)?;
            let driver = &mut daemon.state().driver;
            let effects = driver.fleet.record_spend(Timestamp::now(), spent, &runs);
            driver.carry_out(effects);
        }
        Ok(())
    }

    fn sync_fleet(&mut self, daemon: &Daemon) -> Result<()> {
        let [lock_key, hosts, breakers] = ["turn", "hosts", "breakers"].map(|part| self.key(part));
        let began = Instant::now();
        let if_free =
            || SetOptions::default().conditional_set(ExistenceCheck::NX).with_expiration(SetExpiry::PX(LOCK_EXPIRY_MS));
        while !self.valkey.set_options(&lock_key, &self.host, if_free())? {
            ensure!(began.elapsed() < TIMEOUT * 2, "other hosts hold the cluster's lock all the time");
            std::thread::sleep(Duration::from_micros(fastrand::u64(200..3000)));
        }
        let (present, shared_breakers): (BTreeMap<String, String>, Option<String>) =
            redis::pipe().hgetall(&hosts).get(&breakers).query(&mut self.valkey)?;
        let present: BTreeMap<_, HostState> =
            present.into_iter().map(|(host, json)| (host, serde_json::from_str(&json).unwrap_or_default())).collect();
        for (host, _) in present.iter().filter(|(_, presence)| presence.is_forgotten(Timestamp::now())) {
            let () = self.valkey.hdel(&hosts, host)?;
        }
        let shared_breakers = shared_breakers.map(|json| serde_json::from_str(&json)).transpose();
        let shared_breakers = shared_breakers.context("its breakers need a newer loopwarden")?;
        let (effects, presence, agreed) =
            daemon.state().driver.fleet.sync_with_cluster(Timestamp::now(), &self.host, present, shared_breakers);
        let values = (&self.host, serde_json::to_string(&presence)?, serde_json::to_string(&agreed)?);
        let script = (STORE_AND_UNLOCK, 3, lock_key, hosts, breakers);
        let is_stored = redis::cmd("EVAL").arg(script).arg(values).query(&mut self.valkey);
        // After the write, so that no run starts before the other hosts can know of it.
        let driver = &mut daemon.state().driver;
        driver.carry_out(effects);
        if is_stored? {
            driver.fleet.memory.agreed = agreed;
        }
        Ok(())
    }
}
