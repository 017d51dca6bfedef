//! Measures how much of a step is new to its conversation.

pub mod format;
pub(crate) mod mask;
mod purpose;
mod recent_digests;
pub mod recording;
mod timings;

pub use recent_digests::RecentDigests;

use crate::redact;
use loopwarden_model::{Novelty, Purpose, Reply, Step};
use mask::ErrorShape;
use std::time::Duration;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const INPUT_WIDTH: usize = 100;
const OUTPUT_WIDTH: usize = 120;

/// Equal for outputs that differ only in times, ids and the order of their lines.
pub fn digest(output: &str) -> u64 {
    // Most runs end with no output to explain, and need not compile the patterns.
    if output.is_empty() {
        return 0;
    }
    mask::lines(&mask::volatile_and_ids(output.as_bytes(), true).0).map(xxh3_64).fold(0, u64::wrapping_add)
}

/// A tool call and its result, in full.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub tool: String,
    pub input: String,
    pub output: String,
    pub failed: bool,
    /// The source of this call has no way to report a failure.
    pub lacks_status: bool,
    pub duration: Duration,
}

impl Call {
    /// A short description for people: the command, or the tool's name and its input.
    pub fn title(&self) -> String {
        let is_bare = !self.input.is_empty() && !self.input.starts_with('{');
        let input = &self.input[..self.input.floor_char_boundary(8 << 10)];
        if is_bare { input.to_owned() } else { format!("{} {input}", self.tool) }
    }
}

/// The shell command in a call's input, which is either the command itself or a JSON object.
pub fn shell_command(input: &str) -> Option<String> {
    match serde_json::from_str::<serde_json::Map<_, _>>(input) {
        Ok(fields) => ["command", "cmd"].into_iter().find_map(|key| fields.get(key)?.as_str()).map(str::to_owned),
        // An object that was cut short, or one of Codex's patches.
        Err(_) if input.starts_with("{\"") || input.starts_with("*** Begin Patch") => None,
        Err(_) => Some(input.to_owned()),
    }
}

/// Six hex digits, to make a name unique.
pub fn short_digest(bytes: &[u8]) -> String {
    format!("{:06x}", xxhash_rust::xxh3::xxh3_64(bytes) >> 40)
}

/// Which steps get redacted excerpts of their input and output, which are slow to make.
#[derive(Clone, Copy, PartialEq)]
pub enum Excerpts {
    All,
    /// Those that a stall's verdict may quote: all but the new calls that succeed.
    RepeatsAndFailures,
}

/// The calls and results that one conversation has already seen.
#[derive(Default)]
pub struct Memory {
    seen: RecentDigests,
    /// The last step's error, if that step failed.
    error: Option<ErrorShape>,
    /// The digest of the last step's call, and whether that step failed.
    last_call: (u64, bool),
    timings: timings::Timings,
}

impl Memory {
    /// Returns the step, and a digest that is equal for steps with the same result.
    pub fn measure(&mut self, call: &Call) -> (Step, u64) {
        self.measure_with(call, Excerpts::All)
    }

    pub fn measure_with(&mut self, call: &Call, excerpts: Excerpts) -> (Step, u64) {
        let (mut masked, ids) = mask::volatile_and_ids(call.output.as_bytes(), call.failed);
        if call.failed {
            masked = mask::counters(&masked);
        }
        let earlier = std::mem::replace(&mut self.error, call.failed.then(|| ErrorShape::of(&masked)));
        let only_counts =
            self.error.as_ref().zip(earlier).is_some_and(|(error, earlier)| error.only_counts_up_from(&earlier));
        let mut lines: Vec<u64> = mask::lines(&masked).map(xxh3_64).collect();
        // Sorted, because stdout and stderr, or parallel tests, come in any order.
        lines.sort_unstable();
        let result = lines.iter().fold(u64::from(call.failed), |all, line| xxh3_64_with_seed(&line.to_le_bytes(), all));
        let asked = xxh3_64_with_seed(call.input.as_bytes(), xxh3_64(call.tool.as_bytes()));
        let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        let mut new_call = self.seen.insert(asked);
        let mut purpose = purpose::of(call);
        // An edit is rightly made again after it failed or was reverted, so only its third time with one outcome is a
        // repeat. With no step in between, nothing was mended or reverted, and the second time is one.
        let follows_itself = std::mem::replace(&mut self.last_call, (asked, call.failed)) == (asked, call.failed);
        let time = |time: u8| xxh3_64_with_seed(&[time, call.failed.into()], asked);
        if purpose == Some(Purpose::LongEdit) && !follows_itself && (1..=2).any(|number| self.seen.insert(time(number)))
        {
            purpose = None;
            new_call |= !call.failed;
        }
        let new_ids = ids.iter().filter(|id| self.seen.insert(**id)).count();
        let hides_error = || {
            call.input.contains('|') && mask::reads_as_error(&masked)
                || call.lacks_status && mask::ends_in_error(&masked)
        };
        let reply = if mask::is_silent(&call.output) {
            Reply::Silent
        } else if !call.failed && hides_error() {
            Reply::HiddenError
        } else {
            Reply::Ordinary
        };
        let mut novelty = Novelty {
            reply,
            purpose,
            lines: count(lines.len()),
            new_lines: count(lines.iter().filter(|line| self.seen.insert(**line)).count()),
            new_call,
            new_result: self.seen.insert(result) && !only_counts,
        };
        // A call that succeeds with a new id has made or taken something.
        let has_new_id = new_ids > 0 && !call.failed && reply == Reply::Ordinary;
        if has_new_id | self.timings.are_improving(result, call.output.as_bytes()) {
            (novelty.new_result, novelty.new_lines) = (true, novelty.lines);
        }
        let is_quoted = excerpts == Excerpts::All || !new_call || call.failed || reply == Reply::HiddenError;
        let quote = |text, width| if is_quoted { redact::quote(text, width) } else { String::new() };
        let step = Step {
            tool: redact::quote(&call.tool, INPUT_WIDTH),
            input: quote(&call.input, INPUT_WIDTH),
            output: quote(&call.output, OUTPUT_WIDTH),
            failed: call.failed,
            duration: call.duration,
            novelty,
        };
        (step, if lines.len() <= 1 && !call.failed { result ^ asked } else { result })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_news(failed: bool, first: &str, second: &str) -> bool {
        let mut memory = Memory::default();
        let [_, (step, _)] =
            [first, second].map(|output| memory.measure(&Call { output: output.into(), failed, ..Call::default() }));
        step.novelty.new_result
    }

    #[test]
    fn an_error_that_differs_only_in_bookkeeping_is_no_news() {
        for (first, second) in [
            ("2026-03-01T02:04:07Z pid 4100 denied after 3ms", "2026-03-01T02:05:11Z pid 4188 denied after 1.2s"),
            ("refused (attempt 3 of 100)", "refused (attempt 9 of 100)"),
            ("job 41 was refused", "job 42 was refused"),
            ("out\nerr", "\x1b[31merr\x1b[m\r\nout\n"),
            ("no /tmp/tmpa8f_x/db at 0x7f3a9c001b20", "no /tmp/tmp0qz1k/db at 0x7f11aa04c000"),
        ] {
            assert!(!is_news(true, first, second), "{second}");
        }
    }

    #[test]
    fn a_new_id_is_news_only_from_a_call_that_succeeds() {
        let mut memory = Memory::default();
        let calls = [("add 1", false), ("add 2", false), ("add 2", false), ("add 3", true), ("add 4", true)];
        let measure = |(id, (input, failed)): (u64, (&str, bool))| {
            let call = Call {
                input: input.into(),
                output: format!("{{\n\"id\": \"{id:016x}\"\n}}"),
                failed,
                ..Call::default()
            };
            memory.measure(&call).0.novelty.new_result
        };
        assert_eq!((0..).zip(calls).map(measure).collect::<Vec<_>>(), [true, true, true, true, false]);
    }

    fn is_repeated_edit(memory: &mut Memory, failed: bool) -> bool {
        let call = Call { tool: "Edit".into(), input: "x".repeat(300), failed, ..Call::default() };
        memory.measure(&call).0.novelty.purpose == Some(Purpose::LongEdit)
    }

    #[test]
    fn an_edit_that_failed_or_was_reverted_may_be_made_again() {
        let mut memory = Memory::default();
        let is_repeat = |failed| {
            memory.measure(&Call { input: "git checkout .".into(), ..Call::default() });
            is_repeated_edit(&mut memory, failed)
        };
        assert_eq!([true, true, false, false, false, true].map(is_repeat), [false, false, false, false, true, true]);
    }

    #[test]
    fn an_edit_that_follows_itself_with_the_same_outcome_is_a_repeat_at_once() {
        let mut memory = Memory::default();
        let repeats = [true, true, false, false].map(|failed| is_repeated_edit(&mut memory, failed));
        assert_eq!(repeats, [false, true, false, true]);
    }

    #[test]
    fn silent_replies_and_piped_errors_are_told_apart() {
        let reply = |input: &str, output: &str| {
            Memory::default()
                .measure(&Call { input: input.into(), output: output.into(), ..Call::default() })
                .0
                .novelty
                .reply
        };
        assert_eq!([reply("grep x", "Exit code 1"), reply("grep x", "(empty)\nExit Code: 1")], [Reply::Silent; 2]);
        assert_eq!(reply("pytest | tail", "...\n2 failed, 9 passed"), Reply::HiddenError);
        assert_eq!(
            [reply("cargo test | tail", "ok. 9 passed; 0 failed"), reply("cat log", "2 failed")],
            [Reply::Ordinary; 2]
        );
    }

    #[test]
    fn a_number_that_measures_or_locates_is_news() {
        for (first, second) in [
            ("7 failed", "6 failed"),
            ("3 passed, then it crashed", "4 passed, then it crashed"),
            ("error at line 12", "error at line 13"),
            ("a.py:12: bad type", "a.py:13: bad type"),
            ("test_case_7 failed", "test_case_8 failed"),
            ("not ready: 3 of 40 shards", "not ready: 4 of 40 shards"),
            ("coverage 61% is too low", "coverage 62% is too low"),
        ] {
            assert!(is_news(true, first, second), "{second}");
        }
        assert!(is_news(false, "imported 41", "imported 42"));
    }
}
