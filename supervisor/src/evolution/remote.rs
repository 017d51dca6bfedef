//! A git remote's `loopwarden` branch, which holds one file for each artifact. Nothing from it is ever checked out.

use super::Evolution;
use super::artifact::{Artifact, MAX_SIZE, TOO_LARGE};
use crate::store::home::{create_private_folder, lock_file};
use anyhow::{Context, Result, anyhow, ensure};
use loopwarden_probes::{command, worktree};
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const BRANCH: &str = "refs/heads/loopwarden";
const GIT_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_FILES: usize = 2000;
const PUSH_TRIES: usize = 5;

pub struct Remote {
    url: String,
    /// A local bare repository that the branch is fetched into.
    cache: PathBuf,
    _lock: File,
}

impl Remote {
    pub fn of(Evolution { store, loaded, .. }: &Evolution) -> Result<Self> {
        let url = loaded.policy.evolution.remote.0.as_ref();
        let url = url.context("there is no remote; set evolution.remote to a git URL or path")?;
        let url = std::fs::canonicalize(url).map_or_else(|_| url.clone(), |path| path.display().to_string());
        let cache = store.folder.join("remote.git");
        create_private_folder(&cache)?;
        let lock = lock_file(&store.folder.join("remote.lock"))?;
        let remote = Self { url, cache, _lock: lock };
        remote.git(&["init", "-q", "--bare"], b"").map(|_| remote)
    }

    fn git(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut git = worktree::git(&self.cache);
        git.args(["--git-dir=.", "-c", "user.name=loopwarden", "-c", "user.email=loopwarden@localhost"]);
        command::output(git.args(arguments), input, Instant::now() + GIT_TIMEOUT)
    }

    fn git_text(&self, arguments: &[&str], input: &[u8]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.git(arguments, input)?).trim().to_owned())
    }

    /// Returns whether the remote has the branch.
    fn fetch(&self) -> Result<bool> {
        let listing = self.git(&["ls-remote", "--", &self.url, BRANCH], b"").context("the remote cannot be reached")?;
        let has_branch = !listing.is_empty();
        if has_branch {
            self.git(&["fetch", "-q", "--no-tags", "--", &self.url, &format!("+{BRANCH}:{BRANCH}")], b"")?;
        }
        Ok(has_branch)
    }

    /// Each file's content, with the id that its name claims.
    pub fn files(&self) -> Result<Vec<(String, Result<Vec<u8>>)>> {
        let listing = if self.fetch()? { self.git_text(&["ls-tree", "--long", BRANCH], b"")? } else { String::new() };
        ensure!(listing.lines().count() <= MAX_FILES, "the remote holds over {MAX_FILES} files");
        let read = |line: &str| {
            let [_, "blob", object, size, name] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            let is_small = size.parse().is_ok_and(|size: usize| size <= MAX_SIZE);
            let id = name.strip_suffix(".json")?.to_owned();
            Some((id, if is_small { self.git(&["cat-file", "blob", object], b"") } else { Err(anyhow!(TOO_LARGE)) }))
        };
        Ok(listing.lines().filter_map(read).collect())
    }

    /// Tries again if someone else pushes first.
    pub fn publish(&self, artifact: &Artifact) -> Result<()> {
        let blob = self.git_text(&["hash-object", "-w", "--stdin"], &artifact.bytes)?;
        let entry = format!("100644 blob {blob}\t{}.json", artifact.id);
        let push = || {
            let parent: &[&str] = if self.fetch()? { &["-p", BRANCH] } else { &[] };
            let listing = if parent.is_empty() { String::new() } else { self.git_text(&["ls-tree", BRANCH], b"")? };
            if listing.lines().any(|line| line == entry) {
                return Ok(());
            }
            let others = listing.lines().filter(|line| !line.ends_with(&format!("\t{}.json", artifact.id)));
            let tree =
                self.git_text(&["mktree"], others.chain([entry.as_str()]).collect::<Vec<_>>().join("\n").as_bytes())?;
            let commit_tree = [&["commit-tree", "--no-gpg-sign", "-m", "Publish a variant"], parent, &[&tree]].concat();
            let commit = self.git_text(&commit_tree, b"")?;
            self.git(&["push", "-q", "--", &self.url, &format!("{commit}:{BRANCH}")], b"").map(drop)
        };
        (1..PUSH_TRIES).fold(push(), |pushed, _| pushed.or_else(|_| push()))
    }
}
