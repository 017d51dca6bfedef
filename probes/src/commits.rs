//! Reads a worktree's branch and new commits from git's files, which is much cheaper than running git.

use crate::redact;
use loopwarden_model::{Commit, Repository};
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};

const MAX_BYTES_READ: u64 = 1 << 20;

/// Where the worktree's reflog ends now.
pub fn reflog_offset(repository: &Repository) -> u64 {
    repository.git_dir.join("logs/HEAD").metadata().map_or(0, |found| found.len())
}

pub fn branch(repository: &Repository) -> Option<String> {
    let head = fs::read_to_string(repository.git_dir.join("HEAD")).ok()?;
    // A repository that keeps its refs in a reftable always has `.invalid` here.
    head.trim().strip_prefix("ref: refs/heads/").filter(|name| *name != ".invalid").map(str::to_owned)
}

/// The commits made since `mark`. Advances `mark` past them.
pub fn made_since(repository: &Repository, mark: &mut u64) -> Vec<Commit> {
    let mut bytes = Vec::new();
    let _ = File::open(repository.git_dir.join("logs/HEAD")).and_then(|mut log| {
        log.seek(SeekFrom::Start(*mark))?;
        log.take(MAX_BYTES_READ).read_to_end(&mut bytes)
    });
    *mark += bytes.len() as u64;
    let commit = |line: &str| {
        let (ids, message) = line.split_once('\t')?;
        let (operation, subject) = message.split_once(": ")?;
        let [before, id] = ids.split(' ').take(2).collect::<Vec<_>>()[..] else { return None };
        let amends = operation.ends_with("(amend)").then(|| before.to_owned());
        let is_commit = ["commit", "cherry-pick", "revert"].iter().any(|kind| operation.starts_with(kind));
        is_commit.then(|| Commit { id: id.to_owned(), subject: redact::quote(subject, 120), amends })
    };
    String::from_utf8_lossy(&bytes).lines().filter_map(commit).collect()
}
