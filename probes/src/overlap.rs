//! Finds worktrees of one repository that change the same lines.

use crate::{command, worktree};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;
use std::time::Instant;

/// The changed ranges of each file's base version. Line numbers are doubled, so an insertion falls between two lines.
type Hunks = BTreeMap<String, Vec<Range<u64>>>;

/// Every branch changes these files, and their conflicts are routine.
const EXCLUDED_FILES: [&str; 4] = [":!*.lock", ":!*-lock.*", ":!*go.sum", ":(exclude,icase)*changelog*"];

fn git(worktree: &Path, arguments: &[&str], deadline: Instant) -> Option<String> {
    let mut git = worktree::git(worktree);
    let output = command::output(git.args(["-c", "core.quotePath=false"]).args(arguments), b"", deadline).ok()?;
    Some(String::from_utf8_lossy(&output).trim_end().to_owned())
}

fn hunks(worktree: &Path, base: &str, deadline: Instant) -> Hunks {
    let arguments =
        [&["diff-index", "-p", "-U0", "--no-renames", "--no-prefix", base, "--"], &EXCLUDED_FILES[..]].concat();
    read_hunks(&git(worktree, &arguments, deadline).unwrap_or_default())
}

pub fn read_hunks(diff: &str) -> Hunks {
    let (mut hunks, mut file) = (Hunks::new(), "");
    for line in diff.lines() {
        if let Some(twice) = line.strip_prefix("diff --git ") {
            file = &twice[..twice.floor_char_boundary(twice.len() / 2)];
        } else if let Some(old) = line.strip_prefix("@@ -").and_then(|rest| rest.split(' ').next()) {
            let (start, count) = old.split_once(',').unwrap_or((old, "1"));
            let [start, count] = [start, count].map(|number| 2 * u64::from(number.parse::<u32>().unwrap_or_default()));
            let range = if count == 0 { start + 1..start + 2 } else { start..start + count - 1 };
            hunks.entry(file.to_owned()).or_default().push(range);
        }
    }
    hunks
}

/// Each overlapping pair, as indexes into `worktrees`, with the first file and line that both change.
pub fn find(worktrees: &[&Path], deadline: Instant) -> Vec<(usize, usize, String)> {
    let head_of = |place: usize| Some((place, git(worktrees[place], &["rev-parse", "HEAD"], deadline)?));
    let heads: Vec<_> = (0..worktrees.len()).filter_map(head_of).collect();
    let base = |heads: &[&str]| git(worktrees[0], &[&["merge-base", "--octopus"], heads].concat(), deadline);
    let oldest = base(&heads.iter().map(|(_, head)| &**head).collect::<Vec<_>>());
    let (mut bases, mut changes, mut found) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    let mut since = |base: &str, place: usize| -> Hunks {
        changes.entry((base.to_owned(), place)).or_insert_with(|| hunks(worktrees[place], base, deadline)).clone()
    };
    let touched: Vec<Option<BTreeSet<_>>> =
        heads.iter().map(|(place, _)| Some(since(oldest.as_ref()?, *place).into_keys().collect())).collect();
    for (first, second) in (0..heads.len()).flat_map(|second| (0..second).map(move |first| (first, second))) {
        let ((one, one_head), (other, other_head)) = (&heads[first], &heads[second]);
        // Changes since the oldest base may include shared commits, so this test can only rule a pair out.
        if touched[first].as_ref().zip(touched[second].as_ref()).is_some_and(|(one, other)| one.is_disjoint(other)) {
            continue;
        }
        let Some(base) = bases.entry((one_head, other_head)).or_insert_with(|| base(&[one_head, other_head])) else {
            continue;
        };
        let theirs = since(base, *other);
        let overlap = since(base, *one).into_iter().find_map(|(file, ours)| {
            let theirs = theirs.get(&file)?;
            let overlaps =
                |own: &&Range<u64>| theirs.iter().any(|range| own.start < range.end && range.start < own.end);
            ours.iter().find(overlaps).map(|own| format!("{file}:{}", own.start.div_ceil(2)))
        });
        found.extend(overlap.map(|place| (*one, *other, place)));
    }
    found
}
