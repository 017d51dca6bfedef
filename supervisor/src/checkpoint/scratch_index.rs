//! Runs git on a temporary index. The index is in the git directory, so it needs no other writable place.

use super::quarantine::Quarantine;
use anyhow::{Context, Result};
use loopwarden_model::Repository;
use loopwarden_probes::command;
use loopwarden_probes::worktree::{self, Version};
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
    /// Where git reads and writes objects, if not in the store of the repository that it runs in.
    objects: Option<PathBuf>,
    deadline: Instant,
}

/// Paths as `-z --stdin` takes them.
pub fn path_list<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| path.as_os_str().as_bytes().iter().chain(&[0])).copied().collect()
}

/// Entries as `update-index -z --index-info` takes them.
pub fn index_info<'a>(entries: impl IntoIterator<Item = (&'a PathBuf, &'a Version)>) -> Vec<u8> {
    let line = |(path, (mode, id)): (_, &Version)| [format!("{mode} {id}\t").into_bytes(), path_list([path])].concat();
    entries.into_iter().flat_map(line).collect()
}

impl<'a> ScratchIndex<'a> {
    pub fn new(repository: &'a Repository, deadline: Instant) -> Result<Self> {
        let folder = TempDir::with_prefix_in("loopwarden-", &*repository.common_dir)
            .context("cannot write to the git directory")?;
        Ok(Self { repository, folder, objects: None, deadline })
    }

    /// An index whose commands write their objects to the quarantine, in whichever repository they run.
    pub(super) fn quarantined(repository: &'a Repository, quarantine: &Quarantine, deadline: Instant) -> Result<Self> {
        let folder = TempDir::new_in(quarantine.path())?;
        Ok(Self { repository, folder, objects: Some(quarantine.path().to_owned()), deadline })
    }

    /// An index whose commands use this repository's objects, even when they run in a nested repository.
    pub(super) fn for_nested(repository: &'a Repository, deadline: Instant) -> Result<Self> {
        Ok(Self { objects: Some(repository.common_dir.join("objects")), ..Self::new(repository, deadline)? })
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

    /// Removes the lock that a killed git leaves.
    pub(super) fn unlock(&self) {
        let _ = fs::remove_file(self.path().with_extension("lock"));
    }

    pub fn in_worktree(&self, worktree: &Path, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        self.in_worktree_until(worktree, arguments, input, self.deadline)
    }

    pub(super) fn in_worktree_until(
        &self,
        worktree: &Path,
        arguments: &[&str],
        input: &[u8],
        deadline: Instant,
    ) -> Result<Vec<u8>> {
        self.run(worktree::git(worktree).args(arguments), input, deadline)
    }

    /// For commands on objects and refs, which still work after a linked worktree has been removed.
    pub fn in_store(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        self.in_store_until(arguments, input, self.deadline)
    }

    pub(super) fn in_store_until(&self, arguments: &[&str], input: &[u8], deadline: Instant) -> Result<Vec<u8>> {
        // Naming a worktree keeps git out of the one that a submodule's configuration names.
        let mut git = worktree::git(&self.repository.common_dir);
        self.run(git.args(["--git-dir=.", "--work-tree=."]).args(arguments), input, deadline)
    }

    /// The object id that a command in the store prints.
    pub fn object(&self, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.in_store(arguments, b"")?).trim().to_owned())
    }

    fn run(&self, git: &mut Command, input: &[u8], deadline: Instant) -> Result<Vec<u8>> {
        for role in ["AUTHOR", "COMMITTER"] {
            git.env(format!("GIT_{role}_NAME"), "loopwarden").env(format!("GIT_{role}_EMAIL"), "loopwarden@localhost");
        }
        git.envs(self.objects.iter().map(|objects| ("GIT_OBJECT_DIRECTORY", objects)));
        command::output(git.env("GIT_INDEX_FILE", self.path()), input, deadline)
    }
}
