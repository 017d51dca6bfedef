//! The git commands that a revert and its undoing need.

use crate::checkpoint::scratch_index::{ScratchIndex, path_list};
use anyhow::Result;
use loopwarden_model::Repository;
use loopwarden_probes::{command, worktree};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// A file as git sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub mode: String,
    pub id: String,
}

impl Version {
    pub fn is_submodule(&self) -> bool {
        self.mode == "160000"
    }
}

pub type Files = BTreeMap<PathBuf, Version>;

pub struct Git<'a> {
    pub repository: &'a Repository,
    pub deadline: Instant,
}

impl Git<'_> {
    pub fn has_worktree(&self) -> bool {
        self.repository.worktree.join(".git").exists()
    }

    /// Runs on the user's own index. Commands on refs and objects also work once the worktree has been removed.
    pub fn run(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut git;
        if self.has_worktree() {
            git = worktree::git(&self.repository.worktree);
        } else {
            git = worktree::git(&self.repository.common_dir);
            git.arg("--git-dir=.");
        }
        command::output(git.args(arguments), input, self.deadline)
    }

    pub fn lines(&self, arguments: &[&str]) -> Result<Vec<String>> {
        Ok(String::from_utf8_lossy(&self.run(arguments, b"")?).lines().map(str::to_owned).collect())
    }

    /// For a command that prints paths with `-z`.
    pub fn paths(&self, arguments: &[&str]) -> Result<Vec<PathBuf>> {
        let listing = self.run(arguments, b"")?;
        let names = listing.split(|byte| *byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
    }

    /// `None` if there is no such object, as for HEAD on a branch with no commit yet.
    pub fn resolve(&self, name: &str) -> Option<String> {
        self.lines(&["rev-parse", "--verify", "-q", &format!("{name}^{{object}}")]).ok()?.pop()
    }

    /// No commit has no files.
    pub fn tree(&self, commit: Option<&str>) -> Result<Files> {
        let Some(commit) = commit else { return Ok(Files::new()) };
        Ok(parse_files(&self.run(&["ls-tree", "-r", "-z", commit], b"")?, 2))
    }

    pub fn index(&self) -> Result<Files> {
        Ok(parse_files(&self.run(&["ls-files", "--stage", "-z"], b"")?, 1))
    }

    /// The files at these paths now. Git hashes them, so that filters and line endings count as in a commit.
    pub fn on_disk<'a>(&self, paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<Files> {
        let worktree = &self.repository.worktree;
        let is_file = |path: &&PathBuf| {
            let file = worktree.join(path);
            let is_readable = || std::fs::File::open(&file).is_ok();
            !self.has_obstructed_parent(path)
                && file.symlink_metadata().is_ok_and(|found| found.is_symlink() || found.is_file() && is_readable())
        };
        let index = ScratchIndex::new(self.repository, self.deadline)?;
        let files = path_list(paths.into_iter().filter(is_file));
        index.in_worktree(worktree, &["update-index", "--add", "--info-only", "-z", "--stdin"], &files)?;
        Ok(parse_files(&index.in_worktree(worktree, &["ls-files", "--stage", "-z"], b"")?, 1))
    }

    /// Whether a file, a symbolic link or another repository stands where the path needs a folder.
    pub fn has_obstructed_parent(&self, path: &Path) -> bool {
        let folders = path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
        folders
            .map(|folder| self.repository.worktree.join(folder))
            .any(|folder| folder.symlink_metadata().is_ok_and(|found| !found.is_dir()) || folder.join(".git").exists())
    }

    /// Writes files that do not exist, and never overwrites one.
    pub fn write_files(&self, files: &[(&Path, Option<&Version>)]) -> Result<()> {
        let worktree = &self.repository.worktree;
        let index = ScratchIndex::new(self.repository, self.deadline)?;
        index.in_worktree(worktree, &["update-index", "-z", "--index-info"], &self.index_info(files)?)?;
        index.in_worktree(worktree, &["checkout-index", "--all"], b"").map(drop)
    }

    /// Sets or removes entries of the user's index.
    pub fn stage(&self, entries: &[(&Path, Option<&Version>)]) -> Result<()> {
        if !entries.is_empty() {
            self.run(&["update-index", "-z", "--index-info"], &self.index_info(entries)?)?;
        }
        Ok(())
    }

    fn index_info(&self, entries: &[(&Path, Option<&Version>)]) -> Result<Vec<u8>> {
        // Mode 0 removes an entry, whatever the object id, provided it is as long as a real one.
        let removal = Version { mode: "0".to_owned(), id: self.empty_tree()? };
        let line = |(path, version): &(&Path, Option<&Version>)| {
            let Version { mode, id } = version.unwrap_or(&removal);
            [format!("{mode} {id}\t").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat()
        };
        Ok(entries.iter().flat_map(line).collect())
    }

    pub fn empty_tree(&self) -> Result<String> {
        Ok(self.lines(&["hash-object", "-t", "tree", "--stdin"])?.concat())
    }

    /// Moves a ref only if it is still at `from`. `None` stands for no ref.
    pub fn move_ref(&self, name: &str, from: Option<&str>, to: Option<&str>, reason: &str) -> Result<()> {
        let change = to.map_or(["-d", name], |to| [name, to]);
        let arguments = [&["update-ref", "--no-deref", "-m", reason], &change[..], &[from.unwrap_or_default()]];
        self.run(&arguments.concat(), b"").map(drop)
    }
}

/// Reads `ls-tree` or `ls-files --stage`, which differ in the column of the object id.
fn parse_files(listing: &[u8], id_column: usize) -> Files {
    let entry = |line: &[u8]| {
        let (summary, path) = line.split_at(line.iter().position(|byte| *byte == b'\t')?);
        let columns: Vec<_> = str::from_utf8(summary).ok()?.split(' ').collect();
        let version = Version { mode: columns[0].to_owned(), id: (*columns.get(id_column)?).to_owned() };
        Some((OsStr::from_bytes(&path[1..]).into(), version))
    };
    listing.split(|byte| *byte == 0).filter_map(entry).collect()
}
