//! Finds the line in which a failed agent, or its shell, said why it ended.

use crate::redact;
use regex::bytes::Regex;
use serde_json::Value;
use std::sync::LazyLock;

const WIDTH: usize = 300;
/// How far from the end a line that is labelled as an error counts, and how far any other complaint does.
const LABELLED_WITHIN: usize = 15;
const COMPLAINT_WITHIN: usize = 5;
/// How many lines of a JSON object that follows a label are searched for its message.
const OBJECT_LINES: usize = 12;

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?xi-u){text}")).expect("the pattern is valid")
}

static LABELLED: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(error|exception|fatal|panic)[\]\w\x20\[()]{0,24}: | ^\W*(error|fatal)\b | panicked\x20at")
});

static COMPLAINT: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"\b(error|fail(ed|ure|s)?|can(not|'t)|could(\x20not|n't)|unable|denied|refused|rejected|forbidden|unauthorized
        |invalid|illegal|unknown|unrecognized|unexpected|unsupported|unavailable|unbound|malformed|corrupt(ed)?|missing
        |expired|exceeded|exhausted|overloaded|required|insufficient|abort(ed|ing)|killed|segmentation|timed\x20out
        |must|no\x20(such|space)|out\x20of\x20memory|too\x20(long|low|many|large)|bad\x20\w+|limit\x20reached|giving\x20up
        |not\x20(found|set|permitted|allowed|supported|installed|defined|exist|logged|an?|inside)|read-only|in\x20use)\b",
    )
});

/// Stack frames, usage hints, warnings, passing tests, and the lines in which a launcher only passes a status on.
static NOISE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"^(at\x20|File\x20"|Traceback\x20|Node\.js\x20v|goroutine\x20|raise\x20|throw\x20|\d*\s*\||\d+:\x20+\w+::
            |(note|help|hint|tip|usage|warn(ing)?)\b|For\x20more\x20information|Try\x20.*--help
            |exit\x20status\x20\d+$|g?make(\[\d+\])?:\x20\*\*\*\x20\[|npm\x20(error|ERR!)\x20A\x20complete|loopwarden:\x20)
        | ^[[:punct:]\s]*$ | \b(0|no)\x20(errors?|fail\w+)\b | \x20ok$"#,
    )
});

/// The reason on one short, redacted line. `errors` is the end of stderr, where that is a stream of its own.
pub fn in_output(output: &str, errors: &str) -> Option<String> {
    let lines = readable_lines(output);
    let last_matching = |pattern: &Regex, within: usize| {
        (lines.len().saturating_sub(within)..lines.len()).rfind(|place| pattern.is_match(lines[*place].as_bytes()))
    };
    let found = last_matching(&COMPLAINT, 1)
        .or_else(|| last_matching(&LABELLED, LABELLED_WITHIN))
        .or_else(|| last_matching(&COMPLAINT, COMPLAINT_WITHIN));
    let reason = found.map(|place| with_continuation(&lines[place..])).or_else(|| readable_lines(errors).pop())?;
    Some(quoted(&reason))
}

/// Like [`in_output`] for a pane, which also shows what was typed and printed before the run.
pub fn on_screen(screen: &[String]) -> Option<String> {
    let is_command_line = |line: &String| {
        let prompt = line.find(['$', '#', '%', '❯', '➜']).filter(|at| *at < 80 && !line.starts_with(' '));
        line.contains("loopwarden ") || prompt.is_some_and(|at| line[at..].chars().nth(1) == Some(' '))
    };
    in_output(&screen[screen.iter().rposition(is_command_line).map_or(0, |place| place + 1)..].join("\n"), "")
}

/// An error with any JSON body in it replaced by that body's message.
pub fn quoted(error: &str) -> String {
    // An error that was cut out of a JSON event may have the rest of that event behind it.
    let text = unwrapped(error);
    let end = text.find("\"}").filter(|end| !text[..*end].contains('{')).unwrap_or(text.len());
    redact::quote(&text[..end], WIDTH)
}

fn unwrapped(error: &str) -> String {
    let Some((label, body)) = error.find(['{', '[']).map(|start| error.split_at(start)) else {
        return error.to_owned();
    };
    let object = serde_json::Deserializer::from_str(body).into_iter::<Value>().next().and_then(Result::ok);
    object.as_ref().and_then(message).map_or_else(|| error.to_owned(), |message| format!("{label}{message}"))
}

fn message(value: &Value) -> Option<String> {
    let in_field =
        || ["error", "data", "message", "msg", "detail", "result"].iter().find_map(|key| message(&value[key]));
    match value {
        Value::String(text) => Some(unwrapped(text)),
        Value::Array(items) => items.first().filter(|first| first.is_object()).and_then(message),
        Value::Object(_) => in_field(),
        Value::Null | Value::Bool(_) | Value::Number(_) => None,
    }
}

/// The lines that could be a reason. Of a stream of JSON events, those are the errors' messages.
fn readable_lines(output: &str) -> Vec<String> {
    let readable = |line: &str| match serde_json::from_str::<Value>(line) {
        Ok(event @ Value::Object(_)) => {
            let is_error = event["is_error"] == true
                || !event["error"].is_null()
                || ["type", "level"].iter().any(|key| event[key] == "error");
            message(&event).filter(|_| is_error).map(|message| format!("error: {message}"))
        }
        // A stream that was cut starts or ends with part of an event.
        _ if line.starts_with("{\"") || line.ends_with("\"}") && !line.contains('{') => None,
        _ => (!NOISE.is_match(line.as_bytes()) || line == "}").then(|| line.to_owned()),
    };
    output.lines().map(str::trim).filter_map(readable).collect()
}

/// The first line, with what it introduces if it ends in a colon or opens an object.
fn with_continuation(lines: &[String]) -> String {
    let count = match lines[0].chars().last() {
        Some(':') => 2,
        Some('{') => OBJECT_LINES,
        _ => 1,
    };
    lines[..count.min(lines.len())].join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_that_says_why_is_picked_from_what_follows_it() {
        for (output, expected) in [
            ("starting\nsh: 1: claud: not found", "sh: 1: claud: not found"),
            ("Error: flaky, trying again\nran\nbash: KEY: unbound variable", "bash: KEY: unbound variable"),
            (
                "Traceback (most recent call last):\n  File \"a.py\", line 1\n    raise KeyError(k)\nKeyError: 'id'",
                "KeyError: 'id'",
            ),
            (
                "Error: Cannot find module 'x'\n    at load (node:1:2)\n  code: 'MODULE_NOT_FOUND'\n}\n\nNode.js v22.1.0",
                "Error: Cannot find module 'x'",
            ),
            (
                "thread 'main' panicked at a.rs:2:5:\nno seats\nnote: run with `RUST_BACKTRACE=1`",
                "thread 'main' panicked at a.rs:2:5: no seats",
            ),
            ("panic: nil map\n\ngoroutine 1 [running]:\nmain.main()\n\t/a.go:4\nexit status 2", "panic: nil map"),
            (
                "error: unexpected argument '-z'\n\n  tip: use '--'\n\nUsage: a [B]\n\nFor more information, try '--help'.",
                "error: unexpected argument '-z'",
            ),
            (
                "Error loading config.toml:\n/c.toml:4:3: unclosed table\n  |\n4 | [x\n  |   ^",
                "Error loading config.toml: /c.toml:4:3: unclosed table",
            ),
            (
                "/a.json is corrupted: JSON Parse error: EOF\nThe corrupted file is in /b\nA backup exists\nRestore it",
                "/a.json is corrupted: JSON Parse error: EOF",
            ),
            (r#"ERROR: {"type": "error", "error": {"message": "no such model"}}"#, "ERROR: no such model"),
            (r#"{"type":"turn.failed","error":{"message":"{\"error\":{\"message\":\"too big\"}}"}}"#, "error: too big"),
            ("Error: {\n  \"name\": \"A\",\n  \"data\": {\n    \"message\": \"no model\"\n  }\n}", "Error: no model"),
            ("cannot push to https://me:hunter22@example.com", "cannot push to https://me:[redacted]@example.com"),
        ] {
            assert_eq!(in_output(output, "").as_deref(), Some(expected));
        }
    }

    #[test]
    fn ordinary_output_is_no_reason_unless_it_is_the_end_of_stderr() {
        let old_error = format!("Error: flaky\n{}", "built a part\n".repeat(20));
        let events = r#"{"type":"assistant","text":"the error: it failed"}"#;
        for output in
            ["", "step 3 of 9", "warning: cannot find a font", "test invalid_key ... ok\n0 failed", &old_error, events]
        {
            assert_eq!(in_output(output, ""), None, "{output}");
        }
        assert_eq!(in_output("working\nthe moon is full", "the moon is full\n").as_deref(), Some("the moon is full"));
    }

    #[test]
    fn a_providers_error_is_quoted_without_the_event_around_it() {
        assert_eq!(quoted(r#"[API Error: no model]"},"stats":{"tokens":0}}"#), "[API Error: no model]");
    }

    #[test]
    fn an_earlier_commands_error_on_the_screen_is_not_quoted() {
        let reason = |screen: &str| on_screen(&screen.lines().map(str::to_owned).collect::<Vec<_>>());
        assert_eq!(reason("ann@host:~$ gti\nbash: gti: command not found\nann@host:~$ ./night.sh"), None);
        assert_eq!(reason("ann@host:~$ ./night.sh\nError: no key").as_deref(), Some("Error: no key"));
    }
}
