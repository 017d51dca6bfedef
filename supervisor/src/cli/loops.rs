//! `loop`: listing a policy's loops, and starting one by hand.

use super::policy_options::PolicyOptions;
use super::print;
use crate::loops::{LARGEST_PAYLOAD, Starter};
use crate::os::stderr::print_message;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::ledger::firings::FiringState;
use crate::views::plain;
use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use loopwarden_policies::Loop;
use serde_json::json;
use std::io::Read;
use std::path::{Path, PathBuf};

const DETAILS: &str = "\
Under `serve`, a loop's run has the daemon's environment. A firing that cannot start opens a `trigger` incident. A \
fixed time that a change of the clocks skips runs just after the gap, and one that it repeats runs once.

An event that comes again within 30 days starts nothing, and its webhook gets 200 in place of 202, with the same \
{event, at, state, run, problem}. A signed event is known by its body. Any other is known by Idempotency-Key or \
X-GitHub-Delivery, or else by its body.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// List the loops, each with its next and last firing
    List,
    /// Start a loop now, and print its run's id
    Start {
        name: String,
        /// A file for the command, which finds it in `LOOPWARDEN_PAYLOAD`
        #[arg(long, value_name = "FILE")]
        payload: Option<PathBuf>,
        /// An id for the event; a repeated id starts nothing
        #[arg(long, value_name = "ID")]
        event: Option<String>,
    },
}

pub fn execute(options: &Options) -> Result<()> {
    let loops = options.policy.load()?.policy.loops;
    let Some(Action::Start { name, payload, event }) = &options.action else { return list(&loops, options.json) };
    let hint = "`loopwarden loop list` lists its loops, and --policy names another";
    let definition = loops.iter().find(|known| known.name.0 == *name);
    let definition = definition.with_context(|| format!("this policy has no [[loop]] called `{name}`; {hint}"))?;
    let payload = payload.as_deref().map(read).transpose()?;
    let event = event.clone().unwrap_or_else(|| format!("{} at {}", super::user(), Timestamp::now()));
    let (ledger, choice) = (Ledger::open_on_disk(&Home::locate()?)?, options.policy.arguments()?);
    let (firing, is_repeat) = Starter::new(&ledger, &choice)?.fire(definition, &event, payload.as_deref())?;
    match (&firing.run, &firing.problem) {
        (_, Some(problem)) => bail!("the loop {name} could not start: {problem}"),
        (None, _) => bail!("the loop {name} was skipped, since its last run was still live"),
        (Some(_), _) if options.json => print::json(&firing),
        (Some(run), _) => {
            if is_repeat {
                print_message("this event id has already fired the loop");
            } else if firing.state == FiringState::Waiting {
                print_message("the run is queued; `serve` starts it when the loop's earlier runs have ended");
            }
            print::line(run.to_string())
        }
    }
}

fn read(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let opened = std::fs::File::open(file);
    let read = opened.and_then(|opened| opened.take(LARGEST_PAYLOAD as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(bytes.len() <= LARGEST_PAYLOAD, "a payload may be 5 MiB at most");
    Ok(bytes)
}

fn list(loops: &[Loop], as_json: bool) -> Result<()> {
    let ledger = Ledger::open()?;
    let mut entries = Vec::new();
    let mut rows = Vec::new();
    for definition in loops {
        let name = &definition.name.0;
        let next = definition.next_after(Timestamp::now());
        let firings = ledger.recent_firings(name)?;
        let webhook = definition.webhook.as_ref().map(|_| format!("/hooks/{name}"));
        entries.push(json!({ "name": name, "next": next, "webhook": webhook.is_some(), "firings": firings }));
        let last = firings.first().map(|last| format!("{} at {}", last.state, plain::local_time(last.at)));
        rows.push([Some(name.clone()), next.map(plain::local_time), webhook, last].map(plain::or_dash));
    }
    if as_json {
        return print::json(&entries);
    }
    print::headed_table_or("this policy has no [[loop]] block", &["LOOP", "NEXT, UNDER SERVE", "WEBHOOK", "LAST"], rows)
}
