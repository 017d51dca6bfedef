//! `policy`: checks, shows and creates policies.

use super::policy_options::PolicyOptions;
use super::{policy_publishing, policy_tuning, print};
use crate::store::home;
use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};
use loopwarden_policies::{Loaded, PRESETS};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum Command {
    /// Say whether a policy is valid
    Check(NamedPolicy),
    /// Print every value in force, and where it came from
    Show(NamedPolicy),
    /// Create a policy file with every key explained
    Init {
        /// Where to write it, or - to print it [default: your own policy.toml]
        file: Option<PathBuf>,
        /// The preset to start from
        #[arg(long, default_value = "default", value_parser = PossibleValuesParser::new(PRESETS.map(|(name, _)| name)))]
        preset: String,
    },
    /// Print the JSON Schema of policy files, for editors
    Schema {
        /// Accepted for symmetry; the schema is always JSON
        #[arg(long, hide = true)]
        json: bool,
    },
    #[command(flatten)]
    Tuning(policy_tuning::Command),
    #[command(flatten)]
    Publishing(policy_publishing::Command),
}

#[derive(Args)]
pub struct PolicyArgs {
    #[command(flatten)]
    pub policy: PolicyOptions,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct NamedPolicy {
    /// A policy file or a preset [default: the policy that a run would get]
    #[arg(value_name = "FILE|PRESET", conflicts_with = "policy")]
    name: Option<PathBuf>,
    #[command(flatten)]
    args: PolicyArgs,
}

impl NamedPolicy {
    fn load(&self) -> Result<Loaded> {
        self.args.policy.clone().or_named(self.name.clone()).load_here()
    }

    /// With no name it is the policy that a run would get, so what `serve` requires is applied.
    fn in_force(&self) -> Result<Loaded> {
        if self.name.is_some() {
            self.load()
        } else {
            super::run::bind(self.load()?, home::Home::locate().ok().as_ref(), false)
        }
    }
}

pub fn execute(command: &Command) -> Result<()> {
    match command {
        Command::Check(named) if named.args.json => {
            let loaded = named.load();
            let error = loaded.as_ref().err().map(ToString::to_string);
            print::json(&serde_json::json!({ "valid": error.is_none(), "error": error }))?;
            loaded.map(drop)
        }
        Command::Check(named) => print::line(format!("{} is a valid policy", named.load()?.name)),
        Command::Show(named) if named.args.json => {
            let loaded = named.in_force()?;
            let sources = loaded.settings.iter().map(|setting| (setting.key.clone(), setting.source.clone().into()));
            let sources: serde_json::Map<_, _> = sources.collect();
            print::json(&serde_json::json!({ "name": loaded.name, "values": loaded.to_json(), "sources": sources }))
        }
        Command::Show(named) => {
            let settings = named.in_force()?.settings.into_iter();
            print::table(settings.map(|row| [format!("{} = {}", row.key, row.value), format!("# {}", row.source)]))
        }
        Command::Tuning(command) => policy_tuning::execute(command),
        Command::Publishing(command) => policy_publishing::execute(command),
        Command::Init { file, preset } => init(file.as_deref(), preset),
        Command::Schema { .. } => print::json(&loopwarden_policies::json_schema()),
    }
}

fn init(file: Option<&Path>, preset: &str) -> Result<()> {
    let text = loopwarden_policies::starter_file(preset).context("no such preset")?;
    if file == Some(Path::new("-")) {
        return print::raw(text);
    }
    let path =
        file.map(Path::to_owned).or_else(home::user_policy).context("neither HOME nor LOOPWARDEN_HOME is set")?;
    create_file(&path, &text)?;
    print::line(format!("wrote {}", path.display()))
}

/// Never overwrites. Only its user can read the file, since a notifier's URL is a secret.
pub fn create_file(path: &Path, text: &str) -> Result<()> {
    let write = || {
        if let Some(folder) = path.parent() {
            home::create_private_folder(folder)?;
        }
        std::fs::File::options().write(true).create_new(true).mode(0o600).open(path)?.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot create {}", path.display()))
}
