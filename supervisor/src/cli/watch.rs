//! `watch`: finds the process, and opens a run that only observes it.

use super::policy_options::PolicyOptions;
use super::run;
use anyhow::{Context, Result, ensure};
use clap::Args;
use loopwarden_model::Ending;
use loopwarden_probes::command;
use loopwarden_probes::processes::{Entry, own_pid};
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(Args)]
pub struct Options {
    /// A process's id, or a tmux pane such as %3 or work:1.0
    #[arg(value_name = "PID|PANE")]
    target: String,
    #[command(flatten)]
    naming: run::Naming,
    #[command(flatten)]
    policy: PolicyOptions,
}

fn of_pane(pane: &str) -> Result<i32> {
    // `display-message` alone would fall back on some other pane.
    let arguments = ["has-session", "-t", pane, ";", "display-message", "-p", "-t", pane, "#{pane_pid}"];
    let answer = command::output(Command::new("tmux").args(arguments), b"", Instant::now() + Duration::from_secs(5))?;
    Ok(String::from_utf8_lossy(&answer).trim().parse()?)
}

pub fn watch(Options { target, naming, policy }: Options) -> Result<Ending> {
    let pid = target.parse().or_else(|_| of_pane(&target));
    let pid = pid.with_context(|| format!("`{target}` is no pid, and no tmux pane"))?;
    let process =
        Entry::read(pid).filter(|process| !process.is_zombie).with_context(|| format!("there is no process {pid}"))?;
    let mut ancestors = std::iter::successors(Entry::read(own_pid()), |entry| Entry::read(entry.parent));
    let is_above = ancestors.any(|ancestor| ancestor.id == process.id);
    ensure!(!is_above, "process {pid} is above this one; watch it from elsewhere");
    let entered = process.directory().and_then(|directory| std::env::set_current_dir(directory).ok());
    entered.with_context(|| format!("process {pid} cannot be read; is it another user's?"))?;
    let variable = |name: &str| process.variable(name)?.into_string().ok();
    if let Some(run) = run::live_parent(&crate::store::home::Home::locate()?, &variable) {
        anyhow::bail!("process {pid} is supervised already, by run {run}");
    }
    let arguments = process.arguments();
    let command = if arguments.is_empty() { vec![process.name.clone().into()] } else { arguments };
    let run = run::prepare(run::Options::watching(naming, policy, command), Some(&process))?;
    crate::keeper::watch::watch(run, &process)
}
