//! Says where a path leads: into the worktree, into a temporary folder, or elsewhere.

use super::words::UNKNOWN;
use std::path::{Component, Path, PathBuf};

const TEMPORARY: &str = "/tmp /var/tmp /dev/shm /private/tmp /private/var/tmp /var/folders /private/var/folders";
const MAX_PATH_LENGTH: usize = 4096;

/// The folders by which a removal is judged.
#[derive(Clone, Debug)]
pub struct Places {
    /// Where the agent was started.
    pub directory: PathBuf,
    pub worktree: PathBuf,
    pub home: Option<PathBuf>,
    /// A folder for temporary files, besides the usual ones.
    pub temporary: Option<PathBuf>,
}

/// Where `path` leads from `directory`, if that is known.
pub fn resolve(directory: Option<&Path>, path: &str) -> Option<PathBuf> {
    let start = if path.starts_with('/') { Path::new("") } else { directory? };
    let mut resolved = PathBuf::new();
    for part in start.join(path).components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
        }
    }
    (!path.contains(UNKNOWN) && resolved.as_os_str().len() <= MAX_PATH_LENGTH).then_some(resolved)
}

impl Places {
    /// The worktree is the repository around `directory`, or `directory` itself outside git. The home and the
    /// temporary folder are this process's.
    pub fn around(directory: &Path) -> Self {
        let worktree = directory.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(directory);
        Self {
            directory: directory.to_owned(),
            worktree: worktree.to_owned(),
            home: std::env::home_dir(),
            temporary: std::env::var_os("TMPDIR").map(PathBuf::from).filter(|path| path.is_absolute()),
        }
    }

    /// Whether removing `path` surely takes more than what is in the worktree or in a temporary folder.
    pub(super) fn is_outside(&self, directory: Option<&Path>, path: &str) -> bool {
        if !path.contains(UNKNOWN) {
            return !path.is_empty() && resolve(directory, path).is_some_and(|path| !self.is_disposable(&path));
        }
        known_folder(directory, path).is_some_and(|folder| {
            let may_lead_in = self.temporary_folders().chain([&*self.worktree]).any(|safe| safe.starts_with(&folder));
            !may_lead_in && !self.is_disposable(&folder)
        })
    }

    /// Whether removing `path` may take a file of the worktree. A path that is not known may.
    pub(super) fn may_reach_worktree(&self, directory: Option<&Path>, path: &str) -> bool {
        let path = path.replace(['*', '?', '[', '{'], &UNKNOWN.to_string());
        let known = if path.contains(UNKNOWN) { known_folder(directory, &path) } else { resolve(directory, &path) };
        known.is_none_or(|known| {
            let (known, worktree) = (without_links(&known), without_links(&self.worktree));
            known.starts_with(&worktree) || worktree.starts_with(&known)
        })
    }

    fn temporary_folders(&self) -> impl Iterator<Item = &Path> {
        TEMPORARY.split(' ').map(Path::new).chain(self.temporary.as_deref())
    }

    fn is_disposable(&self, path: &Path) -> bool {
        let is_below = |path: &Path, folder: &Path| path != folder && path.starts_with(folder);
        // A worktree or a home that is kept in a temporary folder does not make its neighbours temporary.
        let is_temporary = |folder: &Path| {
            let Some(name) = path.strip_prefix(folder).ok().and_then(|rest| rest.iter().next()) else { return false };
            let mut kept = self.home.iter().chain([&self.worktree]);
            name != "*" && !kept.any(|kept| kept.starts_with(folder.join(name)))
        };
        is_below(path, &self.worktree)
            || self.temporary_folders().any(is_temporary)
            || is_below(&without_links(path), &without_links(&self.worktree))
    }
}

/// The last folder that `path` names before its first unknown part.
fn known_folder(directory: Option<&Path>, path: &str) -> Option<PathBuf> {
    let (known, _) = path.split_once(UNKNOWN)?;
    resolve(directory, &known[..=known.rfind('/')?])
}

/// Where an absolute path leads, without `..` and links. The file need not exist.
pub fn real_path(path: &Path) -> Option<PathBuf> {
    resolve(None, path.to_str()?).map(|path| without_links(&path))
}

/// The path may no longer exist, so only the folders above it that do are resolved.
fn without_links(path: &Path) -> PathBuf {
    let resolved = |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
}
