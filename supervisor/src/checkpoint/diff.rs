//! Compares the worktree as a run found it with how the run left it, whether or not the work was committed.

use super::scratch_index::{ScratchIndex, index_info};
use super::selection;
use crate::store::home::{Folder, Home, open_private};
use crate::store::journal;
use anyhow::{Context, Result, ensure};
use loopwarden_model::{ChangeCounts, Checkpoint, Entry, Observation, Repository, RunId, StoredPath};
use loopwarden_policies::CheckpointSettings;
use loopwarden_probes::worktree::{self, ChangeKind};
use loopwarden_probes::{command, commits, redact};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// A larger patch is not copied to the run's folder.
const LARGEST_COPY: usize = 2 << 20;
const MOST_LINES_COPIED: u64 = 50_000;
/// These keep the user's git configuration from changing the output, or from running a program.
const PLAIN_DIFF: [&str; 7] =
    ["diff", "--no-ext-diff", "--no-textconv", "--no-color", "--find-renames", "--src-prefix=a/", "--dst-prefix=b/"];

/// What a run's journal says about the start and the end of its work in its last worktree.
#[derive(Default)]
struct Recorded {
    repository: Option<Repository>,
    /// The first of these that is set is the start. With neither, the repository had no commit.
    start_checkpoint: Option<String>,
    start_head: Option<String>,
    is_start_known: bool,
    has_agent_started: bool,
    excluded: Vec<StoredPath>,
    head: Option<String>,
    branch: Option<String>,
    last_commit: Option<String>,
    checkpoint: Option<Checkpoint>,
    has_checkpoint_failed: bool,
    /// The last attempt's count, with the commit that it was made from.
    counted: Option<(ChangeCounts, Option<String>)>,
}

impl Recorded {
    fn read(journal: &Path) -> Result<Self> {
        let mut recorded = Self::default();
        journal::read(journal, 0, |record| {
            if let Entry::Opened(opening) = record.entry {
                recorded.repository = opening.repository;
            } else if let Entry::Observed(observation) = record.entry {
                recorded.take(observation);
            }
        })?;
        Ok(recorded)
    }

    fn take(&mut self, observation: Observation) {
        if let Observation::StartRead { head, excluded } = observation {
            (self.start_head, self.head, self.excluded, self.is_start_known) = (head.clone(), head, excluded, true);
        } else if let Observation::WorktreeEntered(repository) = observation {
            *self = Self { repository: Some(repository), has_agent_started: true, ..Self::default() };
        } else if let Observation::AttemptStarted { .. } = observation {
            (self.has_agent_started, self.counted) = (true, None);
        } else if let Observation::CheckpointFailed { .. } = observation {
            self.has_checkpoint_failed = true;
        } else if let Observation::ChangesCounted { changes, end } = observation {
            self.counted = Some((changes, end));
        } else if let Observation::BranchRead { branch, commits, moves } = observation {
            if let Some((first, last)) = moves.first().zip(moves.last()) {
                self.assume_start(first.from.as_ref());
                self.head = Some(last.to.clone());
            } else if let Some((first, last)) = commits.first().zip(commits.last()) {
                // Version 0.1.0 recorded commits, and no other move.
                self.assume_start(Some(&first.amends.clone().unwrap_or_else(|| format!("{}^", first.id))));
                self.head = Some(last.id.clone());
            }
            self.branch = branch;
            self.last_commit = commits.last().map(|commit| commit.id.clone()).or(self.last_commit.take());
        } else if let Observation::CheckpointSaved(saved) = observation
            && self.repository.as_ref().is_some_and(|repository| repository.worktree == saved.worktree)
        {
            self.assume_start(saved.head.as_ref());
            if !self.has_agent_started {
                self.start_checkpoint = Some(saved.commit.clone());
            }
            (self.head, self.checkpoint, self.has_checkpoint_failed) = (saved.head.clone(), Some(saved), false);
        }
    }

    /// Version 0.1.0 did not record the start, which is then the first HEAD that the journal mentions.
    fn assume_start(&mut self, head: Option<&String>) {
        if !std::mem::replace(&mut self.is_start_known, true) {
            self.start_head = head.cloned();
        }
    }
}

enum End {
    /// `None` in a repository with no commit.
    Commit(Option<String>),
    /// The files as they are now, without those that a checkpoint would leave out.
    Worktree,
    /// The files as they were at the run's end, of which there is only the copy in the run's folder.
    Copy,
}

/// When the comparison is made.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    WhileLive,
    /// An attempt has ended, and its last checkpoint has been made.
    AtAttemptEnd,
    AfterRun,
}

pub struct Diff {
    repository: Repository,
    settings: CheckpointSettings,
    start: Option<String>,
    end: End,
    excluded: Vec<StoredPath>,
    copy: PathBuf,
    deadline: Instant,
}

impl Diff {
    pub fn of(home: &Home, id: &RunId, settings: CheckpointSettings, moment: Moment) -> Result<Self> {
        let mut recorded = Recorded::read(&home.journal(id))?;
        let repository = recorded.repository.take().context("the run was not in a git repository")?;
        if !recorded.is_start_known {
            recorded.head = commits::head(&repository);
            recorded.start_head.clone_from(&recorded.head);
        }
        let deadline = Instant::now() + settings.timeout.0;
        let has_worktree = repository.worktree.join(".git").exists();
        let is_saved = settings.enabled && !recorded.has_checkpoint_failed;
        // A checkpoint that HEAD has moved on from lacks the later commits.
        let newest = recorded.checkpoint.filter(|saved| saved.head == recorded.head).map(|saved| saved.commit);
        let end = match (moment, recorded.counted) {
            (Moment::AfterRun, Some((changes, None))) if changes.files > 0 => End::Copy,
            (Moment::AfterRun, Some((_, Some(end)))) => End::Commit(Some(end)),
            (Moment::AfterRun, Some((_, None))) => {
                End::Commit(recorded.start_checkpoint.clone().or(recorded.start_head.clone()))
            }
            (Moment::WhileLive, _) if has_worktree && recorded.has_agent_started => End::Worktree,
            (Moment::AtAttemptEnd, _) if has_worktree && !is_saved => End::Worktree,
            (Moment::AtAttemptEnd, _) if newest.is_none() => {
                let of_branch = || commits::resolve(&repository, &format!("refs/heads/{}", recorded.branch?));
                End::Commit(commits::head(&repository).or_else(of_branch).or(recorded.head))
            }
            (Moment::WhileLive | Moment::AtAttemptEnd | Moment::AfterRun, _) => End::Commit(newest.or(recorded.head)),
        };
        let start = recorded.start_checkpoint.or(recorded.start_head);
        let copy = home.path(Folder::Runs, id).join("changes.patch");
        let mut diff = Self { repository, settings, start, end, excluded: recorded.excluded, copy, deadline };
        // An agent that commits on a branch and then goes back to where it began has its work on that branch.
        if let Some(commit) = recorded.last_commit.filter(|_| matches!(diff.end, End::Commit(_)))
            && diff.count().is_ok_and(|changes| changes.files == 0)
            && diff.in_store(&["for-each-ref", "--points-at", &commit, "refs/heads"]).is_ok_and(|refs| !refs.is_empty())
        {
            diff.end = End::Commit(Some(commit));
        }
        Ok(diff)
    }

    /// The output of `git diff` with these options. It fails if git no longer has the run's work.
    pub fn ask_git(&self, options: &[&str]) -> Result<Vec<u8>> {
        let tree = |commit: &Option<String>| match commit {
            Some(commit) => Ok(commit.clone()),
            None => self
                .in_store(&["hash-object", "-t", "tree", "--stdin"])
                .map(|id| String::from_utf8_lossy(&id).trim().to_owned()),
        };
        let excluded = self.excluded.iter().map(|path| format!(":(top,exclude,literal){}", path.display()));
        let mut paths: Vec<_> = ["--".to_owned()].into_iter().chain(excluded).collect();
        match &self.end {
            End::Copy => anyhow::bail!("no checkpoint holds the run's work"),
            End::Commit(end) if *end == self.start => Ok(Vec::new()),
            End::Commit(end) => {
                let paths: Vec<_> = paths.iter().map(String::as_str).collect();
                self.in_store(&[&PLAIN_DIFF[..], options, &[&tree(&self.start)?, &tree(end)?], &paths].concat())
            }
            End::Worktree => {
                let index = ScratchIndex::new(&self.repository, self.deadline)?;
                let left_out = self.add_new_files(&index)?;
                paths.extend(left_out.iter().map(|path| format!(":(top,exclude,literal){}", path.display())));
                let paths: Vec<_> = paths.iter().map(String::as_str).collect();
                let start = tree(&self.start)?;
                index.in_worktree(
                    &self.repository.worktree,
                    &[&PLAIN_DIFF[..], options, &[&start], &paths].concat(),
                    b"",
                )
            }
        }
    }

    /// Lists the untracked files in a copy of the user's index, and returns the tracked files that must stay out.
    fn add_new_files(&self, index: &ScratchIndex<'_>) -> Result<Vec<PathBuf>> {
        let worktree = &self.repository.worktree;
        let (mut new, mut left_out) = (Vec::new(), Vec::new());
        for change in selection::status(worktree, self.deadline)?.changes {
            let file = worktree.join(&change.path);
            let omission = selection::withheld(&change, &change.path, &self.settings)
                .or_else(|| selection::unfit(&change, &file, &self.settings));
            match (change.kind == ChangeKind::Untracked, omission) {
                (true, None) if file.is_symlink() || file.is_file() => new.push(change.path),
                (false, Some(_)) => left_out.push(change.path),
                _ => {}
            }
        }
        index.copy_user_index()?;
        if !new.is_empty() {
            // Git reads a file whose entry is out of date. Unlike `git add --intent-to-add`, this stores no object.
            let empty = ("100644".to_owned(), index.object(&["hash-object", "--stdin"])?);
            let entries = index_info(new.iter().map(|path| (path, &empty)));
            index.in_store(&["update-index", "--no-split-index", "-z", "--index-info"], &entries)?;
        }
        Ok(left_out)
    }

    fn in_store(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let mut git = worktree::git(&self.repository.common_dir);
        command::output(git.args(["--git-dir=.", "--work-tree=."]).args(arguments), b"", self.deadline)
    }

    pub fn count(&self) -> Result<ChangeCounts> {
        let mut changes = ChangeCounts::default();
        for line in String::from_utf8_lossy(&self.ask_git(&["--numstat"])?).lines() {
            let mut numbers = line.split('\t').map(|number| number.parse().unwrap_or(0));
            changes.files += 1;
            changes.insertions += numbers.next().unwrap_or(0);
            changes.deletions += numbers.next().unwrap_or(0);
        }
        Ok(changes)
    }

    /// Counts the changes, and keeps a redacted copy of them, which outlasts the branch and the repository.
    pub fn record(&self) -> Result<Observation> {
        let changes = self.count()?;
        let _ = std::fs::remove_file(&self.copy);
        if changes.files > 0
            && changes.insertions + changes.deletions <= MOST_LINES_COPIED
            && let Some(patch) = self.ask_git(&[]).ok().filter(|patch| patch.len() <= LARGEST_COPY)
            && open_private(&self.copy).and_then(|mut file| file.write_all(&redact::bytes(&patch))).is_err()
        {
            let _ = std::fs::remove_file(&self.copy);
        }
        let end = if let End::Commit(end) = &self.end { end.clone() } else { None };
        Ok(Observation::ChangesCounted { changes, end })
    }

    /// The copy that [`Self::record`] kept, or a list of its files.
    pub fn read_copy(&self, is_stat: bool) -> Result<Vec<u8>> {
        ensure!(self.copy.exists(), "the run's folder has no copy");
        let patch = std::fs::read(&self.copy)?;
        if !is_stat {
            return Ok(patch);
        }
        // Redaction may have joined lines, so git has to count them again.
        command::output(worktree::git("/".as_ref()).args(["apply", "--stat", "--recount"]), &patch, self.deadline)
    }
}
