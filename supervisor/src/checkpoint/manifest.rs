//! What a checkpoint records besides its tree. It is JSON in the commit's message, so it needs no journal.

use super::restore::{Difference, differences};
use super::scratch_index::ScratchIndex;
use anyhow::Result;
use loopwarden_model::{Repository, StoredPath};
use loopwarden_probes::worktree::Version;
use serde::{Deserialize, Serialize};
use std::path::Path;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Manifest {
    pub worktree: Option<StoredPath>,
    pub branch: Option<String>,
    /// The files and folders whose permissions are not the usual 644 or 755.
    pub permissions: Vec<(StoredPath, u32)>,
    /// Each comes before the repositories inside it.
    pub nested: Vec<Nested>,
}

/// The uncommitted changes of a submodule or a nested repository. The files' contents are in the run's own
/// repository, so they outlast the nested one.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Nested {
    /// Relative to the run's worktree.
    pub folder: StoredPath,
    pub repository: Repository,
    pub head: Option<String>,
    pub branch: Option<String>,
    /// Each path within `folder`, with its version in `head` and its saved version.
    pub files: Vec<(StoredPath, Option<Version>, Option<Version>)>,
}

impl Nested {
    pub fn differences(&self) -> Vec<Difference> {
        let files = self.files.iter().cloned();
        files.map(|(path, before, saved)| Difference { path: path.0, before, saved }).collect()
    }
}

/// A checkpoint as git has it.
pub struct Stored {
    pub commit: String,
    pub tree: String,
    pub head: Option<String>,
    /// Empty for a commit that has none, such as a checkpoint by version 0.1.0.
    pub manifest: Manifest,
    pub differences: Vec<Difference>,
}

impl Stored {
    pub fn read(index: &ScratchIndex<'_>, commit: &str) -> Result<Self> {
        let text = index.object(&["cat-file", "commit", commit])?;
        let (headers, message) = text.split_once("\n\n").unwrap_or((&text, ""));
        let header = |name| headers.lines().find_map(|line| line.strip_prefix(name)).map(str::to_owned);
        Ok(Self {
            commit: commit.to_owned(),
            tree: header("tree ").unwrap_or_default(),
            head: header("parent "),
            manifest: message.lines().last().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            differences: differences(index, commit)?,
        })
    }

    /// The HEAD and the saved changes of the repository in `folder`, which is empty for the run's own.
    pub fn changes_in(&self, folder: &Path) -> Option<(Option<String>, Vec<Difference>)> {
        if folder.as_os_str().is_empty() {
            return Some((self.head.clone(), self.differences.clone()));
        }
        let nested = self.manifest.nested.iter().find(|nested| *nested.folder == *folder)?;
        Some((nested.head.clone(), nested.differences()))
    }

    pub fn files(&self) -> usize {
        self.differences.len() + self.manifest.nested.iter().map(|nested| nested.files.len()).sum::<usize>()
    }
}
