//! Decides whether a change is provably the run's, and says why not.

use super::git::{Files, Git};
use super::inventory::{Inventory, changed_by};
use super::timeline::Timeline;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::{HeadMove, RunId, RunReport};
use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

/// Why a file is kept. It reads as the end of "kept, because".
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum KeepReason {
    ChangedLater,
    Unsaved,
    LeftOut,
    ChangedWhileIdle,
    OtherRun(RunId),
    Unnamed,
    OtherCommit,
    Obstructed,
}

impl fmt::Display for KeepReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::ChangedLater => "they changed later",
            Self::Unsaved => "they are older than the run, and no checkpoint has them as they were",
            Self::LeftOut => "checkpoints left them out, so their author is unknown",
            Self::ChangedWhileIdle => "they changed while the agent was paused or between its attempts",
            Self::OtherRun(id) => return write!(formatter, "run {id} may have changed them"),
            Self::Unnamed => "no step of the agent accounts for their change",
            Self::OtherCommit => "they had uncommitted changes at the start, on top of another commit",
            Self::Obstructed => "a folder, a link or another repository is in their place",
        })
    }
}

/// A run whose agent could change the same worktree at the same time.
pub struct OtherRun {
    timeline: Timeline,
    /// The files as that run left them. `None` if it is live, or did not record them.
    result: Option<Files>,
}

impl OtherRun {
    pub fn new(git: &Git<'_>, report: &RunReport, timeline: Timeline) -> Self {
        let is_recorded = !report.is_live() && report.checkpoint_problem.is_none() && report.left_out_total == 0;
        let commit = report.checkpoints.last().map(|last| last.commit.as_str()).filter(|_| is_recorded);
        Self { timeline, result: commit.and_then(|commit| git.tree(Some(commit)).ok()) }
    }
}

pub struct Ownership {
    pub worktree: PathBuf,
    pub timeline: Timeline,
    pub inventory: Inventory,
    pub others: Vec<OtherRun>,
}

impl Ownership {
    /// The reasons that hold whatever is in the worktree now.
    pub fn listed_reason(&self, path: &Path) -> Option<KeepReason> {
        let is_in = |paths: &BTreeSet<PathBuf>| path.ancestors().any(|above| paths.contains(above));
        if is_in(&self.inventory.changed_while_idle) {
            Some(KeepReason::ChangedWhileIdle)
        } else {
            is_in(&self.inventory.unsaved).then_some(KeepReason::Unsaved)
        }
    }

    /// Why somebody else may have changed a file while the run lasted. `original` are the files without the run.
    pub fn reason_to_keep(&self, path: &Path, original: &Files) -> Option<KeepReason> {
        let file = self.worktree.join(path);
        let latest = changed_by(&file);
        // A later checkout or stash renews a file's time, and leaves its content as the run did.
        let changed_at = (file.symlink_metadata().is_ok() && latest <= self.timeline.ended()).then_some(latest);
        let is_idle = |at: Timestamp| at > self.timeline.began() && !self.timeline.was_active(&(at..=at));
        let is_named = self.timeline.names_change(&self.worktree, path, changed_at);
        let may_have_changed = |other: &&OtherRun| {
            let is_untouched = latest < other.timeline.began()
                || other.result.as_ref().is_some_and(|result| result.get(path) == original.get(path));
            let is_only_ours =
                is_named && other.timeline.reports_steps && !other.timeline.names_change(&self.worktree, path, None);
            let is_theirs = other.timeline.names_change(&self.worktree, path, changed_at);
            !is_untouched && (is_theirs || !is_only_ours)
        };
        if let Some(reason) = self.listed_reason(path) {
            Some(reason)
        } else if !self.inventory.is_complete && changed_at.is_some_and(is_idle) {
            Some(KeepReason::ChangedWhileIdle)
        } else if let Some(other) = self.others.iter().find(may_have_changed) {
            Some(KeepReason::OtherRun(other.timeline.id.clone()))
        } else {
            (self.timeline.reports_steps && !is_named).then_some(KeepReason::Unnamed)
        }
    }

    /// Whether the file was made before the run, perhaps under another name.
    pub fn predates_run(&self, path: &Path) -> bool {
        let made = || -> Result<Timestamp> {
            let found = self.worktree.join(path).symlink_metadata()?;
            Ok(found.created().or_else(|_| found.modified())?.try_into()?)
        };
        made().is_ok_and(|made| made < self.timeline.began() - super::inventory::FILE_CLOCK_LAG)
    }

    /// For a move of HEAD while the agent could run: whether nothing points to another author.
    pub fn is_own_move(&self, head_move: &HeadMove) -> bool {
        // The reflog counts whole seconds.
        let second = head_move.at..=head_move.at + SignedDuration::from_secs(1);
        let may_be_theirs = |OtherRun { timeline, .. }: &OtherRun| {
            (timeline.was_active(&second) || timeline.moves.contains(head_move))
                && (!timeline.reports_steps || timeline.ran_git(&second))
        };
        (!self.timeline.reports_steps || self.timeline.ran_git(&second)) && !self.others.iter().any(may_be_theirs)
    }
}
