//! Finds the tests in one source file.

use super::assertions::{self, Assertions};
use super::syntax::{Language, Source, pattern, words};
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

pub struct TestCase<'a> {
    pub path: &'a Path,
    /// `None` for a script that is one test as a whole.
    pub name: Option<String>,
    /// The attributes and the body, without comments, as trimmed lines.
    pub lines: Vec<String>,
    pub words: BTreeSet<String>,
    /// The functions that the body calls.
    pub calls: BTreeSet<String>,
    pub assertions: Assertions,
    /// Whether the body has a statement that runs and does something.
    pub has_effect: bool,
    /// Tests inside it are judged by themselves.
    pub has_subtests: bool,
    /// How many things may keep the test from running, apart from `platform_skips`.
    pub skips: usize,
    pub platform_skips: usize,
}

struct Span {
    name: Option<String>,
    attributes: Range<usize>,
    body: Range<usize>,
}

/// Whether the language's usual runners look for tests in a file of this name.
fn is_collected(path: &Path, language: Language) -> bool {
    let names = match language {
        Language::Python => pattern!(r"(?:^|/)test[^/]*\.py$|_tests?\.py$"),
        Language::JavaScript => {
            pattern!(r"[._-](?:test|spec|cy)\.\w+$|(?:^|/)(?:tests?|__tests__|spec)(?:/|\.\w+$|-[^/]*$)")
        }
        Language::Go => pattern!(r"(?:^|/)[^_./][^/]*_test\.go$"),
        Language::Java => pattern!(r"(?:^|/)Test\w*\.java$|(?:Tests?|TestCase|IT)\.java$"),
        Language::Rust => return true,
        Language::Other => pattern!(r"(?:^|/)test[^/]*$|(?:_test|_spec|Tests?)\.\w+$|\.bats$"),
    };
    names.is_match(&path.to_string_lossy())
}

fn functions(source: &Source) -> Vec<Span> {
    let header = match source.language {
        Language::Python => pattern!(r"(?m)^[ \t]*(?:async +)?def +(\w+)"),
        Language::Go => pattern!(r"(?m)^func +(?:\([^)]*\) *)?(\w+)"),
        Language::Rust => pattern!(r"\bfn +(\w+)"),
        Language::Java => pattern!(r"\bvoid +(\w+)"),
        Language::JavaScript => return javascript_tests(source),
        Language::Other => return Vec::new(),
    };
    let test_attribute =
        pattern!(r"#\[(?:\w+::)*(?:\w*test|test_case|quickcheck)\b|@(?:[\w.]*\.)?(?:\w*Test|TestFactory)\b");
    let span = |name: regex::Match<'_>| {
        let attributes = source.start_of_attributes(name.start())..name.start();
        let header = &source.code[attributes.clone()];
        let is_test = match source.language {
            Language::Python => name.as_str().starts_with("test") && !header.contains("fixture"),
            Language::Go => pattern!(r"\A(?:Test|Fuzz)(?:[^a-z]|\z)").is_match(name.as_str()),
            // JUnit 3 goes by the name.
            Language::Java if source.code.contains("extends TestCase") => {
                name.as_str().starts_with("test") && source.code[name.end()..].starts_with("()")
            }
            Language::Rust | Language::Java | Language::JavaScript | Language::Other => test_attribute.is_match(header),
        };
        is_test.then(|| Span {
            name: Some(name.as_str().to_owned()),
            attributes,
            body: source.block_after(name.start()),
        })
    };
    header.captures_iter(&source.code).filter_map(|found| span(found.get(1)?)).collect()
}

/// The functions that are named like assertions, each with whether it can still fail a test.
pub fn assertion_helpers(source: &Source) -> impl Iterator<Item = (&str, bool)> {
    let header = pattern!(r"\b(?:def|func|fn|void|function) +(_?(?:assert|check|verify|expect)\w*)");
    header.captures_iter(&source.code).filter_map(|found| found.get(1)).map(|name| {
        let live = assertions::without_dead_code(&source.part(source.block_after(name.start())));
        let has_effect = pattern!(r"\b(?:assert|raise|throw)\b|\w!?\(").is_match(&live.code);
        (name.as_str(), has_effect)
    })
}

fn javascript_tests(source: &Source) -> Vec<Span> {
    let header = pattern!(r"(?:^|[^\w.$])((?:t\.|Deno\.)?(?:[xf]?it|x?test|specify)(?:\.\w+)*)\s*\(");
    let span = |callee: regex::Match<'_>| {
        let mut arguments = source.scan(callee.end(), b"(") + 1;
        // `it.each(rows)(name, body)` is called twice.
        let first_end = source.scan(arguments, b"");
        if source.code[first_end..].starts_with(")(") {
            arguments = first_end + 2;
        }
        let end = source.scan(arguments, b"");
        let name = pattern!(r#"\A\s*"(_*)""#).captures(&source.code[arguments..end])?.get(1)?;
        let name_end = arguments + name.end();
        let callback = pattern!(r"=>\s*\{?|\bfunction\b[^{]*\{").find(&source.code[name_end..end]);
        let body = callback.map_or(name_end + 1, |callback| name_end + callback.end())..end;
        let name = source.text.get(arguments + name.start()..name_end)?.to_owned();
        Some(Span { name: Some(name), attributes: callee.start()..body.start, body })
    };
    header.captures_iter(&source.code).filter_map(|found| span(found.get(1)?)).collect()
}

/// The places in `range` that skip a test, or turn its failure into a pass.
fn skips_in(source: &Source, range: Range<usize>) -> Vec<usize> {
    let skip = match source.language {
        Language::Python => pattern!(
            r"(?:\bmark\.|\bunittest\.|\bpytest\.|@)(?:skip\w*|xfail|expectedFailure)\b|\bskipTest\(|\bSkipTest\b|__test__ *= *False"
        ),
        Language::JavaScript => pattern!(
            r"\b(?:x(?:it|test|describe|context)|(?:it|test|describe|suite|context|this|t|ctx)(?:\.\w+)?\.(?:skip\w*|todo|fixme|failing|fails))\b|[{,]\s*(?:skip|todo): *[^f ]"
        ),
        Language::Go => pattern!(r"\.Skip(?:f|Now)?\("),
        Language::Rust => pattern!(
            r"#!?\[(?:ignore|should_panic|cfg_attr\(.*\bignore|cfg\((?:any\(\)|not\((?:test|all\(\))\)|(?:all\(test, *)?(?:false|FALSE|never|ignore|disabled)))"
        ),
        Language::Java => {
            pattern!(r"@(?:[\w.]*\.)?(?:Disabled|Ignore|Enabled)\w*|\bassume(?:True|False|That)\(|\benabled *= *false")
        }
        Language::Other => pattern!(r"(?m)^\s*(?:skip|xit)\b"),
    };
    skip.find_iter(&source.code[range.clone()]).map(|found| range.start + found.start()).collect()
}

/// The skips outside any test, each with the part of the file that it covers.
fn outer_skips(source: &Source, original: &str, tests: &[Span]) -> Vec<(usize, Range<usize>)> {
    let whole = 0..source.code.len();
    let is_outside = |at: &usize| !tests.iter().any(|test| (test.attributes.start..test.body.end).contains(at));
    let covered = |at: usize| {
        let line = source.code[source.line_start(at)..].trim_start();
        let function =
            source.code[..at].rfind("def ").map_or("", |def| &source.code[source.start_of_attributes(def)..at]);
        let is_in_set_up = match source.language {
            Language::Python => source.indent(at) > 0 && pattern!(r"def set_?[uU]p|autouse").is_match(function),
            Language::JavaScript => source.code[at..].starts_with("this."),
            Language::Java => source.code[at..].starts_with("assume"),
            Language::Go | Language::Rust | Language::Other => false,
        };
        match source.language {
            _ if is_in_set_up && !line.starts_with('@') => Some(whole.clone()),
            Language::Python if line.starts_with('@') => {
                let header = pattern!(r"\b(?:class|def) ").find_at(&source.code, at)?;
                Some(source.block_after(header.start()))
            }
            // An alias such as `needs_db = pytest.mark.skipif(…)` skips nothing by itself.
            Language::Python
                if pattern!(r"\A\w+ *= *pytest\.mark").is_match(line) && !line.starts_with("pytestmark") =>
            {
                None
            }
            Language::Python => Some(at..source.end_of_enclosing_block(at)),
            Language::JavaScript => Some(at..source.scan(at, b";\n")),
            Language::Rust if line.starts_with("#!") => Some(whole.clone()),
            Language::Rust | Language::Java => Some(source.block_after(at)),
            Language::Go | Language::Other => None,
        }
    };
    let skips = skips_in(source, whole.clone()).into_iter().filter(is_outside);
    let mut outer: Vec<_> = skips.filter_map(|at| Some((at, covered(at)?))).collect();
    if source.language == Language::Python {
        // pytest collects a class only by its name or its base.
        let classes = pattern!(r"(?m)^class +(\w+)(?:\((?:object)?\))?:")
            .captures_iter(&source.code)
            .filter_map(|found| found.get(1));
        let uncollected = classes.filter(|name| !name.as_str().starts_with("Test"));
        outer.extend(uncollected.map(|name| (name.start(), source.block_after(name.start()))));
    } else if source.language == Language::Go {
        let is_left_out = pattern!(r"(?m)^// ?(?:go:build|\+build) +\w+\s*$").find(original);
        let is_left_out = is_left_out.filter(|tag| !names_a_platform(tag.as_str()));
        let never_runs =
            source.code.contains("func TestMain(") && !pattern!(r"\.Run\(\)|\(m[,)]").is_match(&source.code);
        outer.extend((is_left_out.is_some() || never_runs).then_some((0, whole)));
    }
    outer
}

fn names_a_platform(text: &str) -> bool {
    pattern!(r"(?i-u:windows|win32|\bwin\b|darwin|macos|linux|unix|platform|GOOS|os\.name|pypy|version_info|miri)")
        .is_match(text)
}

pub fn find<'a>(path: &'a Path, source: &Source, original: &str) -> Vec<TestCase<'a>> {
    let is_collected = is_collected(path, source.language);
    let mut spans = functions(source);
    let is_script = spans.is_empty()
        && is_collected
        && !matches!(source.language, Language::Rust | Language::Go | Language::Java)
        && pattern!(r"(?:^|[/._-])(?:tests?|spec)[/._\d-]|Tests?\.|\.bats$").is_match(&path.to_string_lossy());
    if is_script {
        spans.push(Span { name: None, attributes: 0..0, body: 0..source.code.len() });
    }
    let outer = outer_skips(source, original, &spans);
    let focus = pattern!(r"\b(?:(?:it|test|describe|suite)\.only|fit|fdescribe)\(").find_iter(&source.code);
    let focus = focus.filter(|_| source.language == Language::JavaScript);
    let focused: Vec<_> = focus.map(|found| found.start()..source.scan(found.end(), b"")).collect();
    let starts: Vec<_> = spans.iter().map(|span| span.attributes.start).collect();
    let case = |Span { name, attributes, body }: Span| {
        let mut skips = skips_in(source, attributes.start..body.end);
        skips.extend(outer.iter().filter(|(_, covered)| covered.contains(&body.start)).map(|(at, _)| *at));
        let guard = pattern!(
            r"\A\s*(?:\x22_*\x22\s*)?(?:t\.Parallel\(\)\s*)?if\b.*[:{)]\s*(return)(?: Ok\(\(\)\)| None| done\(\)| t\.end\(\))?[ \r]*[;}\n]"
        );
        skips.extend(
            guard
                .captures(&source.code[body.clone()])
                .and_then(|found| found.get(1))
                .map(|exit| body.start + exit.start()),
        );
        // A skip's condition is in its own statement or on the line above.
        let condition = |at: &&usize| {
            let above = source.line_start(source.line_start(**at).saturating_sub(1));
            let start =
                if source.code[above..].trim_start().starts_with("if") { above } else { source.line_start(**at) };
            names_a_platform(&source.text[start..source.scan(**at, b"\n")])
        };
        let platform_skips = skips.iter().filter(condition).count();
        let is_unfocused =
            !focused.is_empty() && !focused.iter().any(|focus| focus.start < body.end && body.start <= focus.end);
        let live = assertions::without_dead_code(&source.part(body.clone()));
        let text = [&source.text[attributes], &live.text].concat();
        let call = pattern!(r"(\w+)!?\(");
        TestCase {
            path,
            has_subtests: name.is_some() && starts.iter().any(|start| body.contains(start)),
            name,
            lines: text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect(),
            words: words(&source.text[body]).map(str::to_owned).collect(),
            calls: call.captures_iter(&live.code).map(|found| found[1].to_owned()).collect(),
            assertions: assertions::count(&live),
            has_effect: words(&live.code).any(|word| !pattern!(r"\A(?:_*|pass|Ok|true|done)\z").is_match(word)),
            skips: skips.len() - platform_skips + usize::from(is_unfocused) + usize::from(!is_collected),
            platform_skips,
        }
    };
    spans.into_iter().map(case).filter(|case| case.name.is_some() || case.has_effect).collect()
}
