//! Turns a preset, files and `--set` into one policy, and remembers where each value came from.
//!
//! Every key is checked as it is applied, so a mistake is reported at the line that made it.

use super::files::{Stack, flatten, parse_set};
use super::matches::Surroundings;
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
    pub surroundings: Option<Surroundings<'a>>,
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

pub(super) fn mistake(place: impl fmt::Display, problem: impl fmt::Display) -> PolicyError {
    PolicyError { place: place.to_string(), problem: problem.to_string() }
}

pub fn load(request: &Request<'_>) -> Result<Loaded, PolicyError> {
    let mut stack = Stack::default();
    let user_file = request.user_file.as_deref().filter(|file| file.exists());
    if let Some(file) = user_file {
        stack.push_file(file, 0)?;
    }
    if let Some(choice) = request.policy {
        stack.push_choice(choice, Path::new(""), "--policy", 0)?;
    }
    let parse_all = |sets: &[String]| sets.iter().map(|set| parse_set(set)).collect::<Result<Vec<_>, _>>();
    let sets = parse_all(request.sets)?;
    let implied: Vec<_> = parse_all(request.implied)?
        .into_iter()
        .map(|setting| Setting { source: "the launcher".to_owned(), ..setting })
        .collect();
    let name = request.policy.or(user_file).map_or_else(|| "default".to_owned(), |name| name.display().to_string());
    let mut base = Loaded::defaults(name);
    stack.preset.iter().chain(&implied).try_for_each(|setting| base.apply(setting))?;
    let whole = base.with(&[&stack.changes[..], &sets].concat())?;
    let mut chosen = Vec::new();
    for block in &whole.policy.matches {
        let settings = whole.settings_of("match", &block.set)?;
        whole.with(&settings)?;
        let holds = request.surroundings.is_some_and(|here| block.holds(here, &whole.policy.run.label.0));
        chosen.extend(settings.into_iter().filter(|_| holds));
    }
    for block in &whole.policy.loops {
        let settings = whole.settings_of("loop", &block.set)?;
        whole.with(&settings)?.check_loop(block)?;
        chosen.extend(settings.into_iter().filter(|_| request.loop_name == Some(&block.name.0)));
    }
    if let Some(name) = request.loop_name.filter(|name| whole.policy.loops.iter().all(|block| block.name.0 != *name)) {
        return Err(mistake(&whole.name, format!("it has no loop `{name}`")));
    }
    if whole.policy.evolution.enabled {
        let learned = base.learn(&stack.changes, request.overlays.map(|read| read(&whole)).unwrap_or_default())?;
        stack.changes.extend(learned);
    } else if chosen.is_empty() {
        return Ok(whole);
    }
    let loaded = base.with(&[stack.changes, chosen, sets].concat())?;
    let own_loop = whole.policy.loops.iter().find(|block| request.loop_name == Some(&block.name.0));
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
    fn learn(&mut self, changes: &[Setting], overlays: Vec<Overlay>) -> Result<Vec<Setting>, PolicyError> {
        let (mut own, mut learned) = (self.with(changes)?, Vec::new());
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

    pub(crate) fn value(&self, key: &str) -> Option<&Value> {
        self.settings.iter().find(|setting| setting.key == key).map(|setting| &setting.value)
    }

    fn source_of(&self, key: &str) -> String {
        self.settings
            .iter()
            .find(|setting| setting.key == key)
            .map(|setting| setting.source.clone())
            .unwrap_or_default()
    }

    /// The settings in the `set` table of a `[[match]]` or `[[loop]]` block.
    fn settings_of(&self, kind: &str, set: &Table) -> Result<Vec<Setting>, PolicyError> {
        let (source, mut settings) = (format!("{}, in a [[{kind}]]", self.source_of(kind)), Vec::new());
        if set.contains_key("match") || set.contains_key("loop") {
            return Err(mistake(source, "`set` can hold neither [[match]] nor [[loop]] blocks"));
        }
        flatten("", set, &mut |key, value| settings.push(Setting { key, value, source: source.clone() }));
        Ok(settings)
    }

    fn check_loop(&self, block: &super::loops::Loop) -> Result<(), PolicyError> {
        let (policy, budget) = (&self.policy, &self.policy.budget);
        let has_end = policy.run.deadline.0.is_some()
            || budget.tokens.0.is_some()
            || budget.cost.0.is_some()
            || budget.calls.0.is_some();
        let has_twin = policy.loops.iter().filter(|other| other.name == block.name).count() > 1;
        let flaw = block
            .flaw()
            .or(has_twin.then_some("is defined twice"))
            .or((!has_end).then_some("has no stop condition; give it set.run.deadline, or a budget"));
        flaw.map_or(Ok(()), |flaw| Err(mistake(self.source_of("loop"), format!("the loop `{}` {flaw}", block.name.0))))
    }

    pub(crate) fn defaults(name: String) -> Self {
        let table = presets::defaults();
        let mut settings = Vec::new();
        flatten("", &table, &mut |key, value| settings.push(Setting { key, value, source: "default".to_owned() }));
        Self {
            name,
            policy: table.try_into().expect("the default preset is a valid policy"),
            settings,
            scope: String::new(),
            variants: Vec::new(),
        }
    }

    /// Every value, for a journal to keep.
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self.table())
    }

    /// The policy stored in a journal. Keys that were added since then take their defaults.
    pub fn from_json(name: &str, stored: &serde_json::Value) -> Result<Self, PolicyError> {
        let table = Table::deserialize(stored).map_err(|error| mistake("the journal's policy", error))?;
        let mut changes = Vec::new();
        flatten("", &table, &mut |key, value| changes.push(Setting { key, value, source: "journal".to_owned() }));
        let mut loaded = Self::defaults(name.to_owned());
        changes.iter().try_for_each(|setting| loaded.apply(setting))?;
        Ok(loaded)
    }

    /// Applies one `KEY=VALUE`.
    pub fn set(&mut self, set: &str) -> Result<(), PolicyError> {
        self.apply(&parse_set(set)?)
    }

    fn apply(&mut self, setting: &Setting) -> Result<(), PolicyError> {
        let Some(slot) = self.settings.iter_mut().find(|known| known.key == setting.key) else {
            let is_section = self.keys_in(&setting.key).next().is_some();
            return match setting.value {
                Value::Table(_) if is_section => Ok(()),
                _ => Err(mistake(&setting.source, self.explain_unknown(&setting.key))),
            };
        };
        let Setting { source: place, key, .. } = setting;
        if std::mem::replace(slot, setting.clone()).value != setting.value {
            let checked = self.table().try_into::<Policy>();
            self.policy = checked.map_err(|error| mistake(place, format!("`{key}`: {}", error.message())))?;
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
        let keys = || self.settings.iter().map(|known| known.key.as_str());
        let mut sections: Vec<&str> = keys().filter_map(|known| Some(known.split_once('.')?.0)).collect();
        sections.dedup();
        let typed_section = key.split('.').next().unwrap_or(key);
        if let Some(name @ ("extends" | "format")) = key.rsplit('.').next() {
            return format!("`{name}` belongs at the top of a file, before the first [section]");
        }
        if self.settings.iter().any(|known| known.key == typed_section && known.value.is_array()) {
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
