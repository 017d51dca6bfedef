//! What the commands know of the cluster's other hosts.

use super::policy_options::PolicyOptions;
use crate::hosts::{self, ListedRun};
use crate::store::home::Home;
use crate::store::ledger::LookupError;
use crate::store::secrets::{self, Cluster};
use anyhow::{Context, Result, anyhow};

/// The running daemon's cluster, whose password may be in its environment alone, or else the policy's.
pub fn cluster(policy: &PolicyOptions) -> Result<Option<Cluster>> {
    let of_daemon = crate::ipc::daemon::status(&Home::locate()?).ok().flatten().and_then(|status| status.cluster);
    of_daemon.map_or_else(|| secrets::cluster(&policy.load()?.policy.cluster), |cluster| Ok(Some(cluster)))
}

pub fn runs() -> Result<Vec<ListedRun>> {
    let cluster = cluster(&PolicyOptions::default())?.context("no cluster.url is set, so no other host is known")?;
    read(&cluster)
}

fn read(cluster: &Cluster) -> Result<Vec<ListedRun>> {
    hosts::read(cluster).map_err(|error| anyhow!("the other hosts' runs cannot be read from Valkey: {error}"))
}

/// A better message for a name that is unknown here, if another host has it or may have it.
pub fn explain(error: &anyhow::Error) -> Option<String> {
    let name = error.downcast_ref::<LookupError>()?.unknown_name.as_deref().filter(|name| !name.is_empty())?;
    let is_it =
        |run: &ListedRun| run.task == name || run.id.as_str().starts_with(name) || name.starts_with(run.id.as_str());
    let runs = match read(&cluster(&PolicyOptions::default()).ok()??) {
        Ok(runs) => runs,
        Err(problem) => return Some(format!("{error:#}; {problem}")),
    };
    let run = runs.into_iter().filter(is_it).max_by_key(|run| run.started_at)?;
    let page = run.url.map(|url| format!(", or open {url}")).unwrap_or_default();
    Some(format!("run {} of task {} is on the host {}; give the command there{page}", run.id, run.task, run.host))
}
