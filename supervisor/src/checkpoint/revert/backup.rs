//! Carries out a revert's changes after saving all that they replace, and undoes them from that backup.
//!
//! A backup is a private folder of plain files in the git directory. Unlike a ref, it keeps modes and exact bytes,
//! and no push can send a credential in it anywhere.

use super::git::{Git, Version};
use super::plan::{Change, Changes};
use crate::store::home::create_private_folder;
use anyhow::{Context, Result, ensure};
use loopwarden_model::{RunId, StoredPath};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

const MANIFEST: &str = "manifest.json";
const OBJECTS: &str = "objects.pack";

#[derive(Serialize, Deserialize)]
struct Manifest {
    changes: Changes,
    /// The modes of the folders above the changed files, since a revert removes the folders that it empties.
    folders: Vec<(StoredPath, u32)>,
}

pub struct Backup {
    pub folder: PathBuf,
    manifest: Manifest,
}

/// What undoing a revert did.
#[derive(Default)]
pub struct Undone {
    pub restored: Vec<String>,
    /// What has changed since the revert, and stays.
    pub kept: Vec<String>,
}

fn folder_of(git: &Git<'_>, run: &RunId) -> PathBuf {
    git.repository.common_dir.join("loopwarden-reverts").join(run.as_str())
}

/// The numbers of a run's backups, oldest first.
fn numbers(folder: &Path) -> Vec<u32> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut numbers: Vec<_> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    numbers.sort_unstable();
    numbers
}

impl Backup {
    /// Either the whole backup reaches the disk, or none of it is left.
    pub fn save(git: &Git<'_>, run: &RunId, changes: Changes) -> Result<Self> {
        let worktree = &git.repository.worktree;
        let parent = folder_of(git, run);
        create_private_folder(&parent)?;
        let draft = tempfile::tempdir_in(&parent)?;
        let mut folders = BTreeMap::new();
        for Change { name, .. } in changes.files.iter().filter(|change| change.from.is_some()) {
            copy(&worktree.join(&**name), &draft.path().join("files").join(&**name))?;
            for folder in parents(name) {
                folders.insert(folder.to_owned(), worktree.join(folder).metadata()?.mode());
            }
        }
        // Nothing else may refer to these objects after the revert, so git would prune them.
        let staged = changes.index.iter().filter_map(|change| change.from.as_ref());
        let mut objects: Vec<_> =
            staged.filter(|version| !version.is_submodule()).map(|version| version.id.clone()).collect();
        for Change { from, to, .. } in &changes.refs {
            let range = from.iter().cloned().chain(to.iter().map(|to| format!("^{to}"))).collect::<Vec<_>>().join("\n");
            let listing = git.run(&["rev-list", "--objects", "--no-object-names", "--stdin"], range.as_bytes())?;
            objects.extend(String::from_utf8_lossy(&listing).lines().map(str::to_owned));
        }
        let objects: String = objects.into_iter().map(|id| id + "\n").collect();
        let folders = folders.into_iter().map(|(folder, mode)| (StoredPath(folder), mode)).collect();
        let manifest = Manifest { changes, folders };
        let pack = git.run(&["pack-objects", "-q", "--stdout"], objects.as_bytes())?;
        for (name, content) in [(OBJECTS, pack), (MANIFEST, serde_json::to_vec(&manifest)?)] {
            fs::write(draft.path().join(name), content)?;
            File::open(draft.path().join(name))?.sync_all()?;
        }
        let folder = parent.join(numbers(&parent).last().map_or(1, |last| last + 1).to_string());
        fs::rename(draft.path(), &folder)?;
        Ok(Self { folder, manifest })
    }

    /// The backups of a run's reverts, newest first.
    pub fn all(git: &Git<'_>, run: &RunId) -> Result<Vec<Self>> {
        let parent = folder_of(git, run);
        let read = |number: u32| {
            let folder = parent.join(number.to_string());
            let manifest = serde_json::from_slice(&fs::read(folder.join(MANIFEST))?)
                .with_context(|| format!("the backup in {} is damaged", folder.display()))?;
            Ok(Self { folder, manifest })
        };
        numbers(&parent).into_iter().rev().map(read).collect()
    }

    /// `modes` are the modes that files had at the run's start, where those are known.
    pub fn apply(&self, git: &Git<'_>, modes: &BTreeMap<PathBuf, u32>) -> Result<()> {
        let worktree = &git.repository.worktree;
        let Changes { files, index, refs } = &self.manifest.changes;
        // The index goes first, because its lock is the likeliest obstacle, and then nothing has changed yet.
        git.stage(&index.iter().map(|change| (&*change.name, change.to.as_ref())).collect::<Vec<_>>())?;
        for Change { name, from, to } in refs {
            git.move_ref(name, from.as_deref(), to.as_deref(), "loopwarden reject")?;
        }
        for change in files.iter().filter(|change| change.from.is_some()) {
            remove(worktree, change, change.to.is_none())?;
        }
        let written = || files.iter().filter_map(|change| Some((&*change.name, change.to.as_ref()?)));
        if written().next().is_some() {
            git.write_files(&written().map(|(path, version)| (path, Some(version))).collect::<Vec<_>>())?;
        }
        // Git knows only whether a file is executable, and would make a private file readable by all.
        for (path, version) in written().filter(|(_, version)| version.mode.starts_with("100")) {
            let replaced = self.folder.join("files").join(path).symlink_metadata().ok().filter(fs::Metadata::is_file);
            let adjusted = replaced.map(|found| match (version.mode == "100755", found.mode()) {
                (true, mode) if mode & 0o100 == 0 => mode | (mode & 0o444) >> 2,
                (true, mode) => mode,
                (false, mode) => mode & !0o111,
            });
            if let Some(mode) = modes.get(path).copied().or(adjusted) {
                fs::set_permissions(worktree.join(path), Permissions::from_mode(mode))?;
            }
        }
        Ok(())
    }

    /// Puts back whatever is still as the revert left it. The backup is deleted only if that was everything.
    pub fn undo(self, git: &Git<'_>) -> Result<Undone> {
        let Changes { files, index, refs } = &self.manifest.changes;
        let mut undone = Undone::default();
        git.run(&["unpack-objects", "-q"], &fs::read(self.folder.join(OBJECTS))?)?;
        if !files.is_empty() || !index.is_empty() {
            ensure!(git.has_worktree(), "the worktree is gone; the reverted files are in {}", self.folder.display());
            self.undo_index(git, &mut undone)?;
            self.undo_files(git, &mut undone)?;
        }
        for Change { name, from, to } in refs {
            let now = git.resolve(name);
            let is_attached = name == super::branches::DETACHED && git.run(&["symbolic-ref", "-q", name], b"").is_ok();
            if now == *to && !is_attached {
                git.move_ref(name, to.as_deref(), from.as_deref(), "loopwarden reject --undo-revert")?;
                undone.restored.push(name.clone());
            } else if now != *from {
                undone.kept.push(format!("{name}, which was at {}", from.as_deref().unwrap_or_default()));
            }
        }
        if undone.kept.is_empty() {
            fs::remove_dir_all(&self.folder)?;
            let _ = self.folder.ancestors().skip(1).take(2).try_for_each(fs::remove_dir);
        }
        Ok(undone)
    }

    fn undo_index(&self, git: &Git<'_>, undone: &mut Undone) -> Result<()> {
        let index = git.index()?;
        let mut entries = Vec::new();
        for Change { name, from, to } in &self.manifest.changes.index {
            let label = format!("{} in the index", name.display());
            if index.get(&name.0) == to.as_ref() {
                entries.push((&**name, from.as_ref()));
                undone.restored.push(label);
            } else if index.get(&name.0) != from.as_ref() {
                undone.kept.push(label);
            }
        }
        git.stage(&entries)
    }

    fn undo_files(&self, git: &Git<'_>, undone: &mut Undone) -> Result<()> {
        let worktree = &git.repository.worktree;
        let files = &self.manifest.changes.files;
        let on_disk = git.on_disk(files.iter().map(|change| &change.name.0))?;
        let pending: Vec<_> =
            files.iter().filter(|change| on_disk.get(&change.name.0) != change.from.as_ref()).collect();
        for change in
            pending.iter().filter(|change| change.to.is_some() && on_disk.get(&change.name.0) == change.to.as_ref())
        {
            remove(worktree, change, change.from.is_none())?;
        }
        let removed_folders: Vec<_> =
            self.manifest.folders.iter().filter(|(folder, _)| !worktree.join(&**folder).is_dir()).collect();
        for Change { name, from, to } in pending {
            let file = worktree.join(&**name);
            let was_removed = from.is_none() && on_disk.get(&name.0) == to.as_ref();
            let is_free = from.is_some() && file.symlink_metadata().is_err() && !git.has_obstructed_parent(name);
            if is_free {
                copy(&self.folder.join("files").join(&**name), &file)?;
            }
            let list = if was_removed || is_free { &mut undone.restored } else { &mut undone.kept };
            list.push(name.display().to_string());
        }
        for (folder, mode) in removed_folders {
            let folder = worktree.join(&**folder);
            if folder.symlink_metadata().is_ok_and(|found| found.is_dir()) {
                fs::set_permissions(folder, Permissions::from_mode(*mode))?;
            }
        }
        Ok(())
    }
}

fn parents(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty())
}

fn remove(worktree: &Path, change: &Change<StoredPath, Version>, with_empty_folders: bool) -> Result<()> {
    fs::remove_file(worktree.join(&*change.name))
        .with_context(|| format!("cannot remove {}", change.name.display()))?;
    if with_empty_folders {
        let _ = parents(&change.name).try_for_each(|folder| fs::remove_dir(worktree.join(folder)));
    }
    Ok(())
}

/// Copies a file with its mode, or a symbolic link.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    if let Ok(target) = fs::read_link(from) {
        return symlink(target, to);
    }
    fs::copy(from, to)?;
    File::open(to)?.sync_all()
}
