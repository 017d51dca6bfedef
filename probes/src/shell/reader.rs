//! Walks a line's syntax tree in the order that a shell would run it, and lists its simple commands.

use super::code;
use super::command::{Command, Script};
use super::files::WrittenFiles;
use super::options::Arguments;
use super::places::resolve;
use super::syntax::{children, is_redirect, parse, text_of};
use super::words::{Variables, Word, is_special_in_quotes, unescape};
use super::{Gap, MAX_LENGTH};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tree_sitter::Node;

/// In levels of the syntax tree. A subshell takes one, and a quoted substitution three.
const MAX_DEPTH: usize = 100;
const MAX_TIME: Duration = Duration::from_secs(1);
const MAX_VARIABLES: usize = 64;
const MAX_VARIABLE_LENGTH: usize = 4096;

#[derive(Clone, Default)]
struct Shell {
    /// `PWD` is here while the working directory is known.
    variables: Variables,
    is_elsewhere: bool,
}

#[derive(Clone, Copy)]
pub enum Found<'a> {
    Command(&'a Command),
    /// Text that is run, and that is in another language or was not understood.
    Code(&'a str),
    /// The source of a loop or a conditional, which starts with its keyword.
    Compound(&'a str),
}

pub struct Reader<'a> {
    on_found: &'a mut dyn FnMut(Found<'_>),
    files: WrittenFiles,
    shell: Shell,
    /// What the previous command of a pipeline prints, if the line shows it.
    piped: Option<String>,
    depth: usize,
    deadline: Instant,
    /// Set once the rest of the current script may be the inside of a string.
    is_lost: bool,
    pub gap: Option<Gap>,
}

impl<'a> Reader<'a> {
    pub fn new(directory: Option<&Path>, home: Option<&Path>, on_found: &'a mut dyn FnMut(Found<'_>)) -> Self {
        let deadline = Instant::now() + MAX_TIME;
        let shell = Shell::default();
        let mut reader = Self {
            on_found,
            files: WrittenFiles::default(),
            shell,
            piped: None,
            depth: 0,
            deadline,
            is_lost: false,
            gap: None,
        };
        reader.set("PWD", directory.and_then(Path::to_str));
        reader.set("HOME", home.and_then(Path::to_str));
        reader
    }

    pub fn directory(&self) -> Option<PathBuf> {
        self.shell.variables.get("PWD").map(PathBuf::from)
    }

    pub fn read(&mut self, whole: &str) {
        let outer_gap = self.gap.take();
        let mut source = whole;
        if source.len() > MAX_LENGTH {
            self.gap = Some(Gap::TooLong);
            // Half a command could mean something else than the whole.
            let start = &source[..source.floor_char_boundary(MAX_LENGTH)];
            source = &start[..start.rfind(['\n', ';', '&']).unwrap_or_default()];
        }
        let tree = parse(source, self.deadline);
        match &tree {
            None => self.gap = Some(Gap::TooSlow),
            Some(tree) if tree.root_node().has_error() => self.gap = self.gap.or(Some(Gap::Syntax)),
            Some(_) => {}
        }
        let is_understood = self.gap.is_none();
        if let Some(tree) = tree {
            self.visit(tree.root_node(), source, &[]);
        }
        if !is_understood || matches!(self.gap, Some(Gap::TooDeep | Gap::TooSlow)) {
            (self.on_found)(Found::Code(whole));
        }
        self.gap = outer_gap.or(self.gap);
        self.is_lost = false;
    }

    fn set(&mut self, name: &str, value: Option<&str>) {
        let variables = &mut self.shell.variables;
        variables.remove(name);
        if let Some(value) = value.filter(|value| value.len() <= MAX_VARIABLE_LENGTH && variables.len() < MAX_VARIABLES)
        {
            variables.insert(name.to_owned(), value.to_owned());
        }
    }

    fn in_subshell(&mut self, read: impl FnOnce(&mut Self)) {
        let outer = self.shell.clone();
        read(self);
        self.shell = outer;
    }

    /// The parser hangs `redirects` on a whole list or pipeline, though they belong to its last command.
    fn visit<'t>(&mut self, node: Node<'t>, source: &str, redirects: &[Node<'t>]) {
        if self.is_lost || node.child_count() == 0 && !node.is_error() {
            return;
        } else if Instant::now() > self.deadline {
            return self.gap = Some(Gap::TooSlow);
        } else if self.depth == MAX_DEPTH {
            return self.gap = Some(Gap::TooDeep);
        }
        self.depth += 1;
        match node.kind() {
            "command" | "declaration_command" | "unset_command" | "variable_assignment" | "variable_assignments" => {
                self.visit_command(node, source, redirects);
            }
            "redirected_statement" => {
                let (mut own, bodies): (Vec<_>, Vec<_>) = children(node).into_iter().partition(is_redirect);
                own.extend(redirects);
                self.visit_all(&bodies, source, &own);
            }
            "list" => {
                // `a && b && c` nests to the left, once for each command.
                let mut reversed = vec![node];
                while let Some(list) = reversed.pop_if(|first| first.kind() == "list") {
                    reversed.extend(children(list).into_iter().rev());
                }
                reversed.reverse();
                self.visit_all(&reversed, source, redirects);
            }
            "negated_command" => self.visit_all(&children(node), source, redirects),
            "pipeline" => self.in_subshell(|reader| reader.visit_all(&children(node), source, redirects)),
            "subshell" | "command_substitution" | "process_substitution" | "function_definition" => {
                self.in_subshell(|reader| reader.visit_all(&children(node), source, &[]));
                self.visit_all(&[], source, redirects);
            }
            _ => {
                if node.kind().ends_with("_statement") {
                    (self.on_found)(Found::Compound(text_of(node, source)));
                }
                if let Some(variable) = node.child_by_field_name("variable") {
                    self.set(text_of(variable, source), None);
                }
                if node.is_error() {
                    self.visit_error(node, source);
                } else {
                    self.visit_all(&children(node), source, &[]);
                }
                self.visit_all(&[], source, redirects);
            }
        }
        self.depth -= 1;
    }

    fn visit_all<'t>(&mut self, nodes: &[Node<'t>], source: &str, redirects: &[Node<'t>]) {
        if nodes.is_empty() && !redirects.is_empty() {
            self.run(&[], source, redirects);
        }
        for (index, node) in nodes.iter().enumerate() {
            self.visit(*node, source, if index + 1 == nodes.len() { redirects } else { &[] });
            if !matches!(node.kind(), "|" | "|&") && nodes.get(index + 1).is_some_and(|next| next.kind() != "|") {
                self.piped = None;
            }
        }
    }

    /// The commands that the parser made out around an error count, up to a quote or here-document that is left open.
    fn visit_error(&mut self, node: Node<'_>, source: &str) {
        let parts = children(node);
        let is_open = |part: &Node<'_>| {
            matches!(part.kind(), "\"" | "heredoc_start")
                || part.is_error() && part.child_count() == 0 && text_of(*part, source).contains(['\'', '"'])
        };
        let open = parts.iter().position(is_open);
        self.visit_all(&parts[..open.unwrap_or(parts.len())], source, &[]);
        self.is_lost |= open.is_some() || is_open(&node);
    }

    fn visit_command<'t>(&mut self, node: Node<'t>, source: &str, redirects: &[Node<'t>]) {
        let parts = if node.kind() == "variable_assignment" { vec![node] } else { children(node) };
        let (mut own, words): (Vec<_>, Vec<_>) = parts.into_iter().partition(is_redirect);
        own.extend(redirects);
        self.run(&words, source, &own);
    }

    fn run<'t>(&mut self, words: &[Node<'t>], source: &str, redirects: &[Node<'t>]) {
        let mut input = self.piped.take();
        let mut words = words.to_vec();
        let mut redirections = Vec::new();
        let (mut input_file, mut output_file) = (None, None);
        // The parser puts what follows `<<END` on its line inside the here-document's node.
        let mut following = Vec::new();
        let mut redirects: Vec<_> = redirects.iter().rev().copied().collect();
        while let Some(redirect) = redirects.pop() {
            let parts = children(redirect);
            if redirect.kind() == "heredoc_redirect" {
                words.extend(redirect.children_by_field_name("argument", &mut redirect.walk()));
                redirects.extend(parts.iter().rev().copied().filter(is_redirect));
                following.extend(parts.iter().filter(|part| part.kind() == "pipeline" || part.is_error()));
                following.extend(redirect.child_by_field_name("operator"));
                following.extend(redirect.child_by_field_name("right"));
                input = self.here_document(&parts, source);
                continue;
            }
            // It also takes the arguments after `>file` for more files.
            let target = parts.iter().position(|part| part.is_named() && part.kind() != "file_descriptor");
            let (own, arguments) = parts.split_at(target.map_or(parts.len(), |target| target + 1));
            words.extend(arguments);
            self.visit_all(own, source, &[]);
            let Some(target) = own.last() else { continue };
            let target_text = Word::read(*target, source, &self.shell.variables).script().to_owned();
            if redirect.kind() == "herestring_redirect" {
                input = Some(target_text);
                continue;
            }
            redirections.extend(source.get(redirect.start_byte()..target.end_byte()));
            match own[0].kind() {
                ">" | ">>" => output_file = Some(target_text),
                "<" => input_file = Some(target_text),
                _ => {}
            }
        }
        for word in &words {
            if word.kind() == "variable_assignment" {
                self.visit_all(&children(*word), source, &[]);
            } else {
                self.visit(*word, source, &[]);
            }
        }
        if self.is_lost {
            return;
        }
        let words = words.iter().map(|word| Word::read(*word, source, &self.shell.variables)).collect();
        let command = Command::new(words, redirections.join(" "), self.directory(), self.shell.is_elsewhere);
        let input = input.or_else(|| self.files.take(&command, &input_file?));
        for command in command.run_by_find().iter().chain([&command]) {
            self.report(command, input.as_deref());
        }
        self.apply(&command, input);
        if let Some((path, text)) = output_file.and_then(|path| Some((path, self.piped.take()?))) {
            self.files.write(&command, &path, &text);
        }
        if following.first().is_some_and(|next| next.kind() != "pipeline") {
            self.piped = None;
        }
        self.visit_all(&following, source, &[]);
    }

    /// Returns the text. Substitutions in it are run unless the delimiter is quoted.
    fn here_document(&mut self, parts: &[Node<'_>], source: &str) -> Option<String> {
        let part = |kind| parts.iter().copied().find(|part| part.kind() == kind);
        let body = part("heredoc_body")?;
        let text = text_of(body, source);
        if text_of(part("heredoc_start")?, source).contains(['\'', '"', '\\']) {
            return Some(text.to_owned());
        }
        self.visit(body, source, &[]);
        // The parser does not look for backquotes here.
        let unescaped = text.replace("\\\\", "").replace("\\`", "");
        let pieces: Vec<_> = unescaped.split('`').collect();
        for script in pieces[..pieces.len() - 1].iter().skip(1).step_by(2) {
            self.in_subshell(|reader| reader.read(script));
        }
        Some(unescape(text, |sign| sign != '"' && is_special_in_quotes(sign)))
    }

    fn report(&mut self, command: &Command, input: Option<&str>) {
        (self.on_found)(Found::Command(command));
        let runs_code = command.words.iter().any(code::runs_code) && !command.takes_prose();
        let mut take_file = |word: &Word| self.files.take(command, word.script());
        let program_file = command.program_word().and_then(&mut take_file);
        let runs_arguments = runs_code || matches!(command.program(), "source" | ".");
        let argument_file = command.arguments().iter().filter(|_| runs_arguments).find_map(take_file);
        let input = argument_file.as_deref().or(input);
        let mut code = code::given_to(command, input);
        let script = match program_file {
            Some(text) if runs_code || names_other_interpreter(&text) => {
                code.push(code::without_mentions(&text));
                None
            }
            Some(text) => Some(Script { text, is_elsewhere: false }),
            None => command.script(input),
        };
        for code in &code {
            (self.on_found)(Found::Code(code));
        }
        let Some(script) = script else { return };
        self.in_subshell(|reader| {
            reader.shell.is_elsewhere |= script.is_elsewhere;
            reader.set("PWD", command.directory.as_deref().and_then(Path::to_str));
            reader.assign(&command.words);
            reader.piped = None;
            reader.read(&script.text);
        });
    }

    fn assign(&mut self, words: &[Word]) {
        for (name, value) in words.iter().filter_map(Word::assignment) {
            self.set(name.trim_end_matches('+'), Some(value).filter(|_| !name.ends_with('+')));
        }
    }

    /// Notes what the command changes for the commands after it.
    fn apply(&mut self, command: &Command, input: Option<String>) {
        let arguments = command.arguments();
        let operands = &arguments[Arguments::leading(arguments, "").1..];
        self.piped = None;
        match command.program() {
            "" | "export" | "local" | "declare" | "readonly" => self.assign(&command.words),
            "read" | "unset" => operands.iter().for_each(|name| self.set(&name.value, None)),
            "cd" | "pushd" | "popd" => {
                let home =
                    self.shell.variables.get("HOME").filter(|_| arguments.is_empty() && command.program() == "cd");
                let path = operands.first().map(|path| &path.value).or(home);
                let directory = path.and_then(|path| resolve(command.directory.as_deref(), path));
                self.set("PWD", directory.as_deref().and_then(Path::to_str));
            }
            "echo" | "printf" => {
                self.piped = Some(operands.iter().map(Word::script).collect::<Vec<_>>().join(" ").replace("\\n", "\n"));
            }
            "cat" if operands.is_empty() => self.piped = input,
            "tee" => {
                for path in operands {
                    self.files.write(command, path.script(), input.as_deref().unwrap_or_default());
                }
                self.piped = input;
            }
            _ => {}
        }
    }
}

fn names_other_interpreter(script: &str) -> bool {
    script.lines().next().is_some_and(|first| first.starts_with("#!") && !first.contains("sh"))
}
