//! Reads a worktree's branch and reflogs from git's files, which is much cheaper than running git.

use crate::{command, redact, worktree};
use loopwarden_model::{Commit, HeadMove, MoveKind, Repository};
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, Instant};

const MAX_BYTES_READ: u64 = 1 << 20;
const GIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the worktree's reflog ends now.
pub fn reflog_offset(repository: &Repository) -> u64 {
    repository.git_dir.join("logs/HEAD").metadata().map_or(0, |found| found.len())
}

pub fn branch(repository: &Repository) -> Option<String> {
    let head = fs::read_to_string(repository.git_dir.join("HEAD")).ok()?;
    // A repository that keeps its refs in a reftable always has `.invalid` here.
    head.trim().strip_prefix("ref: refs/heads/").filter(|name| *name != ".invalid").map(str::to_owned)
}

/// The commit at HEAD. `None` on a branch with no commit yet, or if the worktree has been removed.
pub fn head(repository: &Repository) -> Option<String> {
    let head = fs::read_to_string(repository.git_dir.join("HEAD")).ok()?;
    match head.trim().strip_prefix("ref: ") {
        None => Some(head.trim().to_owned()),
        Some("refs/heads/.invalid") => ask_git(&repository.git_dir, "HEAD"),
        Some(reference) => resolve(repository, reference),
    }
}

/// The commit that a branch's full ref names. Git is asked only if the ref has no file of its own.
pub fn resolve(repository: &Repository, reference: &str) -> Option<String> {
    let loose = fs::read_to_string(repository.common_dir.join(reference)).ok().filter(|id| !id.starts_with("ref:"));
    loose.map(|id| id.trim().to_owned()).or_else(|| ask_git(&repository.common_dir, reference))
}

fn ask_git(git_dir: &Path, name: &str) -> Option<String> {
    let mut git = worktree::git(git_dir);
    git.args(["--git-dir=.", "rev-parse", "--verify", "--quiet", name]);
    let id = command::output(&mut git, b"", Instant::now() + GIT_TIMEOUT).ok()?;
    Some(String::from_utf8_lossy(&id).trim().to_owned())
}

pub struct ReflogEntry {
    pub head_move: HeadMove,
    /// A name and an address.
    pub committer: String,
    operation: String,
    subject: String,
}

impl ReflogEntry {
    fn parse(line: &str) -> Option<Self> {
        let (header, message) = line.split_once('\t').unwrap_or((line, ""));
        let (operation, subject) = message.split_once(": ").unwrap_or((message, ""));
        let [from, to, signature] = header.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
        let [_zone, seconds, committer] = signature.rsplitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
        let head_move = HeadMove {
            from: from.contains(|digit| digit != '0').then(|| from.to_owned()),
            to: to.to_owned(),
            at: jiff::Timestamp::from_second(seconds.parse().ok()?).ok()?,
            kind: move_kind(operation, subject),
        };
        Some(Self { head_move, committer: committer.into(), operation: operation.into(), subject: subject.into() })
    }

    /// The commit, if this entry is of new work and not of a merge or a rebase.
    pub fn commit(&self) -> Option<Commit> {
        ["commit", "cherry-pick", "revert"].iter().any(|kind| self.operation.starts_with(kind)).then(|| Commit {
            id: self.head_move.to.clone(),
            subject: redact::quote(&self.subject, 120),
            amends: self.head_move.from.clone().filter(|_| self.operation.ends_with("(amend)")),
        })
    }
}

fn move_kind(operation: &str, subject: &str) -> MoveKind {
    let command = operation.split(' ').next().unwrap_or_default();
    let is_stage = |stages: &[&str]| stages.iter().any(|stage| operation.ends_with(&format!("({stage})")));
    if command == "checkout" {
        MoveKind::Checkout
    } else if is_stage(&["finish"]) {
        MoveKind::RebaseEnd
    } else if command != "commit" && subject.eq_ignore_ascii_case("fast-forward") {
        MoveKind::Other
    } else if ["commit", "cherry-pick", "revert", "am"].contains(&command)
        || is_stage(&["pick", "reword", "edit", "squash", "fixup", "continue"])
        || subject.starts_with("Merge made by")
    {
        MoveKind::Commit
    } else {
        MoveKind::Other
    }
}

fn parse(log: &[u8]) -> Vec<ReflogEntry> {
    String::from_utf8_lossy(log).lines().filter_map(ReflogEntry::parse).collect()
}

/// A whole reflog, oldest entry first. Empty if there is no such file.
pub fn reflog(file: &Path) -> Vec<ReflogEntry> {
    parse(&fs::read(file).unwrap_or_default())
}

/// The entries of the worktree's reflog since `mark`. Advances `mark` past them.
pub fn logged_since(repository: &Repository, mark: &mut u64) -> Vec<ReflogEntry> {
    let mut bytes = Vec::new();
    let _ = File::open(repository.git_dir.join("logs/HEAD")).and_then(|mut log| {
        log.seek(SeekFrom::Start(*mark))?;
        log.take(MAX_BYTES_READ).read_to_end(&mut bytes)
    });
    *mark += bytes.len() as u64;
    parse(&bytes)
}
