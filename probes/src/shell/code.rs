//! Text that is run but cannot be parsed here, such as SQL or Python. Globs are tried on its fragments.

use super::command::Command;
use super::options::is_in;
use super::words::Word;

/// These act on all the text that they are given.
const COMMAND_READERS: &str = "psql mysql mariadb sqlite duckdb sqlcmd clickhouse-client cqlsh mongo mongosh \
    redis-cli valkey-cli pwsh powershell osascript expect sftp ftp at batch crontab xargs";
/// A string in one of these languages is only a mention, unless the code may run it.
const INTERPRETERS: &str = "python node deno bun tsx ruby perl php lua";
/// Code that has one of these in it may give a string to a shell or a database.
const RUNNING_CALLS: [&str; 6] = ["system", "exec", "spawn", "subprocess", "popen", ".query("];

/// Splits at the signs that separate commands in most languages, whether or not they are quoted.
pub fn fragments(text: &str) -> impl Iterator<Item = String> {
    let parts = text.split(['\n', ';', '&', '|', '(', ')', '`']);
    parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).filter(|part| !part.is_empty())
}

fn is_one_of(programs: &str, word: &Word) -> bool {
    is_in(programs, word.program().trim_end_matches(|sign: char| sign.is_ascii_digit() || sign == '.'))
}

pub fn runs_code(word: &Word) -> bool {
    is_one_of(COMMAND_READERS, word) || is_one_of(INTERPRETERS, word)
}

/// The code that a command is given, in its arguments or as `input`.
pub fn given_to(command: &Command, input: Option<&str>) -> Vec<String> {
    let words = &command.words;
    if command.program() == "awk" {
        return words.iter().filter(|word| word.text.contains("system(")).map(|word| word.text.clone()).collect();
    }
    // The last one, since others may only start it: `xargs python`, `docker exec db psql`.
    let Some(runner) = words.iter().rposition(runs_code).filter(|_| !command.takes_prose()) else { return Vec::new() };
    let arguments = words[runner + 1..].iter().map(Word::script).filter(|word| word.contains([' ', '\n', '(', ';']));
    let as_run = if is_one_of(INTERPRETERS, &words[runner]) { without_mentions } else { str::to_owned };
    arguments.chain(input).map(as_run).collect()
}

/// Leaves out the strings of a program that has no way to run them.
pub fn without_mentions(code: &str) -> String {
    if RUNNING_CALLS.iter().any(|call| code.contains(call)) {
        return code.to_owned();
    }
    let code = code.replace("\\\\", "").replace("\\\"", "").replace("\\'", "");
    let mut rest = code.as_str();
    let mut kept = String::new();
    while let Some(start) = rest.find(['"', '\'']) {
        kept.push_str(&rest[..start]);
        rest = &rest[start..];
        let is_long = rest.starts_with("\"\"\"") || rest.starts_with("'''");
        let (quote, after) = rest.split_at(if is_long { 3 } else { 1 });
        // A quote that its line does not close is an apostrophe in a comment.
        let string = after.split_once(quote).filter(|(string, _)| is_long || !string.contains('\n'));
        rest = string.map_or(after, |(_, rest)| rest);
    }
    kept + rest
}
