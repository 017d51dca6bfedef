//! `retry`: starts ended runs again.

use super::selection::Selection;
use super::{answer, print};
use crate::answers::{self, PersonAction};
use crate::restart::Changes;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use loopwarden_model::text::excerpt;
use loopwarden_model::{CauseKind, Ending, Outcome, RunReport};
use std::collections::BTreeSet;

const DETAILS: &str = "\
After several runs, the last word is the text for the agent, unless it is a task's name or a whole id. --label and \
--all take the newest run of each task, if it ended without success and waits for no decision.

The new run keeps the task, directory, conversation, command line and policy. A worktree that is gone is restored \
from its checkpoint. A detached run's input file is kept if it is text of up to 1 MiB. PATH, HOME, the XDG folders, \
proxies, certificates, endpoints and the CLIs' own variables are as the run had them, unless an older release \
started it. All other variables are yours, or the daemon's for the API and Telegram.

Secret variables are never stored, so they must come from you. The run is refused if a missing one would make the \
CLI bill another account, or if both a key and an endpoint differ from yours. Any other difference is reported, and \
the run starts.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
#[command(
    override_usage = "loopwarden retry [OPTIONS] <RUN>... [TEXT]\n       loopwarden retry [OPTIONS] --label <NAME>|--all"
)]
pub struct Options {
    #[command(flatten)]
    selection: Selection,
    /// What to tell the agent; the same as TEXT after the runs
    #[arg(long, value_name = "TEXT", value_parser = answer::text)]
    message: Option<String>,
    /// Change one key of the run's policy, such as budget.cost=40; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    sets: Vec<String>,
    /// The same as --set budget.cost=AMOUNT
    #[arg(long, value_name = "AMOUNT", value_parser = super::run::amount)]
    budget: Option<f64>,
    /// Use your present PATH, endpoint and keys, and not those that the run had
    #[arg(long)]
    current_env: bool,
    /// With --label or --all: only runs that ended since then
    #[arg(long, value_name = "T", default_value = "24h", value_parser = super::report::parse_since)]
    since: Timestamp,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The newest run of each task, if it failed, was stopped or was lost, and no person has settled it.
fn unfinished(ledger: &Ledger, since: Timestamp) -> Result<Vec<RunReport>> {
    let mut tasks = BTreeSet::new();
    let mut runs = ledger.runs_since(since, u32::MAX)?;
    runs.retain(|run| {
        let is_watched = run.cause.as_ref().is_some_and(|cause| cause.kind == CauseKind::Unobserved);
        let waits = run.awaiting_approval().is_some();
        let is_unfinished = run.outcome.is_some_and(|outcome: Outcome| !outcome.is_success());
        tasks.insert(run.task.clone()) && is_unfinished && run.review.is_none() && !run.is_job && !is_watched && !waits
    });
    Ok(runs)
}

pub fn retry(
    Options { mut selection, mut message, mut sets, budget, current_env, since, json }: Options,
) -> Result<Ending> {
    let mut ledger = Ledger::open_on_disk(&Home::locate()?)?;
    // A word may happen to be the start of an id, so only a whole name counts as a run here.
    let is_run =
        |word: &str| ledger.find(word).is_ok_and(|run| word == "last" || run.task == word || run.id.as_str() == word);
    if message.is_none() && selection.runs.len() > 1 {
        message = selection.runs.pop_if(|last| !is_run(last)).as_deref().map(answer::text).transpose()?;
        if let Some(text) = &message {
            crate::os::stderr::print_message(format_args!(
                "the last word names no run, so the agent is told it: {}",
                excerpt(text, 80)
            ));
        }
    }
    sets.extend(budget.map(|amount| format!("budget.cost={amount:?}")));
    let runs = selection.find(&ledger, || unfinished(&ledger, since))?;
    let action = PersonAction::Retry(message, Changes { sets, uses_current_env: current_env, follows_failure: false });
    let mut results = Vec::new();
    let ending = selection.for_each(&runs, |run| {
        let done = answers::apply(&mut ledger, run.id.as_str(), &action, &super::user())?;
        results.push(serde_json::json!({ "result": done }));
        done.lines().filter(|_| !json).try_for_each(print::line)
    })?;
    if json { selection.print_json(&results).map(|()| ending) } else { Ok(ending) }
}
