//! The `evolution` folder: the adopted variants, and the imported artifacts.

use super::artifact::Artifact;
use crate::store::home::{Home, create_private_folder, lock_file};
use anyhow::{Context, Result};
use jiff::Timestamp;
use loopwarden_policies::Loaded;
use loopwarden_policies::evolution::{Comparison, Overlay, Variant};
use loopwarden_probes::files::{self, replace_json};
use serde::{Deserialize, Serialize};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

/// Field names here are public interface.
#[derive(Clone, Serialize, Deserialize)]
pub struct Adoption {
    pub variant: Variant,
    pub policy: String,
    /// Null for a variant that was learned on this host.
    pub publisher: Option<String>,
    pub replay: Option<Comparison>,
    pub at: Timestamp,
    pub by: String,
    pub rollback: Option<Rollback>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rollback {
    pub at: Timestamp,
    pub by: String,
    pub why: String,
}

pub struct Store {
    pub folder: PathBuf,
}

impl Store {
    pub fn of(home: &Home) -> Self {
        Self { folder: home.state.join("evolution") }
    }

    /// Oldest first.
    pub fn adoptions(&self) -> Result<Vec<Adoption>> {
        let path = self.folder.join("adopted.json");
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            bytes => serde_json::from_slice(&bytes?).with_context(|| format!("{} cannot be read", path.display())),
        }
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Vec<Adoption>) -> Result<T>) -> Result<T> {
        create_private_folder(&self.folder)?;
        let _lock = lock_file(&self.folder.join("lock"))?;
        let mut adoptions = self.adoptions()?;
        let result = change(&mut adoptions)?;
        replace_json(&self.folder.join("adopted.json"), &adoptions).map(|()| result)
    }

    pub fn keep_import(&self, artifact: &Artifact) -> Result<()> {
        let folder = self.folder.join("imports");
        create_private_folder(&folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(&artifact.bytes)?;
        Ok(file.persist(folder.join(format!("{}.json", artifact.id))).map(drop)?)
    }

    /// The id and content of each imported artifact.
    pub fn imports(&self) -> Vec<(String, Vec<u8>)> {
        let read = |path: PathBuf| {
            Some((path.file_name()?.to_str()?.strip_suffix(".json")?.to_owned(), std::fs::read(&path).ok()?))
        };
        files::list(&self.folder.join("imports")).filter_map(read).collect()
    }
}

/// This policy's adopted variants. If the store cannot be read, the run goes on without them.
pub fn overlays(loaded: &Loaded) -> Vec<Overlay> {
    let identity = super::identity(&loaded.name, &std::env::current_dir().unwrap_or_default());
    let adoptions = Home::locate().and_then(|home| Store::of(&home).adoptions());
    if let Err(error) = &adoptions {
        crate::os::stderr::print_message(format_args!("no variant is in force: {error:#}"));
    }
    let is_denied = |publisher: &String| loaded.policy.evolution.deny.iter().any(|denied| denied.0 == *publisher);
    let is_adopted = |adoption: &Adoption| {
        adoption.policy == identity
            && adoption.rollback.is_none()
            && !adoption.publisher.as_ref().is_some_and(is_denied)
    };
    let overlay = |Adoption { variant, .. }| Overlay { id: variant.id, scope: variant.scope, change: variant.change };
    adoptions.into_iter().flatten().filter(is_adopted).map(overlay).collect()
}
