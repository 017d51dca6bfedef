//! A variant as it is shared: signed with Ed25519, and named by the SHA-256 of what is signed.

use super::store::Store;
use crate::store::home::create_once;
use anyhow::{Context, Result, anyhow, ensure};
use loopwarden_policies::Loaded;
use loopwarden_policies::evolution::{Comparison, Variant};
use ring::digest::{SHA256, digest};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub const MAX_SIZE: usize = 16 << 10;
pub const TOO_LARGE: &str = "it is over 16 KiB";
const FORMAT: u64 = 1;
const ID_SHOWN: usize = 12;

/// Field names here are public interface.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Body {
    format: u64,
    pub publisher: String,
    pub variant: Variant,
    /// The publisher's replay result. It is shown, and never relied on.
    pub replay: Option<Comparison>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope {
    body: Box<RawValue>,
    signature: Option<String>,
}

pub struct Artifact {
    pub id: String,
    pub body: Body,
    pub bytes: Vec<u8>,
}

pub struct Publisher(Ed25519KeyPair);

impl Publisher {
    /// The key is made on first use.
    pub fn own(store: &Store) -> Result<Self> {
        let path = store.folder.join("publisher.key");
        let random = ring::rand::SystemRandom::new();
        let generate = || Ed25519KeyPair::generate_pkcs8(&random).map_err(|_| anyhow!("cannot generate a signing key"));
        create_once(&path, generate)?;
        let key = Ed25519KeyPair::from_pkcs8(&std::fs::read(&path)?);
        key.map(Self).map_err(|why| anyhow!("{} is not a valid signing key: {why}", path.display()))
    }

    pub fn id(&self) -> String {
        const_hex::encode(self.0.public_key())
    }

    pub fn sign(&self, variant: Variant, replay: Option<Comparison>) -> Result<Artifact> {
        let body = Body { format: FORMAT, publisher: self.id(), variant, replay };
        let raw = serde_json::value::to_raw_value(&body)?;
        let id = id_of(&raw);
        let signature = Some(const_hex::encode(self.0.sign(raw.get().as_bytes())));
        Ok(Artifact { id, body, bytes: (serde_json::to_string(&Envelope { body: raw, signature })? + "\n").into() })
    }
}

fn id_of(body: &RawValue) -> String {
    const_hex::encode(digest(&SHA256, body.get().as_bytes()))
}

impl Artifact {
    /// Fails with the reason if this policy refuses the artifact. `name` is the id under which it was found.
    pub fn read(bytes: Vec<u8>, name: Option<&str>, loaded: &Loaded) -> Result<Self> {
        ensure!(bytes.len() <= MAX_SIZE, TOO_LARGE);
        let Envelope { body: raw, signature } =
            serde_json::from_slice(&bytes).context("it is not a policy artifact")?;
        let loose: serde_json::Value = serde_json::from_str(raw.get())?;
        let id = id_of(&raw);
        let format = &loose["format"];
        ensure!(*format == FORMAT, "it has format {format}, and this loopwarden reads format {FORMAT}");
        let signature = signature.filter(|signature| !signature.is_empty()).context("it is not signed")?;
        let [key, signature] = [loose["publisher"].as_str().unwrap_or_default(), &signature]
            .map(|hex| const_hex::decode(hex).unwrap_or_default());
        let verified = UnparsedPublicKey::new(&ED25519, &key).verify(raw.get().as_bytes(), &signature);
        ensure!(verified.is_ok(), "it was tampered with: its signature does not match");
        ensure!(name.is_none_or(|name| name == id), "it was tampered with: its content does not match its name");
        let body: Body = serde_json::from_str(raw.get()).context("it is not compatible")?;
        // Normalize the key, or a denied publisher could get through by writing it in capitals.
        let body = Body { publisher: const_hex::encode(key), ..body };
        let settings = &loaded.policy.evolution;
        ensure!(settings.deny.iter().all(|denied| denied.0 != body.publisher), "its publisher is in evolution.deny");
        let is_allowed = settings.allow.is_empty() || settings.allow.iter().any(|allowed| allowed.0 == body.publisher);
        ensure!(is_allowed, "its publisher is not in evolution.allow");
        body.variant.change.apply_to(loaded).map_err(|why| anyhow!(why))?;
        Ok(Self { id, body, bytes })
    }

    /// The variant, with an id taken from the digest so that the publisher cannot choose it.
    pub fn variant(&self) -> Variant {
        Variant { id: self.id[..ID_SHOWN].to_owned(), ..self.body.variant.clone() }
    }
}
