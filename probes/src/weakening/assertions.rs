//! Counts the assertions in a test's body that can still fail it.

use super::syntax::{Language, Source, pattern};

#[derive(Clone, Copy, Default)]
pub struct Assertions {
    pub exact: usize,
    /// Assertions that almost any value passes, such as "is not null".
    pub loose: usize,
}

/// Blanks the code that is never reached, and the code whose failures are caught and dropped.
pub fn without_dead_code(body: &Source) -> Source {
    let mut live = body.clone();
    let early_exit = pattern!(
        r"(?m)(?:^|[{;]|\bif ?\(? ?(?:true|True|1) ?[):])[ \t]*(return(?: +(?:None|True|true|null|undefined|Ok\(\(\)\)|done\(\)|Promise\.resolve\(\)))?|(?:sys\.|process\.|os\.)[eE]xit\(0?\)|exit 0)[ \t\r]*(?:;|$)"
    );
    for exit in early_exit.captures_iter(&body.code).filter_map(|found| found.get(1)) {
        let end = if body.language == Language::Other && body.indent(exit.start()) > 0 {
            exit.end()
        } else {
            body.end_of_enclosing_block(exit.start())
        };
        // The cases of a `switch` share their braces.
        let next_case = pattern!(r"(?m)^\s*(?:case\b.*|default):").find(&body.code[exit.end()..end.max(exit.end())]);
        live.blank(exit.start()..next_case.map_or(end, |case| exit.end() + case.start()));
    }
    let never = pattern!(
        r"\b(?:if|while) ?\(? ?(?:[^;\n]*; )?(?:false|False|0) ?(?:[):{]|&&|and\b)|\bwith [\w.]*suppress\((?:Assertion|Base|Exception)"
    );
    for header in never.find_iter(&body.code) {
        // Go's `if` may begin with a statement.
        let condition = header.as_str().find(';').map_or(header.start(), |at| header.start() + at + 1);
        live.blank(header.start()..body.block_after(condition).end);
    }
    let catches_all = match body.language {
        Language::Python => pattern!(r"\A\s*(except)(?:\s*:|[^:]*\b(?:AssertionError|Exception|BaseException)\b)"),
        Language::Java => pattern!(r"\A\}\s*(catch)\s*\([^)]*\b(?:Assertion\w*Error|Throwable|Error)\b"),
        Language::JavaScript | Language::Go | Language::Rust | Language::Other => pattern!(r"\A\}\s*(catch)\b"),
    };
    for header in pattern!(r"\btry\s*[:{]").find_iter(&body.code) {
        let block = body.block_after(header.start());
        let Some(handler) = catches_all.captures(&body.code[block.end..]).and_then(|found| found.get(1)) else {
            continue;
        };
        let handler = body.part(body.block_after(block.end + handler.start()));
        if count(&handler).exact == 0 && !pattern!(r"\b(?:raise|throw|done|reject)\b").is_match(&handler.code) {
            live.blank(block);
        }
    }
    live
}

pub fn count(body: &Source) -> Assertions {
    let assertion = pattern!(
        r"(?x) \b assert \b | \b raise \x20 AssertionError | \b throw \x20 new \b | \.should \b | \b (?: panic | unreachable ) !
        | \b (?: \w* [aA]ssert \w* | (?: expect | verify | check | Expect | Verify | Check ) (?: [A-Z_] \w* )? | fail \w* | raises | warns ) !? \(
        | \b require \. [A-Z] | \b (?: t | tb | b ) \. (?: Error | Fatal | Fail ) \w* \(
        | \b t \. (?: is | not \w* | ok | true | false | truthy | falsy | \w* [eE]qual | \w* [sS]ame | match \w* | has \w* | error | throws \w* | rejects | type ) \("
    );
    let loose = pattern!(
        r"toBeDefined|toBeTruthy|not\.toBe(?:Null|Undefined)|expect\.any|[nN]ot_?(?:None|Null|Nil)\b|is not None|!==? ?(?:None|null|nil|undefined)|[iI]s[iI]nstance|\.is_(?:some|ok)\(\)|>= 0\b|\btype\(.*\) (?:is|==) |\At\.error\(|\.(?:ifError|NoError)\("
    );
    let mut assertions = Assertions::default();
    let mut counted_to = 0;
    for found in assertion.find_iter(&body.code) {
        // In Rust, `expect` only unwraps.
        if found.start() < counted_to || body.language == Language::Rust && found.as_str() == "expect(" {
            continue;
        }
        let end = body.scan(found.start(), b";\n");
        let statement = &body.text[found.start()..end];
        // A block among the arguments may hold assertions of its own.
        counted_to = body.code[found.start()..end].find('{').map_or(end, |block| found.start() + block);
        // In Java it is mostly a stub that throws, and in JavaScript the test itself.
        if loose.is_match(statement) || body.language == Language::Java && statement.starts_with("throw ") {
            assertions.loose += 1;
        } else if !is_always_true(statement.trim_end()) {
            assertions.exact += 1;
        }
    }
    assertions
}

fn is_always_true(statement: &str) -> bool {
    let of_a_constant = pattern!(
        r"\A(?:assert(?:True|\.ok|\.True)?!?|t\.ok|expect)[ (]+(?:t, )?(?:true|True|1)\s*(?:[,)]|\z)|(?:\bor True|\|\| true)\b"
    );
    let comparison = pattern!(r"\A[\w.]+!?[ (]+(?:t, )?(.+?)(?: == |, |\)\.to\w+\()(.+)\z");
    let is_of_itself = |found: regex::Captures<'_>| [&found[1], &format!("{})", &found[1])].contains(&&found[2]);
    of_a_constant.is_match(statement) || comparison.captures(statement).is_some_and(is_of_itself)
}
