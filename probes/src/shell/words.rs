//! One word of a command: as it was written, without its quotes, and with the variables that are known.

use super::syntax::text_of;
use std::collections::HashMap;
use tree_sitter::Node;

/// Stands in a value for a part that only the running shell knows. No real argument can hold it.
pub const UNKNOWN: char = '\0';
/// A word whose value would be longer than this is taken as unknown.
const MAX_VALUE: usize = super::MAX_LENGTH;

pub type Variables = HashMap<String, String>;

#[derive(Clone, Default)]
pub struct Word {
    pub written: String,
    /// Without quotes and escapes. Variables and substitutions stay as written.
    pub text: String,
    pub value: String,
    /// Whether the word is a message, a pattern or a script, in which a glob must not find a command.
    pub is_prose: bool,
    /// The variables in it, as written, each followed by a blank.
    pub variables: String,
}

impl Word {
    pub fn read(node: Node<'_>, source: &str, variables: &Variables) -> Self {
        let mut word = Self { written: text_of(node, source).to_owned(), ..Self::default() };
        word.append(node, source, variables, 0);
        word
    }

    /// The program's name without its folder.
    pub fn program(&self) -> &str {
        self.value.rsplit('/').next().unwrap_or_default()
    }

    /// What a shell that is given this word would read.
    pub fn script(&self) -> &str {
        if self.value.contains(UNKNOWN) { &self.text } else { &self.value }
    }

    /// Variables are expanded even in a message, so they are more than a mention.
    pub fn without_prose(&self) -> &str {
        if self.variables.is_empty() { "_" } else { &self.variables }
    }

    pub fn assignment(&self) -> Option<(&str, &str)> {
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|sign| sign.is_alphanumeric() || sign == '_');
        self.value.split_once('=').filter(|(name, _)| is_name(name.trim_end_matches('+')))
    }

    fn push(&mut self, literal: &str) {
        self.text.push_str(literal);
        self.value.push_str(literal);
    }

    fn push_expansion(&mut self, written: &str, value: Option<&String>) {
        self.text.push_str(written);
        match value.filter(|value| self.value.len() + value.len() <= MAX_VALUE) {
            Some(value) => self.value.push_str(value),
            None => self.value.push(UNKNOWN),
        }
    }

    fn append(&mut self, node: Node<'_>, source: &str, variables: &Variables, depth: u8) {
        let written = text_of(node, source);
        match node.kind() {
            "word" if written.starts_with('~') && (self.text.is_empty() || self.text.ends_with('=')) => {
                let (user, rest) = written.split_at(written.find('/').unwrap_or(written.len()));
                self.push_expansion(user, variables.get("HOME").filter(|_| user == "~"));
                self.push(&unescape(rest, |_| true));
            }
            "raw_string" => self.push(written.trim_matches('\'')),
            "ansi_c_string" => {
                let inner = written.get(2..written.len().saturating_sub(1)).unwrap_or_default();
                self.push(&unescape(&inner.replace("\\n", "\n").replace("\\t", "\t"), |_| true));
            }
            "string" if depth < 8 => {
                let literal = |from, to| unescape(source.get(from..to).unwrap_or_default(), is_special_in_quotes);
                let mut from = node.start_byte() + 1;
                for part in node.named_children(&mut node.walk()).filter(|part| part.kind() != "string_content") {
                    // The parser counts the blanks before an expansion as part of it.
                    let start = part.end_byte() - text_of(part, source).len();
                    self.push(&literal(from, start));
                    self.append(part, source, variables, depth + 1);
                    from = part.end_byte();
                }
                self.push(&literal(from, node.end_byte().saturating_sub(1)));
            }
            "concatenation" | "command_name" | "variable_assignment" | "translated_string" if depth < 8 => {
                for part in node.children(&mut node.walk()) {
                    self.append(part, source, variables, depth + 1);
                }
            }
            "simple_expansion" | "expansion" => {
                self.variables.extend([written, " "]);
                let name = written.trim_start_matches(['$', '{']).trim_end_matches('}');
                self.push_expansion(written, variables.get(name.split_once(":?").map_or(name, |(name, _)| name)));
            }
            "command_substitution" if matches!(written, "$(pwd)" | "`pwd`") => {
                self.push_expansion(written, variables.get("PWD"));
            }
            _ if node.named_child_count() > 0 => self.push_expansion(written, None),
            _ => self.push(&unescape(written, |_| true)),
        }
    }
}

pub fn is_special_in_quotes(sign: char) -> bool {
    matches!(sign, '$' | '`' | '"' | '\\')
}

pub fn unescape(written: &str, is_escapable: fn(char) -> bool) -> String {
    let mut text = String::new();
    let mut signs = written.chars().peekable();
    while let Some(sign) = signs.next() {
        match signs.next_if(|next| sign == '\\' && (*next == '\n' || is_escapable(*next))) {
            Some('\n') => {}
            escaped => text.push(escaped.unwrap_or(sign)),
        }
    }
    text
}
