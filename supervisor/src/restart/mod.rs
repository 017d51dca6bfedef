//! Starts an ended run again, as a new run that follows it.

pub mod environment;
pub mod lost_runs;

use crate::store::home::{Folder, Home};
use crate::store::journal;
use crate::store::launch::{self, Launch};
use crate::store::ledger::Ledger;
use anyhow::{Result, bail, ensure};
use loopwarden_model::{CauseKind, Mode, Outcome, RunReport};
use loopwarden_probes::{command, processes};
use std::io::Write;
use std::process::Stdio;

/// How the new run differs from the run that it follows.
#[derive(Clone, Default)]
pub struct Changes {
    /// Each is `KEY=VALUE`.
    pub sets: Vec<String>,
    /// Use our own variables, and not those that the run had.
    pub uses_current_env: bool,
    /// The run had ended well, and a check outside it has failed since.
    pub follows_failure: bool,
}

/// A lost run's agent may still be at work, and a second agent would interfere with it.
pub fn ensure_abandoned(run: &RunReport) -> Result<()> {
    ensure!(!run.is_live(), "run {} is still live", run.id);
    let agent =
        run.pids.filter(|_| run.outcome == Some(Outcome::Lost)).and_then(|pids| processes::Entry::read(pids.agent));
    match agent.filter(|agent| agent.variable("LOOPWARDEN_RUN").is_some_and(|id| id == run.id.as_str())) {
        Some(agent) => bail!("the agent of run {} is still running, as pid {}; end it first", run.id, agent.id.pid),
        None => Ok(()),
    }
}

/// A container that was there before the run began is not the run's own container after a restart, but another beside it.
fn ensure_same_container(home: &Home, run: &RunReport) -> Result<()> {
    let is_elsewhere = journal::opening(&home.journal(&run.id))?.pid_space != processes::pid_space();
    let is_older = processes::Entry::read(1).is_some_and(|init| jiff::Timestamp::now() - init.age() < run.started_at);
    ensure!(
        !is_elsewhere || !is_older,
        "run {} ran in another container, and cannot be started from this one; retry it there, or here with `retry --current-env`",
        run.id
    );
    Ok(())
}

/// Starts a new, detached run with the same task, policy, directory, conversation, account and input.
pub fn start_again(home: &Home, run: &RunReport, message: &str, changes: &Changes) -> Result<String> {
    let launch = Launch::read(home, &run.id)?;
    ensure_abandoned(run)?;
    ensure!(
        run.cause.as_ref().is_none_or(|cause| cause.kind != CauseKind::Unobserved),
        "run {} was only watched",
        run.id
    );
    let mut command = crate::os::platform::own_command();
    let mut remarks = Vec::new();
    if !changes.uses_current_env {
        ensure_same_container(home, run)?;
        remarks = environment::restore(home, run, &mut command)?;
    }
    if let Some((checkpoint, repository)) =
        run.checkpoints.last().zip(run.repository.as_ref()).filter(|(saved, _)| !saved.worktree.exists())
    {
        crate::checkpoint::restore::restore_on_branch(
            repository,
            &checkpoint.commit,
            &checkpoint.worktree,
            run.branch.as_deref(),
        )?;
    }
    ensure!(run.directory.is_dir(), "{} is gone, and no checkpoint brings it back", run.directory.display());
    let mut file = tempfile::NamedTempFile::new_in(home.path(Folder::Runs, &run.id))?;
    file.write_all(&serde_json::to_vec(&RestartRequest {
        run: run.id.clone(),
        conversation: conversation_to_resume(home, run),
        message: message.to_owned(),
        sets: changes.sets.clone(),
        follows_failure: changes.follows_failure,
    })?)?;
    command
        .args(["run", "--detach", &format!("--task={}", run.task), "--again"])
        .arg(file.path())
        .args((run.mode == Mode::WatchOnly).then_some("--watch-only"))
        .arg("--")
        .args(launch.command);
    home.pass_to(&mut command);
    let input = launch::read_input(home, &run.id).map(|text| command::file_of(text.as_bytes())).transpose()?;
    let output = command.current_dir(&*run.directory).stdin(input.map_or_else(Stdio::null, Into::into)).output()?;
    let said = crate::os::stderr::message_from_stderr(&output.stderr);
    ensure!(output.status.success(), "{said}");
    remarks.extend(Some(said).filter(|said| !said.is_empty()));
    let started = format!("run {} goes on as {}", run.id, String::from_utf8_lossy(&output.stdout).trim());
    Ok([started].into_iter().chain(remarks).collect::<Vec<_>>().join("\n"))
}

/// A run whose agent failed as it started had no conversation, so the one that it was to resume still stands.
fn conversation_to_resume(home: &Home, run: &RunReport) -> Option<String> {
    let conversation = |run: &RunReport| run.conversation().map(str::to_owned);
    let of_earlier = || {
        let ledger = run.follows.as_ref().and_then(|_| Ledger::open_on_disk(home).ok())?;
        ledger.runs_back_from(run.follows.as_ref()).find_map(|earlier| conversation(&earlier))
    };
    conversation(run).or_else(of_earlier)
}

/// What `run --again` reads: the run to follow, and what to tell its agent.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct RestartRequest {
    pub run: loopwarden_model::RunId,
    pub conversation: Option<String>,
    pub message: String,
    #[serde(default)]
    pub sets: Vec<String>,
    #[serde(default)]
    pub follows_failure: bool,
}
