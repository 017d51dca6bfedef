//! `prune`: applies retention now, and says what it kept and why.

use super::policy_options::PolicyOptions;
use super::print;
use crate::retention;
use crate::store::ledger::Ledger;
use anyhow::{Result, ensure};
use clap::Args;
use loopwarden_model::text::{bytes, counted};

const DETAILS: &str = "\
Nothing is removed unless retention.age or retention.size is set. A run goes with its checkpoint refs, and metrics \
and error budgets keep its counts. A run is kept if it is live, has an open incident, or has a checkpoint with the \
only copy of a change or a commit. An earlier version of a file counts as such a copy if it was discarded, and not \
if it was edited.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(flatten)]
    policy: PolicyOptions,
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn prune(options: &Options) -> Result<()> {
    let settings = options.policy.load()?.policy.retention;
    let hint = "try --set retention.age=30d or --set retention.size=2GiB";
    ensure!(settings.is_set(), "this policy keeps everything; {hint}");
    let pruned = retention::prune(&Ledger::open()?, &settings, options.dry_run)?;
    if options.json {
        return print::json(&pruned);
    }
    print::table(pruned.kept.iter().map(|kept| [format!("kept {}: {}", kept.id, kept.reason)]))?;
    let verb = if options.dry_run { "would remove" } else { "removed" };
    let runs = counted(pruned.removed.len(), "run");
    print::line(format!("{verb} {runs} with {}, leaving {}", bytes(pruned.freed_bytes), bytes(pruned.remaining_bytes)))
}
