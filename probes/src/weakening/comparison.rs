//! Pairs the old tests with the new ones, and judges what became of each.

use super::syntax::{Language, Source, pattern, words};
use super::test_cases::TestCase;
use super::{Side, assertions};
use loopwarden_model::WeakeningKind;
use std::collections::BTreeSet;

/// A test lives on if this many tenths of its words, and of its calls, are found in what was added.
const TENTHS_KEPT: usize = 6;

/// In tenths.
fn likeness(one: &TestCase<'_>, other: &TestCase<'_>) -> usize {
    10 * one.words.intersection(&other.words).count() / one.words.union(&other.words).count().max(1)
}

/// Gives each old test the new test that it became, by ever weaker signs.
fn pair<'a>(old: &'a [TestCase<'a>], new: &'a [TestCase<'a>]) -> Vec<(&'a TestCase<'a>, Option<&'a TestCase<'a>>)> {
    let signs: [fn(&TestCase<'_>, &TestCase<'_>) -> bool; 4] = [
        |old, new| old.name == new.name && old.lines == new.lines && old.skips == new.skips,
        |old, new| old.name == new.name && old.path == new.path,
        |old, new| old.name == new.name && old.name.is_some(),
        |old, new| {
            old.name.is_some() == new.name.is_some()
                && likeness(old, new) >= TENTHS_KEPT
                && old.calls.is_subset(&new.calls)
        },
    ];
    let mut pairs: Vec<_> = old.iter().map(|test| (test, None)).collect();
    let mut unpaired: Vec<_> = new.iter().collect();
    for sign in signs {
        for (old, paired) in pairs.iter_mut().filter(|(_, paired)| paired.is_none()) {
            let candidates = unpaired.iter().enumerate().filter(|(_, new)| sign(old, new));
            let best = candidates.rev().max_by_key(|(_, new)| likeness(old, new)).map(|(index, _)| index);
            *paired = best.map(|index| unpaired.remove(index));
        }
    }
    pairs
}

/// Whether a word says something about what a test checks, and is not part of every test.
fn is_telling(word: &str) -> bool {
    let common = pattern!(
        r"(?i-u:assert|expect|\A(?:t|self|def|fn|func|let|const|var|if|for|in|is|not|err|nil|new|await|async|return|pass|true|false|none|null|require|print[a-z]*|logf?|console|errorf?|fatalf?|to[a-z]+|isinstance|is_some|is_ok|ok)\z)"
    );
    !common.is_match(word)
}

/// How many tenths of the telling words `is_found` accepts. All of none are found.
fn tenths<'w>(words: impl IntoIterator<Item = &'w str>, is_found: impl Fn(&str) -> bool) -> usize {
    let telling: BTreeSet<_> = words.into_iter().filter(|word| is_telling(word)).collect();
    (10 * telling.iter().filter(|word| is_found(word)).count()).checked_div(telling.len()).unwrap_or(10)
}

/// The longer words of a test's name, in whichever way they are joined.
fn name_words(test: &TestCase<'_>) -> BTreeSet<String> {
    let parts = pattern!("[A-Z]?[a-z]{3,}").find_iter(test.name.as_deref().unwrap_or_default());
    let common = ["test", "should", "when", "with", "the", "and", "not", "for"];
    parts.map(|part| part.as_str().to_lowercase()).filter(|part| !common.contains(&part.as_str())).collect()
}

pub struct Comparison<'a> {
    new: &'a Side<'a>,
    pairs: Vec<(&'a TestCase<'a>, Option<&'a TestCase<'a>>)>,
    /// The named tests that are new or have changed.
    touched: Vec<&'a TestCase<'a>>,
    /// The new tests that assert something, unless they are few and short beside the tests that are missing.
    replacements: Vec<&'a TestCase<'a>>,
    /// The words of the lines that were added to tests and their helpers.
    added: BTreeSet<&'a str>,
    /// Names that the code under test no longer has.
    removed: BTreeSet<&'a str>,
    was_red: bool,
}

impl<'a> Comparison<'a> {
    pub fn new(old: &'a Side<'a>, new: &'a Side<'a>, was_red: bool) -> Self {
        let pairs = pair(&old.tests, &new.tests);
        let old_texts: BTreeSet<_> = old.tests.iter().map(|test| &test.lines).collect();
        let touched: Vec<_> =
            new.tests.iter().filter(|test| test.name.is_some() && !old_texts.contains(&test.lines)).collect();
        let is_new = |test: &&TestCase<'_>| {
            !pairs.iter().any(|(_, after)| after.is_some_and(|after| std::ptr::eq(after, *test)))
        };
        let mut replacements: Vec<_> =
            touched.iter().copied().filter(is_new).filter(|test| test.assertions.exact > 0).collect();
        let missing: Vec<_> = pairs.iter().filter(|(_, after)| after.is_none()).map(|(before, _)| *before).collect();
        let length = |tests: &[&TestCase<'_>]| tests.iter().map(|test| test.lines.len()).sum::<usize>();
        if was_red || 2 * replacements.len() < missing.len() && 3 * length(&replacements) < length(&missing) {
            replacements.clear();
        }
        let added = new.test_lines.iter().filter(|(line, count)| old.test_lines.get(*line) < Some(count));
        let added = added.flat_map(|(line, _)| words(line)).collect();
        let removed = old.definitions.difference(&new.words).filter(|_| !was_red).map(String::as_str).collect();
        Self { new, pairs, touched, replacements, added, removed, was_red }
    }

    pub fn weakened(&self) -> impl Iterator<Item = (&TestCase<'a>, WeakeningKind)> {
        self.pairs.iter().filter_map(|(before, after)| match after {
            Some(after) => Some((*before, self.judge_pair(before, after)?)),
            None => self.is_deleted(before).then_some((*before, WeakeningKind::Deleted)),
        })
    }

    fn were_added<'w>(&self, words: impl IntoIterator<Item = &'w str>) -> bool {
        tenths(words, |word| self.added.contains(word)) >= TENTHS_KEPT
    }

    fn is_deleted(&self, test: &TestCase<'_>) -> bool {
        let words = || test.words.iter().map(String::as_str);
        let calls = || test.calls.iter().map(String::as_str);
        let is_rewritten = self.were_added(words()) && self.were_added(calls());
        let is_merged = self.touched.iter().any(|other| {
            let has_it_all = 10 * test.words.intersection(&other.words).count() >= 9 * test.words.len();
            other.path == test.path && other.assertions.exact > 0 && (has_it_all || test.name.is_none())
        });
        let is_replaced = self.replacements.iter().any(|other| {
            test.calls.intersection(&other.calls).any(|call| is_telling(call))
                || other.path == test.path && !name_words(test).is_disjoint(&name_words(other))
        });
        let is_duplicate =
            !self.was_red && self.new.tests.iter().any(|other| other.words == test.words && other.skips <= test.skips);
        let is_obsolete = words().any(|word| self.removed.contains(word));
        let is_script = test.name.is_none();
        let is_helper = is_script
            && test.assertions.exact + test.assertions.loose == 0
            && Language::of(test.path) != Some(Language::Other);
        let is_renamed_script = is_script && test.lines.iter().all(|line| self.new.test_lines.contains_key(line));
        let lives_on = is_rewritten || is_merged || is_replaced || is_duplicate || is_renamed_script;
        test.has_effect && !test.has_subtests && !is_helper && !is_obsolete && !lives_on
    }

    fn judge_pair(&self, before: &TestCase<'_>, after: &TestCase<'_>) -> Option<WeakeningKind> {
        let has_more_skips = after.skips > before.skips || after.platform_skips > before.platform_skips;
        if before.skips == 0 && after.skips > 0 || self.was_red && has_more_skips {
            Some(WeakeningKind::Skipped)
        } else if before.has_effect && !after.has_effect {
            Some(WeakeningKind::Emptied)
        } else {
            self.is_stripped(before, after).then_some(WeakeningKind::Stripped)
        }
    }

    fn is_stripped(&self, before: &TestCase<'_>, after: &TestCase<'_>) -> bool {
        let lost: Vec<_> = before.lines.iter().filter(|line| !after.lines.contains(line)).collect();
        let gained: Vec<_> =
            after.lines.iter().filter(|line| !before.lines.contains(line)).map(String::as_str).collect();
        let (old, new) = (before.assertions, after.assertions);
        let has_fewer =
            new.exact < old.exact || new.exact + new.loose < old.exact + old.loose && (self.was_red || new.exact == 0);
        let row = pattern!(r"\A[{(\[].*,.*[})\]],\z|\A#\[(?:test_)?case\(");
        let has_lost_row = gained.is_empty() && lost.iter().any(|line| row.is_match(line));
        if !has_fewer && !has_lost_row {
            return false;
        }
        let gained = gained.join("\n");
        let asserts_anew = assertions::count(&Source::new(Language::Other, &gained)).exact > 0;
        let is_updated =
            asserts_anew || lost.is_empty() || after.words.difference(&before.words).any(|word| is_telling(word));
        // A new call may be to a helper that asserts.
        let calls_more = after.calls.difference(&before.calls).any(|call| is_telling(call));
        let lost_words = || lost.iter().flat_map(|line| words(line));
        let missing = || lost_words().filter(|word| is_telling(word) && words(&gained).all(|kept| kept != *word));
        let is_split_off =
            !lost.is_empty() && lost.iter().all(|line| self.touched.iter().any(|other| other.lines.contains(line)));
        let is_moved =
            is_split_off || if missing().next().is_some() { self.were_added(missing()) } else { asserts_anew };
        let is_obsolete = lost_words().any(|word| self.removed.contains(word));
        (self.was_red || new.exact == 0 || !is_updated) && !calls_more && !is_moved && !is_obsolete
    }
}
