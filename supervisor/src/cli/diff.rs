//! `diff`: all that a run changed, committed or not.

use super::{Target, print};
use crate::checkpoint::diff::Diff;
use crate::os::stderr::print_message;
use crate::store::ledger::Ledger;
use crate::views::changes;
use anyhow::{Context, Result};
use clap::Args;
use loopwarden_model::text::{counted, printable};
use std::io::IsTerminal;

const LEFT_OUT_NAMED: usize = 5;

const DETAILS: &str = "\
The diff goes from the worktree as the run found it to how its last attempt left it, or to the present for a live \
run. It includes what anyone else changed or pulled there during the run. If the agent committed on a branch and \
then went back, the diff goes to that branch. If it moved to another worktree, only that one counts.

Ignored files, the run's own output file, uncommitted work in a submodule, and what checkpoints leave out are not in \
it. With checkpoints off, under `watch`, and for a run of an older release, work that was uncommitted at the start \
may count as the run's.

The diff is not redacted, and into a pipe it is a patch for `git apply`. If git has lost the work, a redacted copy \
of up to 2 MiB and 50,000 lines is printed instead. --json gives {id, changes, diff}.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// List the changed files, and not their lines
    #[arg(long)]
    stat: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn print(options: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&options.target.run)?;
    let is_for_terminal = std::io::stdout().is_terminal() && !options.json;
    let format: &[&str] = match (options.stat, is_for_terminal) {
        (true, _) => &["--stat=120"],
        (false, true) => &[],
        // `git apply` needs this to bring a binary file back.
        (false, false) => &["--binary"],
    };
    let read = |diff: Diff| {
        diff.ask_git(format).or_else(|error| {
            let copy = diff.read_copy(options.stat).with_context(|| format!("{error:#}"))?;
            print_message("git does not hold the run's work, so this is the redacted copy that was made at its end");
            Ok(copy)
        })
    };
    let output = changes::open(&ledger.home, &run, changes::DIFF_WITHIN)
        .and_then(read)
        .with_context(|| format!("cannot tell what run {} changed", run.id))?;
    if run.left_out_total > 0 {
        let names: Vec<_> =
            run.left_out.iter().take(LEFT_OUT_NAMED).map(|file| format!("{} ({})", file.path, file.reason)).collect();
        print_message(format_args!("this leaves out {}: {}", counted(run.left_out_total, "file"), names.join(", ")));
    }
    if options.json {
        let changes = changes::count(&ledger.home, &run);
        print::json(&serde_json::json!({ "id": run.id, "changes": changes, "diff": String::from_utf8_lossy(&output) }))
    } else if output.is_empty() {
        print_message(format_args!("run {} has changed no file", run.id));
        Ok(())
    } else if is_for_terminal {
        let has_colour = !options.stat && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        print::raw(
            String::from_utf8_lossy(&output).lines().map(|line| for_terminal(line, has_colour)).collect::<String>(),
        )
    } else {
        print::raw(output)
    }
}

/// The line with its control characters spelled out, since the agent wrote it.
fn for_terminal(line: &str, has_colour: bool) -> String {
    let text = line.split('\t').map(printable).collect::<Vec<_>>().join("\t");
    let styles = [("diff ", 1), ("+++ ", 1), ("--- ", 1), ("@@", 36), ("+", 32), ("-", 31)];
    match styles.iter().find(|(start, _)| has_colour && line.starts_with(start)) {
        Some((_, style)) => format!("\x1b[{style}m{text}\x1b[m\n"),
        None => text + "\n",
    }
}
