//! Lists a worktree's uncommitted changes, and says which of them a checkpoint may not take.

use super::restore::{SUBMODULE_MODE, index_entries};
use anyhow::Result;
use loopwarden_model::Omission;
use loopwarden_policies::{CheckpointSettings, Globs};
use loopwarden_probes::command;
use loopwarden_probes::worktree::{self, Change, ChangeKind, Status};
use nix::unistd::{AccessFlags, access};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Instant;

/// No change to a file with one of these names is saved, since `git push --mirror` pushes the refs.
const CREDENTIALS: &str = ".env .env[._~-]* .env[0-9]* {#,.}.env* .env{local,prod,production,dev,test,staging}
    .dev.vars .dev.vars.* .netrc _netrc .pypirc .pgpass .my.cnf .mylogin.cnf .s3cfg .boto .git-credentials .vault-token
    id_{rsa,dsa,ecdsa,ed25519}* **/.aws/credentials **/.gnupg/** **/.kube/config";
/// Projects also commit harmless files with these names, so they count only if HEAD lacks the file.
const LIKELY_CREDENTIALS: &str = "*.env *.env.{local,prod,production,dev,development,staging} env.{local,prod,production,dev,development,staging}
    .envrc .envrc.* .flaskenv .npmrc .htpasswd .dockercfg .secrets .vault[_-]pass* *.pem *.key *.p8 *.p12 *.pfx *.ppk *.jks
    *.keystore *.keytab *.kdbx *.ovpn *.tfstate *.tfstate.* *.tfvars *.tfvars.json *_{rsa,dsa,ecdsa,ed25519} auth.json token.json
    *.token .token credentials secrets kubeconfig *.kubeconfig *.secret *[_-]{password,secret,token} service?account*.json
    client_secret*.json *credentials.{json,toml,yaml,yml,txt,ini,csv} {secret,secrets}.{json,toml,yaml,yml,txt,ini}
    **/.ssh/** **/.aws/** **/.envs/** **/.docker/config.json";
const HARMLESS_ENDINGS: [&str; 5] = ["example", "sample", "template", ".dist", ".pub"];
const BACKUP_ENDINGS: [&str; 6] = ["~", ".bak", ".backup", ".old", ".orig", ".save"];

static CREDENTIAL_NAMES: LazyLock<[Globs; 2]> = LazyLock::new(|| {
    [CREDENTIALS, LIKELY_CREDENTIALS].map(|names| Globs::new(names.split_whitespace()).expect("the globs are valid"))
});

/// Reads the status even where one file's clean filter, or one broken submodule, makes `git status` fail or hang.
pub fn status(folder: &Path, deadline: Instant) -> Result<Status> {
    let half_time = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
    if let Ok(status) = worktree::status_with(folder, &[], &["--ignore-submodules=none"], half_time) {
        return Ok(status);
    }
    let git = |arguments: &[&str]| command::output(worktree::git(folder).args(arguments), b"", deadline);
    let keys = String::from_utf8_lossy(&git(&["config", "--list", "--name-only"])?).into_owned();
    let no_filters: Vec<_> =
        keys.lines().filter(|key| key.starts_with("filter.")).map(|key| format!("{key}=")).collect();
    let mut status = worktree::status_with(folder, &no_filters, &["--ignore-submodules=all"], deadline)?;
    for (path, version) in index_entries(&git(&["ls-files", "--stage", "-z"])?) {
        if version.0 == SUBMODULE_MODE && folder.join(&path).join(".git").exists() {
            status.changes.push(Change { path, kind: ChangeKind::DirtySubmodule, committed: Some(version) });
        }
    }
    Ok(status)
}

/// Why the file's content must stay out of checkpoints, even if it is staged. `path` is from the run's worktree.
pub fn withheld(change: &Change, path: &Path, settings: &CheckpointSettings) -> Option<Omission> {
    let is_new = change.committed.is_none();
    if is_credential(path, is_new) {
        return Some(Omission::Credential);
    }
    (is_new && settings.leave_out.matches(path)).then_some(Omission::Policy)
}

fn is_credential(path: &Path, is_new: bool) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    let original = BACKUP_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
    let [certain, likely] = &*CREDENTIAL_NAMES;
    !HARMLESS_ENDINGS.iter().any(|ending| original.ends_with(ending))
        && (certain.matches(original.as_ref()) || is_new && likely.matches(original.as_ref()))
}

/// Why git should not be asked to read the file.
pub fn unfit(change: &Change, file: &Path, settings: &CheckpointSettings) -> Option<Omission> {
    let metadata = file.symlink_metadata().ok().filter(|found| !found.is_dir())?;
    if !(metadata.is_symlink() || metadata.is_file() && access(file, AccessFlags::R_OK).is_ok()) {
        return Some(Omission::Unreadable);
    }
    (change.kind == ChangeKind::Untracked && metadata.len() > settings.max_file_size.0).then_some(Omission::TooLarge)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_told_from_code_by_name() {
        let always = ".env api/.env .ENV .env-prod .env_prod .env.local .env~ .env.bak .env2 ..env.swp #.env# .envprod
            .dev.vars.staging .netrc.old keys/id_ed25519 .my.cnf";
        let when_new =
            "prod.env app.env.local env.production .envrc server.key server.key.bak deploy_rsa locales/auth.json
            .envs/.production/.django secrets.yaml~";
        let never = ".env.example .env-sample .env.dist .env.example.bak id_rsa.pub secrets.py env.py vite.env.d.ts
            .environment.md .envoy.yaml src/env/mod.rs";
        for (names, expected) in [(always, [true, true]), (when_new, [true, false]), (never, [false, false])] {
            for name in names.split_whitespace() {
                assert_eq!([true, false].map(|is_new| is_credential(name.as_ref(), is_new)), expected, "{name}");
            }
        }
    }
}
