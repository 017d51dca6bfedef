//! Remembers that an agent CLI started well, so that its next start need not be traced.

use super::launch_snapshot::locate;
use super::{files_of, preflight};
use crate::agents;
use crate::files::{read_json, replace_json};
use loopwarden_model::AgentKind;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use xxhash_rust::xxh3::xxh3_64;

pub struct GoodStart {
    kind: AgentKind,
    binary: PathBuf,
    file: PathBuf,
}

impl GoodStart {
    /// `None` for other programs: that `python` started well says nothing of the next script, or of the files it needs.
    pub fn of(program: &OsStr, folder: &Path) -> Option<Self> {
        let kind = Some(agents::kind_of(program.as_ref())).filter(|kind| *kind != AgentKind::Custom)?;
        let binary = locate(program)?;
        let known_files = files_of(kind, &|name| std::env::var_os(name));
        let name = xxh3_64(format!("{:?}", (&binary, known_files)).as_bytes());
        Some(Self { kind, binary, file: folder.join(format!("{name:016x}.start.json")) })
    }

    /// A digest of the binary's version, the user, and who may open the known files. The CLI rewrites their content at will.
    fn conditions(&self) -> u64 {
        let version = self.binary.metadata().ok().map(|found| (found.len(), found.mtime()));
        let access = |path: &Path| path.metadata().ok().map(|found| (found.uid(), found.gid(), found.mode()));
        let known_files = files_of(self.kind, &|name| std::env::var_os(name));
        let accesses: Vec<_> = known_files.iter().flat_map(|file| file.ancestors()).map(access).collect();
        xxh3_64(format!("{:?}", (version, nix::unistd::geteuid(), nix::unistd::getegid(), accesses)).as_bytes())
    }

    fn is_recorded(&self) -> bool {
        read_json(&self.file) == Some(self.conditions())
    }

    /// Whether the last start went well, and nothing that it depended on has changed.
    pub fn still_holds(&self) -> bool {
        self.is_recorded() && preflight(self.kind, &|name| std::env::var_os(name)).is_empty()
    }

    pub(super) fn record(&self) {
        if !self.is_recorded() {
            let _ = replace_json(&self.file, &self.conditions());
        }
    }

    pub(super) fn forget(&self) {
        let _ = std::fs::remove_file(&self.file);
    }
}
