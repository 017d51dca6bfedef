//! Saves and restores permissions, of which git knows only whether a file is executable.

use loopwarden_model::StoredPath;
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// `None` for a symbolic link, which has no permissions of its own.
fn mode(path: &Path) -> Option<u32> {
    path.symlink_metadata().ok().filter(|found| !found.is_symlink()).map(|found| found.permissions().mode() & 0o777)
}

fn with_folders(files: &[PathBuf]) -> BTreeSet<&Path> {
    files.iter().flat_map(|file| file.ancestors()).filter(|path| !path.as_os_str().is_empty()).collect()
}

/// The permissions of these files and their folders, where they are not the usual ones.
pub fn unusual(worktree: &Path, files: &[PathBuf]) -> Vec<(StoredPath, u32)> {
    let read = |path: &Path| Some((StoredPath(path.to_owned()), mode(&worktree.join(path))?));
    with_folders(files).into_iter().filter_map(read).filter(|(_, mode)| ![0o644, 0o755].contains(mode)).collect()
}

/// Calls `write`, which has git replace `files`, and then sets their permissions and those of any new folder.
/// `saved` is by absolute path. A file that is private now stays private.
pub fn keeping(
    worktree: &Path,
    files: &[PathBuf],
    saved: &HashMap<PathBuf, u32>,
    write: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let paths = with_folders(files).into_iter().map(|path| worktree.join(path));
    let before: Vec<_> = paths.filter(|path| !path.is_dir()).map(|path| (mode(&path), path)).collect();
    let written = write();
    // Files go before their folders, which may be closed to us afterwards.
    let set = before.into_iter().rev().try_for_each(|(old, path)| {
        let Some(new) = mode(&path) else { return io::Result::Ok(()) };
        let is_private = |mode: &u32| mode.trailing_zeros() >= 6;
        let Some(wanted) = old.filter(is_private).or(saved.get(&path).copied()).or(old) else { return Ok(()) };
        let wanted = match (new & 0o100, wanted & 0o100) {
            (0, 0o100) => wanted & 0o666,
            (0o100, 0) => wanted | (wanted & 0o444) >> 2,
            _ => wanted,
        };
        if wanted == new { Ok(()) } else { fs::set_permissions(path, Permissions::from_mode(wanted)) }
    });
    written.and(set.map_err(Into::into))
}
