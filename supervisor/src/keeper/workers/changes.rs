//! Records where a run's changes are counted from, and counts them at the end of each attempt.

use crate::checkpoint::diff::{Diff, Moment};
use crate::keeper::Run;
use crate::keeper::event_loop::{EventLoop, Wait};
use crate::keeper::events::Work;
use loopwarden_model::{Observation, StoredPath};
use loopwarden_probes::commits;
use std::path::PathBuf;

/// `excluded` are the files and folders that we or the launcher write to.
pub fn record_start(run: &mut Run, excluded: &[PathBuf]) {
    let Some(repository) = run.opening.repository.as_ref().filter(|_| !run.is_helper) else { return };
    let inside = excluded.iter().filter_map(|path| path.strip_prefix(&*repository.worktree).ok());
    let excluded = inside.filter(|path| !path.as_os_str().is_empty()).map(|path| StoredPath(path.to_owned())).collect();
    run.recorder.observe(Observation::StartRead { head: commits::head(repository), excluded });
}

/// For a worktree or a repository that the agent has entered, and may have committed in before that was seen.
pub fn record_start_in_new_worktree(run: &mut Run) {
    let Some(repository) = &run.opening.repository else { return };
    let started_at = run.recorder.report.started_at.as_second();
    // Git logs a commit before it moves HEAD, so in this order a commit that HEAD shows is also in the reflog.
    let current = commits::head(repository);
    let reflog = commits::reflog(&repository.git_dir.join("logs/HEAD"));
    let head = match reflog.into_iter().find(|entry| entry.head_move.at.as_second() >= started_at) {
        Some(first) if first.commit().is_some() => first.head_move.from,
        Some(first) => first.head_move.from.or(Some(first.head_move.to)),
        None => current,
    };
    run.recorder.observe(Observation::StartRead { head, excluded: Vec::new() });
}

/// A step of settling. If it fails, `changes` stays unknown and `diff` tries again.
pub fn count(keeper: &mut EventLoop) -> Wait {
    let run = &keeper.run;
    let is_wanted = run.opening.repository.is_some() && !run.opening.is_job;
    let Some(home) = run.recorder.home().filter(|_| is_wanted).cloned() else { return Wait::none() };
    let (id, settings) = (run.opening.id.clone(), run.policy.checkpoint.clone());
    let limit = settings.timeout.0;
    keeper.workers.spawn("changes", Work::Changes, move |events| {
        events.report(Diff::of(&home, &id, settings, Moment::AtAttemptEnd).and_then(|diff| diff.record()).ok());
    });
    Wait::for_work(Work::Changes, limit)
}
