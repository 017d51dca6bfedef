//! `notify`: tests the notifiers, lists undelivered messages, and prints the message schema.

use super::policy_options::PolicyOptions;
use super::{FAILURE, SUCCESS, print};
use crate::notify::{self, Channel, Message};
use crate::store::disk;
use crate::store::home::Home;
use crate::store::ledger::outbox::ChannelOwner;
use crate::store::ledger::outbox::Undelivered;
use crate::store::ledger::{Ledger, repair};
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use loopwarden_model::Ending;
use serde_json::json;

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

fn test(policy: &PolicyOptions, as_json: bool) -> Result<Ending> {
    let channels = Channel::all(&policy.load()?.policy, ChannelOwner::Run, None);
    let message = Message::test();
    ensure!(!channels.is_empty(), "this policy has no [[notify]] block");
    let sent = futures_util::future::join_all(channels.iter().map(|channel| notify::deliver(channel, &message)));
    let sent = crate::runtime()?.block_on(sent);
    let problems = sent.iter().map(|sent| sent.as_ref().err().map(|failure| failure.reason.as_str()));
    let results = channels.iter().map(|channel| channel.notifier.name()).zip(problems);
    if as_json {
        let entries = results.map(|(name, problem)| json!({ "notifier": name, "problem": problem }));
        print::json(&entries.collect::<Vec<_>>())?;
    } else {
        print::table(results.map(|(name, problem)| [name, problem.unwrap_or("delivered").to_owned()]))?;
    }
    Ok(if sent.iter().all(Result::is_ok) { SUCCESS } else { FAILURE })
}
