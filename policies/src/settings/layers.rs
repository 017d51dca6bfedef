//! Turns a preset, files and `--set` into one policy, and remembers where each value came from.
//!
//! Every key is checked as it is applied, so a mistake is reported at the line that made it.

use super::escalation::Verify;
use super::files::{Layers, flatten, parse_set};
use super::matches::MatchContext;
use super::schema::Policy;
use super::{presets, suggest};
use crate::evolution::{self, Overlay};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::{Path, PathBuf};
use toml::{Table, Value};

/// The layers above the preset, weakest first.
#[derive(Default)]
pub struct Request<'a> {
    /// The user's own policy file, which need not exist.
    pub user_file: Option<PathBuf>,
    /// A preset or a file.
    pub policy: Option<&'a Path>,
    /// Each is `KEY=VALUE`.
    pub sets: &'a [String],
    /// `KEY=VALUE` settings that the launcher implies. They override only the preset.
    pub implied: &'a [String],
    /// With `None`, no `[[match]]` block is applied.
    pub match_context: Option<MatchContext<'a>>,
    /// The loop that starts the run.
    pub loop_name: Option<&'a str>,
    /// Reads the adopted variants. Called only if evolution is enabled.
    pub overlays: Option<fn(&Loaded) -> Vec<Overlay>>,
}

#[derive(Clone)]
pub struct Loaded {
    /// The preset or file that was asked for.
    pub name: String,
    pub policy: Policy,
    pub settings: Vec<Setting>,
    /// If evolution is enabled: the scope of the policy files alone, and the variants in force, oldest first.
    pub scope: String,
    pub variants: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Setting {
    /// Dotted, such as `run.grace`.
    pub key: String,
    pub value: Value,
    pub source: String,
}

#[derive(Debug)]
pub struct PolicyError {
    place: String,
    problem: String,
}

impl fmt::Display for PolicyError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: {}", self.place, self.problem)
    }
}

impl std::error::Error for PolicyError {}

pub(super) fn policy_error(place: impl fmt::Display, problem: impl fmt::Display) -> PolicyError {
    PolicyError { place: place.to_string(), problem: problem.to_string() }
}

pub fn load(request: &Request<'_>) -> Result<Loaded, PolicyError> {
    let mut layers = Layers::default();
    let user_file = request.user_file.as_deref().filter(|file| file.exists());
    if let Some(file) = user_file {
        layers.push_file(file, 0)?;
    }
    if let Some(reference) = request.policy {
        layers.push_preset_or_file(reference, Path::new(""), "--policy", 0)?;
    }
    let parse_all = |sets: &[String]| sets.iter().map(|set| parse_set(set)).collect::<Result<Vec<_>, _>>();
    let sets = parse_all(request.sets)?;
    let from_launcher = |setting| Setting { source: "the launcher".to_owned(), ..setting };
    let implied: Vec<_> = parse_all(request.implied)?.into_iter().map(from_launcher).collect();
    let name = request.policy.or(user_file).map_or_else(|| "default".to_owned(), |name| name.display().to_string());
    let mut base = Loaded::defaults(name);
    layers.preset.iter().chain(&implied).try_for_each(|setting| base.apply(setting))?;
    let merged = base.with(&[&layers.changes[..], &sets].concat())?;
    let mut from_blocks = Vec::new();
    for block in &merged.policy.matches {
        let settings = merged.settings_of("match", &block.set)?;
        merged.with(&settings)?;
        let applies = request.match_context.is_some_and(|here| block.applies(here, &merged.policy.run.label.0));
        from_blocks.extend(settings.into_iter().filter(|_| applies));
    }
    for block in &merged.policy.loops {
        let settings = merged.settings_of("loop", &block.set)?;
        merged.with(&settings)?.check_loop(block)?;
        from_blocks.extend(settings.into_iter().filter(|_| request.loop_name == Some(&block.name.0)));
    }
    if let Some(name) = request.loop_name.filter(|name| merged.policy.loops.iter().all(|block| block.name.0 != *name)) {
        return Err(policy_error(&merged.name, format!("it has no loop `{name}`")));
    }
    if merged.policy.evolution.enabled {
        let learned =
            base.select_variants(&layers.changes, request.overlays.map(|read| read(&merged)).unwrap_or_default())?;
        layers.changes.extend(learned);
    } else if from_blocks.is_empty() {
        return Ok(merged);
    }
    let loaded = base.with(&[layers.changes, from_blocks, sets].concat())?;
    let own_loop = merged.policy.loops.iter().find(|block| request.loop_name == Some(&block.name.0));
    own_loop.map_or(Ok(()), |block| loaded.check_loop(block)).map(|()| loaded)
}

impl Loaded {
    fn with(&self, changes: &[Setting]) -> Result<Self, PolicyError> {
        // A preset retries only commands that can be resumed. A count that the user wrote applies to any command.
        let retries = changes.iter().rfind(|setting| setting.key == "restart.retries");
        let implied = retries.filter(|retries| retries.value != 0.into()).map(|retries| Setting {
            key: "restart.any_command".to_owned(),
            value: true.into(),
            source: retries.source.clone(),
        });
        let mut loaded = self.clone();
        implied.iter().chain(changes).try_for_each(|setting| loaded.apply(setting)).map(|()| loaded)
    }

    /// Notes the scope of `changes`, and returns the settings of the variants that fit it.
    fn select_variants(&mut self, changes: &[Setting], overlays: Vec<Overlay>) -> Result<Vec<Setting>, PolicyError> {
        let mut own = self.with(changes)?;
        let mut learned = Vec::new();
        self.scope = evolution::scope(&own);
        for overlay in overlays.into_iter().filter(|overlay| overlay.scope == self.scope) {
            let Ok((key, value)) = overlay.change.setting(&own) else { continue };
            let setting = Setting { key, value, source: format!("variant {}", overlay.id) };
            own.apply(&setting)?;
            learned.push(setting);
            self.variants.push(overlay.id);
        }
        Ok(learned)
    }

    fn setting(&self, key: &str) -> Option<&Setting> {
        self.settings.iter().find(|setting| setting.key == key)
    }

    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        Some(&self.setting(key)?.value)
    }

    fn source_of(&self, key: &str) -> &str {
        self.setting(key).map_or("", |setting| &setting.source)
    }

    /// The settings in the `set` table of a `[[match]]` or `[[loop]]` block.
    fn settings_of(&self, kind: &str, set: &Table) -> Result<Vec<Setting>, PolicyError> {
        let source = format!("{}, in a [[{kind}]]", self.source_of(kind));
        if set.contains_key("match") || set.contains_key("loop") {
            return Err(policy_error(source, "`set` can hold neither [[match]] nor [[loop]] blocks"));
        }
        Ok(flatten("", set, &|_| source.clone()))
    }

    fn check_loop(&self, block: &super::loops::Loop) -> Result<(), PolicyError> {
        let policy = &self.policy;
        let budget = &self.policy.budget;
        let has_budget = budget.tokens.0.is_some() || budget.cost.0.is_some() || budget.calls.0.is_some();
        let has_stop_condition = has_budget || policy.run.deadline.0.is_some();
        let is_duplicate = policy.loops.iter().filter(|other| other.name == block.name).count() > 1;
        let problem = block
            .problem()
            .or(is_duplicate.then_some("is defined twice"))
            .or((!has_stop_condition).then_some("has no stop condition; give it set.run.deadline, or a budget"));
        problem.map_or(Ok(()), |problem| {
            Err(policy_error(self.source_of("loop"), format!("the loop `{}` {problem}", block.name.0)))
        })
    }

    pub(crate) fn defaults(name: String) -> Self {
        let table = presets::defaults();
        let settings = flatten("", &table, &|_| "default".to_owned());
        let policy = table.try_into().expect("the default preset is a valid policy");
        Self { name, policy, settings, scope: String::new(), variants: Vec::new() }
    }

    /// Every value, for a journal to keep.
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self.table())
    }

    /// The policy stored in a journal. Keys that were added since then take their defaults.
    pub fn from_json(name: &str, stored: &serde_json::Value) -> Result<Self, PolicyError> {
        let table = Table::deserialize(stored).map_err(|error| policy_error("the journal's policy", error))?;
        let mut loaded = Self::defaults(name.to_owned());
        flatten("", &table, &|_| "journal".to_owned()).iter().try_for_each(|setting| loaded.apply(setting))?;
        Ok(loaded)
    }

    /// Applies one `KEY=VALUE`.
    pub fn set(&mut self, set: &str) -> Result<(), PolicyError> {
        self.apply(&parse_set(set)?)
    }

    /// Applies each `KEY=VALUE`, as `--set` does.
    pub fn with_sets(&self, sets: &[String]) -> Result<Self, PolicyError> {
        self.with(&sets.iter().map(|set| parse_set(set)).collect::<Result<Vec<_>, _>>()?)
    }

    /// Adds a block to a list such as `[[verify]]`, unless it is there. `flag` is the option that asked for it.
    pub fn add_block(&mut self, key: &str, block: Table, flag: &str) -> Result<(), PolicyError> {
        let mut blocks = self.value(key).and_then(Value::as_array).cloned().unwrap_or_default();
        let block = Value::from(block);
        if !blocks.contains(&block) {
            blocks.push(block);
        }
        self.apply(&Setting { key: key.to_owned(), value: blocks.into(), source: flag.to_owned() })
    }

    pub(super) fn apply(&mut self, setting: &Setting) -> Result<(), PolicyError> {
        let setting = &match &*setting.key {
            "verify" => Setting { value: Verify::as_blocks(&setting.value), ..setting.clone() },
            _ => setting.clone(),
        };
        let Some(slot) = self.settings.iter_mut().find(|known| known.key == setting.key) else {
            let is_section = self.keys_in(&setting.key).next().is_some();
            return match setting.value {
                Value::Table(_) if is_section => Ok(()),
                _ => Err(policy_error(&setting.source, self.explain_unknown(&setting.key))),
            };
        };
        let Setting { source: place, key, .. } = setting;
        if std::mem::replace(slot, setting.clone()).value != setting.value {
            let checked = self.table().try_into::<Policy>();
            self.policy = checked.map_err(|error| policy_error(place, format!("`{key}`: {}", error.message())))?;
        }
        Ok(())
    }

    fn table(&self) -> Table {
        let mut root = Table::new();
        for setting in &self.settings {
            let mut names = setting.key.split('.');
            let key = names.next_back().unwrap_or_default();
            let section = names
                .try_fold(&mut root, |table, name| table.entry(name).or_insert(Table::new().into()).as_table_mut());
            section.expect("no key is also a section").insert(key.to_owned(), setting.value.clone());
        }
        root
    }

    fn keys_in<'a>(&'a self, section: &'a str) -> impl Iterator<Item = &'a str> {
        self.settings.iter().filter_map(move |known| known.key.strip_prefix(section)?.strip_prefix('.'))
    }

    fn explain_unknown(&self, key: &str) -> String {
        let all = self.settings.iter().map(|known| known.key.as_str());
        // The keys of [require] repeat other keys' names, and those others are the likelier.
        let keys = || all.clone().filter(|known| known.starts_with("require.") == key.starts_with("require."));
        let mut sections: Vec<&str> = all.clone().filter_map(|known| Some(known.split_once('.')?.0)).collect();
        sections.dedup();
        let typed_section = key.split('.').next().unwrap_or(key);
        if let Some(name @ ("extends" | "format")) = key.rsplit('.').next() {
            return format!("`{name}` belongs at the top of a file, before the first [section]");
        }
        if self.value(typed_section).is_some_and(Value::is_array) {
            return format!(
                "each block is written [[{typed_section}]], with two brackets, or for --set as {typed_section}=[{{ KEY = VALUE }}]"
            );
        }
        if sections.contains(&key) {
            return format!("`{key}` is a section, written [{key}], with the keys {}", list(self.keys_in(key)));
        }
        let section = suggest::nearest(typed_section, sections.iter().copied());
        // If the section resembles no known section, this is not a typo, and a guess would mislead.
        let guess = (section.is_some() || !key.contains('.')).then(|| suggest::nearest(key, keys().chain(["extends"])));
        match (guess.flatten(), section) {
            (Some(meant), _) => format!("unknown key `{key}`; did you mean `{meant}`?"),
            (None, Some(section)) => format!("unknown key `{key}`; [{section}] has {}", list(self.keys_in(section))),
            (None, None) => format!("unknown key `{key}`; the sections are {}", list(sections.into_iter())),
        }
    }
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.collect::<Vec<_>>().join(", ")
}
