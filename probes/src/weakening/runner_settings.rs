//! Finds changes to a verification's own script, and to the settings of the tools that it runs.

use super::FileChange;
use super::syntax::{pattern, words};
use serde_json::Value;
use std::collections::BTreeSet;
use std::path::Path;

/// Each has settings in a file or a section that is named after it.
const TEST_RUNNERS: [&str; 9] = ["pytest", "jest", "vitest", "mocha", "tap", "ava", "karma", "nextest", "coverage"];
/// These are part of a verification only if its command names them.
const OTHER_TOOLS: [&str; 10] =
    ["tox", "nox", "playwright", "ruff", "mypy", "flake8", "eslint", "tsc", "clippy", "golangci"];

/// The `[[verify]]` commands, as one text.
pub struct Commands<'a>(pub &'a str);

impl Commands<'_> {
    fn names(&self, word: &str) -> bool {
        self.0.split(|letter: char| !letter.is_alphanumeric() && !"_:-".contains(letter)).any(|own| own == word)
            || words(self.0).any(|own| own == word)
    }

    /// Whether the commands leave it to a script to say what is run.
    fn are_indirect(&self) -> bool {
        pattern!(r"\b(?:make|just|tox|nox|npm|pnpm|yarn|bun|sh|bash)\b|(?m:^|[;&|] *)\.?\w*/").is_match(self.0)
    }

    /// Whether the commands run this file, or give it to a tool as settings.
    fn use_file(&self, path: &Path) -> bool {
        let is_this = |found: regex::Captures<'_>| {
            let named = Path::new(found[1].trim_start_matches("./"));
            path.ends_with(named) || named.ends_with(path)
        };
        let script = pattern!(
            r#"(?m)(?:^|[;&|(]|\b(?:sh|bash|source|exec)\b(?: -\w+)*|--config[ =]|\s-c )\s*(?:\w+=[^ ]* +)*['"]?([\w./-]+)"#
        );
        let argument = pattern!(r"([\w./-]+)");
        // `python app.py` runs the agent's work, and `python check.py` judges it.
        let is_check = pattern!(r"(?:^|[/_.-])(?:tests?|checks?|verify|validate|ci|lint)(?:[/_.-]|$)")
            .is_match(&path.to_string_lossy());
        let interpreted = pattern!(r"\b(?:python[\d.]*|node|ruby|perl|tsx|run)(?: -[\w-]+)* +([\w./-]+)");
        let is_called = path.extension().is_some_and(|extension| extension == "sh")
            && (self.are_indirect() || argument.captures_iter(self.0).any(is_this));
        script.captures_iter(self.0).any(is_this)
            || is_check && (is_called || interpreted.captures_iter(self.0).any(is_this))
    }
}

fn meaningful(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(str::trim_end).filter(|line| !pattern!(r"\A\s*(?:#|//|\z)").is_match(line))
}

/// The lines under each heading that `is_wanted` accepts.
fn sections(text: &str, heading: &regex::Regex, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
    let mut is_inside = false;
    let wanted = meaningful(text).filter(|line| {
        if heading.is_match(line) {
            is_inside = is_wanted(line);
        }
        is_inside
    });
    wanted.map(str::to_owned).collect()
}

/// The part of a file that says how tests are run, and whether the verification uses that part.
fn test_settings(name: &str, text: &str, commands: &Commands<'_>) -> (Vec<String>, bool) {
    let is_tool = |word: &str| TEST_RUNNERS.contains(&word) || OTHER_TOOLS.contains(&word) && commands.names(word);
    let is_target =
        |target: &str| matches!(target, "test" | "tests" | "pretest" | "check" | "unit") || commands.names(target);
    let names_any = |programs: &[&str]| programs.iter().any(|program| commands.names(program));
    let is_used = |tool: &str| commands.names(tool) || commands.are_indirect();
    let tool =
        pattern!(r"\A\.?([a-z8]+?)(?:rc|onfig|file)?(?:\.conf(?:ig)?)?(?:\.(?:ini|toml|json|ya?ml|[cm]?[jt]s|py))?\z");
    let is_settings = pattern!(r"rc\b|onfig\.|\.conf\.|file\.py|\.(?:ini|toml|ya?ml)\z").is_match(name);
    let tool = tool.captures(name).map(|found| found[1].to_owned()).filter(|tool| is_settings && is_tool(tool));
    match (name, tool) {
        (_, Some(tool)) => (meaningful(text).map(str::to_owned).collect(), is_used(&tool)),
        ("pyproject.toml" | "setup.cfg" | "tox.ini", _) => {
            let lines = sections(text, pattern!(r"\A\["), |heading| words(heading).take(2).any(is_tool));
            (lines, is_used("pytest") || names_any(&OTHER_TOOLS))
        }
        ("package.json", _) => {
            let package: Value = serde_json::from_str(text).unwrap_or_default();
            let scripts = package["scripts"].as_object().into_iter().flatten().filter(|(name, _)| is_target(name));
            let tools = package.as_object().into_iter().flatten().filter(|(name, _)| is_tool(name));
            let lines = scripts.chain(tools).map(|(name, value)| format!("{name}: {value}"));
            (lines.collect(), commands.are_indirect() || names_any(&TEST_RUNNERS))
        }
        ("Makefile" | "makefile" | "GNUmakefile" | "justfile", _) => {
            let lines = sections(text, pattern!(r"\A[^ \t]"), |rule| {
                rule.split_once(':').is_some_and(|(target, _)| is_target(target))
            });
            (lines, names_any(&["make", "just"]))
        }
        // Most of these files is about other things, so only a line that switches tests off counts.
        ("conftest.py" | "Cargo.toml" | "pom.xml" | "build.gradle" | "build.gradle.kts" | "maven.config", _) => {
            let switch = pattern!(
                r"(?x) collect_ignore | pytest_ignore_collect | pytest_collection_modifyitems | exitstatus \x20* = | \.outcome \x20* = [^=] | add_marker.*(?:skip|xfail)
                | \A (?: autotests | test | doctest | harness ) \x20* = \x20* false | skipTests | maven\.test\.(?:skip|failure) | testFailureIgnore
                | <exclude>.*Test | ignoreFailures | excludeTestsMatching | exclude .* Test | test\.enabled"
            );
            let lines = meaningful(text).filter(|line| switch.is_match(line) && !line.contains(">false<"));
            (lines.map(|line| format!("{SWITCHED_OFF}{}", line.trim())).collect(), false)
        }
        _ => (Vec::new(), false),
    }
}

/// Marks a line that is known to switch tests off.
const SWITCHED_OFF: &str = "\0";

/// Whether the change alters what the verification checks. Without a verification, only switching tests off counts.
pub fn is_reconfigured(change: &FileChange, commands: &Commands<'_>, has_tests: bool, was_red: bool) -> bool {
    let (before, after) = (change.before.as_deref().unwrap_or_default(), change.after.as_deref().unwrap_or_default());
    if commands.use_file(&change.path) && !has_tests {
        return (change.before.is_some() || was_red) && !meaningful(before).eq(meaningful(after));
    }
    let name = change.path.file_name().unwrap_or_default().to_string_lossy();
    let ((before, _), (after, is_used)) =
        (test_settings(&name, before, commands), test_settings(&name, after, commands));
    let bypass = pattern!(
        r"\x00|\|\| *(?:true|:|exit 0)|--(?:ignore|deselect|collect-only|passWithNoTests|exclude|skip)\b|-k +.?not\b|norecursedirs|testPathIgnorePatterns|\Atest: .(?:echo[^&;]*|true|exit 0).\z"
    );
    let bypasses = |lines: &[String]| lines.iter().map(|line| bypass.find_iter(line).count()).sum::<usize>();
    let is_altered = before.iter().collect::<BTreeSet<_>>() != after.iter().collect();
    let is_new_project = change.before.is_none() && name != "conftest.py" && !is_used;
    !is_new_project && bypasses(&after) > bypasses(&before) || is_used && is_altered && (was_red || !before.is_empty())
}
