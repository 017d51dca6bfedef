//! Finds a directory's git repository and reads its uncommitted changes, taking no lock and running no hook.

use crate::command;
use anyhow::Result;
use loopwarden_model::{Repository, StoredPath};
use nix::unistd::{getegid, geteuid};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

/// A git hook that starts us sets these variables, and they would point git at the wrong repository.
const REDIRECTIONS: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_NAMESPACE"];

#[derive(Default)]
pub struct Status {
    /// `None` on a branch with no commit yet.
    pub head: Option<String>,
    /// `None` if HEAD is detached.
    pub branch: Option<String>,
    pub changes: Vec<Change>,
}

/// A file's mode and object id.
pub type Version = (String, String);

pub struct Change {
    /// Relative to the top of the worktree.
    pub path: PathBuf,
    pub kind: ChangeKind,
    /// The version in HEAD. `None` for a new or an untracked file.
    pub committed: Option<Version>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    Tracked,
    /// Changed in the index, and the same in the worktree.
    Staged,
    Unmerged,
    /// In the index, and gone from the worktree.
    Missing,
    /// Taken out of the index; if the file is still there, it is listed again as untracked.
    Unstaged,
    Untracked,
    /// A submodule with uncommitted changes of its own.
    DirtySubmodule,
}

/// Follows the `.git` links by hand, because starting git would double the cost of a short run.
pub fn discover(directory: &Path) -> Option<Repository> {
    let link = |file: PathBuf, prefix: &[u8]| {
        let text = fs::read(&file).ok()?;
        file.parent()?.join(OsStr::from_bytes(text.strip_prefix(prefix)?.trim_ascii_end())).canonicalize().ok()
    };
    directory.ancestors().find_map(|worktree| {
        let git_dir = link(worktree.join(".git"), b"gitdir: ").unwrap_or_else(|| worktree.join(".git"));
        git_dir.join("HEAD").exists().then(|| Repository {
            worktree: StoredPath(worktree.to_owned()),
            common_dir: StoredPath(link(git_dir.join("commondir"), b"").unwrap_or_else(|| git_dir.clone())),
            git_dir: StoredPath(git_dir),
        })
    })
}

/// A git command that looks no higher than `directory` for its repository.
pub fn git(directory: &Path) -> Command {
    let mut git = Command::new("git");
    for variable in REDIRECTIONS {
        git.env_remove(variable);
    }
    git.env("GIT_OPTIONAL_LOCKS", "0").env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C");
    git.env("GIT_CEILING_DIRECTORIES", directory.parent().unwrap_or(directory)).arg("-C").arg(directory);
    for setting in ["core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "core.safecrlf=false"]
    {
        git.args(["-c", setting]);
    }
    if is_given_to_us(directory) {
        let mut setting = std::ffi::OsString::from("safe.directory=");
        setting.push(directory);
        git.arg("-c").arg(setting);
    }
    git
}

/// Git refuses another user's repository, whose configuration could run programs. A volume that root made, or that was
/// handed to our group as a pod's is, is no stranger's. One that anybody can write to may be.
fn is_given_to_us(directory: &Path) -> bool {
    let found: Vec<_> =
        [directory, &directory.join(".git")].into_iter().filter_map(|path| path.metadata().ok()).collect();
    let is_ours = |found: &fs::Metadata| found.uid() == geteuid().as_raw();
    let is_given = |found: &fs::Metadata| {
        let is_our_group = || {
            found.gid() == getegid().as_raw()
                || rustix::process::getgroups()
                    .is_ok_and(|groups| groups.iter().any(|group| group.as_raw() == found.gid()))
        };
        found.mode() & 0o002 == 0 && (is_ours(found) || found.uid() == 0 || found.mode() & 0o020 != 0 && is_our_group())
    };
    !geteuid().is_root() && !found.iter().all(is_ours) && found.iter().all(is_given)
}

pub fn status(worktree: &Path, deadline: Instant) -> Result<Status> {
    status_with(worktree, &[], &[], deadline)
}

/// `settings` are for `git -c`, and `options` for `git status`.
pub fn status_with(worktree: &Path, settings: &[String], options: &[&str], deadline: Instant) -> Result<Status> {
    let mut git = git(worktree);
    // One thread, so that the time taken bounds the processor time used.
    git.args(["-c", "core.preloadIndex=false"]);
    git.args(settings.iter().flat_map(|setting| ["-c", setting])).args([
        "status",
        "--porcelain=v2",
        "-z",
        "--branch",
        "--no-ahead-behind",
        "--no-renames",
        "--untracked-files=all",
    ]);
    let mut status = Status::default();
    for line in command::output(git.args(options), b"", deadline)?.split(|byte| *byte == 0) {
        let (fields_before_path, kind) = match line {
            [b'?', ..] => (1, ChangeKind::Untracked),
            [b'1', _, _, _, _, b'S', _, modified, untracked, ..] if [*modified, *untracked] != *b".." => {
                (8, ChangeKind::DirtySubmodule)
            }
            [b'1', _, _, b'D', ..] => (8, ChangeKind::Missing),
            [b'1', _, b'D', ..] => (8, ChangeKind::Unstaged),
            [b'1', _, _, b'.', ..] => (8, ChangeKind::Staged),
            [b'1', ..] => (8, ChangeKind::Tracked),
            [b'u', ..] => (10, ChangeKind::Unmerged),
            _ => {
                if let Some(head) = line.strip_prefix(b"# branch.oid ").filter(|head| *head != b"(initial)") {
                    status.head = Some(String::from_utf8_lossy(head).into_owned());
                } else if let Some(name) = line.strip_prefix(b"# branch.head ").filter(|name| *name != b"(detached)") {
                    status.branch = Some(String::from_utf8_lossy(name).into_owned());
                }
                continue;
            }
        };
        let mut fields: Vec<_> = line.splitn(fields_before_path + 1, |byte| *byte == b' ').collect();
        let path = OsStr::from_bytes(fields.pop().unwrap_or_default()).into();
        // In a conflict, HEAD's version is the second of three.
        let (mode, id) = if kind == ChangeKind::Unmerged { (4, 8) } else { (3, 6) };
        let field = |index: usize| fields.get(index).map(|field| String::from_utf8_lossy(field).into_owned());
        let committed = field(mode).filter(|mode| mode != "000000").zip(field(id));
        status.changes.push(Change { path, kind, committed });
    }
    Ok(status)
}

pub fn is_in_commit(worktree: &Path, commit: &str, path: &Path, deadline: Instant) -> bool {
    let name = [OsStr::new(commit), path.as_os_str()].join(OsStr::new(":"));
    command::output(git(worktree).args(["cat-file", "-e"]).arg(name), b"", deadline).is_ok()
}

pub fn is_ignored(worktree: &Path, path: &Path, deadline: Instant) -> bool {
    crate::command::output(git(worktree).args(["check-ignore", "-q", "--"]).arg(path), b"", deadline).is_ok()
}
