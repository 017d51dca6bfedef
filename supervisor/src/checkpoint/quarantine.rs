//! Holds a checkpoint's new objects apart until it is complete, so that one that fails leaves nothing behind.
//!
//! Nothing is ever deleted from the repository's own store, since git may be about to use any object there.

use anyhow::{Context, Result};
use loopwarden_model::{Repository, RunId};
use std::collections::HashSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

pub struct Quarantine {
    store: PathBuf,
    folder: TempDir,
}

/// `git gc` removes old folders whose names start with `tmp_`.
fn prefix(id: &RunId) -> String {
    format!("tmp_objdir-loopwarden-{id}-")
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().display().to_string(), entry.path()))
}

impl Quarantine {
    pub fn new(repository: &Repository, id: &RunId) -> Result<Self> {
        let store = repository.common_dir.join("objects");
        let folder = TempDir::with_prefix_in(prefix(id), &store).context("cannot write to the git directory")?;
        fs::create_dir(folder.path().join("info"))?;
        fs::write(folder.path().join("info/alternates"), "..\n")?;
        Ok(Self { store, folder })
    }

    /// Removes what was left when a keeper of this run was killed in the middle of a checkpoint.
    pub fn remove_abandoned(repository: &Repository, id: &RunId) {
        let prefix = prefix(id);
        for (_, folder) in entries(&repository.common_dir.join("objects")).filter(|(name, _)| name.starts_with(&prefix))
        {
            let _ = fs::remove_dir_all(folder);
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Loose objects are in folders named after the first two digits of their ids.
    fn object_folders(&self) -> impl Iterator<Item = (String, PathBuf)> + use<> {
        entries(self.path()).filter(|(name, _)| name.len() == 2)
    }

    /// The disk space that an object takes here. Zero if the repository had the object already.
    pub fn size_of(&self, id: &str) -> u64 {
        self.path().join(&id[..2]).join(&id[2..]).metadata().map_or(0, |file| file.blocks() * 512)
    }

    /// Deletes every object but these, and whatever an interrupted git was writing.
    pub fn retain(&self, wanted: &HashSet<&str>) -> io::Result<()> {
        for (start, folder) in self.object_folders() {
            let mut unwanted = entries(&folder).filter(|(rest, _)| !wanted.contains(&*format!("{start}{rest}")));
            unwanted.try_for_each(|(_, file)| fs::remove_file(file))?;
        }
        Ok(())
    }

    /// Moves the objects into the repository, and returns the disk space that each takes.
    pub fn publish(&self) -> io::Result<Vec<u64>> {
        let mut sizes = Vec::new();
        for (start, folder) in self.object_folders() {
            let destination = self.store.join(&start);
            let objects: Vec<_> = entries(&folder).collect();
            sizes.extend(objects.iter().map(|(rest, _)| self.size_of(&format!("{start}{rest}"))));
            // Moving the whole folder keeps the permissions that git gave it for `core.sharedRepository`.
            if !objects.is_empty() && (destination.exists() || fs::rename(&folder, &destination).is_err()) {
                objects.iter().try_for_each(|(rest, file)| fs::rename(file, destination.join(rest)))?;
            }
        }
        Ok(sizes)
    }
}
