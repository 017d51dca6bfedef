//! The commands that can discard uncommitted work. A wrong yes costs only a checkpoint, so doubt means yes.

use super::command::Command;
use super::options::Arguments;
use super::places::{Places, resolve};
use super::words::Word;

pub fn discards_work(command: &Command, places: Option<&Places>) -> bool {
    // Wherever git seems to run, it runs in the worktree if the `cd` before it fails.
    if let Some((subcommand, rest)) = command.git_arguments().and_then(<[Word]>::split_first) {
        return git_discards(command, &subcommand.value, rest);
    }
    let removed = match command.program() {
        // What `xargs` adds is not known.
        "rm" if command.words.iter().any(|word| word.program() == "xargs") => return true,
        "rm" | "unlink" | "shred" | "truncate" | "rimraf" => {
            let operands = Arguments::of(command.arguments(), "-s --size").operands;
            operands.into_iter().map(str::to_owned).collect()
        }
        _ => command.deleted_by_find(),
    };
    let directory = command.directory.as_deref();
    removed.iter().any(|path| places.is_none_or(|places| places.may_reach_worktree(directory, path)))
}

fn git_discards(command: &Command, subcommand: &str, words: &[Word]) -> bool {
    let arguments = Arguments::of(words, "-b -B -e --orphan --exclude --source");
    let action = arguments.operands.first().copied().unwrap_or_default();
    let discards = match subcommand {
        "reset" => arguments.has_abbreviated("--hard --merge"),
        "clean" => !arguments.has_abbreviated("-n --dry-run"),
        "restore" => !arguments.has_abbreviated("-S --staged") || arguments.has_abbreviated("-W --worktree"),
        "checkout" => {
            arguments.has_abbreviated("-f --force -p --patch --ours --theirs --pathspec-from-file")
                || words.iter().any(|word| word.value == "--")
                || !arguments.has("-b -B --orphan") && may_name_files(command, &arguments.operands)
        }
        "switch" => arguments.has_abbreviated("-f --force --discard-changes"),
        "rm" | "mv" | "checkout-index" | "submodule" => arguments.has_abbreviated("-f --force"),
        "worktree" => action == "remove" && arguments.has_abbreviated("-f --force"),
        "stash" => matches!(action, "drop" | "clear"),
        "merge" | "rebase" | "cherry-pick" | "revert" | "am" => arguments.has_abbreviated("--abort --skip"),
        "read-tree" => arguments.has("-u"),
        "apply" => arguments.has_abbreviated("-R --reverse"),
        _ => false,
    };
    discards && !arguments.has("-h --help")
}

/// `git checkout NAME` switches to a branch or overwrites a file, and only the disk says which.
fn may_name_files(command: &Command, operands: &[&str]) -> bool {
    let [name] = operands else { return !operands.is_empty() };
    let is_pattern = name.contains(['*', '?', '[', '{', ':']);
    is_pattern || resolve(command.git_directory().as_deref(), name).is_none_or(|path| path.symlink_metadata().is_ok())
}
