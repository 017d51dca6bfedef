//! `replay`: feeds the engine from a run's journal or from a file of steps.

use super::policy_options::PolicyOptions;
use super::print;
use crate::store::journal;
use crate::store::ledger::Ledger;
use crate::views::plain;
use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use loopwarden_model::text::rounded;
use loopwarden_model::{Action, Entry, Mode, Opening, RunId};
use loopwarden_policies::replay::{PolicyReplay, first_stall};
use loopwarden_policies::{Engine, Loaded, Policy};
use loopwarden_probes::steps::recording::{Recording, recordings};
use serde_json::json;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::Duration;

const DETAILS: &str = "\
This lists the incidents up to the first stop. It cannot know what would have followed a different action. Signs of \
work were sampled for the run's own patience, so a much shorter one may find gaps that were not there. --json gives \
{id, policy, actions: [{elapsed_ms, action, summary}], stopped_at_ms, actual_outcome}.

With --steps, a line may be up to 256 MiB. --json then gives {id, steps, stalled_at, verdict} for each run, with \
steps counted from 1.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
#[command(group = ArgGroup::new("source").required(true))]
pub struct Options {
    /// `last`, a task name, or a run id or its prefix
    #[arg(group = "source")]
    run: Option<String>,
    /// JSON Lines: one step a line, or one whole run a line as {"id", "steps"}
    #[arg(long, group = "source", value_name = "FILE")]
    steps: Option<PathBuf>,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Print JSON; with --steps, one line a run
    #[arg(long)]
    json: bool,
}

pub fn replay(options: &Options) -> Result<()> {
    match &options.steps {
        Some(file) => replay_steps(file, &options.policy.load()?.policy, options.json),
        None => replay_run(options.run.as_deref().unwrap_or_default(), options),
    }
}

fn replay_steps(file: &Path, policy: &Policy, as_json: bool) -> Result<()> {
    let name = file.display().to_string();
    let mut recordings =
        recordings(BufReader::new(File::open(file).with_context(|| format!("cannot read {name}"))?)).peekable();
    ensure!(recordings.peek().is_some(), "{name} holds no steps");
    for recording in recordings {
        let Recording { id, steps } = recording.with_context(|| name.clone())?;
        let id = id.unwrap_or_else(|| name.clone().into());
        let count = steps.len();
        let (stalled_at, verdict) =
            first_stall(Engine::new(RunId::default(), policy.clone(), Mode::Enforce), steps).unzip();
        if as_json {
            let entry = json!({ "id": id, "steps": count, "stalled_at": stalled_at, "verdict": verdict });
            print::raw(format!("{entry}\n"))?;
        } else {
            let found = stalled_at.zip(verdict).map(|(step, verdict)| format!("at step {step} of {count}, {verdict}"));
            let id = id.as_str().map_or_else(|| id.to_string(), str::to_owned);
            print::line(format!("{id}: {}", found.unwrap_or_else(|| format!("no stall in {count} steps"))))?;
        }
    }
    Ok(())
}

fn replay_run(name: &str, options: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    let run = ledger.find(name)?;
    let mut policy_replay = None;
    journal::read(&ledger.home.journal(&run.id), 0, |record| {
        if let (Entry::Opened(opening), None) = (&record.entry, &policy_replay) {
            let enforcing = Opening { mode: Mode::Enforce, ..*opening.clone() };
            let begin = |loaded: Loaded| (loaded.name, PolicyReplay::new(Engine::for_run(&enforcing, loaded.policy)));
            policy_replay = Some(options.policy.load_for_replay(opening).map(begin));
        } else if let Some(Ok((_, policy_replay))) = &mut policy_replay {
            policy_replay.take(&record);
        }
    })?;
    let (policy, policy_replay) = policy_replay.context("the run's journal has no first record")??;
    let mut decided = policy_replay.decided;
    let first_stop = decided.iter().position(|(_, action)| {
        matches!(action, Action::StopRun { .. } | Action::StopProcess { .. } | Action::StopTool { .. })
    });
    decided.truncate(first_stop.map_or(usize::MAX, |stop| stop + 1));
    let decisions: Vec<_> = decided.iter().filter_map(|(at, action)| Some((*at, describe(action)?))).collect();
    if options.json {
        let as_json = |(at, (action, summary)): &(Duration, (&str, &str))| json!({ "elapsed_ms": at.as_millis(), "action": action, "summary": summary });
        let actions: Vec<_> = decisions.iter().map(as_json).collect();
        let stopped_at = first_stop.map(|stop| decided[stop].0.as_millis());
        return print::json(
            &json!({ "id": run.id, "policy": policy, "actions": actions, "stopped_at_ms": stopped_at, "actual_outcome": run.outcome }),
        );
    }
    let verb = if decisions.is_empty() { "would have done nothing" } else { "would have done this" };
    print::line(format!("In run {}, policy {policy} {verb}", run.id))?;
    print::table(decisions.iter().map(|(at, (action, summary))| {
        [format!("  after {}", rounded(*at)), action.replace('_', " "), (*summary).to_owned()]
    }))?;
    let took = plain::span(run.started_at, run.ended_at);
    let actual =
        run.outcome.map_or_else(|| "is still live".to_owned(), |outcome| format!("was {outcome} after {took}"));
    print::line(format!("The real run {actual}. A replay cannot know what would have followed a different action."))
}

fn describe(action: &Action) -> Option<(&'static str, &str)> {
    match action {
        Action::OpenIncident(incident) => Some(("open_incident", &incident.summary)),
        Action::StopRun { cause } => Some(("stop_run", &cause.summary)),
        Action::StopProcess { cause, .. } | Action::StopTool { cause, .. } => Some(("stop_process", &cause.summary)),
        Action::MoveIncident { summary, .. } => Some(("escalate", summary)),
        Action::Freeze { reason } => Some(("freeze", reason)),
        Action::StartAttempt { .. } => Some(("start_again", "the agent is given the failure")),
        Action::Send { .. } => Some(("send", "the agent is told at its prompt")),
        Action::Verify => Some(("verify", "the agent claims to be done")),
        Action::AskMediator { .. } => Some(("ask_mediator", "retries have not fixed the failure")),
        Action::RefuseCall { reason, .. } => Some(("refuse_call", reason)),
        Action::HoldCall { .. } => Some(("hold_call", "a command in risk.ask waits for approval")),
        Action::GiveHint { text, .. } => Some(("give_hint", text)),
        Action::ResolveIncident { .. }
        | Action::AllowCall { .. }
        | Action::CreditHint
        | Action::AwaitAdmission { .. }
        | Action::Thaw
        | Action::SlowDown(_)
        | Action::AwaitHost { .. }
        | Action::StartFirstAttempt
        | Action::Settle { .. }
        | Action::Cancel { .. }
        | Action::Close
        | Action::SetStatus { .. }
        | Action::SetHealth { .. }
        | Action::Look
        | Action::ReviewWork
        | Action::VerifyStart
        | Action::SetDoubts { .. }
        | Action::Withhold { .. } => None,
    }
}
