//! Reads from a run's journal when its agent could change the worktree, and what the agent was seen to do.

use crate::store::journal;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::{Checkpoint, Entry, HeadMove, Observation, Record, RunId, Step};
use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// A step is recorded once it has been read from the transcript, which is up to this long after it ended.
const STEP_DELAY: SignedDuration = SignedDuration::from_secs(5);
/// In lower case. These tools name files, and change none.
const READING_TOOLS: [&str; 11] = [
    "read",
    "read_file",
    "read_many_files",
    "grep",
    "grep_search",
    "search_file_content",
    "glob",
    "ls",
    "list",
    "list_directory",
    "view_image",
];

pub type Period = RangeInclusive<Timestamp>;

struct TimedStep {
    period: Period,
    /// The words of its input, split wherever a path cannot go on.
    words: Vec<String>,
    /// The journal has only the start of its input, so it may have named anything.
    is_cut: bool,
}

impl TimedStep {
    fn new(step: &Step, recorded: Timestamp) -> Self {
        let began = recorded.checked_sub(step.duration).and_then(|began| began.checked_sub(STEP_DELAY));
        Self {
            period: began.unwrap_or(Timestamp::MIN)..=recorded,
            words: words(&step.input.replace("\\n", " ")),
            is_cut: step.input.ends_with('…'),
        }
    }

    /// An input may give a path in full, or from any folder above it.
    fn names(&self, file: &Path) -> bool {
        let parts = words(&file.to_string_lossy());
        let Some(last) = parts.last() else { return false };
        // A name with a space or a sign in it is matched by its last part.
        self.words.iter().map(|word| word.trim_start_matches("./")).any(|word| {
            !word.is_empty() && (Path::new(last).ends_with(word) || parts.len() > 1 && Path::new(word).ends_with(last))
        })
    }
}

fn words(text: &str) -> Vec<String> {
    let is_separator = |sign: char| !sign.is_alphanumeric() && !"/._-+@~".contains(sign);
    text.split(is_separator).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct Timeline {
    pub id: RunId,
    /// When the agent could run: each attempt, without its pauses.
    pub active: Vec<Period>,
    pub reports_steps: bool,
    steps: Vec<TimedStep>,
    /// The moves of HEAD while the agent could run.
    pub moves: Vec<HeadMove>,
    /// The commits made while the agent could run, from a release that recorded no moves.
    pub older_commits: HashSet<String>,
    /// The branches that were checked out while the agent could run.
    pub branches: HashSet<String>,
    pub first_branch: Option<String>,
    /// The branch, the commit and the newest checkpoint when the agent last could run.
    pub branch: Option<String>,
    pub head: Option<String>,
    pub checkpoint: Option<Checkpoint>,
    pub left_out_at_start: Vec<PathBuf>,
    pub has_changed_worktree: bool,

    is_in_attempt: bool,
    is_paused: bool,
    newest_checkpoint: Option<Checkpoint>,
    /// A guard that takes over reads the reflog again, and only the first reading tells when a move was made.
    seen_moves: HashSet<HeadMove>,
    previous_record_at: Timestamp,
}

impl Timeline {
    pub fn read(id: &RunId, journal: &Path) -> Result<Self> {
        let mut timeline = Self { id: id.clone(), ..Self::default() };
        journal::read(journal, 0, |record| timeline.absorb(record))?;
        if journal::is_held(journal) {
            timeline.extend_to(Timestamp::now());
        }
        Ok(timeline)
    }

    fn is_active(&self) -> bool {
        self.is_in_attempt && !self.is_paused
    }

    fn extend_to(&mut self, end: Timestamp) {
        if self.is_active()
            && let Some(period) = self.active.last_mut()
        {
            *period = *period.start()..=end;
        }
    }

    fn absorb(&mut self, Record { at, entry, .. }: Record) {
        // Nothing after the loss of a run tells what the run did.
        if entry == Entry::Observed(Observation::RunLost) {
            self.is_in_attempt = false;
        }
        self.extend_to(at);
        let was_active = self.is_active();
        if let Entry::Observed(observation) = entry {
            self.observe(observation, at);
        }
        if self.is_active() && !was_active {
            // The first attempt starts some time before its record is written.
            self.active.push(if self.active.is_empty() { self.previous_record_at } else { at }..=at);
        }
        self.previous_record_at = at;
    }

    fn observe(&mut self, observation: Observation, at: Timestamp) {
        let is_before_start = self.active.is_empty();
        let describes_run = self.is_active() || is_before_start;
        if let Observation::AttemptStarted { .. } = observation {
            self.is_in_attempt = true;
        } else if let Observation::AttemptSettled(_) = observation {
            // No checkpoint is made of an unchanged worktree, so the attempt's result may be an earlier one.
            if self.is_active() {
                self.checkpoint.clone_from(&self.newest_checkpoint);
            }
            self.is_in_attempt = false;
        } else if let Observation::RunPaused { .. } | Observation::RunResumed = observation {
            self.is_paused = observation != Observation::RunResumed;
        } else if let Observation::StepTaken { step, .. } = observation {
            self.reports_steps = true;
            if !READING_TOOLS.contains(&step.tool.to_lowercase().as_str()) {
                self.steps.push(TimedStep::new(&step, at));
            }
        } else if let Observation::CheckpointSaved(saved) = observation {
            if describes_run {
                self.head.clone_from(&saved.head);
                self.checkpoint = Some(saved.clone());
            }
            self.newest_checkpoint = Some(saved);
        } else if let Observation::BranchRead { branch, commits, mut moves } = observation {
            let older_commits = commits.into_iter().filter(|_| moves.is_empty()).map(|commit| commit.id);
            if self.is_active() {
                self.older_commits.extend(older_commits);
            }
            moves.retain(|step| !self.seen_moves.contains(step));
            self.seen_moves.extend(moves.clone());
            if is_before_start {
                self.first_branch.clone_from(&branch);
            }
            if describes_run {
                self.head = moves.last().map(|last| last.to.clone()).or(self.head.take());
                self.moves.extend(moves);
                self.branches.extend(branch.clone());
                self.branch = branch;
            }
        } else if let Observation::WorktreeEntered(_) = observation {
            self.has_changed_worktree = true;
        } else if describes_run {
            if let Observation::BaselineTaken(baseline) = observation {
                self.head = baseline.head;
            } else if let Observation::HeadRead { commit } = observation {
                self.head = Some(commit);
            } else if is_before_start && let Observation::FilesLeftOut { files, .. } = observation {
                self.left_out_at_start = files.into_iter().map(|file| file.path.into()).collect();
            }
        }
    }

    pub fn began(&self) -> Timestamp {
        self.active.first().map_or(self.previous_record_at, |first| *first.start())
    }

    pub fn ended(&self) -> Timestamp {
        self.active.last().map_or(self.previous_record_at, |last| *last.end())
    }

    pub fn was_active(&self, period: &Period) -> bool {
        self.active.iter().any(|active| overlap(active, period))
    }

    /// Whether the agent's steps account for a change to a file. `changed_at` is `None` if that time is unknown.
    pub fn names_change(&self, worktree: &Path, path: &Path, changed_at: Option<Timestamp>) -> bool {
        let at_that_time = || self.steps.iter().filter(|step| changed_at.is_none_or(|at| step.period.contains(&at)));
        let folders = || path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
        // The last change may come from a later step that names nothing, such as a formatter.
        self.steps.iter().any(|step| step.names(&worktree.join(path))) && at_that_time().next().is_some()
            || at_that_time().any(|step| {
                step.is_cut && changed_at.is_some() || folders().any(|folder| step.names(&worktree.join(folder)))
            })
    }

    /// Whether a step that may have run git was under way in this period.
    pub fn ran_git(&self, period: &Period) -> bool {
        let is_about_git = |word: &String| ["git", "gh", "commit"].iter().any(|name| Path::new(word).ends_with(name));
        let mut at_that_time = self.steps.iter().filter(|step| overlap(&step.period, period));
        at_that_time.any(|step| step.is_cut || step.words.iter().any(is_about_git))
    }
}

fn overlap(one: &Period, other: &Period) -> bool {
    one.start() <= other.end() && other.start() <= one.end()
}
