//! Finds the commands that policy forbids in a command line, which it reads as a shell would.
//!
//! Nothing is run, and what only the running shell would know is never a hit.

mod code;
mod command;
mod destructive;
mod discards;
mod files;
mod options;
mod places;
mod reader;
mod syntax;
#[cfg(test)]
mod tests;
mod words;

pub use places::{Places, real_path};

use command::Command;
use loopwarden_model::Destruction;
use reader::{Found, Reader};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const MAX_LENGTH: usize = 256 << 10;
const MAX_HITS: usize = 32;

/// Whether one spelling of a command matches `risk.commands`.
pub type IsListed = Box<dyn Fn(&str) -> bool + Send + Sync>;

pub struct CommandMatcher {
    is_listed: IsListed,
    finds_destructive: bool,
    places: Option<Places>,
    last_call: LastCall,
}

/// The digest of the last call's line, and the directories in which that line began and ended.
#[derive(Default)]
struct LastCall {
    digest: u64,
    began: Option<PathBuf>,
    ended: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hit {
    /// The simple command or the fragment of code as it was written, on one line. It is not redacted.
    pub command: String,
    /// `None` for a match of `risk.commands`.
    pub destruction: Option<Destruction>,
}

impl Hit {
    /// The command as it is stored and shown.
    pub fn quote(&self) -> String {
        crate::redact::quote(&self.command, 100)
    }
}

/// Why a part of a line may not have been checked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gap {
    Syntax,
    TooLong,
    TooDeep,
    TooSlow,
}

#[derive(Debug, Default)]
pub struct Checked {
    pub hits: Vec<Hit>,
    pub gap: Option<Gap>,
    /// Whether a command of the line can discard uncommitted work in the worktree, whatever the policy lists.
    pub discards_work: bool,
    /// The working directory after the line.
    directory: Option<PathBuf>,
}

impl CommandMatcher {
    /// Without `places`, no removal is judged.
    pub fn new(is_listed: IsListed, finds_destructive: bool, places: Option<Places>) -> Self {
        Self { is_listed, finds_destructive, places, last_call: LastCall::default() }
    }

    /// Checks a line that starts in `directory`. Where that is unknown, so is every relative path.
    pub fn check(&self, line: &str, directory: Option<&Path>) -> Checked {
        let mut hits = Vec::new();
        let mut discards_work = false;
        let mut on_found = |found: Found<'_>| {
            if let Found::Command(command) = found {
                discards_work = discards_work || discards::discards_work(command, self.places.as_ref());
            }
            for hit in self.hits_in(found) {
                if hits.len() < MAX_HITS && !hits.contains(&hit) {
                    hits.push(hit);
                }
            }
        };
        let home = self.places.as_ref().and_then(|places| places.home.as_deref());
        let mut reader = Reader::new(directory, home, &mut on_found);
        reader.read(line);
        let (gap, directory) = (reader.gap, reader.directory());
        Checked { hits, gap, discards_work, directory }
    }

    /// Checks a tool call's input, which is a command line or a JSON object, and may not say where the line starts.
    pub fn check_call(&mut self, input: &str) -> Checked {
        let fields = serde_json::from_str::<serde_json::Value>(input).unwrap_or_default();
        // Codex can also type at a shell that it has left running.
        let Some(line) = crate::steps::shell_command(input) else {
            return fields["chars"].as_str().map(|typed| self.check(typed, None)).unwrap_or_default();
        };
        let Some(places) = &self.places else { return self.check(&line, None) };
        if let Some(named) = ["workdir", "dir_path", "directory", "cwd"].iter().find_map(|key| fields[key].as_str()) {
            return self.check(&line, places::resolve(Some(&places.directory), named).as_deref());
        }
        // Some agents keep one shell, and others start each line afresh, so a removal must be a hit either way.
        // A call is seen twice, when it starts and when it ends, but changes the directory once.
        let digest = xxhash_rust::xxh3::xxh3_64(line.as_bytes());
        let last = std::mem::take(&mut self.last_call);
        let kept = if last.digest == digest { last.began } else { last.ended };
        let mut checked = self.check(&line, kept.as_deref().or(Some(&places.directory)));
        let is_removal = |hit: &Hit| hit.destruction == Some(Destruction::RemovalOutside);
        if kept.is_some() && checked.hits.iter().any(is_removal) {
            let afresh = self.check(&line, Some(&places.directory)).hits;
            checked.hits.retain(|hit| !is_removal(hit) || afresh.contains(hit));
        }
        let ended = checked.directory.clone().filter(|ended| ended.starts_with(&places.worktree));
        self.last_call = LastCall { digest, began: kept, ended };
        checked
    }

    /// Checks a process by its arguments. Its working directory is taken as unknown.
    pub fn check_arguments(&self, arguments: &[OsString]) -> Checked {
        let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
        match &words[..] {
            // A program that sets its title, as npm does, has its whole command line in the first argument.
            [title, rest @ ..] if rest.iter().all(|word| word.is_empty()) => self.check(title, None),
            _ => self.check(&shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default(), None),
        }
    }

    /// Judges removals by another worktree from now on.
    pub fn move_to(&mut self, worktree: &Path) {
        if let Some(places) = &mut self.places {
            (places.directory, places.worktree) = (worktree.to_owned(), worktree.to_owned());
        }
        self.last_call = LastCall::default();
    }

    fn hits_in(&self, found: Found<'_>) -> Vec<Hit> {
        let is_listed = |text: &String| (self.is_listed)(text);
        let listed = |command| Hit { command, destruction: None };
        match found {
            Found::Command(command) => self.judge(command).into_iter().collect(),
            Found::Code(text) => code::fragments(text).filter(is_listed).take(MAX_HITS).map(listed).collect(),
            Found::Compound(text) => {
                // Only for a glob that names the keyword, such as `while true*`. The commands inside are found anyway.
                let needs_keyword =
                    |start: &String| start.split_once(' ').is_some_and(|(_, rest)| !(self.is_listed)(rest));
                code::fragments(text).take(1).filter(is_listed).filter(needs_keyword).map(listed).collect()
            }
        }
    }

    fn judge(&self, command: &Command) -> Option<Hit> {
        let destruction = if command.matches(&self.is_listed) {
            None
        } else if self.finds_destructive {
            Some(destructive::kind_of(command, self.places.as_ref())?)
        } else {
            return None;
        };
        Some(Hit { command: command.written(), destruction })
    }
}
