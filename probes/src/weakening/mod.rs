//! Finds the changes that make a project's tests prove less: tests deleted, emptied, skipped or stripped of assertions.
//!
//! It compares whole sets of tests, so a test that was moved, renamed, split or rewritten is not missed as deleted.

mod assertions;
mod comparison;
mod runner_settings;
pub(crate) mod syntax;
mod test_cases;
#[cfg(test)]
mod tests;

use crate::redact;
use crate::snapshot::FileChange;
use comparison::Comparison;
use loopwarden_model::{StoredPath, Weakening, WeakeningKind};
use runner_settings::Commands;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use syntax::{Language, Source, pattern, words};
use test_cases::TestCase;

/// `commands` are the verification's. `was_red`: the verification failed before these changes, which excuses fewer of them.
pub fn find(changes: &[FileChange], commands: &str, was_red: bool) -> Vec<Weakening> {
    let is_foreign =
        pattern!(r"(?:^|/)(?:node_modules|vendor|third_party|testdata|fixtures|snapshots|site-packages|dist)/");
    let changes: Vec<_> =
        changes.iter().filter(|change| !is_foreign.is_match(&change.path.to_string_lossy())).collect();
    let (mut old, mut new) = (Side::default(), Side::default());
    let mut found = Vec::new();
    let whole_file = |kind, path: &Path| Weakening { kind, path: StoredPath(path.to_owned()), test: None };
    for change in &changes {
        let has_tests =
            old.add(&change.path, change.before.as_deref()) | new.add(&change.path, change.after.as_deref());
        if runner_settings::is_reconfigured(change, &Commands(commands), has_tests, was_red) {
            found.push(whole_file(WeakeningKind::Reconfigured, &change.path));
        }
    }
    // A Rust file's tests run only while a `mod` line names the file.
    let is_deleted = |module: &str| {
        changes.iter().any(|change| {
            change.after.is_none()
                && change.path.iter().any(|part| Path::new(part).file_stem().is_some_and(|stem| stem == module))
        })
    };
    for (module, path) in &old.test_modules {
        if !new.test_modules.contains_key(module) && !is_deleted(module) {
            found.push(whole_file(WeakeningKind::Skipped, path));
        }
    }
    for (helper @ (path, name), has_effect) in &old.helpers {
        if *has_effect && new.helpers.get(helper) == Some(&false) {
            found.push(Weakening { test: Some(redact::quote(name, 80)), ..whole_file(WeakeningKind::Emptied, path) });
        }
    }
    for (before, kind) in Comparison::new(&old, &new, was_red).weakened() {
        let test = before.name.as_ref().map(|name| redact::quote(name, 80));
        found.push(Weakening { kind, path: StoredPath(before.path.to_owned()), test });
    }
    found
}

/// The changed files as they were, or as they are.
#[derive(Default)]
struct Side<'a> {
    tests: Vec<TestCase<'a>>,
    /// How often each line occurs in the files that have tests or help them.
    test_lines: BTreeMap<String, usize>,
    /// The names that the code under test defines, and all the words in that code.
    definitions: BTreeSet<String>,
    words: BTreeSet<String>,
    /// By file and name, whether each helper that is named like an assertion does anything.
    helpers: BTreeMap<(&'a Path, String), bool>,
    test_modules: BTreeMap<String, &'a Path>,
}

impl<'a> Side<'a> {
    /// Returns whether the file has named tests.
    fn add(&mut self, path: &'a Path, content: Option<&str>) -> bool {
        let Some((language, content)) = Language::of(path).zip(content) else { return false };
        let source = Source::new(language, content);
        let tests = test_cases::find(path, &source, content);
        let is_for_tests = pattern!("test|Test|spec").is_match(&path.to_string_lossy());
        if is_for_tests {
            let helpers = test_cases::assertion_helpers(&source);
            self.helpers.extend(helpers.map(|(name, has_effect)| ((path, name.to_owned()), has_effect)));
        }
        if !tests.is_empty() || is_for_tests {
            let live = assertions::without_dead_code(&source);
            for line in live.text.lines() {
                *self.test_lines.entry(line.trim().to_owned()).or_default() += 1;
            }
        }
        if !is_for_tests && (tests.is_empty() || language == Language::Rust) {
            let own = source.text.split("#[cfg(test)]\nmod ").next().unwrap_or_default();
            let definition = pattern!(
                r"\b(?:def|fn|func|function|class|struct|type|enum)\s+(?:\([^)]*\) *)?(\w{3,})|\b(\w*[a-z](?:[A-Z]|_[a-z])\w*|[A-Z]+_[A-Z_]+)\b"
            );
            let names = definition.captures_iter(own).filter_map(|found| found.get(1).or(found.get(2)));
            self.definitions.extend(names.map(|name| name.as_str().to_owned()));
            self.words.extend(words(own).map(str::to_owned));
        }
        if language == Language::Rust {
            let modules = pattern!(r"#\[cfg\(test\)\]\s*(?:pub )?mod (\w+)\s*[;{]").captures_iter(&source.code);
            let has_own_file = |found: &regex::Captures<'_>| found[0].ends_with(';');
            self.test_modules.extend(modules.filter(has_own_file).map(|found| (found[1].to_owned(), path)));
        }
        let has_tests = tests.iter().any(|test| test.name.is_some());
        self.tests.extend(tests);
        has_tests
    }
}
