//! Enough of each language's syntax to tell code from comments and strings, and to find where a block ends.
//!
//! A parser for each of five languages would add much build time, and must still be told what a skip or an assertion
//! is.

use regex::Regex;
use std::path::Path;
use std::sync::LazyLock;

/// Makes a lazily compiled pattern.
macro_rules! pattern {
    ($pattern:expr) => {{
        static PATTERN: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| $crate::weakening::syntax::compile($pattern));
        &*PATTERN
    }};
}
pub(crate) use pattern;

/// The build leaves Unicode's tables out, so the usual classes are spelled in ASCII.
pub fn compile(pattern: &str) -> Regex {
    let classes = [(r"\w", "[[:word:][:^ascii:]]"), (r"\s", "[[:space:]]"), (r"\d", "[0-9]"), (r"\b", r"(?-u:\b)")];
    let pattern = classes.iter().fold(pattern.to_owned(), |pattern, (class, ascii)| pattern.replace(class, ascii));
    Regex::new(&pattern).expect("the pattern is valid")
}

pub static WORD: LazyLock<Regex> = LazyLock::new(|| compile(r"\w+"));

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    Python,
    JavaScript,
    Go,
    Rust,
    Java,
    /// A file in which single tests are not told apart.
    Other,
}

impl Language {
    pub fn of(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()? {
            "py" => Self::Python,
            "js" | "jsx" | "mjs" | "cjs" | "ts" | "tsx" | "mts" | "cts" => Self::JavaScript,
            "go" => Self::Go,
            "rs" => Self::Rust,
            "java" => Self::Java,
            "sh" | "bash" | "bats" | "rb" | "php" | "c" | "cc" | "cpp" | "cs" | "kt" | "swift" | "exs" => Self::Other,
            _ => return None,
        })
    }

    /// Matches comments, in group 1, and literals that may hold brackets or quotes.
    fn comments_and_strings(self) -> &'static Regex {
        match self {
            Self::Python => pattern!(
                r#"(#.*)|"""(?s:\\.|[^\\])*?"""|'''(?s:\\.|[^\\])*?'''|"(?:\\(?s:.)|[^"\\\n])*"|'(?:\\(?s:.)|[^'\\\n])*'"#
            ),
            Self::JavaScript => pattern!(
                r#"(//.*|/\*(?s:.)*?\*/)|`(?s:\\.|[^`\\])*`|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|/(?:\\.|\[[^\]\n]*\]|[^/\\\n *>])(?:\\.|\[[^\]\n]*\]|[^/\\\n])*/"#
            ),
            Self::Go => pattern!(r#"(//.*|/\*(?s:.)*?\*/)|`[^`]*`|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"#),
            Self::Rust => pattern!(
                r###"(//.*|/\*(?s:.)*?\*/)|r##"(?s:.)*?"##|r#"(?s:.)*?"#|\br"[^"]*"|"(?s:\\.|[^"\\])*"|'(?:\\.|[^'\\])'"###
            ),
            Self::Java => pattern!(r#"(//.*|/\*(?s:.)*?\*/)|"""(?s:.)*?"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\])'"#),
            Self::Other => pattern!(r"(?m)(^\s*(?:#|//).*)"),
        }
    }
}

/// A file in two forms, in which every byte keeps its place.
#[derive(Clone)]
pub struct Source {
    pub language: Language,
    /// With comments blanked.
    pub text: String,
    /// With comments blanked, and each string as `"___"`.
    pub code: String,
}

impl Source {
    pub fn new(language: Language, original: &str) -> Self {
        let mut source = Self { language, text: original.to_owned(), code: original.to_owned() };
        for found in language.comments_and_strings().captures_iter(original) {
            let range = found.get_match().range();
            if found.get(1).is_some() {
                source.blank(range);
            } else {
                source.code.replace_range(range.clone(), &format!("\"{}\"", "_".repeat(range.len() - 2)));
            }
        }
        source
    }

    pub fn part(&self, range: std::ops::Range<usize>) -> Self {
        Self { language: self.language, text: self.text[range.clone()].to_owned(), code: self.code[range].to_owned() }
    }

    pub fn blank(&mut self, range: std::ops::Range<usize>) {
        let blanks: String =
            self.code[range.clone()].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }).collect();
        self.code.replace_range(range.clone(), &blanks);
        self.text.replace_range(range, &blanks);
    }

    pub fn line_start(&self, at: usize) -> usize {
        self.code[..at].rfind('\n').map_or(0, |end| end + 1)
    }

    pub fn indent(&self, at: usize) -> usize {
        self.code[self.line_start(at)..].bytes().take_while(|byte| matches!(byte, b' ' | b'\t')).count()
    }

    /// The first of `ends` from `from` on that is outside brackets, or else the bracket that closes around `from`.
    pub fn scan(&self, from: usize, ends: &[u8]) -> usize {
        let mut depth = 0;
        for (at, byte) in self.code.bytes().enumerate().skip(from) {
            match byte {
                b')' | b']' | b'}' if depth == 0 => return at,
                _ if depth == 0 && ends.contains(&byte) => return at,
                b'(' | b'[' | b'{' => depth += 1,
                b')' | b']' | b'}' => depth -= 1,
                _ => {}
            }
        }
        self.code.len()
    }

    /// In Python, the start of the first later statement that is indented by less than `indent`.
    fn dedent(&self, from: usize, indent: usize) -> usize {
        let mut at = self.scan(from, b"\n");
        while at < self.code.len() {
            let end = self.scan(at + 1, b"\n");
            if self.code.as_bytes()[at] == b'\n'
                && !self.code[at..end].trim().is_empty()
                && self.indent(at + 1) < indent
            {
                break;
            }
            at = end;
        }
        at
    }

    /// The end of the block that the statement at `at` is part of.
    pub fn end_of_enclosing_block(&self, at: usize) -> usize {
        if self.language == Language::Python { self.dedent(at, self.indent(at)) } else { self.scan(at, b"") }
    }

    /// The body of the function, class or statement whose header starts at `header`.
    pub fn block_after(&self, header: usize) -> std::ops::Range<usize> {
        let is_python = self.language == Language::Python;
        let opening = self.scan(header, if is_python { b":" } else { b"{;" });
        match self.code.as_bytes().get(opening) {
            Some(b':') => opening + 1..self.dedent(opening, self.indent(header) + 1),
            Some(b'{') => opening + 1..self.scan(opening + 1, b""),
            _ => header..opening,
        }
    }

    /// Where the decorators, annotations or attributes above the line at `at` begin.
    pub fn start_of_attributes(&self, at: usize) -> usize {
        let (mut start, mut line_start) = (self.line_start(at), self.line_start(at));
        let mut unopened = 0;
        for line in self.code[..start].split_inclusive('\n').rev() {
            line_start -= line.len();
            unopened += line.matches([')', ']']).count().cast_signed() - line.matches(['(', '[']).count().cast_signed();
            if unopened == 0 && line.trim_start().starts_with(['@', '#']) {
                start = line_start;
            } else if unopened <= 0 && !line.trim().is_empty() {
                break;
            }
        }
        start
    }
}

pub fn words(text: &str) -> impl Iterator<Item = &str> {
    WORD.find_iter(text).map(|word| word.as_str())
}
