//! `ps`: one line a run.

use super::print;
use crate::hosts::{self, ListedRun};
use crate::os::stderr::print_message;
use crate::store::ledger::Ledger;
use crate::views::plain;
use anyhow::Result;
use clap::Args;
use loopwarden_model::text::excerpt;
use loopwarden_model::{AgentKind, Outcome, RunReport, State};
use serde::de::DeserializeOwned;
use strum::VariantNames;

#[derive(Args)]
pub struct Options {
    /// Include ended runs
    #[arg(short, long)]
    all: bool,
    /// List the runs of every host in the cluster
    #[arg(long)]
    all_hosts: bool,
    /// Only the runs with this label; may be repeated
    #[arg(long, value_name = "NAME")]
    label: Vec<String>,
    /// Only the runs of this agent, such as claude; may be repeated
    #[arg(long, value_name = "KIND", value_parser = one_of::<AgentKind>)]
    agent: Vec<String>,
    /// Only the runs in this state or with this outcome, such as `needs_human` or failed; may be repeated
    #[arg(long, value_name = "STATE", value_parser = state_or_outcome)]
    state: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The error lists the words that there are.
fn one_of<Word: DeserializeOwned>(word: &str) -> serde_json::Result<String> {
    serde_json::from_value::<Word>(word.into()).map(|_| word.to_owned())
}

fn state_or_outcome(word: &str) -> Result<String> {
    let all = [State::VARIANTS, Outcome::VARIANTS].concat();
    anyhow::ensure!(all.contains(&word), "expected one of {}", all.join(", "));
    Ok(word.to_owned())
}

pub fn list(Options { all, all_hosts, label, agent, state, json }: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    let with_ended = *all || state.iter().any(|state| one_of::<Outcome>(state).is_ok());
    let fits = |wanted: &[String], value: String| wanted.is_empty() || wanted.contains(&value);
    if *all_hosts {
        let mut runs = of_all_hosts(&ledger)?;
        runs.retain(|run| {
            let own_state = outcome_or_state(run.outcome, run.state);
            let is_wanted =
                fits(label, run.label.clone()) && fits(agent, run.agent.to_string()) && fits(state, own_state);
            is_wanted && (with_ended || run.outcome.is_none())
        });
        return print_with_hosts(&runs, *json);
    }
    let mut runs = ledger.runs(with_ended)?;
    let if_none = match (runs.is_empty(), with_ended) {
        (false, _) => "no run fits these filters",
        (true, true) => "no runs yet",
        (true, false) => "no live runs; --all adds the ended ones",
    };
    runs.retain(|run| {
        fits(label, run.label.clone())
            && fits(agent, run.agent.to_string())
            && fits(state, outcome_or_state(run.outcome, run.status.state))
    });
    if !json && ledger.home.pause_marker().exists() {
        print_message("new runs wait until `loopwarden resume --all`");
    }
    print(&runs, *json, if_none)
}

/// This host's runs come from its own ledger, which is never behind.
fn of_all_hosts(ledger: &Ledger) -> Result<Vec<ListedRun>> {
    let (mut runs, own) = (super::other_hosts::runs()?, hosts::own_runs(ledger, None)?);
    for mut run in own {
        run.url = runs.extract_if(.., |listed| listed.id == run.id).next().and_then(|listed| listed.url);
        runs.push(run);
    }
    runs.sort_by_key(|run| (run.host.clone(), std::cmp::Reverse(run.started_at)));
    Ok(runs)
}

fn print_with_hosts(runs: &[ListedRun], as_json: bool) -> Result<()> {
    if as_json {
        return print::json(&runs);
    }
    let row = |run: &ListedRun| {
        let state = outcome_or_state(run.outcome, run.state);
        let (id, started) = (run.id.to_string(), plain::local_time(run.started_at));
        [run.host.clone(), id, excerpt(&run.task, 40), run.label.clone(), run.agent.to_string(), state, started]
    };
    print::headed_table_or(
        "no host has such a run",
        &["HOST", "RUN", "TASK", "LABEL", "AGENT", "STATE", "STARTED"],
        runs.iter().map(row),
    )
}

fn outcome_or_state(outcome: Option<Outcome>, state: State) -> String {
    outcome.map_or_else(|| state.to_string(), |outcome| outcome.to_string())
}

pub fn print(runs: &[RunReport], as_json: bool, if_none: &str) -> Result<()> {
    if as_json {
        return print::json(&runs);
    }
    print::headed_table_or(
        if_none,
        &["RUN", "TASK", "LABEL", "AGENT", "STATE", "FOR", "STARTED", "WHY"],
        runs.iter().map(row),
    )
}

fn row(run: &RunReport) -> [String; 8] {
    let since = if run.outcome.is_some() { run.started_at } else { run.status.state_since };
    let (task, why) = (excerpt(&run.task, 40), excerpt(&crate::views::row::reason(run), 70));
    [
        run.id.to_string(),
        task,
        run.label.clone(),
        run.agent.to_string(),
        outcome_or_state(run.outcome, run.status.state),
        plain::span(since, run.ended_at),
        plain::local_time(run.started_at),
        why,
    ]
}
