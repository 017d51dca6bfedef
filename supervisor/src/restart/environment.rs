//! Keeps the variables that decide which agent, endpoint and account a run uses, so that it is started again with them.
//!
//! Of a secret, only its name and a few digits of its digest are kept.

use crate::gateway;
use crate::store::home::{Folder, Home, create_once};
use anyhow::{Result, bail};
use loopwarden_model::{RunId, RunReport};
use loopwarden_probes::{agents, files, redact, steps};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

const FILE: &str = "environment.json";
const NAMES: [&str; 9] = [
    "PATH",
    "HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_STATE_HOME",
    "VIRTUAL_ENV",
    "NODE_EXTRA_CA_CERTS",
    "SSL_CERT_FILE",
    "CLOUD_ML_REGION",
];
const PROVIDER_PREFIXES: [&str; 5] = ["ANTHROPIC_", "OPENAI_", "GOOGLE_", "AWS_", "AZURE_"];
const ENDPOINT_ENDINGS: [&str; 3] = ["_BASE_URL", "_API_BASE", "_ENDPOINT"];

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kept {
    Value(String),
    SecretDigest(String),
}

type Environment = BTreeMap<String, Kept>;

fn is_endpoint(name: &str) -> bool {
    ENDPOINT_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

fn is_kept(name: &str) -> bool {
    NAMES.contains(&name)
        || PROVIDER_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || agents::PROFILES.iter().any(|profile| name.starts_with(profile.variable_prefix))
        || is_endpoint(name) && !name.starts_with("OTEL_")
        || name.ends_with("_API_KEY")
        || name.to_uppercase().ends_with("_PROXY")
}

/// A surrounding run's gateway and hooks end with it, so their variables count as what they replaced.
fn own_value(name: &str) -> Option<String> {
    gateway::own_variable(name, true)?.into_string().ok()
}

fn current() -> Environment {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(|name| is_kept(name));
    let keep = |name: String| {
        let value = own_value(&name)?;
        let is_secret = redact::is_secret_variable(&name, &value) || redact::text(&value) != value;
        Some((
            name,
            if is_secret { Kept::SecretDigest(steps::short_digest(value.as_bytes())) } else { Kept::Value(value) },
        ))
    };
    names.filter_map(keep).collect()
}

pub fn store(home: &Home, id: &RunId) -> Result<()> {
    create_once(&home.path(Folder::Runs, id).join(FILE), || Ok(serde_json::to_vec(&current())?))
}

/// Gives `command` the run's variables. Returns what the person should know about its secrets, which can only be ours.
pub fn restore(home: &Home, run: &RunReport, command: &mut Command) -> Result<Vec<String>> {
    let Some(then): Option<Environment> = files::read_json(&home.path(Folder::Runs, &run.id).join(FILE)) else {
        return Ok(Vec::new());
    };
    let (now, id, logins) = (current(), &run.id, agents::login_variables(run.agent));
    let names: BTreeSet<_> = then.keys().chain(now.keys()).collect();
    let other_endpoint = names.iter().find(|name| is_endpoint(name) && then.get(**name) != now.get(**name));
    gateway::undo_replaced(command);
    let mut remarks = Vec::new();
    for name in names.iter().copied() {
        let is_login = logins.contains(&name.as_str());
        match (then.get(name), now.get(name), other_endpoint) {
            (Some(Kept::Value(value)), ..) => drop(command.env(name, value)),
            (None, ..) => {
                command.env_remove(name);
                remarks
                    .extend(is_login.then(|| format!("it goes on without your {name}, which it did not have before")));
            }
            (old, new, _) if old == new => {}
            (_, None, _) if is_login || is_endpoint(name) => {
                bail!("run {id} had {name}, which is secret and was not stored; set it, or use `retry --current-env`")
            }
            (_, None, _) => remarks.push(format!("it goes on without {name}, which is secret and was not stored")),
            (_, Some(_), Some(endpoint)) => bail!(
                "run {id} had another {name} and another {endpoint}, and your secret is not sent to its endpoint; \
                set them as they were, or use `retry --current-env`"
            ),
            (_, Some(_), None) => {
                remarks.push(format!("it goes on with your {name}, which differs from the one it had"));
            }
        }
    }
    Ok(remarks)
}
