//! Finds new lines in the files that a run's processes write outside its output, such as a log under `/tmp`.
//!
//! A file counts if a process holds it open for writing, or names it in its arguments or its script. A shell's `>>`
//! closes the file again at once, so the name is all there is to go by.

use super::output::{Output, Source};
use crate::processes::Entry;
use regex::Regex;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

const MOST_FILES: usize = 32;
const MOST_NAMES: usize = 256;
const LARGEST_SCRIPT: u64 = 64 << 10;

/// A word with a slash or a dot in it, which may begin with a variable.
static PATH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?-u)(?:\$\{?(\w+)\}?"?|(~))?([\w@+-]*[./][\w./@+-]*)|\$\{?(\w+)"#).expect("the pattern is valid")
});

pub struct Logs {
    /// Our own state, and files that the command's output goes to.
    excluded: Vec<PathBuf>,
    read_at: SystemTime,
    files: HashMap<PathBuf, Output>,
}

fn named_paths(process: &Entry) -> Vec<PathBuf> {
    let directory = process.directory().unwrap_or_default();
    let mut text = process.arguments().join(" ".as_ref()).to_string_lossy().into_owned();
    let scripts = process.arguments().into_iter().skip(1).take(2).map(|word| directory.join(word));
    for script in
        scripts.filter(|path| path.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_SCRIPT))
    {
        text += &fs::read_to_string(script).unwrap_or_default();
    }
    let resolve = |word: regex::Captures<'_>| {
        let variable = word.get(1).or(word.get(4)).map(|name| name.as_str()).or(word.get(2).map(|_| "HOME"));
        let mut path = variable.map_or(Some(std::ffi::OsString::new()), |name| process.variable(name))?;
        path.push(word.get(3).map_or("", |rest| rest.as_str()));
        Some(directory.join(path))
    };
    PATH.captures_iter(&text).take(MOST_NAMES).filter_map(resolve).collect()
}

impl Logs {
    pub fn new(excluded: Vec<PathBuf>) -> Self {
        Self { excluded, read_at: SystemTime::now(), files: HashMap::new() }
    }

    /// Of these processes, which have all just written something, those whose files have gained a line never seen.
    pub fn with_new_lines<'a>(&mut self, writers: impl IntoIterator<Item = &'a Entry>) -> Vec<&'a Entry> {
        // A file's time comes from a coarser clock than ours.
        let since = std::mem::replace(&mut self.read_at, SystemTime::now()) - std::time::Duration::from_millis(50);
        let has_new_lines = |process: &&Entry| {
            let held = process.descriptors().filter(|(number, _)| process.writes_to(*number)).map(|(_, path)| path);
            let is_fresh = |path: &PathBuf| {
                path.metadata().is_ok_and(|found| found.is_file() && found.modified().is_ok_and(|at| at >= since))
            };
            let paths = held.chain(named_paths(process)).filter(is_fresh).filter_map(|path| path.canonicalize().ok());
            paths.filter(|path| self.has_new_lines(path)).count() > 0
        };
        writers.into_iter().filter(has_new_lines).collect()
    }

    fn has_new_lines(&mut self, path: &Path) -> bool {
        if self.excluded.iter().any(|excluded| path.starts_with(excluded)) {
            return false;
        }
        if self.files.len() == MOST_FILES && !self.files.contains_key(path) {
            self.files.clear();
        }
        let file =
            self.files.entry(path.to_owned()).or_insert_with(|| Output::new(vec![Source::File(path.to_owned(), 0)]));
        !file.new_lines(&[], || None).is_empty()
    }
}
