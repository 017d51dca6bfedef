//! `reply`, `approve`, `reject`, `fail` and `send`: what a person tells a run.

use super::incidents::IncidentArgs;
use super::{RunArgs, Target, print};
use crate::answers::{self, PersonAction};
use crate::ipc::control::{self, LONGEST_TEXT, Request};
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use anyhow::{Context, Result, ensure};
use clap::Args;
use loopwarden_model::{AgentId, Answer, RunReport};
use loopwarden_policies::Period;
use std::path::PathBuf;
use std::time::{Duration, Instant};

const CONFIRMS_WITHIN: Duration = Duration::from_secs(30);

pub fn text(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty() && text.len() <= LONGEST_TEXT, "a message has 1 to {LONGEST_TEXT} bytes of text");
    Ok(text.to_owned())
}

#[derive(Args)]
pub struct ReplyOptions {
    #[command(flatten)]
    subject: IncidentArgs,
    /// What to tell the agent
    #[arg(value_parser = text, allow_hyphen_values = true)]
    text: String,
}

const REJECT_DETAILS: &str = "\
--revert needs a policy with scope, risk, verification or retries, under which the worktree is recorded at the \
start. It refuses during a merge or a rebase, and while the agent of a lost run is alive. Each file goes back to \
what it was at the start, uncommitted changes included. These files are kept:
- one that was there at the start and is in no checkpoint, such as .env, an ignored file or a large one;
- one that changed after the last attempt, or during a pause, a verification or a wait between attempts;
- one that another run in the same worktree may have changed;
- with an agent that reports steps, one that no step accounts for, such as a lock file that it never named;
- submodules, and whatever checkpoints leave out.

Each branch goes back over the moves that the run made, as read from the reflog. A branch stays if the run's commits \
were pushed or built on, if another worktree has it checked out, if it may hold the only copy of someone else's \
work, or if the repository has no reflog files. The run's files are then undone as uncommitted changes. No branch is \
switched, deleted or brought back, and tags and stashes are left alone.

Nothing records who wrote a file, so some of your own work can count as the run's. With an agent that reports no \
steps, that is any change or commit made while it ran. With other agents, it is your change to a file that the agent \
also changed or named, and your commit within 5 s of its own git command.

All that a revert replaces is first copied to .git/loopwarden-reverts/RUN, and refs/loopwarden-rejected/RUN keeps \
the last checkpoint. --undo-revert puts back whatever is still as the revert left it, and lists the rest. It renews \
the files' times, so a second revert may keep more than the first.";

#[derive(Args)]
#[command(after_long_help = REJECT_DETAILS)]
pub struct RejectOptions {
    #[command(flatten)]
    subject: IncidentArgs,
    /// What to tell the agent, if this denies a dialog or a held command
    #[arg(value_parser = text, conflicts_with_all = ["revert", "undo_revert"])]
    text: Option<String>,
    /// Also undo the changes that are provably the run's
    #[arg(long)]
    revert: bool,
    /// List what --revert would undo and keep, without rejecting or changing anything
    #[arg(long, requires = "revert")]
    dry_run: bool,
    /// Put back what --revert undid
    #[arg(long, conflicts_with_all = ["revert", "dry_run"])]
    undo_revert: bool,
}

#[derive(Args)]
pub struct FailOptions {
    #[command(flatten)]
    reporting: RunArgs,
    /// The failure's log, or - for standard input
    #[arg(long, value_name = "LOG")]
    file: PathBuf,
}

const SEND_DETAILS: &str = "\
The agent must be an agent CLI's interface, in tmux or with --pty or --detach. The text may be up to 100,000 bytes. \
The command waits for an idle agent and an empty prompt, refuses at a dialog, and returns when the agent's \
transcript shows the text.";

#[derive(Args)]
#[command(after_long_help = SEND_DETAILS)]
pub struct SendOptions {
    #[command(flatten)]
    target: Target,
    /// What to type
    #[arg(value_parser = text, allow_hyphen_values = true)]
    text: String,
    /// Which agent, if the run has several
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// How long to wait for a busy agent's prompt
    #[arg(long, value_name = "TIME", default_value = "30s")]
    wait: Period,
}

fn apply(name: &str, action: &PersonAction, as_json: bool) -> Result<()> {
    let done = answers::apply(&mut Ledger::open_on_disk(&Home::locate()?)?, name, action, &super::user())?;
    if as_json { print::json(&serde_json::json!({ "result": done })) } else { done.lines().try_for_each(print::line) }
}

pub fn reply(ReplyOptions { subject, text }: ReplyOptions) -> Result<()> {
    apply(&subject.incident, &PersonAction::Answer(Answer::Reply(text)), subject.json)
}

pub fn approve(subject: &IncidentArgs) -> Result<()> {
    apply(&subject.incident, &PersonAction::Answer(Answer::Approve), subject.json)
}

pub fn reject(RejectOptions { subject, text, revert, dry_run, undo_revert }: &RejectOptions) -> Result<()> {
    let action = if *undo_revert {
        PersonAction::UndoRevert
    } else if *dry_run {
        PersonAction::PreviewRevert
    } else if *revert {
        PersonAction::RejectAndRevert
    } else {
        text.clone().map_or(PersonAction::Answer(Answer::Reject), PersonAction::RejectWith)
    };
    apply(&subject.incident, &action, subject.json)
}

pub fn fail(FailOptions { reporting, file }: &FailOptions) -> Result<()> {
    let source: Box<dyn std::io::Read> = match file.to_str() {
        Some("-") => Box::new(std::io::stdin()),
        _ => Box::new(std::fs::File::open(file).with_context(|| format!("cannot read {}", file.display()))?),
    };
    let log = loopwarden_probes::excerpts::shortened(&loopwarden_probes::excerpts::ends_of(source));
    ensure!(!log.original().is_empty(), "{} holds no text", file.display());
    apply(&reporting.target.run, &PersonAction::Fail(log), reporting.json)
}

/// Returns once the agent's own transcript shows the message.
pub fn send(options: SendOptions) -> Result<()> {
    let mut ledger = Ledger::open()?;
    let run = ledger.find(&options.target.run)?;
    let is_command = options.text.starts_with('/');
    let prompts = |run: &RunReport| run.agents.iter().map(|agent| agent.prompts).sum::<u64>();
    let request = Request::Send { agent: options.agent.map(AgentId), text: options.text, wait: options.wait.0 };
    control::ask(&ledger.home, &run, &request)?;
    super::record(&ledger.home, "send", run.id.as_str(), Some(&run.task));
    let deadline = Instant::now() + CONFIRMS_WITHIN;
    // A CLI's own command, such as /clear, may leave no prompt in its transcript.
    while !is_command && prompts(&ledger.catch_up().and_then(|()| ledger.find(run.id.as_str()))?) == prompts(&run) {
        ensure!(Instant::now() < deadline, "the message was typed, but the agent's transcript does not show it");
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
