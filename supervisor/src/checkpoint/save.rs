//! Makes a checkpoint: one commit on top of HEAD whose tree is the worktree.

use super::scratch_index::{ScratchIndex, path_list};
use super::selection::Selection;
use anyhow::Result;
use loopwarden_model::{Checkpoint, LeftOut, Observation, Opening, Repository, RunId};
use loopwarden_policies::CheckpointSettings;
use loopwarden_probes::worktree;
use std::time::{Duration, Instant};

const LEFT_OUT_LISTED: usize = 100;
/// An orchestrator may remove the worktree within 50 ms of its hang-up.
const REMOVAL_WAIT: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SaveTrigger {
    Routine,
    /// Someone outside is ending the run, and may be deleting its worktree.
    Teardown,
}

pub struct Checkpointer {
    id: RunId,
    repository: Repository,
    settings: CheckpointSettings,
    last: Option<Checkpoint>,
    left_out: Vec<LeftOut>,
}

impl Checkpointer {
    /// `None` outside git, or when policy wants no checkpoints.
    pub fn new(opening: &Opening, settings: &CheckpointSettings, last: Option<Checkpoint>) -> Option<Self> {
        let repository = opening.repository.clone().filter(|_| settings.enabled)?;
        Some(Self { id: opening.id.clone(), repository, settings: settings.clone(), last, left_out: Vec::new() })
    }

    /// Returns the observations to record. Empty if nothing has changed since the last checkpoint.
    pub fn save(&mut self, trigger: SaveTrigger) -> Vec<Observation> {
        let mut observations = Vec::new();
        if let Err(error) = self.try_save(trigger, &mut observations) {
            observations.push(if self.worktree_exists() {
                Observation::CheckpointFailed { reason: format!("{error:#}") }
            } else {
                let reason = "the worktree was removed, with any change made after the last checkpoint".to_owned();
                Observation::ReadingMissed { agent: None, reason }
            });
        }
        observations
    }

    /// Takes later checkpoints from another worktree.
    pub fn move_to(&mut self, repository: Repository) {
        self.repository = repository;
        self.last = None;
    }

    fn worktree_exists(&self) -> bool {
        self.repository.worktree.join(".git").exists()
    }

    fn try_save(&mut self, trigger: SaveTrigger, observations: &mut Vec<Observation>) -> Result<()> {
        let deadline = Instant::now() + self.settings.timeout.0;
        let status = worktree::status(&self.repository.worktree, deadline)?;
        let selection = Selection::of(status.changes, &self.repository.worktree, &self.settings);
        if selection.left_out != self.left_out {
            self.left_out.clone_from(&selection.left_out);
            let files = self.left_out.iter().take(LEFT_OUT_LISTED).cloned().collect();
            observations.push(Observation::FilesLeftOut { files, total: self.left_out.len() });
        }
        if selection.files() == 0 && self.last.is_none() {
            return Ok(());
        }
        let index = ScratchIndex::new(&self.repository, deadline)?;
        let tree = self.write_tree(&index, &selection, status.head.as_deref(), trigger)?;
        if self.last.as_ref().is_some_and(|last| last.tree == tree && last.head == status.head) {
            return Ok(());
        }
        let (reference, message) = (format!("refs/loopwarden/{}", self.id), format!("Checkpoint of run {}", self.id));
        let mut commit_tree = vec!["commit-tree", "--no-gpg-sign", "-m", &message, &tree];
        commit_tree.extend(status.head.iter().flat_map(|head| ["-p", head]));
        let commit = index.object(&commit_tree)?;
        // The reflog keeps earlier checkpoints, for work that the agent itself threw away later.
        index.in_store(&["update-ref", "--create-reflog", "-m", "checkpoint", &reference, &commit], b"")?;
        let worktree = self.repository.worktree.clone();
        let saved = Checkpoint { reference, worktree, commit, tree, head: status.head, files: selection.files() };
        observations.push(Observation::CheckpointSaved(self.last.insert(saved).clone()));
        Ok(())
    }

    fn write_tree(
        &self,
        index: &ScratchIndex<'_>,
        selection: &Selection,
        head: Option<&str>,
        trigger: SaveTrigger,
    ) -> Result<String> {
        index.copy_user_index()?;
        let update = ["update-index", "--no-split-index", "--add", "--remove", "--replace", "-z", "--stdin"];
        index.in_worktree(&self.repository.worktree, &update, &path_list(&selection.present))?;
        if !selection.missing.is_empty() {
            let removals = selection.missing.iter().flat_map(|path| {
                // Mode 0 removes an entry, whatever the object id, provided it is as long as a real one.
                [format!("0 {}\t", "0".repeat(head.map_or(40, str::len))).into_bytes(), path_list([path])].concat()
            });
            index.in_store(&["update-index", "-z", "--index-info"], &removals.collect::<Vec<_>>())?;
        }
        let tree = index.object(&["write-tree"])?;
        let Some(earlier) = self.last.as_ref().map(|last| last.tree.as_str()).or(head) else { return Ok(tree) };
        if trigger == SaveTrigger::Teardown && earlier != tree {
            let deleted =
                index.in_store(&["diff-tree", "-r", "--name-only", "--diff-filter=D", earlier, &tree], b"")?;
            if !deleted.is_empty() {
                std::thread::sleep(REMOVAL_WAIT);
            }
        }
        if self.worktree_exists() {
            return Ok(tree);
        }
        // The worktree was being deleted during the read. The agent did not remove those files, so lay the
        // files that were read over the earlier tree.
        index.in_store(&["read-tree", earlier], b"")?;
        let files_read = index.in_store(&["ls-tree", "-r", "-z", &tree], b"")?;
        index.in_store(&["update-index", "-z", "--index-info"], &files_read)?;
        index.object(&["write-tree"])
    }
}
