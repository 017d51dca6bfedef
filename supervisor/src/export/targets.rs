//! The collectors that runs have named, kept so that a later daemon can finish an earlier one's work.
//!
//! A collector whose settings hold a secret is not kept. Its exports wait for `serve`, or for a run with the same
//! settings.

use crate::store::home::{Home, create_private_folder};
use anyhow::Result;
use loopwarden_telemetry::otlp::Target;
use std::path::PathBuf;
use std::time::Duration;

const KEPT_FOR: Duration = Duration::from_hours(7 * 24);

fn folder(home: &Home) -> PathBuf {
    home.state.join("collectors")
}

pub fn keep(home: &Home, target: &Target) -> Result<()> {
    if !target.may_hold_a_secret() {
        create_private_folder(&folder(home))?;
        loopwarden_probes::files::replace_json(&folder(home).join(target.digest()), target)?;
    }
    Ok(())
}

pub fn kept(home: &Home) -> Vec<Target> {
    let read = |file: std::fs::DirEntry| {
        if file.metadata().ok()?.modified().ok()?.elapsed().is_ok_and(|age| age > KEPT_FOR) {
            std::fs::remove_file(file.path()).ok()?;
        }
        loopwarden_probes::files::read_json(&file.path())
    };
    std::fs::read_dir(folder(home)).into_iter().flatten().flatten().filter_map(read).collect()
}
