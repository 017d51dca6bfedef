//! Undoes what is provably a run's work, keeps the rest, and says which is which. Every revert can itself be undone.

mod backup;
mod branches;
mod git;
mod inventory;
mod ownership;
mod plan;
mod timeline;

pub use inventory::InventoryWriter;

use crate::store::home::Folder;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result, ensure};
use backup::Backup;
use git::Git;
use inventory::Inventory;
use loopwarden_model::text::{counted, printable};
use loopwarden_model::{Baseline, Repository, RunReport};
use ownership::{OtherRun, Ownership};
use plan::{Change, Plan};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use timeline::Timeline;

const TIME_LIMIT: Duration = Duration::from_mins(10);

pub fn ensure_possible(run: &RunReport) -> Result<(&Repository, &Baseline)> {
    let why =
        "the run has no baseline to undo to: one is recorded only in git, under [scope], [risk], [[verify]] or retries";
    run.repository.as_ref().zip(run.baseline.as_ref()).context(why)
}

/// Returns what was done and what was kept, one line each.
pub fn revert(ledger: &Ledger, run: &RunReport, is_dry_run: bool) -> Result<String> {
    let (repository, baseline) = ensure_possible(run)?;
    let git = Git { repository, deadline: Instant::now() + TIME_LIMIT };
    let ownership = gather_evidence(ledger, run, &git)?;
    let timeline = &ownership.timeline;
    // The baseline is of the worktree in which the run began.
    let baseline = if timeline.has_changed_worktree { &Baseline { head: None, uncommitted: None } } else { baseline };
    let plan = plan::make(&git, run, baseline, &ownership)?;
    let mut lines = describe(&plan);
    lines.extend(limits(run, &git, timeline));
    let count = counted(plan.changes.count(), "change");
    if is_dry_run {
        lines.push(format!("{count} would be undone; this dry run changed nothing, and did not reject the run"));
    } else if plan.changes.count() == 0 {
        lines.push(format!("{count} undone"));
    } else {
        let reference = format!("refs/loopwarden-rejected/{}", run.id);
        let undo = format!("`loopwarden reject {} --undo-revert`", run.id);
        if let Some(result) = &plan.result {
            git.run(&["update-ref", &reference, result], b"")?;
        }
        let backup = Backup::save(&git, &run.id, plan.changes).context("nothing was reverted, for lack of a backup")?;
        let applied = backup.apply(&git, &ownership.inventory.modes);
        applied.with_context(|| format!("the revert stopped part of the way, and {undo} puts back what it changed"))?;
        lines.push(format!("{count} undone; {reference} keeps the work, and {undo} puts it back"));
    }
    Ok(join(&lines))
}

/// Undoes the run's reverts, but never over newer work.
pub fn undo(run: &RunReport) -> Result<String> {
    let repository = run.repository.as_ref().context("the run was not in a git repository")?;
    let git = Git { repository, deadline: Instant::now() + TIME_LIMIT };
    let backups = Backup::all(&git, &run.id)?;
    ensure!(!backups.is_empty(), "run {} has no revert to undo", run.id);
    let mut lines = Vec::new();
    for backup in backups {
        let folder = backup.folder.clone();
        let undone = backup.undo(&git)?;
        lines.extend(undone.restored.iter().map(|name| format!("put back {name}")));
        if !undone.kept.is_empty() {
            lines.push(format!("kept, because they changed after the revert: {}", undone.kept.join(", ")));
            lines.push(format!("the reverted files are still in {}", folder.join("files").display()));
        }
    }
    lines.push(format!("the revert is undone, and run {} stays rejected", run.id));
    Ok(join(&lines))
}

/// A path may hold a line break, which must not read as the start of another line.
fn join(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
}

fn gather_evidence(ledger: &Ledger, run: &RunReport, git: &Git<'_>) -> Result<Ownership> {
    let worktree = &git.repository.worktree;
    let read_timeline = |run: &RunReport| Timeline::read(&run.id, &ledger.home.journal(&run.id));
    let timeline = read_timeline(run)?;
    let mut inventory = Inventory::read(&ledger.home.path(Folder::Runs, &run.id));
    inventory.unsaved.extend(timeline.left_out_at_start.iter().cloned());
    if timeline.has_changed_worktree {
        // Git writes this file once, when it adds the worktree.
        let added = inventory::changed_by(&git.repository.git_dir.join("commondir"));
        ensure!(
            !git.has_worktree() || git.repository.git_dir != git.repository.common_dir && added >= run.started_at,
            "the agent moved to {}, which was there before the run, so its changes cannot be told from earlier ones",
            worktree.display()
        );
        inventory = Inventory { changed_while_idle: inventory.changed_while_idle, ..Inventory::default() };
    }
    let mut neighbours = Vec::new();
    ledger.visit_since(run.started_at, |other| {
        if other.id != run.id && other.repository.as_ref().is_some_and(|theirs| theirs.worktree == *worktree) {
            neighbours.push(other);
        }
    })?;
    neighbours.sort_by_key(|other| other.started_at);
    // A run inside this run is part of its work.
    let mut inner = vec![run.id.clone()];
    let mut others = Vec::new();
    for other in neighbours {
        if other.is_inner() && other.parent.as_ref().is_some_and(|parent| inner.contains(parent)) {
            inner.push(other.id);
        } else if !(run.is_inner() && run.parent.as_ref() == Some(&other.id)) {
            let theirs = read_timeline(&other)?;
            if theirs.was_active(&(timeline.began()..=timeline.ended())) {
                others.push(OtherRun::new(git, &other, theirs));
            }
        }
    }
    Ok(Ownership { worktree: worktree.0.clone(), timeline, inventory, others })
}

fn describe(plan: &Plan) -> Vec<String> {
    let short = |name: &str| name.strip_prefix("refs/heads/").unwrap_or(name).to_owned();
    let mut lines = Vec::new();
    for Change { name, from, to } in &plan.changes.refs {
        let to = to.as_ref().map_or("no commit".to_owned(), |to| format!("{to:.7}"));
        lines.push(format!("move {} from {:.7} back to {to}", short(name), from.as_deref().unwrap_or_default()));
    }
    for Change { name, to, .. } in &plan.changes.files {
        lines.push(format!("{} {}", if to.is_some() { "restore" } else { "delete" }, name.display()));
    }
    lines.extend(plan.changes.index.iter().map(|change| format!("reset {} in the index", change.name.display())));
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for (path, reason) in &plan.kept_files {
        by_reason.entry(reason).or_default().push(path.display().to_string());
    }
    lines.extend(by_reason.iter().map(|(reason, paths)| format!("kept, because {reason}: {}", paths.join(", "))));
    for branch in &plan.kept_branches {
        let obstacle = branch.obstacle.as_deref().unwrap_or_default();
        lines.push(format!("kept the run's commits on {}, because {obstacle}", short(&branch.name)));
    }
    if !plan.kept_commits.is_empty() {
        let commits: Vec<_> = plan.kept_commits.iter().map(|commit| format!("{commit:.7}")).collect();
        lines
            .push(format!("kept, because someone else may have made or built on them: commits {}", commits.join(", ")));
    }
    lines
}

/// What the revert could not see or does not touch.
fn limits(run: &RunReport, git: &Git<'_>, timeline: &Timeline) -> Vec<String> {
    let mut lines = Vec::new();
    if !timeline.reports_steps {
        lines.push("the agent reported no steps, so changes that anyone made while it ran count as its own".to_owned());
    }
    if run.is_live() && run.attempt_started_at.is_some() {
        lines.push("the agent is still running, and its changes since the last checkpoint are not listed".to_owned());
    }
    if let Some(problem) = &run.checkpoint_problem {
        lines.push(format!("changes since the last good checkpoint are kept, because the next failed: {problem}"));
    }
    if !git.has_worktree() {
        lines.push("the worktree is gone, so only branches are moved back".to_owned());
    } else if timeline.has_changed_worktree {
        lines.push(format!(
            "the agent moved to {}, and only that worktree is reverted",
            git.repository.worktree.display()
        ));
    } else if let Some(first) = timeline.first_branch.as_ref().filter(|_| timeline.first_branch != timeline.branch) {
        lines.push(format!("the run began on {first}, and a revert does not switch branches"));
    }
    lines
}
