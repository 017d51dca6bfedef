//! `restore`: restores a checkpoint, and lists what was restored and which newer files were kept.

use super::{FAILURE, RunArgs, SUCCESS, print};
use crate::checkpoint::{discard, history, restore};
use crate::os::stderr::print_message;
use crate::store::journal;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use loopwarden_model::text::{counted, printable};
use loopwarden_model::{Ending, RunReport};
use loopwarden_policies::Loaded;
use loopwarden_probes::worktree;
use std::collections::BTreeMap;
use std::path::PathBuf;

/// How many files a message names.
const NAMED: usize = 5;

const DETAILS: &str = "\
Each file that the checkpoint changed is written back or deleted, with its permissions, if it is now missing or as \
it was before the run. Any other file is newer work: it is kept and listed, and the exit status is 1. The index is \
not touched. If only an earlier checkpoint has some discarded work, the command that restores it is printed.

If the run's worktree was deleted, a new one is made. It is on the checkpoint's branch, unless that branch is gone, \
checked out elsewhere or reset; with --into, also unless it has moved on. A missing submodule becomes a worktree of \
its local repository. If that is gone too, only the saved files come back.

--json gives {directory, restored, deleted, already_there, newer}.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(flatten)]
    reporting: RunArgs,
    /// An earlier checkpoint of the run, by its commit
    #[arg(long, value_name = "COMMIT")]
    from: Option<String>,
    /// Another worktree of the repository, or a new folder to create as a worktree
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

pub fn restore(options: &Options) -> Result<Ending> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&options.reporting.target.run)?;
    // The ref's name stands for the newest checkpoint.
    let from = options.from.as_deref().filter(|from| *from != history::newest_ref(&run.id));
    let Some((repository, (commit, worktree))) = run.repository.as_ref().zip(find(&run, from.unwrap_or_default()))
    else {
        match from {
            Some(from) => bail!("run {} has no checkpoint {from}; `show --json` lists them", run.id),
            None => bail!("run {} has no checkpoint: {}", run.id, why_none(&ledger, &run)),
        }
    };
    let target = options.into.as_deref().unwrap_or(&worktree);
    let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
    let result = restore::restore_on_branch(repository, &commit, &target, run.branch.as_deref())?;
    super::record(&ledger.home, "restore", run.id.as_str(), Some(&run.task));
    let names = |paths: &[PathBuf]| paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>();
    let [restored, deleted, already_there, newer] =
        [&result.restored, &result.deleted, &result.already_there, &result.newer].map(|paths| names(paths));
    if options.reporting.json {
        let directory = target.display().to_string();
        print::json(
            &serde_json::json!({ "directory": directory, "restored": restored, "deleted": deleted, "already_there": already_there, "newer": newer }),
        )?;
    } else {
        let labelled = [("restored", &restored), ("deleted", &deleted), ("kept (newer)", &newer)];
        print::table(
            labelled
                .into_iter()
                .flat_map(|(label, paths)| paths.iter().map(move |path| [label.to_owned(), path.clone()])),
        )?;
        let count = counted(restored.len() + deleted.len(), "change");
        let place = target.display();
        print::line(format!("{count} restored in {place}; {} already there", already_there.len()))?;
    }
    if from.is_none() {
        report_unrestored(&run, &commit);
    }
    if newer.is_empty() {
        return Ok(SUCCESS);
    }
    print_message(format_args!(
        "{} changed since the checkpoint; `--into NEW_FOLDER` restores beside them",
        counted(newer.len(), "file")
    ));
    Ok(FAILURE)
}

/// The commit and worktree of the newest checkpoint whose commit starts with `prefix`. Git is asked first, because
/// the journal may have been cut short.
fn find(run: &RunReport, prefix: &str) -> Option<(String, PathBuf)> {
    let in_git = history::find(run.repository.as_ref()?, &run.id, prefix).ok().flatten();
    let prefix = in_git.as_ref().map_or(prefix, |found| &found.commit);
    let recorded = run.checkpoints.iter().rfind(|checkpoint| checkpoint.commit.starts_with(prefix));
    let recorded = recorded.map(|found| (found.commit.clone(), found.worktree.0.clone()));
    recorded.or(in_git.map(|found| (found.commit, found.worktree.0)))
}

fn why_none(ledger: &Ledger, run: &RunReport) -> String {
    let opening = journal::opening(&ledger.home.journal(&run.id)).ok();
    let loaded = opening.and_then(|opening| Loaded::from_json(&opening.policy_name, &opening.policy).ok());
    if let Some(problem) = &run.checkpoint_problem {
        problem.clone()
    } else if loaded.is_some_and(|loaded| !loaded.policy.checkpoint.enabled) {
        "its policy has checkpoint.enabled = false".to_owned()
    } else if run.left_out_total > 0 {
        format!("all its uncommitted work was left out: {}", left_out(run))
    } else if run.is_live() {
        "nothing has been saved yet".to_owned()
    } else if run.repository.as_ref().is_some_and(|repository| !repository.worktree.join(".git").exists()) {
        "its worktree is gone, and nothing was saved from it".to_owned()
    } else {
        "it had no uncommitted work".to_owned()
    }
}

fn left_out(run: &RunReport) -> String {
    listed(run.left_out.iter().map(|file| format!("{} ({})", file.path, file.reason)), run.left_out_total)
}

fn listed(names: impl Iterator<Item = String>, total: usize) -> String {
    let more = (total > NAMED).then(|| format!("and {} more", total - NAMED));
    printable(&names.take(NAMED).chain(more).collect::<Vec<_>>().join(", "))
}

/// Names the work that the newest checkpoint does not bring back.
fn report_unrestored(run: &RunReport, newest: &str) {
    if let Some(problem) = &run.checkpoint_problem {
        print_message(format_args!("a later checkpoint failed, so later work may be missing: {problem}"));
    }
    if run.left_out_total > 0 {
        print_message(format_args!("left out of the checkpoint: {}", left_out(run)));
    }
    let mut discarded = BTreeMap::<_, Vec<_>>::new();
    for copy in discard::only_copies(run).unwrap_or_default().into_iter().filter(|copy| copy.commit != newest) {
        discarded.entry(copy.commit).or_default().push(copy.path.display().to_string());
    }
    for (commit, paths) in discarded {
        let names = listed(paths.iter().cloned(), paths.len());
        print_message(format_args!(
            "`loopwarden restore {} --from {commit:.12}` brings back discarded work: {names}",
            run.id
        ));
    }
}

/// Restores an ended run's work into the current worktree.
pub fn claim(run: &RunReport) -> Result<()> {
    let Some((checkpoint, repository)) = run.checkpoints.last().zip(run.repository.as_ref()) else {
        return Ok(());
    };
    let here = worktree::discover(&std::env::current_dir()?)
        .context("cannot restore the checkpoint: the current directory is not in a git worktree")?;
    let mut is_built_on = worktree::git(&here.worktree);
    is_built_on.args(["merge-base", "--is-ancestor", &format!("{}^", checkpoint.commit), "HEAD"]);
    ensure!(
        run.committed.is_empty() || is_built_on.output()?.status.success(),
        "this worktree lacks the commits of run {0}; `loopwarden restore {0} --into NEW_FOLDER` makes one that has them",
        run.id
    );
    let result = restore::restore(repository, &checkpoint.commit, &here.worktree)?;
    for path in result.newer {
        print_message(format_args!("{} is newer here than in the checkpoint, and is kept", path.display()));
    }
    Ok(())
}
