//! One simple command: the programs that it passes through, the scripts that it starts, and its spellings.

use super::options::{Arguments, is_in};
use super::places::resolve;
use super::words::Word;
use std::path::PathBuf;

const MAX_WRAPPERS: usize = 16;
const SHELLS: &str = "sh bash zsh dash ksh ash fish";
/// The words after these are only printed.
const PRINTERS: &str = "echo printf :";
/// An argument of these that has a blank in it is a message or a pattern.
const TEXT_TOOLS: &str = "git gh glab jj hg grep egrep fgrep rg ag sed awk jq export local declare readonly alias";
/// An argument of these that has a blank in it is a command line.
const LAUNCHERS: &str = "tmux screen parallel hyperfine concurrently nix-shell watchexec entr";
const MESSAGE_OPTIONS: &str = "-m -am --message --title --body --grep";
const GIT_OPTIONS: &str = "-C -c --git-dir --work-tree --namespace --config-env --attr-source";
const SSH_OPTIONS: &str = "-B -b -c -D -E -e -F -I -i -J -L -l -m -O -o -p -R -S -W -w";

/// A program that runs the command in its arguments.
struct Wrapper {
    programs: &'static str,
    /// One of these must be the first operand, unless there are none.
    subcommands: &'static str,
    with_value: &'static str,
    /// How many operands come before the command.
    operands: usize,
    /// With one of these options, nothing is run.
    only_asks: &'static str,
    /// The options that name the directory to run in.
    chdir: &'static str,
}

const fn wrapper(programs: &'static str, with_value: &'static str) -> Wrapper {
    Wrapper { programs, subcommands: "", with_value, operands: 0, only_asks: "", chdir: "" }
}

const WRAPPERS: [Wrapper; 17] = [
    wrapper("nohup setsid builtin busybox unbuffer chronic noglob coproc", ""),
    wrapper("exec", "-a"),
    wrapper("time", "-f -o --format --output"),
    wrapper("nice ionice", "-n -c --adjustment --class --classdata"),
    wrapper("stdbuf", "-i -o -e --input --output --error"),
    wrapper("caffeinate", "-t -w"),
    wrapper("xargs", "-a -d -E -I -J -L -n -P -s --arg-file --delimiter --max-args --max-procs --max-chars"),
    wrapper("npx bunx uvx", "-p --package --from --with"),
    wrapper("python python3", "-W -X -c"),
    Wrapper { only_asks: "-v -V", ..wrapper("command", "") },
    Wrapper { chdir: "-C --chdir", ..wrapper("env", "-u -C -S -P --unset --chdir --split-string") },
    Wrapper {
        only_asks: "-l --list -e --edit",
        chdir: "-D --chdir",
        ..wrapper("sudo doas", "-u -g -h -p -C -D -R -T -U -r -t --user --group --host --prompt --chdir")
    },
    Wrapper { operands: 1, ..wrapper("timeout gtimeout", "-k -s --kill-after --signal") },
    Wrapper { operands: 1, ..wrapper("flock taskset chrt", "-w -E --timeout --conflict-exit-code") },
    Wrapper { subcommands: "run", ..wrapper("uv poetry pipenv pdm pipx", "-p --python --with --project --group") },
    Wrapper { subcommands: "exec dlx", ..wrapper("bundle npm pnpm yarn", "--package --filter") },
    Wrapper { only_asks: "-n -c -s", ..wrapper(SHELLS, "-o -O --rcfile --init-file") },
];

#[derive(Clone)]
pub struct Command {
    pub words: Vec<Word>,
    /// Where in `words` each program is named, from the outermost wrapper to the program that does the work.
    starts: Vec<usize>,
    /// As written.
    redirections: String,
    pub directory: Option<PathBuf>,
    /// Whether it may run on another host or in a container, where paths mean something else.
    pub is_elsewhere: bool,
}

/// A script that a command gives to a shell.
pub struct Script {
    pub text: String,
    pub is_elsewhere: bool,
}

impl Command {
    pub fn new(words: Vec<Word>, redirections: String, directory: Option<PathBuf>, is_elsewhere: bool) -> Self {
        let mut command = Self { words, starts: Vec::new(), redirections, directory, is_elsewhere };
        let mut next = Some(0);
        while let Some(start) = next.filter(|_| command.starts.len() < MAX_WRAPPERS) {
            let assignments = command.words.iter().skip(start).take_while(|word| word.assignment().is_some()).count();
            if start + assignments >= command.words.len() {
                break;
            }
            command.starts.push(start + assignments);
            next = command.wrapped(start + assignments);
        }
        command.mark_prose();
        command
    }

    /// Where the command starts that the program at `start` runs.
    fn wrapped(&mut self, start: usize) -> Option<usize> {
        let wrapper = WRAPPERS.iter().find(|wrapper| is_in(wrapper.programs, self.words[start].program()))?;
        let (options, taken) = Arguments::leading(&self.words[start + 1..], wrapper.with_value);
        let mut next = start + 1 + taken;
        if !wrapper.subcommands.is_empty() {
            self.words.get(next).filter(|word| is_in(wrapper.subcommands, &word.value))?;
            next += 1 + Arguments::leading(&self.words[next + 1..], wrapper.with_value).1;
        }
        if let Some(path) = options.value(wrapper.chdir) {
            self.directory = resolve(self.directory.as_deref(), path);
        }
        next += wrapper.operands;
        let is_command = !self.words.get(next)?.value.starts_with('-');
        let has_script = wrapper.programs.contains("python") && options.has("-c");
        (is_command && !has_script && !options.has(wrapper.only_asks) && !options.has("--help --version"))
            .then_some(next)
    }

    /// The index of the first argument of the program that does the work.
    fn first_argument(&self) -> usize {
        self.starts.last().map_or(self.words.len(), |start| start + 1)
    }

    /// Empty if the command only sets variables.
    pub fn program(&self) -> &str {
        self.starts.last().map_or("", |start| self.words[*start].program())
    }

    /// The word that names the program which does the work.
    pub fn program_word(&self) -> Option<&Word> {
        self.starts.last().map(|start| &self.words[*start])
    }

    /// Whether the program's arguments are text to print, store or search for.
    pub fn takes_prose(&self) -> bool {
        is_in(PRINTERS, self.program()) || is_in(TEXT_TOOLS, self.program())
    }

    pub fn arguments(&self) -> &[Word] {
        &self.words[self.first_argument()..]
    }

    /// The arguments from git's subcommand on.
    pub fn git_arguments(&self) -> Option<&[Word]> {
        let arguments = self.arguments();
        (self.program() == "git").then(|| &arguments[Arguments::leading(arguments, GIT_OPTIONS).1..])
    }

    /// The directory that git works in, after its `-C` options.
    pub fn git_directory(&self) -> Option<PathBuf> {
        let (options, _) = Arguments::leading(self.arguments(), GIT_OPTIONS);
        options.values("-C").fold(self.directory.clone(), |directory, path| resolve(directory.as_deref(), path))
    }

    fn mark_prose(&mut self) {
        let first = self.first_argument();
        let is_printer = is_in(PRINTERS, self.program());
        let is_text_tool = is_in(TEXT_TOOLS, self.program());
        let has_script = is_in(SHELLS, self.program()) || self.script(None).is_some();
        let mut is_message = false;
        for (index, word) in self.words.iter_mut().enumerate() {
            let has_blank = word.text.contains(char::is_whitespace);
            word.is_prose = if index < first {
                has_blank && word.assignment().is_some()
            } else {
                is_printer || is_text_tool && is_message || has_blank && (is_text_tool || has_script)
            };
            is_message = is_in(MESSAGE_OPTIONS, &word.text);
        }
    }

    /// `input` is the text on its standard input, if the line shows it.
    pub fn script(&self, input: Option<&str>) -> Option<Script> {
        let (program, arguments) = (self.program(), self.arguments());
        let joined = |words: &[Word]| words.iter().map(Word::script).collect::<Vec<_>>().join(" ");
        let after = |options| {
            let at = arguments.iter().position(|word| is_in(options, &word.value))?;
            arguments.get(at + 1..).filter(|rest| !rest.is_empty())
        };
        let text = match program {
            _ if is_in(SHELLS, program) => shell_script(arguments, input)?,
            "git" => match self.git_arguments()?.first()?.value.as_str() {
                "submodule" => after("foreach").map(|rest| joined(&rest[Arguments::leading(rest, "").1..]))?,
                "bisect" => joined(after("run")?),
                "rebase" => Arguments::of(arguments, "-x --exec").value("-x --exec")?.to_owned(),
                _ => return None,
            },
            _ if self.takes_prose() => return None,
            _ if is_in(LAUNCHERS, program) => {
                let lines = arguments.iter().map(Word::script).filter(|word| word.contains(' '));
                return Some(Script { text: lines.collect::<Vec<_>>().join("\n"), is_elsewhere: true });
            }
            "source" | "." => input?.to_owned(),
            "eval" => joined(arguments),
            "trap" => arguments.first()?.script().to_owned(),
            "watch" => joined(&arguments[Arguments::leading(arguments, "-n --interval").1..]),
            "su" | "runuser" | "flock" | "script" => after("-c -lc -qc --command")?[0].script().to_owned(),
            "env" => joined(after("-S --split-string")?),
            "ssh" => {
                let remote = arguments.get(Arguments::leading(arguments, SSH_OPTIONS).1 + 1..)?;
                let text = if remote.is_empty() { input?.to_owned() } else { joined(remote) };
                return Some(Script { text, is_elsewhere: true });
            }
            // Such as `docker exec app sh -c '…'`.
            _ => {
                let shell = arguments.iter().position(|word| is_in(SHELLS, word.program()))?;
                return Some(Script { text: shell_script(&arguments[shell + 1..], None)?, is_elsewhere: true });
            }
        };
        Some(Script { text, is_elsewhere: false })
    }

    /// The commands that `find` runs for what it finds.
    pub fn run_by_find(&self) -> Vec<Self> {
        if self.program() != "find" {
            return Vec::new();
        }
        let found = self.found_by_find().swap_remove(0);
        let actions = self.arguments().split(|word| is_in("-exec -execdir -ok -okdir", &word.value)).skip(1);
        let command = |action: &[Word]| {
            let words = action.iter().take_while(|word| !is_in("; +", &word.value));
            let filled = |word: &Word| Word {
                value: if word.value == "{}" { found.clone() } else { word.value.clone() },
                ..word.clone()
            };
            Self::new(words.map(filled).collect(), String::new(), self.directory.clone(), self.is_elsewhere)
        };
        actions.take(MAX_WRAPPERS).map(command).collect()
    }

    /// For each folder that `find` starts from, a path that stands for what it finds there.
    fn found_by_find(&self) -> Vec<String> {
        let words = self.arguments().iter().map(|word| &word.value).skip_while(|word| is_in("-H -L -P", word));
        let folders = words.take_while(|word| !word.starts_with(['-', '(', '!']));
        let found: Vec<_> = folders.map(|folder| format!("{folder}/found")).collect();
        if found.is_empty() { vec!["found".to_owned()] } else { found }
    }

    /// Empty unless the command is `find … -delete`.
    pub fn deleted_by_find(&self) -> Vec<String> {
        let deletes = self.program() == "find" && self.arguments().iter().any(|word| word.value == "-delete");
        if deletes { self.found_by_find() } else { Vec::new() }
    }

    pub fn written(&self) -> String {
        one_line(self.words.iter().map(|word| word.written.as_str()).chain([self.redirections.as_str()]))
    }

    /// Whether any spelling of the command matches, and not merely by a mention in its prose.
    pub fn matches(&self, is_listed: &dyn Fn(&str) -> bool) -> bool {
        let matches_as = |program: &str, arguments: &[Word], spell: fn(&Word) -> &str| {
            ["", &self.redirections].into_iter().any(|redirections| {
                let is_match = |program, has_prose: bool| {
                    let words = arguments
                        .iter()
                        .map(|word| if word.is_prose && !has_prose { word.without_prose() } else { spell(word) });
                    is_listed(&one_line([program].into_iter().chain(words).chain([redirections])))
                };
                // Prose counts only for a glob that also names the program, such as `git commit*WIP*`.
                is_match(program, true) && (is_match(program, false) || !is_match("_", true))
            })
        };
        let spellings: [fn(&Word) -> &str; 3] = [|word| &word.written, |word| &word.text, Word::script];
        spellings.into_iter().any(|spell| {
            let from_program = |start: &usize| {
                let (program, arguments) = (&self.words[*start], &self.words[start + 1..]);
                [spell(program), program.program()].into_iter().any(|name| matches_as(name, arguments, spell))
            };
            self.starts.first() != Some(&0) && matches_as("", &self.words, spell)
                || self.starts.iter().any(from_program)
                || self.git_arguments().is_some_and(|arguments| matches_as("git", arguments, spell))
        })
    }
}

fn shell_script(arguments: &[Word], input: Option<&str>) -> Option<String> {
    let (options, taken) = Arguments::leading(arguments, "-o -O --rcfile --init-file");
    let script = match arguments.get(taken) {
        _ if options.has("-n") => None,
        Some(script) if options.has("-c") => Some(script.script()),
        Some(_) if !options.has("-s") => None,
        _ => input,
    };
    script.map(str::to_owned)
}

fn one_line<'a>(words: impl Iterator<Item = &'a str>) -> String {
    words.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
}
