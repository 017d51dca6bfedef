//! Named tokens for the API. Only their digests are stored.

use super::home::{Home, create_private_folder, lock_file};
use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use loopwarden_probes::files;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Serialize, Deserialize)]
pub struct NamedToken {
    pub name: String,
    pub read_only: bool,
    pub created_at: Timestamp,
    digest: String,
}

fn path(home: &Home) -> PathBuf {
    home.state.join("tokens.json")
}

fn digest_of(token: &str) -> String {
    const_hex::encode(digest(&SHA256, token.as_bytes()))
}

pub fn all(home: &Home) -> Result<Vec<NamedToken>> {
    let read = || {
        anyhow::Ok(if path(home).try_exists()? {
            serde_json::from_slice(&std::fs::read(path(home))?)?
        } else {
            Vec::new()
        })
    };
    read().with_context(|| format!("cannot read {}", path(home).display()))
}

pub fn find(home: &Home, token: &str) -> Option<NamedToken> {
    all(home).ok()?.into_iter().find(|known| known.digest == digest_of(token))
}

fn change(home: &Home, change: impl FnOnce(&mut Vec<NamedToken>) -> Result<()>) -> Result<()> {
    create_private_folder(&home.state)?;
    let _lock = lock_file(&path(home).with_extension("lock"))?;
    let mut tokens = all(home)?;
    change(&mut tokens)?;
    files::replace_json(&path(home), &tokens)
}

/// Returns the token, which cannot be read again.
pub fn create(home: &Home, name: &str, read_only: bool) -> Result<String> {
    let token = super::secrets::random_token()?;
    change(home, |tokens| {
        ensure!(tokens.iter().all(|known| known.name != name), "there is a token called `{name}`; revoke it first");
        tokens.push(NamedToken {
            name: name.to_owned(),
            read_only,
            created_at: Timestamp::now(),
            digest: digest_of(&token),
        });
        Ok(())
    })?;
    Ok(token)
}

pub fn revoke(home: &Home, name: &str) -> Result<()> {
    change(home, |tokens| {
        let place = tokens.iter().position(|known| known.name == name);
        tokens.remove(
            place.with_context(|| format!("there is no token called `{name}`; `loopwarden token list` lists them"))?,
        );
        Ok(())
    })
}
