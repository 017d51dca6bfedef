//! The text of a worktree's files at one moment: a commit, and in memory the files that differed from it.

use crate::command;
use crate::worktree::{self, Status};
use anyhow::{Context, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

/// A larger file is compared by size and modification time.
const LARGEST_READ: u64 = 1 << 20;
/// So is every file once this many bytes have been read.
const MOST_READ: u64 = 16 << 20;
/// The most files whose old text is asked of git.
const MOST_COMPARED: usize = 2000;
/// What merely running an agent or the tests leaves behind, in a project that does not ignore it.
const BY_PRODUCTS: [&str; 6] =
    ["__pycache__", ".pytest_cache", ".coverage", "node_modules", "settings.local.json", "nohup.out"];

#[derive(Clone)]
struct Version {
    digest: u64,
    text: Option<String>,
}

#[derive(Clone)]
pub struct Snapshot {
    pub head: Option<String>,
    /// `None` for a deleted file.
    uncommitted: BTreeMap<PathBuf, Option<Version>>,
}

/// A text file's two versions. `None` where it does not exist.
pub struct FileChange {
    pub path: PathBuf,
    pub before: Option<String>,
    pub after: Option<String>,
}

pub struct Difference {
    /// Whether anything differs, be it a binary file or only the commit.
    pub exists: bool,
    pub files: Vec<FileChange>,
}

fn read(file: &Path, allowance: &mut u64) -> Option<Version> {
    let found = file.symlink_metadata().ok()?;
    let is_readable = found.is_file() && found.len() <= LARGEST_READ.min(*allowance);
    let Some(bytes) = is_readable.then(|| std::fs::read(file).ok()).flatten() else {
        return Some(Version {
            digest: xxh3_64(format!("{} {:?}", found.len(), found.modified().ok()).as_bytes()),
            text: None,
        });
    };
    *allowance -= found.len();
    Some(Version { digest: xxh3_64(&bytes), text: text_of(&bytes) })
}

/// A log may be the run's own output, which reaches it through `tee` and so cannot be excluded by name.
fn is_by_product(path: &Path) -> bool {
    path.extension() == Some("log".as_ref()) || path.iter().any(|part| BY_PRODUCTS.iter().any(|name| part == *name))
}

fn text_of(bytes: &[u8]) -> Option<String> {
    (!bytes.contains(&0)).then(|| String::from_utf8_lossy(bytes).replace("\r\n", "\n"))
}

/// The paths that differ between two commits.
pub(crate) fn changed_paths(worktree: &Path, old: &str, new: &str, deadline: Instant) -> Result<Vec<PathBuf>> {
    let query = ["diff-tree", "-r", "--name-only", "--no-renames", "-z", old, new, "--"];
    let listing = command::output(worktree::git(worktree).args(query), b"", deadline)?;
    Ok(listing
        .split(|byte| *byte == 0)
        .filter(|name| !name.is_empty())
        .map(|name| OsStr::from_bytes(name).into())
        .collect())
}

/// The texts of those of `paths` that the commit has. A file that is binary or large has an empty text.
pub(crate) fn committed(
    worktree: &Path,
    commit: &str,
    paths: &[&PathBuf],
    deadline: Instant,
) -> Result<BTreeMap<PathBuf, String>> {
    let paths: Vec<_> = paths.iter().filter(|path| !path.as_os_str().as_bytes().contains(&b'\n')).collect();
    if paths.is_empty() {
        return Ok(BTreeMap::new());
    }
    let ask = |option: &str, paths: &[&&PathBuf]| {
        let names = paths.iter().flat_map(|path| [commit.as_bytes(), b":", path.as_os_str().as_bytes(), b"\n"]);
        command::output(
            worktree::git(worktree).args(["cat-file", option]),
            &names.collect::<Vec<_>>().concat(),
            deadline,
        )
    };
    let sizes = ask("--batch-check=%(objectsize)", &paths)?;
    let sizes = sizes.split(|byte| *byte == b'\n').map(|line| str::from_utf8(line).ok()?.parse::<u64>().ok());
    let (small, large): (Vec<_>, Vec<_>) = paths
        .into_iter()
        .zip(sizes)
        .filter_map(|(path, size)| Some((path, size?)))
        .partition(|(_, size)| *size <= LARGEST_READ);
    let mut texts: BTreeMap<_, _> = large.into_iter().map(|(path, _)| ((*path).clone(), String::new())).collect();
    let contents = ask("--batch=", &small.iter().map(|(path, _)| *path).collect::<Vec<_>>())?;
    // Each content has an empty line before it and a line feed after it.
    let mut rest = &contents[..];
    for (path, size) in small {
        let (content, later) =
            rest.split_at_checked(usize::try_from(size)? + 2).context("git's answer is cut short")?;
        texts.insert((*path).clone(), text_of(&content[1..content.len() - 1]).unwrap_or_default());
        rest = later;
    }
    Ok(texts)
}

impl Snapshot {
    /// `excluded` are files and folders that we or the launcher write to.
    pub fn of(worktree: &Path, status: &Status, excluded: &[PathBuf]) -> Self {
        let mut allowance = MOST_READ;
        let paths = status.changes.iter().map(|change| (change.path.clone(), worktree.join(&change.path)));
        let own = paths.filter(|(_, file)| !excluded.iter().any(|excluded| file.starts_with(excluded)));
        let uncommitted = own.map(|(path, file)| (path, read(&file, &mut allowance))).collect();
        Self { head: status.head.clone(), uncommitted }
    }

    pub fn of_commit(head: Option<String>) -> Self {
        Self { head, uncommitted: BTreeMap::new() }
    }

    /// What has changed from this snapshot to `now`, which was just taken of the same worktree.
    pub fn difference(&self, now: &Self, worktree: &Path, deadline: Instant) -> Result<Difference> {
        let mut paths: BTreeSet<_> = self.uncommitted.keys().chain(now.uncommitted.keys()).cloned().collect();
        if let Some((old, new)) = self.head.as_ref().zip(now.head.as_ref()).filter(|(old, new)| old != new) {
            paths.extend(changed_paths(worktree, old, new, deadline)?);
        }
        let digest = |version: &Option<Version>| version.as_ref().map(|version| version.digest);
        paths.retain(|path| {
            self.uncommitted.get(path).map(digest).is_none_or(|old| Some(old) != now.uncommitted.get(path).map(digest))
        });
        let exists = !paths.iter().all(|path| is_by_product(path)) || self.head != now.head;
        // Tests come first, so that a flood of generated files cannot crowd them out.
        let mut paths: Vec<_> = paths.iter().collect();
        paths.sort_by_key(|path| !path.to_string_lossy().to_lowercase().contains("test"));
        paths.truncate(MOST_COMPARED);
        let mut in_commit = match &self.head {
            Some(head) => committed(worktree, head, &paths, deadline)?,
            None => BTreeMap::new(),
        };
        let mut allowance = MOST_READ;
        let change = |path: &PathBuf| {
            // A version that exists and cannot be read leaves the file out, since nothing can be said of it.
            let text = |version: Option<Version>| version.map_or(Some(None), |version| version.text.map(Some));
            let before =
                self.uncommitted.get(path).map_or_else(|| Some(in_commit.remove(path)), |old| text(old.clone()))?;
            let after = text(read(&worktree.join(path), &mut allowance))?;
            (before != after).then(|| FileChange { path: path.clone(), before, after })
        };
        Ok(Difference { exists, files: paths.into_iter().filter_map(change).collect() })
    }
}

/// The newest commit of HEAD's history that is older than `moment`, is not one of `own`, and is not in the history of `known`.
pub fn newest_commit_before(
    worktree: &Path,
    known: Option<&str>,
    moment: jiff::Timestamp,
    own: &[String],
    deadline: Instant,
) -> Result<Option<String>> {
    let limits = [format!("--min-age={}", moment.as_second() - 1), format!("--max-count={}", own.len() + 1)];
    let mut git = worktree::git(worktree);
    git.arg("rev-list").args(limits).arg("HEAD").args(known.map(|known| format!("^{known}"))).arg("--");
    let listing = String::from_utf8(command::output(&mut git, b"", deadline)?)?;
    Ok(listing.lines().map(str::to_owned).find(|commit| !own.contains(commit)))
}
