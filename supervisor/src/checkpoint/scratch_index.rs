//! Runs git on a temporary index. The index is in the git directory, so it needs no other writable place.

use anyhow::{Context, Result};
use loopwarden_model::Repository;
use loopwarden_probes::{command, worktree};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use tempfile::TempDir;

pub struct ScratchIndex<'a> {
    repository: &'a Repository,
    folder: TempDir,
    deadline: Instant,
}

/// Paths as `-z --stdin` takes them.
pub fn path_list<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| path.as_os_str().as_bytes().iter().chain(&[0])).copied().collect()
}

impl<'a> ScratchIndex<'a> {
    pub fn new(repository: &'a Repository, deadline: Instant) -> Result<Self> {
        let folder = TempDir::with_prefix_in("loopwarden-", &*repository.common_dir)
            .context("cannot write to the git directory")?;
        Ok(Self { repository, folder, deadline })
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("index")
    }

    /// Starts from the user's index, whose cached times spare git from reading unchanged files.
    pub fn copy_user_index(&self) -> io::Result<()> {
        let mut original = match File::open(self.repository.git_dir.join("index")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            opened => opened?,
        };
        let mut copy = File::create(self.path())?;
        io::copy(&mut original, &mut copy)?;
        // Git distrusts entries as new as the index itself, and a newer copy would hide them.
        copy.set_modified(original.metadata()?.modified()?)
    }

    pub fn clear(&self) {
        let _ = fs::remove_file(self.path());
    }

    pub fn in_worktree(&self, worktree: &Path, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        self.run(worktree::git(worktree).args(arguments), input)
    }

    /// For commands on objects and refs, which still work after a linked worktree has been removed.
    pub fn in_store(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        self.run(worktree::git(&self.repository.common_dir).arg("--git-dir=.").args(arguments), input)
    }

    /// The object id that a command in the store prints.
    pub fn object(&self, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.in_store(arguments, b"")?).trim().to_owned())
    }

    fn run(&self, git: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
        for role in ["AUTHOR", "COMMITTER"] {
            git.env(format!("GIT_{role}_NAME"), "loopwarden").env(format!("GIT_{role}_EMAIL"), "loopwarden@localhost");
        }
        command::output(git.env("GIT_INDEX_FILE", self.path()), input, self.deadline)
    }
}
