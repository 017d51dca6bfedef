//! The connection to a cluster's Valkey, and the list of runs that each host keeps there for people on other hosts.

use crate::store::ledger::Ledger;
use crate::store::secrets::Cluster;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{AgentKind, Outcome, RunId, State};
use redis::{Commands, Connection};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(1);
/// A host writes its list at least this often.
pub const LIST_EVERY: Duration = Duration::from_secs(20);
/// The runs of a host that has been silent this long are no longer taken for live.
const SILENT_AFTER: Duration = Duration::from_mins(1);
const FORGOTTEN_AFTER: Duration = Duration::from_hours(7 * 24);
const ENDED_LISTED: u32 = 200;

#[derive(Serialize, Deserialize)]
struct Listing {
    at: Timestamp,
    runs: Vec<ListedRun>,
}

/// It holds no reason, since a reason may quote the agent. Field names here are public interface.
#[derive(Serialize, Deserialize)]
pub struct ListedRun {
    pub host: String,
    pub id: RunId,
    pub task: String,
    pub label: String,
    pub agent: AgentKind,
    pub state: State,
    pub outcome: Option<Outcome>,
    pub state_since: Timestamp,
    pub started_at: Timestamp,
    pub url: Option<String>,
}

pub fn connect(cluster: &Cluster) -> Result<Connection> {
    loopwarden_telemetry::web::install_crypto_provider();
    let valkey = redis::Client::open(cluster.url.as_str())?.get_connection_with_timeout(TIMEOUT)?;
    valkey.set_read_timeout(Some(TIMEOUT))?;
    valkey.set_write_timeout(Some(TIMEOUT))?;
    Ok(valkey)
}

pub fn key(cluster: &Cluster, part: &str) -> String {
    format!("loopwarden:{{{}}}:{part}", cluster.name)
}

/// This host's live runs, and the newest that have ended.
pub fn own_runs(ledger: &Ledger, page: Option<&str>) -> Result<Vec<ListedRun>> {
    let host = loopwarden_probes::host::name();
    let runs = ledger.runs_since(Timestamp::now() - FORGOTTEN_AFTER, ENDED_LISTED)?.into_iter();
    let listed = runs.map(|run| ListedRun {
        host: host.clone(),
        url: page.map(|page| format!("{page}#/runs/{}", run.id)),
        id: run.id,
        task: run.task,
        label: run.label,
        agent: run.agent,
        state: run.status.state,
        outcome: run.outcome,
        state_since: run.status.state_since,
        started_at: run.started_at,
    });
    Ok(listed.collect())
}

pub fn publish(valkey: &mut Connection, cluster: &Cluster, instance: &str, runs: Vec<ListedRun>) -> Result<()> {
    Ok(valkey.hset(key(cluster, "runs"), instance, serde_json::to_string(&Listing { at: Timestamp::now(), runs })?)?)
}

/// The runs of every host. A silent host's live runs are in the state `unknown`.
pub fn read(cluster: &Cluster) -> Result<Vec<ListedRun>> {
    let (mut valkey, key, now) = (connect(cluster)?, key(cluster, "runs"), Timestamp::now());
    let mut all = Vec::new();
    for (instance, json) in valkey.hgetall::<_, BTreeMap<String, String>>(&key)? {
        let Ok(Listing { at, mut runs }) = serde_json::from_str(&json) else { continue };
        if at < now - FORGOTTEN_AFTER {
            let () = valkey.hdel(&key, instance)?;
            continue;
        }
        for run in runs.iter_mut().filter(|run| run.outcome.is_none() && at < now - SILENT_AFTER) {
            (run.state, run.state_since) = (State::Unknown, at);
        }
        all.extend(runs);
    }
    Ok(all)
}
