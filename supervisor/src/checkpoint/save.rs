//! Makes a checkpoint: one commit on top of HEAD whose tree is the worktree.

use super::manifest::{Manifest, Stored};
use super::quarantine::Quarantine;
use super::reader::is_timeout;
use super::scratch_index::{ScratchIndex, index_info};
use super::snapshot::{Known, Snapshot, SnapshotBuilder};
use super::space::Usage;
use super::{history, permissions, selection};
use anyhow::Result;
use loopwarden_model::{Checkpoint, LeftOut, Observation, Opening, Repository, RunId};
use loopwarden_policies::CheckpointSettings;
use loopwarden_probes::worktree::Status;
use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

const LEFT_OUT_LISTED: usize = 100;
/// An orchestrator may remove the worktree within 50 ms of its hang-up.
const REMOVAL_WAIT: Duration = Duration::from_millis(250);
/// The least time for committing the files that were read, however short `checkpoint.timeout` is.
const COMMIT_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SaveTrigger {
    Routine,
    /// `checkpoint.every` has passed, so a later checkpoint can take what this one leaves out to save space.
    Timer,
    /// Someone outside is ending the run, and may be deleting its worktree.
    Teardown,
}

pub struct Checkpointer {
    id: RunId,
    repository: Repository,
    settings: CheckpointSettings,
    last: Option<Checkpoint>,
    /// What the journal says is left out. `None` if another checkpointer wrote that.
    left_out: Option<Vec<LeftOut>>,
    known: Known,
    usage: Usage,
    /// Whether the work that was there before the agent started has yet to be saved.
    pub is_overdue: bool,
}

impl Checkpointer {
    /// `None` outside git, or when policy wants no checkpoints.
    pub fn new(opening: &Opening, settings: &CheckpointSettings, last: Option<Checkpoint>) -> Option<Self> {
        Some(Self {
            id: opening.id.clone(),
            repository: opening.repository.clone().filter(|_| settings.enabled)?,
            settings: settings.clone(),
            left_out: last.is_none().then(Vec::new),
            last,
            known: Known::new(),
            usage: Usage::new(settings.max_file_size.0),
            is_overdue: false,
        })
    }

    /// Saves the work that is there before the agent starts, unless `status` shows a clean worktree.
    pub fn save_at_start(&mut self, status: &Result<Status>) -> Vec<Observation> {
        match status {
            Ok(status) if status.changes.is_empty() => Vec::new(),
            Err(error) if is_timeout(error) => {
                self.is_overdue = true;
                Vec::new()
            }
            _ => self.save(SaveTrigger::Routine),
        }
    }

    /// Reports the newest checkpoint in git, if the journal was cut short before its record.
    pub fn find_unrecorded(&mut self) -> Option<Observation> {
        let newest = history::find(&self.repository, &self.id, "").ok()??;
        if self.last.as_ref().is_some_and(|last| last.commit == newest.commit) {
            return None;
        }
        // With no last checkpoint, a clean worktree is not saved, so this one stays the newest.
        self.last = None;
        Some(Observation::CheckpointSaved(newest))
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
        self.known.clear();
    }

    fn worktree_exists(&self) -> bool {
        self.repository.worktree.join(".git").exists()
    }

    fn try_save(&mut self, trigger: SaveTrigger, observations: &mut Vec<Observation>) -> Result<()> {
        Quarantine::remove_abandoned(&self.repository, &self.id);
        let reading_time = self.settings.timeout.0 * 3 / 4;
        let read_by = Instant::now() + reading_time;
        let deadline = read_by + COMMIT_TIME.max(reading_time / 3);
        let status = selection::status(&self.repository.worktree, read_by)?;
        if status.changes.is_empty() && self.last.is_none() {
            observations.extend(self.report_left_out(Vec::new()));
            return Ok(());
        }
        let repository = self.repository.clone();
        let is_timed = trigger == SaveTrigger::Timer;
        let index_size = repository.git_dir.join("index").metadata().map_or(0, |index| index.len());
        let allowance = self.usage.allowance(&repository.common_dir.join("objects"), index_size, is_timed)?;
        let quarantine = Quarantine::new(&repository, &self.id)?;
        let index = ScratchIndex::quarantined(&repository, &quarantine, deadline)?;
        index.copy_user_index()?;
        let previous = self.last.as_ref().and_then(|last| Stored::read(&index, &last.commit).ok());
        let builder = SnapshotBuilder {
            repository: &repository,
            settings: &self.settings,
            quarantine: &quarantine,
            index: &ScratchIndex::quarantined(&repository, &quarantine, deadline)?,
            previous: previous.as_ref(),
            // If this checkpoint fails, the next one reads every file again.
            known: std::mem::take(&mut self.known),
            usage: &mut self.usage,
            allowance,
            is_timed,
            deadline: read_by,
            pending: VecDeque::new(),
            snapshot: Snapshot::default(),
        };
        let mut snapshot = builder.build(&status)?;
        observations.extend(self.report_left_out(std::mem::take(&mut snapshot.left_out)));
        let saved = self.commit(&index, &quarantine, &snapshot, status, previous.as_ref(), trigger)?;
        if let Some(saved) = saved {
            observations.push(Observation::CheckpointSaved(self.last.insert(saved).clone()));
            for (file, bytes) in snapshot.new_versions {
                self.usage.add_version(file, bytes);
            }
        }
        self.known = snapshot.known;
        Ok(())
    }

    fn report_left_out(&mut self, mut left_out: Vec<LeftOut>) -> Option<Observation> {
        left_out.sort_by_cached_key(|file| (!file.reason.needs_attention(), file.path.clone()));
        if self.left_out.as_ref() == Some(&left_out) {
            return None;
        }
        let files = left_out.iter().take(LEFT_OUT_LISTED).cloned().collect();
        Some(Observation::FilesLeftOut { files, total: self.left_out.insert(left_out).len() })
    }

    /// `None` if the snapshot holds nothing new.
    fn commit(
        &mut self,
        index: &ScratchIndex<'_>,
        quarantine: &Quarantine,
        snapshot: &Snapshot,
        status: Status,
        previous: Option<&Stored>,
        trigger: SaveTrigger,
    ) -> Result<Option<Checkpoint>> {
        let own_files = snapshot.entries.iter().filter_map(|(path, entry)| Some((path.clone(), entry.saved.as_ref()?)));
        let nested_files: Vec<_> = (snapshot.nested.iter())
            .flat_map(|nested| nested.files.iter().map(|(path, _, saved)| (nested.folder.join(&**path), saved)))
            .filter_map(|(path, saved)| Some((path, saved.as_ref()?)))
            .collect();
        let (paths, blobs): (Vec<_>, HashSet<_>) =
            own_files.chain(nested_files.iter().cloned()).map(|(path, (_, id))| (path, id.as_str())).unzip();
        quarantine.retain(&blobs)?;
        let earlier = previous.map(|previous| previous.tree.as_str()).or(status.head.as_deref());
        let mut tree = write_tree(index, snapshot)?;
        if let Some(earlier) = earlier
            && self.was_being_removed(index, earlier, &tree, trigger)?
        {
            // The agent did not remove the files that are missing, so lay those that were read over the earlier tree.
            let read = index.in_store(&["ls-tree", "-r", "-z", &tree], b"")?;
            quarantine.retain(&blobs)?;
            index.in_store(&["read-tree", earlier], b"")?;
            index.in_store(&["update-index", "-z", "--index-info"], &read)?;
            tree = index.object(&["write-tree"])?;
        }
        let mut manifest = Manifest {
            worktree: Some(self.repository.worktree.clone()),
            branch: status.branch,
            permissions: permissions::unusual(&self.repository.worktree, &paths),
            nested: snapshot.nested.clone(),
        };
        if let Some(previous) = previous.filter(|_| !self.worktree_exists()) {
            let unread = previous
                .manifest
                .nested
                .iter()
                .filter(|old| snapshot.nested.iter().all(|new| new.folder != old.folder));
            manifest.nested.extend(unread.cloned());
            manifest.permissions.extend(previous.manifest.permissions.iter().cloned());
        }
        if previous.is_some_and(|old| old.tree == tree && old.head == status.head && old.manifest == manifest) {
            return Ok(None);
        }
        let message = format!("Checkpoint of run {}\n\n{}\n", self.id, serde_json::to_string(&manifest)?);
        let mut commit_tree = vec!["commit-tree", "--no-gpg-sign", &tree];
        commit_tree.extend(status.head.iter().flat_map(|head| ["-p", head]));
        let commit = String::from_utf8(index.in_store(&commit_tree, message.as_bytes())?)?.trim().to_owned();
        let changed =
            index.in_store(&["diff-tree", "-r", "-z", "--root", "--no-commit-id", "--name-only", &commit], b"")?;
        let files = changed.split_inclusive(|byte| *byte == 0).count()
            + manifest.nested.iter().map(|nested| nested.files.len()).sum::<usize>();
        if files == 0 && self.last.is_none() {
            return Ok(None);
        }
        index.clear();
        let nested_files = index_info(nested_files.iter().map(|(path, version)| (path, *version)));
        index.in_store(&["update-index", "-z", "--index-info"], &nested_files)?;
        let updates = history::extend(index, &self.id, &commit, &index.object(&["write-tree"])?)?;
        self.usage.add_objects(&quarantine.publish()?);
        // A new deadline, because a git that is killed here leaves a lock that would stop every later checkpoint.
        let update = ["update-ref", "--create-reflog", "-m", "checkpoint", "--stdin"];
        index.in_store_until(&update, updates.as_bytes(), Instant::now() + self.settings.timeout.0.max(COMMIT_TIME))?;
        let (reference, worktree) = (history::newest_ref(&self.id), self.repository.worktree.clone());
        Ok(Some(Checkpoint { reference, worktree, commit, tree, head: status.head, files }))
    }

    /// Whether the worktree was being deleted while `tree` was read from it.
    fn was_being_removed(
        &self,
        index: &ScratchIndex<'_>,
        earlier: &str,
        tree: &str,
        trigger: SaveTrigger,
    ) -> Result<bool> {
        if trigger == SaveTrigger::Teardown && earlier != tree {
            let deleted = index.in_store(&["diff-tree", "-r", "--name-only", "--diff-filter=D", earlier, tree], b"")?;
            if !deleted.is_empty() {
                std::thread::sleep(REMOVAL_WAIT);
            }
        }
        Ok(!self.worktree_exists())
    }
}

/// Lays the snapshot over the copy of the user's index.
fn write_tree(index: &ScratchIndex<'_>, snapshot: &Snapshot) -> Result<String> {
    // Mode 0 removes an entry, whatever the object id, provided it is as long as a real one.
    let removal = ("0".to_owned(), index.object(&["hash-object", "--stdin"])?);
    let entries = snapshot.entries.iter().map(|(path, entry)| (path, entry.saved.as_ref().unwrap_or(&removal)));
    index.in_store(&["update-index", "--no-split-index", "-z", "--index-info"], &index_info(entries))?;
    index.object(&["write-tree"])
}
