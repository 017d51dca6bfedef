//! What a revert must know of the worktree that no checkpoint holds. The keeper lists it in the run's folder.
//!
//! It stays out of the journal because it may name a great many paths, and no engine reads it.

use super::git::{Files, Git, Version};
use crate::store::home::open_private;
use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use loopwarden_model::{Baseline, LeftOut, Repository, StoredPath};
use loopwarden_probes::worktree;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const FILE_NAME: &str = "inventory.jsonl";
/// The kernel stamps files from a clock that lags by up to one tick.
pub const FILE_CLOCK_LAG: SignedDuration = SignedDuration::from_millis(10);

/// Where the index differs from HEAD. No version means a staged deletion.
type Staged = Vec<(StoredPath, Option<Version>)>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Started { unsaved: Vec<StoredPath>, staged: Staged, modes: Vec<(StoredPath, u32)> },
    ChangedWhileIdle(Vec<StoredPath>),
    AttemptEnded { staged: Staged },
}

#[derive(Clone)]
pub struct InventoryWriter {
    file: PathBuf,
    repository: Repository,
}

impl InventoryWriter {
    pub fn new(run_folder: &Path, repository: Repository) -> Self {
        Self { file: run_folder.join(FILE_NAME), repository }
    }

    /// `uncommitted` are all the paths that differ from HEAD, whether or not the baseline holds them.
    pub fn record_start(
        &self,
        baseline: &Baseline,
        uncommitted: &[PathBuf],
        left_out: &[LeftOut],
        deadline: Instant,
    ) -> Result<()> {
        let git = Git { repository: &self.repository, deadline };
        let mut saved = BTreeSet::new();
        if let Some(commit) = &baseline.uncommitted {
            let changed = ["diff-tree", "-r", "-z", "--root", "--no-commit-id", "--name-only", commit, "--"];
            saved.extend(git.paths(&changed)?);
        }
        let mut unsaved = ignored(&git)?;
        unsaved.extend(uncommitted.iter().filter(|path| !saved.contains(*path)).cloned());
        unsaved.extend(left_out.iter().map(|file| PathBuf::from(&file.path)));
        let mode = |path: PathBuf| {
            let found = self.repository.worktree.join(&path).symlink_metadata().ok()?;
            found.is_file().then(|| (StoredPath(path), found.mode()))
        };
        self.append(&Line::Started {
            unsaved: unsaved.into_iter().map(StoredPath).collect(),
            staged: if uncommitted.is_empty() { Vec::new() } else { staged(&git)? },
            modes: saved.into_iter().filter_map(mode).collect(),
        })
    }

    /// Lists what changed while the agent could not run. Call it before the agent runs again.
    pub fn record_idle_changes(&self, since: Timestamp, limit: Duration) {
        let git = Git { repository: &self.repository, deadline: Instant::now() + limit };
        let list = || {
            let changes = worktree::status(&self.repository.worktree, git.deadline)?.changes;
            let mut paths: Vec<_> = changes.into_iter().map(|change| change.path).chain(ignored(&git)?).collect();
            paths.retain(|path| changed_by(&self.repository.worktree.join(path)) >= since - FILE_CLOCK_LAG);
            anyhow::Ok(paths)
        };
        // If git fails, anything may have changed, and the empty path stands for the whole worktree.
        let paths = list().unwrap_or_else(|_| vec![PathBuf::new()]);
        // An incomplete inventory would be trusted, whereas without one a revert falls back on the files' times.
        if self.append(&Line::ChangedWhileIdle(paths.into_iter().map(StoredPath).collect())).is_err() {
            let _ = fs::remove_file(&self.file);
        }
    }

    pub fn record_attempt_end(&self, deadline: Instant) -> Result<()> {
        self.append(&Line::AttemptEnded { staged: staged(&Git { repository: &self.repository, deadline })? })
    }

    fn append(&self, line: &Line) -> Result<()> {
        Ok(open_private(&self.file)?.write_all((serde_json::to_string(line)? + "\n").as_bytes())?)
    }
}

/// An ignored folder is listed once, without its files.
fn ignored(git: &Git<'_>) -> Result<Vec<PathBuf>> {
    let listing = ["status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignored=matching"];
    let path = |line: &[u8]| Some(OsStr::from_bytes(line.strip_prefix(b"!! ")?).into());
    Ok(git.run(&listing, b"")?.split(|byte| *byte == 0).filter_map(path).collect())
}

fn staged(git: &Git<'_>) -> Result<Staged> {
    let head = git.resolve("HEAD").map_or_else(|| git.empty_tree(), Ok)?;
    let paths = git.paths(&["diff-index", "--cached", "--ita-invisible-in-index", "--name-only", "-z", &head, "--"])?;
    let mut index = if paths.is_empty() { Files::new() } else { git.index()? };
    Ok(paths.into_iter().map(|path| (StoredPath(path.clone()), index.remove(&path))).collect())
}

/// When a file last changed. For a missing file, the latest time at which it can have been removed.
pub fn changed_by(file: &Path) -> Timestamp {
    let found = file.ancestors().find_map(|nearest| nearest.symlink_metadata().ok());
    let time = found.and_then(|found| Timestamp::new(found.ctime(), found.ctime_nsec().try_into().ok()?).ok());
    time.unwrap_or_else(Timestamp::now)
}

#[derive(Default)]
pub struct Inventory {
    /// False for the runs of older releases.
    pub is_complete: bool,
    /// The files and folders that were there at the start, and that the baseline lacks.
    pub unsaved: BTreeSet<PathBuf>,
    pub changed_while_idle: BTreeSet<PathBuf>,
    /// The modes of the files that were uncommitted at the start.
    pub modes: BTreeMap<PathBuf, u32>,
    pub staged_at_start: BTreeMap<PathBuf, Option<Version>>,
    pub staged_at_end: Option<BTreeMap<PathBuf, Option<Version>>>,
}

impl Inventory {
    pub fn read(run_folder: &Path) -> Self {
        let by_path = |staged: Staged| staged.into_iter().map(|(path, version)| (path.0, version)).collect();
        let mut inventory = Self::default();
        for line in fs::read_to_string(run_folder.join(FILE_NAME)).unwrap_or_default().lines() {
            match serde_json::from_str(line) {
                Ok(Line::Started { unsaved, staged, modes }) => {
                    inventory.is_complete = true;
                    inventory.unsaved = unsaved.into_iter().map(|path| path.0).collect();
                    inventory.staged_at_start = by_path(staged);
                    inventory.modes = modes.into_iter().map(|(path, mode)| (path.0, mode)).collect();
                }
                Ok(Line::ChangedWhileIdle(paths)) => {
                    inventory.changed_while_idle.extend(paths.into_iter().map(|path| path.0));
                    inventory.staged_at_end = None;
                }
                Ok(Line::AttemptEnded { staged }) => inventory.staged_at_end = Some(by_path(staged)),
                Err(_) => inventory.is_complete = false,
            }
        }
        inventory
    }
}
