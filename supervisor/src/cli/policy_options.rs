//! The `--policy` and `--set` options, and loading the policy that they name.

use crate::evolution::{self, Evolution};
use crate::store::home;
use anyhow::Result;
use clap::Args;
use loopwarden_model::Opening;
use loopwarden_policies::{Loaded, MatchContext, PRESETS, Request};
use std::path::{Path, PathBuf};

#[derive(Args, Clone, Default)]
pub struct PolicyOptions {
    /// A policy file, or a preset: default, overnight or ci [env: `LOOPWARDEN_POLICY`]
    #[arg(long, global = true, value_name = "FILE|PRESET")]
    policy: Option<PathBuf>,
    /// Set one key, such as stall.action=stop; may be repeated
    #[arg(long = "set", global = true, value_name = "KEY=VALUE")]
    sets: Vec<String>,
}

impl PolicyOptions {
    pub fn is_explicit(&self) -> bool {
        self.policy.is_some() || !self.sets.is_empty()
    }

    /// Adds a key that has its own flag, such as `--listen`.
    pub fn with(mut self, key: &str, value: Option<String>) -> Self {
        self.sets.extend(value.map(|value| format!("{key}={}", serde_json::Value::from(value))));
        self
    }

    /// For a command that also takes the policy as an argument.
    pub fn or_named(self, name: Option<PathBuf>) -> Self {
        Self { policy: self.policy.or(name), ..self }
    }

    fn name(&self) -> Option<PathBuf> {
        let from_environment = || std::env::var_os("LOOPWARDEN_POLICY").filter(|name| !name.is_empty());
        self.policy.clone().or_else(|| from_environment().map(PathBuf::from))
    }

    /// Arguments that select the same policy from any directory and environment.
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

    /// The policy for replaying a run. Without `--policy`, this is the run's own policy with `--set` applied.
    pub fn load_for_replay(&self, opening: &Opening) -> Result<Loaded> {
        if self.name().is_some() {
            return self.load();
        }
        let mut loaded = Loaded::from_json(&opening.policy_name, &opening.policy)?;
        self.sets.iter().try_for_each(|set| loaded.set(set))?;
        Ok(loaded)
    }

    /// Loads the policy with no `[[match]]` block applied.
    pub fn load(&self) -> Result<Loaded> {
        self.load_for(&Request::default())
    }

    /// Loads the policy with the `[[match]]` blocks for the current directory and environment.
    pub fn load_here(&self) -> Result<Loaded> {
        let directory = std::env::current_dir().unwrap_or_default();
        let match_context = Some(MatchContext { directory: &directory, variable: &crate::store::secrets::variable });
        self.load_reviewed(&Request { match_context, ..Request::default() })
    }

    /// Loads the policy, first rolling back a variant that burns the error budget.
    pub fn load_reviewed(&self, request: &Request<'_>) -> Result<Loaded> {
        let loaded = self.load_for(request)?;
        if loaded.variants.is_empty() {
            return Ok(loaded);
        }
        crate::recovery::close_lost_runs();
        if let Ok(Some(summary)) = Evolution::new(loaded.clone()).and_then(|evolution| evolution.review()) {
            crate::os::stderr::print_message(summary);
            return self.load_for(request);
        }
        Ok(loaded)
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
