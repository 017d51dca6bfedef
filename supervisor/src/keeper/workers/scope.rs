//! Reports which files a run has changed, as the agent works and at each attempt's end. The engine applies the rules.

use crate::checkpoint::revert::InventoryWriter;
use crate::checkpoint::{Checkpointer, SaveTrigger};
use crate::keeper::Run;
use crate::keeper::events::{Event, Events, Work};
use anyhow::{Context, Result};
use loopwarden_model::{Baseline, ChangedFile, Checkpoint, Mode, Observation, StoredPath};
use loopwarden_policies::{Autonomy, Policy};
use loopwarden_probes::changes::Changes;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

const READ_EVERY: Duration = Duration::from_secs(1);
/// In a large worktree, the pause between readings is this many times as long as a reading took.
const PAUSE_FACTOR: u32 = 20;

pub enum Request {
    ReadFinally,
    MoveTo(PathBuf),
    /// Brackets a verification. `ready` is told when it may begin, and closes once its changes have been excluded.
    Exclude {
        ready: Sender<()>,
        ended: Receiver<bool>,
    },
}

/// The worktree as it was before the agent started.
pub struct Start {
    pub changes: Changes,
    pub checkpoint: Option<Checkpoint>,
}

/// Records the worktree's state, if policy may have to tell the run's changes from what was there before.
pub fn record_start(run: &mut Run, excluded: Vec<PathBuf>) -> Result<Option<Start>> {
    let policy = &run.policy;
    let is_needed = policy.limits_paths();
    let is_useful = policy.scope.autonomy == Autonomy::Draft || !policy.verify.is_empty() || policy.may_start_again();
    if run.opening.mode == Mode::Child || !is_needed && !is_useful {
        return Ok(None);
    }
    let repository = run.opening.repository.as_ref().context("this is not a git repository");
    let deadline = Instant::now() + policy.checkpoint.timeout.0;
    let changes = match repository.and_then(|repository| Changes::begin(&repository.worktree, excluded, deadline)) {
        Ok(changes) => changes,
        Err(error) if is_needed => return Err(error.context("[scope] and [risk] cannot be checked")),
        Err(_) => return Ok(None),
    };
    let mut start = Start { changes, checkpoint: None };
    let Some(mut checkpointer) = Checkpointer::new(&run.opening, &policy.checkpoint, None) else {
        return Ok(Some(start));
    };
    let mut has_failed = false;
    for observation in checkpointer.save(SaveTrigger::Routine) {
        has_failed |= matches!(observation, Observation::CheckpointFailed { .. });
        if let Observation::CheckpointSaved(saved) = &observation {
            start.checkpoint = Some(saved.clone());
        }
        run.recorder.observe(observation);
    }
    if !has_failed {
        let uncommitted = start.checkpoint.as_ref().map(|saved| saved.commit.clone());
        let baseline = Baseline { head: start.changes.base.clone(), uncommitted };
        run.recorder.observe(Observation::BaselineTaken(baseline.clone()));
        if let Some(inventory) = run.inventory() {
            let left_out = &run.recorder.report.left_out;
            // Without an inventory, a revert goes by the files' times.
            let _ = inventory.record_start(&baseline, &start.changes.preexisting(), left_out, deadline);
        }
    }
    Ok(Some(start))
}

/// Runs a verification. If it returns true with its result, the files that changed meanwhile are not the agent's.
pub fn excluding_changes<T>(scope: Option<&Sender<Request>>, verify: impl FnOnce() -> (T, bool)) -> T {
    let ((ready, progress), (end, ended)) = (channel(), channel());
    let _ = scope.map(|scope| scope.send(Request::Exclude { ready, ended }));
    let _may_begin = progress.recv();
    let (result, are_its_own) = verify();
    // The next attempt must not start before this, or its first changes would be excluded too.
    let _are_excluded = end.send(are_its_own).map(|()| progress.recv());
    result
}

pub struct Reader {
    pub changes: Changes,
    pub policy: Policy,
    pub events: Events,
    /// The paths that the engine knows to be changed, each with whether it is a deleted test.
    pub reported: BTreeMap<PathBuf, bool>,
    pub inventory: Option<InventoryWriter>,
}

impl Reader {
    pub fn run(mut self, requests: &Receiver<Request>) {
        let mut pause = READ_EVERY;
        loop {
            let request = requests.recv_timeout(if self.policy.limits_paths() { pause } else { Duration::MAX });
            let began = Instant::now();
            match request {
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let _tried_again_soon = self.report_changes();
                    pause = READ_EVERY.max(began.elapsed() * PAUSE_FACTOR);
                }
                Ok(Request::ReadFinally) => self.read_finally(),
                Ok(Request::MoveTo(worktree)) => drop(self.changes.move_to(&worktree, self.deadline())),
                Ok(Request::Exclude { ready, ended }) => {
                    let before = self.changed_paths();
                    if ready.send(()).is_ok()
                        && ended.recv() == Ok(true)
                        && let Some((before, after)) = before.zip(self.changed_paths())
                    {
                        self.changes.ignore(&after - &before);
                    }
                }
            }
        }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.policy.checkpoint.timeout.0
    }

    fn changed_paths(&self) -> Option<BTreeSet<PathBuf>> {
        if self.policy.limits_paths() { Some(self.changes.read(self.deadline()).ok()?.paths) } else { None }
    }

    fn read_finally(&mut self) {
        if let Some(inventory) = &self.inventory {
            let _ = inventory.record_attempt_end(self.deadline());
        }
        match self.report_changes() {
            Ok(head) => self.events.report(head.map(|commit| Observation::HeadRead { commit })),
            Err(error) if self.policy.limits_paths() && self.changes.worktree_exists() => {
                self.events.report([Observation::ChangesUnreadable { reason: format!("{error:#}") }]);
            }
            Err(_) => {}
        }
        self.events.send(Event::Finished(Work::Scope));
    }

    /// Returns the commit at HEAD.
    fn report_changes(&mut self) -> Result<Option<String>> {
        let read = self.changes.read(self.deadline())?;
        let risk = &self.policy.risk;
        let with_deletion = |path: PathBuf| {
            let is_deleted =
                risk.deleted_tests && risk.tests.matches(&path) && self.changes.is_deleted(&path, self.deadline());
            (path, is_deleted)
        };
        let now: BTreeMap<_, _> =
            read.paths.into_iter().filter(|_| self.policy.limits_paths()).map(with_deletion).collect();
        if now != self.reported {
            let changed = now.iter().filter(|(path, is_deleted)| self.reported.get(*path) != Some(is_deleted));
            let changed = changed
                .map(|(path, is_deleted)| ChangedFile { path: StoredPath(path.clone()), is_deleted: *is_deleted });
            let restored = self.reported.keys().filter(|path| !now.contains_key(*path)).cloned().map(StoredPath);
            self.events
                .report([Observation::FilesChanged { changed: changed.collect(), restored: restored.collect() }]);
            self.reported = now;
        }
        Ok(read.head)
    }
}
