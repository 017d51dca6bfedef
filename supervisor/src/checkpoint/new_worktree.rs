//! Makes a worktree for a checkpoint to be restored in.

use anyhow::Result;
use loopwarden_model::Repository;
use loopwarden_probes::{command, worktree};
use std::fs;
use std::path::Path;
use std::time::Instant;

pub struct NewWorktree<'a> {
    pub repository: &'a Repository,
    pub base: &'a str,
    pub branch: Option<&'a str>,
    /// Whether it replaces the worktree that was saved, and so may have commits that came after the checkpoint.
    pub is_replacement: bool,
}

pub fn is_missing_or_empty(folder: &Path) -> bool {
    fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_none())
}

impl NewWorktree<'_> {
    /// HEAD stays detached at the base if the branch is gone, in use or elsewhere.
    pub fn add(&self, target: &Path, deadline: Instant) -> Result<()> {
        let mut add = worktree::git(&self.repository.common_dir);
        // A submodule's configuration names a worktree, which may be the one that is gone.
        add.args(["--git-dir=.", "--work-tree=.", "worktree", "add", "--force", "--detach", "--"]);
        command::output(add.arg(target).arg(self.base), b"", deadline)?;
        if let Some(branch) = self.branch {
            let _stays_detached = self.attach(target, branch, deadline);
        }
        Ok(())
    }

    fn attach(&self, target: &Path, branch: &str, deadline: Instant) -> Result<()> {
        let git = |arguments: &[&str]| command::output(worktree::git(target).args(arguments), b"", deadline);
        let reference = format!("refs/heads/{branch}");
        git(&["merge-base", "--is-ancestor", self.base, &reference])?;
        if !self.is_replacement {
            git(&["merge-base", "--is-ancestor", &reference, self.base])?;
        }
        // Git refuses a branch that another worktree has, even a worktree whose folder has been deleted.
        let listing = String::from_utf8_lossy(&git(&["worktree", "list", "--porcelain"])?).into_owned();
        let has_branch = |entry: &&str| entry.lines().any(|line| line.strip_prefix("branch ") == Some(&reference));
        let holders: Vec<_> = listing.split("\n\n").filter(has_branch).collect();
        let are_deleted = !holders.is_empty() && holders.iter().all(|entry| entry.contains("\nprunable"));
        let others = if are_deleted { "--ignore-other-worktrees" } else { "--no-ignore-other-worktrees" };
        git(&["switch", "--quiet", "--no-guess", "--no-recurse-submodules", others, "--", branch]).map(drop)
    }
}
