//! `[[match]]` blocks: settings that apply only to some runs.

use super::units::Globs;
use schemars::JsonSchema;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::Path;

/// Where a run is started.
#[derive(Clone, Copy)]
pub struct MatchContext<'a> {
    pub directory: &'a Path,
    pub variable: &'a dyn Fn(&str) -> Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
struct Pattern(Globs);

impl TryFrom<String> for Pattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Globs::new([text.trim_end_matches('/')]).map(Self)
    }
}

/// Settings for the runs that meet all its conditions.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Match {
    /// A glob on the run's directory or any parent: its whole path, its path from `~`, or its name.
    directory: Option<Pattern>,
    /// A glob on the run's label.
    label: Option<Pattern>,
    /// Globs on the values of environment variables.
    #[serde(default)]
    env: BTreeMap<String, Pattern>,
    /// Policy keys to set for the matching runs.
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    pub(super) set: toml::Table,
}

impl Match {
    pub(super) fn applies(&self, MatchContext { directory, variable }: MatchContext<'_>, label: &str) -> bool {
        let from_home = variable("HOME").and_then(|home| Some(Path::new("~").join(directory.strip_prefix(home).ok()?)));
        let mut folders = directory.ancestors().chain(from_home.iter().flat_map(|path| path.ancestors()));
        self.directory.as_ref().is_none_or(|wanted| folders.any(|folder| wanted.0.matches(folder)))
            && self.label.as_ref().is_none_or(|wanted| wanted.0.matches_text(label))
            && self.env.iter().all(|(name, wanted)| variable(name).is_some_and(|value| wanted.0.matches_text(&value)))
    }
}
