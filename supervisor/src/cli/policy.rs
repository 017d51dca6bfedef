//! `policy`, and the options by which any command chooses one.

use super::{learning, print, sharing};
use crate::evolution::{self, Evolution};
use crate::link::home;
use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use clap::{Args, Subcommand};
use loopwarden_model::Opening;
use loopwarden_policies::{Loaded, PRESETS, Request, Surroundings};
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(Args, Clone, Default)]
pub struct Choice {
    /// A policy file, or a preset: default, overnight or ci [env: `LOOPWARDEN_POLICY`]
    #[arg(long, global = true, value_name = "FILE|PRESET")]
    policy: Option<PathBuf>,
    /// Set one key, such as stall.action=stop; may be repeated
    #[arg(long = "set", global = true, value_name = "KEY=VALUE")]
    sets: Vec<String>,
}

impl Choice {
    pub fn is_explicit(&self) -> bool {
        self.policy.is_some() || !self.sets.is_empty()
    }

    /// With a key that an option of its own has set.
    pub fn with(mut self, key: &str, value: Option<String>) -> Self {
        self.sets.extend(value.map(|value| format!("{key}={}", serde_json::Value::from(value))));
        self
    }

    fn name(&self) -> Option<PathBuf> {
        self.policy
            .clone()
            .or_else(|| std::env::var_os("LOOPWARDEN_POLICY").filter(|name| !name.is_empty()).map(PathBuf::from))
    }

    /// The options that make the same choice from any directory and environment.
    pub fn arguments(&self) -> Result<Vec<String>> {
        let is_preset = |name: &Path| PRESETS.iter().any(|(preset, _)| name == Path::new(preset));
        let name =
            self.name().map(|name| if is_preset(&name) { Ok(name) } else { std::path::absolute(name) }).transpose()?;
        let sets = self.sets.iter().map(|set| format!("--set={set}"));
        Ok(name.iter().map(|name| format!("--policy={}", name.display())).chain(sets).collect())
    }

    pub fn load_sets_alone(&self) -> Result<Loaded> {
        Ok(loopwarden_policies::load(&Request { sets: &self.sets, ..Request::default() })?)
    }

    /// `--set` alone changes the policy that a run had.
    pub fn load_in_place_of(&self, opening: &Opening) -> Result<Loaded> {
        if self.name().is_some() {
            return self.load();
        }
        let mut loaded = Loaded::thaw(&opening.policy_name, &opening.policy)?;
        self.sets.iter().try_for_each(|set| loaded.set(set))?;
        Ok(loaded)
    }

    /// With no `[[match]]` block applied.
    pub fn load(&self) -> Result<Loaded> {
        self.load_for(&Request::default())
    }

    /// With the blocks that hold where we are.
    pub fn load_here(&self) -> Result<Loaded> {
        let directory = std::env::current_dir().unwrap_or_default();
        let surroundings = Some(Surroundings { directory: &directory, variable: &crate::link::secrets::variable });
        self.load_reviewed(&Request { surroundings, ..Request::default() })
    }

    /// A variant that burns the error budget is rolled back first.
    pub fn load_reviewed(&self, request: &Request<'_>) -> Result<Loaded> {
        let loaded = self.load_for(request)?;
        let review = || Evolution::new(loaded.clone()).and_then(|evolution| evolution.review()).ok()?;
        let Some(summary) = (!loaded.variants.is_empty()).then(review).flatten() else { return Ok(loaded) };
        crate::voice::say(summary);
        self.load_for(request)
    }

    fn load_for(&self, request: &Request<'_>) -> Result<Loaded> {
        Ok(loopwarden_policies::load(&Request {
            user_file: home::user_policy(),
            policy: self.name().as_deref(),
            sets: &self.sets,
            overlays: Some(evolution::store::overlays),
            ..*request
        })?)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Say whether a policy is valid
    Check(Subject),
    /// Print every value in force, and where it came from
    Show(Subject),
    /// Start a policy file with every key explained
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
    Learning(learning::Command),
    #[command(flatten)]
    Sharing(sharing::Command),
}

#[derive(Args)]
pub struct Chosen {
    #[command(flatten)]
    pub choice: Choice,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Subject {
    /// A policy file or a preset [default: the policy that a run would get]
    #[arg(value_name = "FILE|PRESET", conflicts_with = "policy")]
    name: Option<PathBuf>,
    #[command(flatten)]
    chosen: Chosen,
}

impl Subject {
    fn load(&self) -> Result<Loaded> {
        Choice { policy: self.name.clone().or_else(|| self.chosen.choice.policy.clone()), ..self.chosen.choice.clone() }
            .load_here()
    }
}

pub fn execute(command: &Command) -> Result<()> {
    match command {
        Command::Check(subject) if subject.chosen.json => {
            let loaded = subject.load();
            let error = loaded.as_ref().err().map(ToString::to_string);
            print::json(&serde_json::json!({ "valid": error.is_none(), "error": error }))?;
            loaded.map(drop)
        }
        Command::Check(subject) => print::table([[format!("{} is a valid policy", subject.load()?.name)]]),
        Command::Show(subject) if subject.chosen.json => {
            let loaded = subject.load()?;
            let sources = loaded.settings.iter().map(|setting| (setting.key.clone(), setting.source.clone().into()));
            let sources: serde_json::Map<_, _> = sources.collect();
            print::json(&serde_json::json!({ "name": loaded.name, "values": loaded.freeze(), "sources": sources }))
        }
        Command::Show(subject) => {
            let settings = subject.load()?.settings.into_iter();
            print::table(
                settings
                    .map(|setting| [format!("{} = {}", setting.key, setting.value), format!("# {}", setting.source)]),
            )
        }
        Command::Learning(command) => learning::execute(command),
        Command::Sharing(command) => sharing::execute(command),
        Command::Init { file, preset } => init(file.as_deref(), preset),
        Command::Schema { .. } => print::json(&loopwarden_policies::json_schema()),
    }
}

fn init(file: Option<&Path>, preset: &str) -> Result<()> {
    let text = loopwarden_policies::starter(preset).context("no such preset")?;
    if file == Some(Path::new("-")) {
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    }
    let path =
        file.map(Path::to_owned).or_else(home::user_policy).context("neither HOME nor LOOPWARDEN_HOME is set")?;
    let write = || {
        path.parent().map(home::create_private_folder).transpose()?;
        std::fs::File::create_new(&path)?.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot create {}", path.display()))?;
    print::table([[format!("wrote {}", path.display())]])
}
