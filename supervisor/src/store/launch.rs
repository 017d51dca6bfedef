//! Keeps a run's original command line, policy and task, so that `retry` and `reply` run what the user wrote.
//!
//! The journal has only their redacted forms, and redaction also hides text that merely looks like a secret. Where
//! the two differ, the originals are stored encrypted, so a run's folder can be copied or searched without leaking one.

use super::home::{Folder, Home, create_once};
use super::journal;
use anyhow::{Context, Result, anyhow};
use loopwarden_model::{Opening, RunId};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::rand::{SystemRandom, generate};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

const REDACTED: &str = "[redacted]";
const LAUNCH_FILE: &str = "launch.enc";
const TASK_FILE: &str = "task.enc";
const INPUT_FILE: &str = "input.enc";

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<OsString>,
    pub policy_name: String,
    pub policy: serde_json::Value,
}

fn key(home: &Home) -> Result<LessSafeKey> {
    let path = home.state.join("launch.key");
    create_once(&path, || {
        Ok(generate::<[u8; 32]>(&SystemRandom::new()).map_err(|_| anyhow!("no random numbers"))?.expose())
    })?;
    let key = UnboundKey::new(&CHACHA20_POLY1305, &std::fs::read(&path)?);
    Ok(LessSafeKey::new(key.map_err(|_| anyhow!("{} is damaged", path.display()))?))
}

fn encrypt(home: &Home, id: &RunId, file: &str, value: &impl Serialize) -> Result<()> {
    let nonce = generate::<[u8; NONCE_LEN]>(&SystemRandom::new()).map_err(|_| anyhow!("no random numbers"))?.expose();
    let mut bytes = serde_json::to_vec(value)?;
    let sealed = key(home)?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut bytes);
    sealed.map_err(|_| anyhow!("it cannot be encrypted"))?;
    create_once(&home.path(Folder::Runs, id).join(file), || Ok([&nonce[..], &bytes].concat()))
}

fn decrypt<T: DeserializeOwned>(home: &Home, id: &RunId, file: &str) -> Result<T> {
    let mut bytes = std::fs::read(home.path(Folder::Runs, id).join(file))?;
    let (nonce, sealed) = bytes.split_first_chunk_mut().context("it is cut short")?;
    let plain = key(home)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed);
    Ok(serde_json::from_slice(plain.map_err(|_| anyhow!("it does not match the key"))?)?)
}

/// Keeps a first prompt that the command line does not hold, such as one from standard input.
pub fn store_task(home: &Home, id: &RunId, task: &str) -> Result<()> {
    encrypt(home, id, TASK_FILE, &task)
}

pub fn read_task(home: &Home, id: &RunId) -> Option<String> {
    decrypt(home, id, TASK_FILE).ok()
}

/// Keeps the standard input of a detached run.
pub fn store_input(home: &Home, id: &RunId, input: &str) -> Result<()> {
    encrypt(home, id, INPUT_FILE, &input)
}

pub fn read_input(home: &Home, id: &RunId) -> Option<String> {
    decrypt(home, id, INPUT_FILE).ok()
}

impl Launch {
    fn as_journalled(opening: &Opening) -> Self {
        let command = opening.command.iter().map(Into::into).collect();
        Self { command, policy_name: opening.policy_name.clone(), policy: opening.policy.clone() }
    }

    /// What redaction has hidden among the commands that a run starts, if anything.
    fn redacted_part(&self) -> Option<String> {
        let in_command = self.command.iter().any(|word| word.to_string_lossy().contains(REDACTED));
        let key =
            ["verify", "health", "mediator"].into_iter().find(|key| self.policy[key].to_string().contains(REDACTED));
        in_command.then(|| "its command line".to_owned()).or(key.map(|key| format!("its policy's `{key}`")))
    }

    pub fn store(&self, home: &Home, opening: &Opening) -> Result<()> {
        if *self == Self::as_journalled(opening) && self.redacted_part().is_none() {
            return Ok(());
        }
        encrypt(home, &opening.id, LAUNCH_FILE, self)
    }

    /// Fails rather than return a command that differs from the user's.
    pub fn read(home: &Home, id: &RunId) -> Result<Self> {
        decrypt(home, id, LAUNCH_FILE).or_else(|_| {
            let journalled = Self::as_journalled(&journal::opening(&home.journal(id))?);
            match journalled.redacted_part() {
                Some(part) => Err(anyhow!(
                    "run {id} cannot be started again: {part} was stored only in redacted form. Start it with `loopwarden run`."
                )),
                None => Ok(journalled),
            }
        })
    }
}
