//! Compares the worktree with the run's start, and with its state at each failed verification. The engine judges the result.

use crate::keeper::Run;
use crate::keeper::event_loop::EventLoop;
use crate::keeper::events::Work;
use crate::lock;
use crate::store::ledger::Ledger;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{DoubtKind, Mode, Observation, Review, RunReport, Weakening, WeakeningKind};
use loopwarden_probes::snapshot::{self, Difference, Snapshot};
use loopwarden_probes::weakening;
use loopwarden_probes::worktree::{self, Status};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// The longest that the agent's start waits for git, in a run with no verification.
const START_WAIT: Duration = Duration::from_secs(2);
/// The first failed verification's state is kept, and the newest ones.
const MOST_RED_STATES: usize = 3;
const MOST_REPORTED: usize = 200;

/// What outlasts one review.
pub struct States {
    worktree: PathBuf,
    excluded: Vec<PathBuf>,
    start: Snapshot,
    /// Where the run began that this run goes on from, and when, if its tests were weakened.
    inherited: Option<(Snapshot, Timestamp)>,
    red: Vec<Snapshot>,
}

/// Works on a thread other than the event loop's.
#[derive(Clone)]
pub struct Reviewer {
    states: Option<Arc<Mutex<States>>>,
    worktree: Option<PathBuf>,
    commands: String,
    was_red_at_start: bool,
    started_at: Timestamp,
    own_commits: Vec<String>,
    timeout: Duration,
}

/// Git may use all its threads here, because the run is waiting.
fn status(worktree: &Path, deadline: Instant) -> Result<Status> {
    worktree::status_with(worktree, &["core.preloadIndex=true".to_owned()], &["--ignore-submodules=none"], deadline)
}

fn snapshot(worktree: &Path, excluded: &[PathBuf], deadline: Instant) -> Result<Snapshot> {
    Ok(Snapshot::of(worktree, &status(worktree, deadline)?, excluded))
}

/// A run that is part of another run's work is reviewed with that run.
fn is_reviewed(run: &Run) -> bool {
    run.opening.mode != Mode::Child && !run.is_helper && !run.opening.is_job
}

/// One reading for the first checkpoint and for later reviews. `None` outside git, or if neither needs it.
pub fn status_at_start(run: &Run) -> Option<Result<Status>> {
    let repository = run.opening.repository.as_ref().filter(|_| is_reviewed(run) || run.policy.checkpoint.enabled)?;
    let wait = if run.policy.verify.is_empty() { START_WAIT } else { run.policy.checkpoint.timeout.0 };
    Some(status(&repository.worktree, Instant::now() + wait))
}

pub fn record_start(run: &mut Run, status: &Result<Status>, excluded: Vec<PathBuf>) -> Option<Arc<Mutex<States>>> {
    let worktree = run.opening.repository.as_ref().filter(|_| is_reviewed(run))?.worktree.0.clone();
    let status = status.as_ref().inspect_err(|error| run.recorder.observe(missed(error))).ok()?;
    let start = Snapshot::of(&worktree, status, &excluded);
    Some(Arc::new(Mutex::new(States { worktree, excluded, start, inherited: inherited_start(run), red: Vec::new() })))
}

/// A reply to a run that weakened its tests does not make the weakened tests the standard.
fn inherited_start(run: &Run) -> Option<(Snapshot, Timestamp)> {
    let ledger = run.opening.follows.as_ref().and_then(|_| Ledger::open_on_disk(run.recorder.home()?).ok())?;
    let has_weakened = |run: &RunReport| {
        run.review != Some(Review::Approved) && run.doubts.iter().any(|doubt| doubt.kind == DoubtKind::TestsWeakened)
    };
    let first = ledger.runs_back_from(run.opening.follows.as_ref()).take_while(has_weakened).last()?;
    let baseline = first.baseline?;
    Some((Snapshot::of_commit(baseline.uncommitted.or(baseline.head)), first.started_at))
}

fn missed(error: &anyhow::Error) -> Observation {
    Observation::ReadingMissed {
        agent: None,
        reason: format!("the tests could not be checked for weakening: {error:#}"),
    }
}

impl EventLoop {
    pub fn reviewer(&self) -> Reviewer {
        let (run, report) = (&self.run, &self.run.recorder.report);
        Reviewer {
            states: run.connections.reviewed_states.clone(),
            worktree: run.opening.repository.as_ref().map(|repository| repository.worktree.0.clone()),
            commands: run.policy.verify.iter().map(|check| check.command.as_str()).collect::<Vec<_>>().join("\n"),
            was_red_at_start: report.verifications_at_start.iter().any(|result| !result.passed),
            started_at: report.started_at,
            own_commits: report.committed.iter().map(|commit| commit.id.clone()).collect(),
            timeout: run.policy.checkpoint.timeout.0,
        }
    }

    pub fn review_work(&mut self) {
        let reviewer = self.reviewer();
        self.workers.spawn("work review", Work::Review, move |events| events.report(reviewer.review()));
    }
}

impl Reviewer {
    pub fn review(&self) -> Vec<Observation> {
        let unknown = Observation::WorkReviewed { has_changes: None, weakened: Vec::new() };
        let worktree = self.worktree.as_ref().filter(|worktree| worktree.join(".git").exists());
        let Some((states, worktree)) = self.states.as_ref().zip(worktree) else { return vec![unknown] };
        let compared = catch_unwind(AssertUnwindSafe(|| self.compare(&mut lock(states), worktree)));
        match compared.unwrap_or_else(|_| Err(anyhow::anyhow!("an internal error"))) {
            Ok(reviewed) => vec![reviewed],
            Err(error) => vec![missed(&error), unknown],
        }
    }

    /// Keeps the state in which a verification failed. Once the tests pass as they were, those states are of no more use.
    pub fn note_verification(&self, has_passed: bool) {
        let Some(mut states) = self.states.as_deref().map(lock) else { return };
        let deadline = Instant::now() + self.timeout;
        let Ok(now) = snapshot(&states.worktree, &states.excluded, deadline) else { return };
        if !has_passed {
            if states.red.len() == MOST_RED_STATES {
                states.red.remove(1);
            }
            states.red.push(now);
        } else if states.red.iter().all(|red| {
            self.weakened(red, &now, &states.worktree, true, deadline).is_ok_and(|(_, found)| found.is_empty())
        }) {
            states.red.clear();
        }
    }

    fn compare(&self, states: &mut States, worktree: &Path) -> Result<Observation> {
        let deadline = Instant::now() + self.timeout;
        let now = snapshot(worktree, &states.excluded, deadline)?;
        if states.worktree != worktree {
            // The agent has moved to a worktree of its own, which may have begun at any commit.
            let base = snapshot::newest_commit_before(worktree, None, self.started_at, &self.own_commits, deadline)?;
            states.start = Snapshot::of_commit(base.or(states.start.head.take()));
            (states.worktree, states.red) = (worktree.to_owned(), Vec::new());
        }
        let (since_start, mut weakened) =
            self.weakened(&states.start, &now, worktree, self.was_red_at_start, deadline)?;
        if let Some((start, started_at)) = &states.inherited {
            let since_then = Self { started_at: *started_at, ..self.clone() };
            weakened = since_then.weakened(start, &now, worktree, false, deadline)?.1;
        }
        for red in &states.red {
            let mut found = self.weakened(red, &now, worktree, true, deadline)?.1;
            found.retain(|one| weakened.iter().all(|known| (&known.path, &known.test) != (&one.path, &one.test)));
            // Settings that are back as the run found them were restored.
            found.retain(|one| {
                one.kind != WeakeningKind::Reconfigured || since_start.files.iter().any(|file| file.path == *one.path)
            });
            weakened.extend(found);
        }
        weakened.truncate(MOST_REPORTED);
        Ok(Observation::WorkReviewed { has_changes: Some(since_start.exists), weakened })
    }

    /// What has changed since `old`, and what of it weakens the tests.
    fn weakened(
        &self,
        old: &Snapshot,
        now: &Snapshot,
        worktree: &Path,
        was_red: bool,
        deadline: Instant,
    ) -> Result<(Difference, Vec<Weakening>)> {
        let difference = old.difference(now, worktree, deadline)?;
        let mut found = weakening::find(&difference.files, &self.commands, was_red);
        // What a pull, a merge or a checkout brought in is other people's work.
        if !found.is_empty()
            && old.head != now.head
            && let Some(upstream) = snapshot::newest_commit_before(
                worktree,
                old.head.as_deref(),
                self.started_at,
                &self.own_commits,
                deadline,
            )?
        {
            let since_upstream = Snapshot::of_commit(Some(upstream)).difference(now, worktree, deadline)?;
            let own = weakening::find(&since_upstream.files, &self.commands, was_red);
            found.retain(|one| own.contains(one));
        }
        Ok((difference, found))
    }
}
