//! Chooses which changes a checkpoint takes.

use loopwarden_model::{LeftOut, Omission};
use loopwarden_policies::{CheckpointSettings, Globs};
use loopwarden_probes::worktree::{Change, ChangeKind};
use nix::unistd::{AccessFlags, access};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Untracked files with these names are never saved, since `git push --mirror` pushes the ref. `secrets.py` is saved.
const CREDENTIALS: &str = ".env .env.* *.env .envrc .dev.vars .netrc _netrc .npmrc .pypirc .pgpass .htpasswd .git-credentials
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *.pem *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.kdbx *.tfstate *.tfstate.* *.tfvars
    auth.json token.json *.token .token credentials secrets kubeconfig *.secret *[_-]{password,secret,token} service?account*.json client_secret*.json
    *credentials.{json,toml,yaml,yml,txt,ini,csv} {secret,secrets}.{json,toml,yaml,yml,txt,ini}
    **/.ssh/** **/.aws/** **/.gnupg/** **/.kube/config **/.docker/config.json";
const HARMLESS_EXTENSIONS: [&str; 4] = ["example", "sample", "template", "pub"];

static CREDENTIAL_NAMES: LazyLock<Globs> =
    LazyLock::new(|| Globs::new(CREDENTIALS.split_whitespace()).expect("the globs are valid"));

#[derive(Default)]
pub struct Selection {
    pub present: Vec<PathBuf>,
    pub missing: Vec<PathBuf>,
    /// Deletions that the user's index has already.
    staged_deletions: usize,
    pub left_out: Vec<LeftOut>,
}

impl Selection {
    pub fn of(changes: Vec<Change>, worktree: &Path, settings: &CheckpointSettings) -> Self {
        let mut selection = Self::default();
        for change in changes {
            let omission = omission(&change, worktree, settings);
            if let Some(reason) = omission {
                selection.left_out.push(LeftOut { path: change.path.display().to_string(), reason });
            }
            match (change.kind, omission) {
                (ChangeKind::Missing, _) => selection.missing.push(change.path),
                (ChangeKind::Unstaged, _) => selection.staged_deletions += 1,
                (_, None) => selection.present.push(change.path),
                (_, Some(_)) => {}
            }
        }
        selection
    }

    pub fn files(&self) -> usize {
        self.present.len() + self.missing.len() + self.staged_deletions
    }
}

fn omission(change: &Change, worktree: &Path, settings: &CheckpointSettings) -> Option<Omission> {
    let is_untracked = match change.kind {
        ChangeKind::Missing | ChangeKind::Unstaged => return None,
        ChangeKind::DirtySubmodule => return Some(Omission::NestedRepository),
        kind => kind == ChangeKind::Untracked,
    };
    let file = worktree.join(&change.path);
    let extension = change.path.extension().unwrap_or_default();
    let is_harmless = HARMLESS_EXTENSIONS.iter().any(|harmless| extension == *harmless);
    if is_untracked && !is_harmless && CREDENTIAL_NAMES.matches(&change.path) {
        return Some(Omission::Credential);
    }
    if is_untracked && settings.leave_out.matches(&change.path) {
        return Some(Omission::Policy);
    }
    let metadata = file.symlink_metadata().ok()?;
    if metadata.is_dir() {
        is_untracked.then_some(Omission::NestedRepository)
    } else if !(metadata.is_symlink() || metadata.is_file() && access(&file, AccessFlags::R_OK).is_ok()) {
        Some(Omission::Unreadable)
    } else {
        (is_untracked && metadata.len() > settings.max_file_size.0).then_some(Omission::TooLarge)
    }
}
