//! Reads presets, policy files and `--set` into settings, each with the line that it came from.

use super::layers::{PolicyError, Setting, policy_error};
use super::schema::FORMAT;
use super::{presets, suggest};
use std::io::Read;
use std::path::Path;
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

const MAX_FILE_SIZE: u64 = 1 << 20;
const MAX_EXTENDS_DEPTH: usize = 8;

/// One setting for each value, under its dotted key. Secrets count as values, and so do empty tables, so their names
/// are checked.
pub fn flatten(prefix: &str, table: &Table, source_of: &impl Fn(&str) -> String) -> Vec<Setting> {
    let settings_in = |(name, value): (&String, &Value)| {
        let key = format!("{prefix}{name}");
        match value {
            Value::Table(inner) if !inner.is_empty() && !is_secret(inner) => flatten(&(key + "."), inner, source_of),
            _ => vec![Setting { source: source_of(&key), key, value: value.clone() }],
        }
    };
    table.iter().flat_map(settings_in).collect()
}

fn is_secret(table: &Table) -> bool {
    table.keys().all(|key| key == "env" || key == "file")
}

/// The settings read so far. The preset is kept apart, since the user's settings override it whichever file names it.
#[derive(Default)]
pub struct Layers {
    pub preset: Vec<Setting>,
    pub changes: Vec<Setting>,
}

impl Layers {
    pub fn push_preset_or_file(
        &mut self,
        reference: &Path,
        base: &Path,
        place: &str,
        depth: usize,
    ) -> Result<(), PolicyError> {
        let Some(word) = reference.to_str().filter(|text| !text.contains(['/', '.'])) else {
            return self.push_file(&base.join(reference), depth);
        };
        let Some((name, text)) = presets::find(word) else {
            let names = presets::PRESETS.map(|(name, _)| name);
            let hint = suggest::nearest(word, names).map_or_else(
                || format!("the presets are {}, and a file is written ./{word}", names.join(", ")),
                |meant| format!("did you mean `{meant}`?"),
            );
            return Err(policy_error(place, format!("unknown preset `{word}`; {hint}")));
        };
        self.preset = parse(name, text)?;
        self.preset.iter_mut().for_each(|setting| name.clone_into(&mut setting.source));
        Ok(())
    }

    pub fn push_file(&mut self, file: &Path, depth: usize) -> Result<(), PolicyError> {
        let mut settings = parse(&file.display().to_string(), &read(file)?)?;
        if let Some(Setting { value, source, .. }) = settings.extract_if(.., |setting| setting.key == "format").next() {
            match value.as_integer() {
                Some(FORMAT) => {}
                Some(newer) if newer > FORMAT => {
                    let problem = format!("it has policy format {newer}, which needs a newer loopwarden");
                    return Err(policy_error(source, problem));
                }
                _ => return Err(policy_error(source, format!("expected `format = {FORMAT}`"))),
            }
        }
        if let Some(extends) = settings.extract_if(.., |setting| setting.key == "extends").next() {
            let place = &extends.source;
            let reference =
                extends.value.as_str().ok_or_else(|| policy_error(place, "`extends` takes one name, in quotes"))?;
            if depth == MAX_EXTENDS_DEPTH {
                let problem = format!("`extends` forms a cycle, or is more than {MAX_EXTENDS_DEPTH} files deep");
                return Err(policy_error(place, problem));
            }
            self.push_preset_or_file(Path::new(reference), file.parent().unwrap_or(file), place, depth + 1)?;
        }
        self.changes.extend(settings);
        Ok(())
    }
}

fn read(file: &Path) -> Result<String, PolicyError> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| policy_error(file.display(), error))? as u64 > MAX_FILE_SIZE {
        return Err(policy_error(file.display(), "a policy file may be 1 MiB at most"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let place = format!("{}:{}", file.display(), line_after(valid));
        policy_error(place, "this is not UTF-8 text; save the file as UTF-8")
    })
}

fn line_after(text: &[u8]) -> usize {
    text.split(|byte| *byte == b'\n').count()
}

fn parse(name: &str, text: &str) -> Result<Vec<Setting>, PolicyError> {
    let place = |offset: usize| format!("{name}:{}", line_after(&text.as_bytes()[..offset.min(text.len())]));
    let bad_syntax = |error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = text.lines().nth(line_after(&text.as_bytes()[..offset.min(text.len())]) - 1).unwrap_or_default();
        let is_duplicate = error.message().starts_with("duplicate key") && line.trim_start().starts_with('[');
        let hint = if is_duplicate {
            "; a line above sets it already, so put these keys beside that line, in its form"
        } else {
            ""
        };
        policy_error(
            place(offset),
            format!("{}, in `{}`{hint}", error.message(), loopwarden_model::text::excerpt(line, 60)),
        )
    };
    let spans = DeTable::parse(text).map_err(bad_syntax)?;
    Ok(flatten("", &text.parse().map_err(bad_syntax)?, &|key| place(offset_of(key, spans.get_ref()))))
}

fn offset_of(key: &str, table: &DeTable<'_>) -> usize {
    let found = table.iter().find_map(|(name, value)| match (key.strip_prefix(&**name.get_ref())?, value.get_ref()) {
        ("", _) => Some(name.span().start),
        (rest, DeValue::Table(inner)) => Some(offset_of(rest.strip_prefix('.')?, inner)),
        _ => None,
    });
    found.unwrap_or(0)
}

/// The value is TOML where it reads as TOML, and a string otherwise, so that `run.grace=1s` needs no quotes.
pub fn parse_set(set: &str) -> Result<Setting, PolicyError> {
    let source = format!("--set {set}");
    let (key, value) =
        set.split_once('=').ok_or_else(|| policy_error(&source, "expected KEY=VALUE, such as run.grace=10s"))?;
    let value = value.trim().parse().unwrap_or_else(|_| Value::from(value.trim()));
    Ok(Setting { key: key.trim().to_owned(), value, source })
}
