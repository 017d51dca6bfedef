//! `note`: appends one round of work to the steps file of the run that it is inside.

use crate::store::home::{JOURNAL, open_private};
use crate::store::journal;
use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use loopwarden_model::Note;
use std::io::Write;
use std::path::PathBuf;

const DETAILS: &str = "\
A note that differs from all earlier ones counts as evidence of progress. `--continue no` is recorded, and stops \
nothing. Each text is cut at 1,000 characters, and an option may be repeated 50 times. A sandbox around the agent's \
tools must let them write to the file named by LOOPWARDEN_STEPS.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
#[command(group = ArgGroup::new("content").required(true).multiple(true))]
pub struct Options {
    /// What was done; the same as --action
    #[arg(group = "content", conflicts_with = "action")]
    text: Option<String>,
    /// What this round was asked to do
    #[arg(long, group = "content", allow_hyphen_values = true)]
    input: Option<String>,
    /// What was done
    #[arg(long, group = "content", allow_hyphen_values = true)]
    action: Option<String>,
    /// A link, path or commit that shows it; may be repeated
    #[arg(long, group = "content", value_name = "LINK")]
    evidence: Vec<String>,
    /// Something assumed and not checked; may be repeated
    #[arg(long, group = "content", value_name = "ITEM", allow_hyphen_values = true)]
    unconfirmed: Vec<String>,
    /// Whether another round should follow [default without a value: yes]
    #[arg(long = "continue", group = "content", value_name = "yes|no", num_args = 0..=1, default_missing_value = "yes")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    should_continue: Option<bool>,
}

pub fn record(options: Options) -> Result<()> {
    let path = std::env::var_os("LOOPWARDEN_STEPS").map(PathBuf::from).context("`note` works only inside a run")?;
    let journal = path.with_file_name(JOURNAL);
    ensure!(!journal.exists() || journal::is_held(&journal), "the run that this shell belonged to has ended");
    let Options { text, input, action, evidence, unconfirmed, should_continue } = options;
    let note = Note { input, action: action.or(text), evidence, unconfirmed, should_continue };
    let line = format!("{}\n", serde_json::json!({ "note": note }));
    let written = open_private(&path).and_then(|mut file| file.write_all(line.as_bytes()));
    written.with_context(|| format!("cannot write to {}", path.display()))
}
