//! `restore`: restores a checkpoint, and lists what was restored and which newer files were kept.

use super::{FAILURE, RunArgs, SUCCESS, print};
use crate::checkpoint::restore;
use crate::os::stderr::print_message;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result, ensure};
use clap::Args;
use loopwarden_model::text::counted;
use loopwarden_model::{Ending, RunReport};
use loopwarden_probes::worktree;
use std::path::PathBuf;

#[derive(Args)]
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
    let run = Ledger::open()?.find(&options.reporting.target.run)?;
    let mut checkpoints = run.checkpoints.iter().rev();
    let checkpoint = if let Some(from) = &options.from {
        // The ref's name stands for the newest checkpoint.
        let chosen =
            checkpoints.find(|checkpoint| checkpoint.commit.starts_with(from) || run.checkpoint.as_ref() == Some(from));
        chosen.with_context(|| format!("run {} has no checkpoint {from}; `show --json` lists them", run.id))?
    } else {
        let why = run.checkpoint_problem.as_deref().unwrap_or("it had no uncommitted work");
        checkpoints.next().with_context(|| format!("run {} has no checkpoint: {why}", run.id))?
    };
    let repository = run.repository.as_ref().context("the run was not in a git repository")?;
    let target = options.into.as_deref().unwrap_or(&checkpoint.worktree);
    let target = target.canonicalize().or_else(|_| std::path::absolute(target))?;
    let result = restore::restore(repository, &checkpoint.commit, &target)?;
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
        let rows =
            labelled.into_iter().flat_map(|(label, paths)| paths.iter().map(move |path| [label.into(), path.clone()]));
        print::table(rows)?;
        let count = counted(restored.len() + deleted.len(), "change");
        let place = target.display();
        print::line(format!("{count} restored in {place}; {} already there", already_there.len()))?;
    }
    if newer.is_empty() {
        return Ok(SUCCESS);
    }
    let files = counted(newer.len(), "file");
    print_message(format_args!("{files} changed since the checkpoint; `--into NEW_FOLDER` restores beside them"));
    Ok(FAILURE)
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
