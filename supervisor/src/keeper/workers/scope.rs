//! Holds what a run changes against its scope and its risk rules, as the agent works and at each attempt's end.

use crate::checkpoint::{Checkpointer, Occasion};
use crate::keeper::Run;
use crate::keeper::event_loop::{Event, Events, Work};
use anyhow::{Context, Result};
use loopwarden_model::{Baseline, Checkpoint, Mode, Observation};
use loopwarden_policies::{Autonomy, Policy};
use loopwarden_probes::changes::Changes;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// In a large worktree it rests this many times as long as a look took.
const RESTS: u32 = 20;
const MOST_BREACHES: usize = 1000;

pub enum Request {
    Conclude,
    MoveTo(PathBuf),
    /// What changes until the receiver closes is verification's doing. The sender is told when that begins.
    Excuse(Sender<()>, Receiver<()>),
}

/// Notes the worktree as it is before the agent starts, where policy may have to tell the run's changes from the rest.
pub fn begin(run: &mut Run, excluded: Vec<PathBuf>) -> Result<Option<(Changes, Option<Checkpoint>)>> {
    let (policy, is_own) = (&run.policy, run.opening.mode != Mode::Child);
    let is_wanted = policy.scope.autonomy == Autonomy::Draft || !policy.verify.is_empty() || policy.may_start_again();
    let is_needed = is_own && policy.limits_paths();
    let begun = (is_needed || is_own && is_wanted).then(|| {
        let repository = run.opening.repository.as_ref().context("this is not a git repository")?;
        Changes::begin(&repository.worktree, excluded, Instant::now() + policy.checkpoint.timeout.0)
    });
    let changes = match begun {
        Some(Ok(changes)) => changes,
        Some(Err(error)) if is_needed => return Err(error.context("[scope] and [risk] cannot be checked")),
        _ => return Ok(None),
    };
    let Some(news) =
        Checkpointer::new(&run.opening, &policy.checkpoint, None).map(|mut saver| saver.save(Occasion::Routine))
    else {
        return Ok(Some((changes, None)));
    };
    let saved = news
        .iter()
        .find_map(|seen| if let Observation::CheckpointSaved(saved) = seen { Some(saved.clone()) } else { None });
    let baseline =
        Baseline { head: changes.base.clone(), uncommitted: saved.as_ref().map(|saved| saved.commit.clone()) };
    let has_failed = news.iter().any(|seen| matches!(seen, Observation::CheckpointFailed { .. }));
    for observation in news.into_iter().chain((!has_failed).then_some(Observation::BaselineTaken(baseline))) {
        run.recorder.observe(observation);
    }
    Ok(Some((changes, saved)))
}

pub fn excusing<T>(scope: Option<&Sender<Request>>, work: impl FnOnce() -> T) -> T {
    let ((began, has_begun), (_working, ended)) = (channel(), channel());
    if scope.is_some_and(|scope| scope.send(Request::Excuse(began, ended)).is_ok()) {
        let _ = has_begun.recv();
    }
    work()
}

fn breach(path: &Path, changes: &Changes, policy: &Policy, deadline: Instant) -> Option<String> {
    let why = match () {
        () if policy.risk.paths.matches(path) => "is in risk.paths, and was changed",
        () if policy.risk.deleted_tests && policy.risk.tests.matches(path) && changes.is_deleted(path, deadline) => {
            "is a test, and was deleted"
        }
        () if policy.scope.autonomy == Autonomy::Advise => "was changed by a task that may only advise",
        () if !policy.scope.allow.allows(path) => "is outside scope.allow, and was changed",
        () => return None,
    };
    Some(format!("the file {} {why}", path.display()))
}

pub fn watch(mut changes: Changes, policy: &Policy, requests: &Receiver<Request>, events: &Events) {
    let (mut told, mut rest) = (Vec::new(), LOOK_EVERY);
    loop {
        let request = requests.recv_timeout(if policy.limits_paths() { rest } else { Duration::MAX });
        let (began, deadline) = (Instant::now(), || Instant::now() + policy.checkpoint.timeout.0);
        let paths = |changes: &Changes| changes.read(deadline()).map(|changed| changed.paths).ok();
        let is_last = match request {
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => false,
            Ok(Request::Conclude) => true,
            Ok(Request::MoveTo(worktree)) => {
                let _ = changes.move_to(&worktree, deadline());
                continue;
            }
            Ok(Request::Excuse(has_begun, ended)) => {
                let before: Option<BTreeSet<_>> = policy.limits_paths().then(|| paths(&changes)).flatten();
                let _ = has_begun.send(()).map(|()| ended.recv());
                let new = before.and_then(|before| Some(&paths(&changes)? - &before));
                changes.excuse(new.unwrap_or_default());
                continue;
            }
        };
        let (read, report) = (changes.read(deadline()), |observation| events.send(Event::Observed(observation)));
        let breaches = match &read {
            Ok(changed) => changed
                .paths
                .iter()
                .filter_map(|path| breach(path, &changes, policy, deadline()))
                .take(MOST_BREACHES)
                .collect(),
            // What cannot be checked is not taken to be in order.
            Err(error) if is_last && policy.limits_paths() && changes.is_there() => {
                vec![format!("the changes could not be checked: {error:#}")]
            }
            Err(_) => told.clone(),
        };
        if breaches != told {
            told.clone_from(&breaches);
            report(Observation::ScopeChecked { breaches, is_whole: true });
        }
        if is_last {
            read.into_iter()
                .filter_map(|changed| changed.head)
                .for_each(|commit| report(Observation::HeadRead { commit }));
            events.send(Event::Finished(Work::Scope));
        }
        rest = LOOK_EVERY.max(began.elapsed() * RESTS);
    }
}
