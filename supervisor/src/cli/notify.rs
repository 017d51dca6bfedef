//! `notify`: tests the notifiers, lists undelivered messages, and prints the message schema.

use super::policy_options::PolicyOptions;
use super::{FAILURE, SUCCESS, print};
use crate::ipc::daemon::{FromDaemon, ToDaemon, reach, status};
use crate::ipc::framing;
use crate::notify::{self, Channel, Message};
use crate::store::disk;
use crate::store::home::{Home, create_private_folder};
use crate::store::ledger::outbox::ChannelOwner;
use crate::store::ledger::outbox::Undelivered;
use crate::store::ledger::{Ledger, repair};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use loopwarden_model::{Ending, StoredPath};
use loopwarden_policies::Loaded;
use serde_json::json;

/// Longer than the slowest notifier may take.
const TESTED_WITHIN: std::time::Duration = std::time::Duration::from_secs(45);

#[derive(Args)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Send a test message to each notifier of a policy
    Test(PolicyOptions),
    /// List undelivered messages
    Outbox,
    /// Print the JSON Schema of a message
    Schema,
}

pub fn execute(options: &Options) -> Result<Ending> {
    match &options.action {
        Action::Test(policy) => return test(policy, options.json),
        Action::Schema => print::json(&schemars::schema_for!(Message))?,
        Action::Outbox => outbox(options.json)?,
    }
    Ok(SUCCESS)
}

/// Fails if the list may be incomplete.
fn outbox(as_json: bool) -> Result<()> {
    let home = Home::locate()?;
    let mut rows = Vec::new();
    if home.state.exists() {
        repair::rebuild_if_corrupt(&home).context("the ledger cannot be used")?;
        // In this order, so that a message which the daemon queues in between is on one list at least.
        let unqueued = notify::unsent::find(Ledger::open_on_disk(&home)?)?.unqueued;
        rows = Ledger::open_on_disk(&home)?.undelivered()?;
        let is_new = |new: &Undelivered| !rows.iter().any(|row| row.key == new.key && row.notifier == new.notifier);
        let unqueued: Vec<_> = unqueued.into_iter().filter(is_new).collect();
        rows.extend(unqueued);
    }
    let unclosed =
        || crate::recovery::lost_runs(&home).next().map(|id| format!("run {id} is lost and cannot be closed"));
    let doubt = disk::problem(&home, false).or_else(unclosed);
    if as_json {
        print::json(&rows)?;
    } else if doubt.is_none() || !rows.is_empty() {
        print::table_or(
            "every message has been delivered",
            rows.into_iter().map(|row| [row.key, row.notifier, row.state.to_string(), row.problem.unwrap_or_default()]),
        )?;
    }
    doubt.map_or(Ok(()), |doubt| bail!("messages may be missing from the outbox, because {doubt}"))
}

/// Has a test message sent to each notifier by whoever would send a real one. Returns each one's name and problem.
/// If the policy has no notifier, those of `serve` are tested.
pub fn send_test(loaded: &Loaded) -> Result<Vec<(String, Option<String>)>> {
    let channels = Channel::all(&loaded.policy, ChannelOwner::Run, None);
    let has_serve = || anyhow::Ok(status(&Home::locate()?)?.is_some_and(|daemon| !daemon.is_on_demand));
    ensure!(!channels.is_empty() || has_serve()?, "this policy has no [[notify]] block");
    if loaded.policy.run.deliver_before_exit && !channels.is_empty() {
        return Ok(crate::runtime()?.block_on(notify::send_test(&channels)));
    }
    let home = Home::locate()?;
    create_private_folder(&home.state)?;
    let request = ToDaemon::TestNotifiers {
        policy: loaded.to_json(),
        credentials: channels.into_iter().map(|channel| channel.credentials).collect(),
        directory: std::env::current_dir().ok().map(StoredPath),
    };
    let (mut connection, _) = reach(&home, &request, &mut None)?;
    connection.get_ref().set_read_timeout(Some(TESTED_WITHIN))?;
    let Some(FromDaemon::Tested(results)) = framing::receive(&mut connection) else {
        bail!("the daemon, which sends the messages, did not say how that went")
    };
    ensure!(!results.is_empty(), "neither this policy nor that of `serve` has a [[notify]] block");
    Ok(results)
}

fn test(policy: &PolicyOptions, as_json: bool) -> Result<Ending> {
    let results = send_test(&policy.load()?)?;
    if as_json {
        let entries = results.iter().map(|(name, problem)| json!({ "notifier": name, "problem": problem }));
        print::json(&entries.collect::<Vec<_>>())?;
    } else {
        print::table(results.iter().cloned().map(|(name, problem)| [name, problem.unwrap_or("delivered".to_owned())]))?;
    }
    Ok(if results.iter().all(|(_, problem)| problem.is_none()) { SUCCESS } else { FAILURE })
}
