//! What a failed test prints of its sandbox, so that a rare failure can be understood from the log alone.

use super::{Sandbox, UNREAD_OUTPUT, text};
use loopwarden_model::text::excerpt;
use std::fs;
use std::path::Path;

const JOURNALS: usize = 2;
const LAST_LINES: usize = 25;
const WIDTH: usize = 280;

fn print_end(file: &Path) {
    let content = text(&fs::read(file).unwrap_or_default());
    let lines: Vec<_> = content.lines().collect();
    eprintln!("{} ends:", file.display());
    for line in &lines[lines.len().saturating_sub(LAST_LINES)..] {
        eprintln!("  {}", excerpt(line, WIDTH));
    }
}

impl Sandbox {
    /// Prints the end of the unread output and of the newest journals, and where in the kernel each live process waits.
    pub(super) fn print_state(&self) {
        print_end(&self.root().join(UNREAD_OUTPUT));
        let runs = fs::read_dir(self.root().join("state/runs")).into_iter().flatten().flatten();
        let mut journals: Vec<_> = runs.map(|run| run.path().join("journal.jsonl")).collect();
        journals.sort_by_cached_key(|journal| journal.metadata().and_then(|found| found.modified()).ok());
        for journal in &journals[journals.len().saturating_sub(JOURNALS)..] {
            print_end(journal);
        }
        for process in self.processes() {
            let waits: Vec<_> =
                process.threads().filter_map(|thread| fs::read_to_string(thread.join("wchan")).ok()).collect();
            let waits = excerpt(&waits.join(" "), WIDTH);
            eprintln!("still running: {} `{}`, in {waits}", process.id.pid, process.command());
        }
    }
}
