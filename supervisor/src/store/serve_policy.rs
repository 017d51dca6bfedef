//! The file in which `serve` tells every run what binds it. It outlasts a crash of `serve`, and goes when `serve` is stopped.

use super::home::Home;
use anyhow::{Context, Result};
use loopwarden_policies::Loaded;
use loopwarden_probes::files;
use std::path::PathBuf;

fn path(home: &Home) -> PathBuf {
    home.state.join("serve-policy.json")
}

pub fn publish(home: &Home, loaded: &Loaded) -> Result<()> {
    let published = loaded.published();
    if files::read_json(&path(home)).as_ref() == Some(&published) {
        return Ok(());
    }
    files::replace_json(&path(home), &published).context("runs cannot be told of the policy")
}

pub fn withdraw(home: &Home) {
    let _ = std::fs::remove_file(path(home));
}

pub fn read(home: &Home) -> Result<Option<Loaded>> {
    let loaded = files::read_json(&path(home)).map(|stored| Loaded::from_json("serve", &stored));
    loaded.transpose().context("the policy of `serve` needs a newer loopwarden")
}
