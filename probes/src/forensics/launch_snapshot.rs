//! Records the program and variables of a task's last good run, to show what has changed when a run fails.

use crate::files::{read_json, replace_json};
use loopwarden_model::{Basis, Confidence, Finding, FindingKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const NAMES_LISTED: usize = 12;

/// The file that `program` names, through PATH and links.
pub fn locate(program: &OsStr) -> Option<PathBuf> {
    which::which(program).ok()?.canonicalize().ok()
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct LaunchSnapshot {
    binary: String,
    /// The binary's size and modification time.
    stamp: (u64, i64),
    version: Option<String>,
    /// Names only.
    variables: BTreeSet<String>,
}

impl LaunchSnapshot {
    pub fn of(program: &OsStr, version: Option<String>) -> Self {
        let binary = locate(program).unwrap_or_default();
        let stamp = binary.metadata().map(|found| (found.len(), found.mtime())).unwrap_or_default();
        let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
        let variables = names.filter(|name| !matches!(&**name, "_" | "OLDPWD")).collect();
        Self { binary: binary.display().to_string(), stamp, version, variables }
    }

    pub fn store(&self, file: &Path) -> anyhow::Result<()> {
        if read_json::<Self>(file).as_ref() == Some(self) { Ok(()) } else { replace_json(file, self) }
    }

    pub fn changes_since(&self, file: &Path) -> Vec<Finding> {
        let Some(good) = read_json::<Self>(file) else { return Vec::new() };
        let list = |these: &Self, others: &Self, verb: &str| {
            let names: Vec<_> = these.variables.difference(&others.variables).take(NAMES_LISTED).cloned().collect();
            (!names.is_empty()).then(|| format!("these variables are {verb}: {}", names.join(", ")))
        };
        let binary = if self.binary == good.binary {
            (self.stamp != good.stamp).then(|| format!("{} was replaced", self.binary))
        } else {
            let now = if self.binary.is_empty() { "missing" } else { &self.binary };
            Some(format!("the program is {now}, and was {}", good.binary))
        };
        let versions = self.version.as_ref().zip(good.version.as_ref()).filter(|(now, before)| now != before);
        let changes = [
            binary,
            versions.map(|(now, before)| format!("the version is {now}, and was {before}")),
            list(&good, self, "gone"),
            list(self, &good, "new"),
        ];
        let finding = |change| {
            Finding::new(FindingKind::Changed, Basis::Observed, format!("since the task's last good run, {change}"))
                .with(Confidence::Low)
        };
        changes.into_iter().flatten().map(finding).collect()
    }
}
