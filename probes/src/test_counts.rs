//! Reads from a test runner's output how many tests it ran.

use crate::escapes;
use crate::weakening::syntax::pattern;
use loopwarden_model::TestCounts;
use std::io::Read;
use xxhash_rust::xxh3::xxh3_64;

/// No runner's summary is longer.
const LONGEST_LINE: usize = 1000;

/// Passes a stream on, and adds up the summaries in it, since one command may start a runner many times.
pub struct Counter<R> {
    stream: R,
    line: Vec<u8>,
    counts: Option<TestCounts>,
    failures_digest: u64,
    /// A runner has run tests without saying how many, as `go test` does.
    has_uncounted: bool,
    /// The last line ended a list of Go tests, so the next one is of a package that has been counted.
    is_listing: bool,
    /// unittest counts skipped tests as run, and names them on a later line.
    unittest_ran: u64,
}

/// The sum of the numbers before any of these words.
fn sum(summary: &str, words: &[&str]) -> u64 {
    let counts = pattern!(r"(\d+) ([a-z]+)").captures_iter(summary).filter(|found| words.contains(&&found[2]));
    counts.filter_map(|found| found[1].parse::<u32>().ok()).map(u64::from).sum()
}

/// The sum of the numbers after any of these words.
fn sum_after(summary: &str, words: &[&str]) -> u64 {
    let counts = pattern!(r"([A-Za-z]+)[:= ]+(\d+)").captures_iter(summary).filter(|found| words.contains(&&found[1]));
    counts.filter_map(|found| found[2].parse::<u32>().ok()).map(u64::from).sum()
}

/// The tests that passed and that failed, if this line is a runner's summary or a part of it.
fn summary(line: &str) -> Option<(u64, u64)> {
    let counts_first = pattern!(
        r"(?x) \A (?: test \x20 result: \x20 | Summary \x20 \[ .* \x20 run: | Tests:? \s+ \d )  # cargo, nextest, Jest and Vitest
        | \A =* \x20? \d+ \x20 (?: passed | failed | skipped | deselected | xfailed | xpassed | errors? | warnings? ) (?: , .* )? \x20 in \x20 [\d.]+ (?: s | \x20 seconds ) # pytest
        | \A \d+ \x20 (?: passing \x20 \( | failing \z ) # Mocha"
    );
    let says_none = pattern!(
        r"(?x) \A =* \x20? no \x20 tests \x20 ran | \A No \x20 test (?: s | \x20 files ) \x20 found | \A Tests \s+ no \x20 tests
        | \[ no \x20 test (?: \x20 files | s \x20 to \x20 run ) \] \z | \A \[INFO\] \x20 (?: No \x20 tests \x20 to \x20 run | Tests \x20 are \x20 skipped )
        | \A > \x20 Task \x20 [\w:-]* :test \x20 (?: NO-SOURCE | SKIPPED ) | \A 1\.\.0 \b"
    );
    if counts_first.is_match(line) {
        Some((sum(line, &["passed", "passing", "xpassed"]), sum(line, &["failed", "failing", "error", "errors"])))
    } else if pattern!(r"\A(?:#|ℹ) (?:pass|fail) +\d+\z").is_match(line) {
        // node --test
        Some((sum_after(line, &["pass"]), sum_after(line, &["fail"])))
    } else if pattern!(r"\A(?:\[\w+\] )?Tests run: \d+, Failures: \d+, Errors: \d+, Skipped: \d+(?:, Flakes: \d+)?\z")
        .is_match(line)
    {
        // Maven's total. Its line for each class goes on with a time.
        let failed = sum_after(line, &["Failures", "Errors"]);
        Some((sum_after(line, &["run"]).saturating_sub(failed + sum_after(line, &["Skipped"])), failed))
    } else if let Some(found) = pattern!(r"\A--- (PASS|FAIL|SKIP): ").captures(line) {
        // go test, which lists the tests that passed only with -v
        Some(((&found[1] == "PASS").into(), (&found[1] == "FAIL").into()))
    } else {
        says_none.is_match(line).then_some((0, 0))
    }
}

impl<R> Counter<R> {
    pub fn new(stream: R) -> Self {
        Self {
            stream,
            line: Vec::new(),
            counts: None,
            failures_digest: 0,
            has_uncounted: false,
            is_listing: false,
            unittest_ran: 0,
        }
    }

    /// `None` if no known runner has spoken.
    pub fn finish(mut self) -> Option<TestCounts> {
        self.end_line();
        let counts = self.counts.filter(|counts| counts.ran > 0 || !self.has_uncounted);
        counts.map(|counts| TestCounts { failures_digest: self.failures_digest, ..counts })
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.line);
        let line = escapes::strip(&line);
        let line = String::from_utf8_lossy(&line);
        let line = line.trim();
        let failure = pattern!(
            r"\A(?:FAILED|FAIL:?|ERROR:?|--- FAIL:|●|✖|not ok \d+ -) +([^(]+?)(?: - .*| \(.*)?\z|\Atest ([^ ]+) \.\.\. FAILED\z|\A\[ERROR\] ([\w.]+) --? Time"
        );
        if let Some(name) = failure.captures(line).and_then(|found| found.iter().skip(1).flatten().next()) {
            // A sum, since tests that run side by side end in any order.
            self.failures_digest = self.failures_digest.wrapping_add(xxh3_64(name.as_str().as_bytes()));
        }
        let mut found = summary(line);
        if pattern!(r"\ARan \d+ tests? in [\d.]+s\z").is_match(line) {
            self.unittest_ran = sum(line, &["test", "tests"]);
            found = Some((0, 0));
        } else if self.unittest_ran > 0 && pattern!(r"\A(?:OK|FAILED)(?: \(|\z)").is_match(line) {
            let failed = sum_after(&line.replace("expected failures", "skipped"), &["failures", "errors"]);
            let not_run = sum_after(&line.replace("expected failures", "skipped"), &["skipped"]);
            found = Some((std::mem::take(&mut self.unittest_ran).saturating_sub(failed + not_run), failed));
        }
        let is_uncounted =
            pattern!(r"\Aok\s+[^ ]+\s+(?:[\d.]+s|\(cached\))|\A> Task [\w:-]*:test(?: UP-TO-DATE| FROM-CACHE)?\z");
        self.has_uncounted |= found.is_none() && !self.is_listing && is_uncounted.is_match(line);
        self.is_listing =
            line.starts_with("--- ") || self.is_listing && (line == "PASS" || line.starts_with("coverage:"));
        if let Some((passed, failed)) = found {
            let counts = self.counts.get_or_insert_default();
            (counts.ran, counts.failed) = (counts.ran + passed + failed, counts.failed + failed);
        }
    }
}

impl<R: Read> Read for Counter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let length = self.stream.read(buffer)?;
        for piece in buffer[..length].split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            self.line.extend(piece.iter().take(LONGEST_LINE - self.line.len()));
            if piece.ends_with(b"\n") || piece.ends_with(b"\r") {
                self.end_line();
            }
        }
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(output: &str) -> Option<TestCounts> {
        let mut counter = Counter::new(output.as_bytes());
        std::io::copy(&mut counter, &mut std::io::sink()).unwrap();
        counter.finish()
    }

    #[test]
    fn each_runner_is_read_and_skipped_tests_do_not_count() {
        let cargo = "test result: ok. 0 passed; 0 failed; 2 ignored; 0 measured; 3 filtered out; finished in 0.00s\n";
        let maven = "[INFO] Tests run: 3, Failures: 1, Errors: 0, Skipped: 1";
        for (output, expected) in [
            ("1 failed, 1 passed, 1 skipped in 0.03s", Some((2, 1))),
            ("====== 3 deselected in 0.01s ======", Some((0, 0))),
            ("====== no tests ran in 0.01s ======", Some((0, 0))),
            ("Ran 3 tests in 0.001s\n\nFAILED (failures=1, skipped=1)", Some((2, 1))),
            ("Ran 2 tests in 0.001s\r\n\r\nOK (skipped=2)\r\n", Some((0, 0))),
            ("Ran 0 tests in 0.000s\n\nOK", Some((0, 0))),
            ("Test Suites: 1 failed, 1 total\nTests:       1 failed, 1 skipped, 1 passed, 3 total", Some((2, 1))),
            ("No tests found, exiting with code 0", Some((0, 0))),
            (" Test Files  1 failed (1)\n\x1b[2m  Tests \x1b[22m 1 failed | 1 passed | 1 skipped (3)", Some((2, 1))),
            ("No test files found, exiting with code 0", Some((0, 0))),
            ("  1 passing (4ms)\n  1 pending\n  1 failing", Some((2, 1))),
            ("1..3\n# tests 3\n# pass 1\n# fail 1\n# skipped 1", Some((2, 1))),
            ("ℹ tests 0\nℹ pass 0\nℹ fail 0", Some((0, 0))),
            ("--- PASS: TestA (0.00s)\n--- FAIL: TestB (0.00s)\n--- SKIP: TestC (0.00s)\nFAIL", Some((2, 1))),
            ("--- SKIP: TestC (0.00s)\nPASS\nok  \tm\t0.005s", Some((0, 0))),
            ("ok  \tm\t0.005s [no tests to run]\n?   \tm/cmd\t[no test files]", Some((0, 0))),
            ("ok  \tm\t(cached)\n?   \tm/cmd\t[no test files]", None),
            (cargo, Some((0, 0))),
            (&format!("{}{cargo}", cargo.replace("0 passed", "7 passed")), Some((7, 0))),
            ("     Summary [   0.004s] 5 tests run: 4 passed, 1 failed, 2 skipped", Some((5, 1))),
            (&format!("{maven}, Time elapsed: 0.1 s -- in StackTest\n{maven}"), Some((2, 1))),
            ("[INFO] Tests are skipped.", Some((0, 0))),
            ("> Task :test NO-SOURCE", Some((0, 0))),
            ("> Task :api:test NO-SOURCE\n> Task :core:test", None),
            ("All checks passed!\n0 errors, 3 warnings\nchecked that no tests ran twice", None),
            ("2 errors found in 0.2s", None),
        ] {
            assert_eq!(read(output).map(|counts| (counts.ran, counts.failed)), expected, "{output}");
        }
    }

    #[test]
    fn failures_are_the_same_by_their_names() {
        let digest = |name: &str, passed: u32| {
            read(&format!("FAILED a.py::{name} - assert {passed}\n1 failed, {passed} passed in 1s"))
                .unwrap()
                .failures_digest
        };
        assert_eq!(digest("test_a", 1), digest("test_a", 2));
        assert_ne!(digest("test_a", 1), digest("test_b", 1));
    }
}
