//! Lists the paths changed since a run began, committed or not, without changes that were there before.

use crate::{command, worktree};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

/// A larger file is compared by size and modification time.
const LARGEST_READ: u64 = 4 << 20;

pub struct Changes {
    worktree: PathBuf,
    pub base: Option<String>,
    /// Uncommitted changes that the agent did not make, each with a digest of the file.
    preexisting: BTreeMap<PathBuf, Option<u64>>,
    excluded: Vec<PathBuf>,
}

pub struct Changed {
    pub head: Option<String>,
    pub paths: BTreeSet<PathBuf>,
}

impl Changes {
    /// `excluded` are files and folders that we or the launcher write to.
    pub fn begin(worktree: &Path, excluded: Vec<PathBuf>, deadline: Instant) -> Result<Self> {
        let status = worktree::status(worktree, deadline)?;
        let mut changes =
            Self { worktree: worktree.to_owned(), base: status.head, preexisting: BTreeMap::new(), excluded };
        changes.ignore(status.changes.into_iter().map(|change| change.path));
        Ok(changes)
    }

    /// Switches to a linked worktree. The agent has just made it, so every change there is the agent's.
    pub fn move_to(&mut self, worktree: &Path, deadline: Instant) -> Result<()> {
        self.base = worktree::status(worktree, deadline)?.head;
        (self.worktree, self.preexisting) = (worktree.to_owned(), BTreeMap::new());
        Ok(())
    }

    /// The paths with uncommitted changes that the agent did not make.
    pub fn preexisting(&self) -> Vec<PathBuf> {
        self.preexisting.keys().cloned().collect()
    }

    pub fn worktree_exists(&self) -> bool {
        self.worktree.join(".git").exists()
    }

    pub fn ignore(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        for path in paths {
            self.preexisting.insert(path.clone(), self.digest(&path));
        }
    }

    /// `None` if the path does not exist.
    fn digest(&self, path: &Path) -> Option<u64> {
        let path = self.worktree.join(path);
        let found = path.symlink_metadata().ok()?;
        let content = (found.is_file() && found.len() <= LARGEST_READ).then(|| std::fs::read(&path).ok()).flatten();
        Some(xxh3_64(&content.unwrap_or_else(|| format!("{} {:?}", found.len(), found.modified().ok()).into_bytes())))
    }

    /// Whether the path existed at the start and is now gone.
    pub fn is_deleted(&self, path: &Path, deadline: Instant) -> bool {
        let was_committed = |base: &String| worktree::is_in_commit(&self.worktree, base, path, deadline);
        self.worktree.join(path).symlink_metadata().is_err()
            && self.preexisting.get(path).map_or_else(|| self.base.as_ref().is_some_and(was_committed), Option::is_some)
    }

    pub fn read(&self, deadline: Instant) -> Result<Changed> {
        let status = worktree::status(&self.worktree, deadline)?;
        let uncommitted =
            status.changes.into_iter().map(|change| change.path).filter(|path| !self.preexisting.contains_key(path));
        let altered = self.preexisting.iter().filter(|(path, digest)| self.digest(path) != **digest);
        let mut paths: BTreeSet<_> = uncommitted.chain(altered.map(|(path, _)| path.clone())).collect();
        if let Some(head) = status.head.as_ref().filter(|_| status.head != self.base) {
            // Read each commit, since a reverted change stays in the history, and the net diff, since a reset adds no
            // commit.
            let range = self.base.as_ref().map_or_else(|| head.clone(), |base| format!("{base}..{head}"));
            let mut queries = vec![vec!["log", "--format=", "--no-show-signature", &range]];
            queries.extend(self.base.as_ref().map(|base| vec!["diff-tree", "-r", base, head]));
            for query in queries {
                let mut git = worktree::git(&self.worktree);
                let listing =
                    command::output(git.args(query).args(["--name-only", "--no-renames", "-z", "--"]), b"", deadline)?;
                let names = listing.split(|byte| *byte == 0).filter(|name| !name.is_empty());
                paths.extend(names.map(|name| OsStr::from_bytes(name).into()));
            }
        }
        paths.retain(|path| !self.excluded.iter().any(|excluded| self.worktree.join(path).starts_with(excluded)));
        Ok(Changed { head: status.head, paths })
    }
}
