//! Remembers the text that a line writes to files, in case the same line goes on to run one of them.

use super::command::Command;
use super::places::resolve;
use std::collections::HashMap;
use std::path::PathBuf;

const MAX_FILES: usize = 16;

#[derive(Default)]
pub struct WrittenFiles(HashMap<PathBuf, String>);

fn key(command: &Command, path: &str) -> PathBuf {
    resolve(command.directory.as_deref(), path).unwrap_or_else(|| path.trim_start_matches("./").into())
}

impl WrittenFiles {
    /// A second write is taken as an append, which can only add hits.
    pub fn write(&mut self, command: &Command, path: &str, text: &str) {
        if self.0.len() < MAX_FILES {
            let content = self.0.entry(key(command, path)).or_default();
            if content.len() + text.len() < super::MAX_LENGTH {
                content.extend([text, "\n"]);
            }
        }
    }

    /// Forgets the file, so that a script that runs itself is read once.
    pub fn take(&mut self, command: &Command, path: &str) -> Option<String> {
        self.0.remove(&key(command, path))
    }
}
