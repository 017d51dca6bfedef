//! `run`: its options, and what they make of the policy and the command.

mod common_settings;
mod prepare;
mod requirements;

pub use common_settings::amount;
pub use prepare::{live_parent, prepare};
pub use requirements::bind;

use super::policy_options::PolicyOptions;
use super::shim;
use crate::keeper;
use crate::os::stderr::print_message;
use crate::restart::RestartRequest;
use crate::store::home::Home;
use crate::store::launch::Launch;
use anyhow::{Context, Result, ensure};
use clap::Args;
use loopwarden_model::{Ending, Mode, RunId, Session};
use loopwarden_policies::{Loaded, MatchContext, Policy, Request};
use loopwarden_probes::agents;
use std::ffi::OsString;
use std::path::PathBuf;

/// Agent Orchestrator restarts its agents itself, and removes a worktree too soon after its kill for a last checkpoint.
const ORCHESTRATED: [&str; 2] = ["restart.retries=0", "checkpoint.every=15s"];
const LONGEST_TASK_NAME: usize = 200;

#[derive(Args, Default)]
pub struct Naming {
    /// A stable name for the work; only one live run may have it
    #[arg(long, value_name = "NAME", value_parser = task_name)]
    task: Option<String>,
    /// The group to count it in, such as its project; the same as --set run.label=NAME
    #[arg(long, value_name = "NAME")]
    label: Option<String>,
}

const DETAILS: &str = "\
Output to a pipe, a socket or /dev/null passes through loopwarden and is logged. A terminal or a file is handed to \
the agent as it is, and is not logged.

With --detach, the agent's terminal is also its standard input, unless you give it a whole file, as in `-- claude -p \
<task.md`. A pipe or a partly read file is left alone, since it may feed your loop. With --pty, piped input is typed \
into the terminal, which cuts a line at 4,095 bytes.

Ctrl-Z pauses the run until `fg`. Any other stop by job control, such as SIGTTIN, opens an incident, and the \
deadline runs on.

A task's name may be up to 200 characters. --notify tells the notifier's kind from the URL's host or port, and \
`ntfy+https://…` names it. Other users can read a command line, so on a shared host put that URL in a policy.";

#[derive(Args, Default)]
#[command(after_long_help = DETAILS)]
#[expect(clippy::struct_excessive_bools, reason = "flags")]
pub struct Options {
    #[command(flatten)]
    common: common_settings::CommonSettings,
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    policy: PolicyOptions,
    /// Take over an ended run's task, and first bring its checkpoint into this worktree
    #[arg(long, value_name = "RUN")]
    claim: Option<String>,
    /// Record what the policy would do, and signal nothing
    #[arg(long)]
    watch_only: bool,
    /// Run in the background on a terminal of its own, and print the run's id
    #[arg(long)]
    detach: bool,
    /// Give the agent a terminal of its own, so that its output is logged
    #[arg(long)]
    pty: bool,
    /// Leave the bundle, a summary and the checkpoint as a patch in this folder when the run ends
    #[arg(long, value_name = "DIR")]
    artifacts: Option<PathBuf>,
    /// The id that `loopwarden job` has chosen
    #[arg(long, hide = true, value_parser = run_id)]
    job: Option<RunId>,
    /// The id that a loop's firing has chosen; the task is the loop
    #[arg(long, hide = true, value_parser = run_id)]
    firing: Option<RunId>,
    /// A shim was called, so the command runs even if loopwarden fails
    #[arg(long, hide = true)]
    shim: bool,
    /// A verification or a mediator, which leaves no record of its own
    #[arg(long = "errand", hide = true)]
    helper: bool,
    /// The file in which `retry` or `reply` names the run to go on from
    #[arg(long, hide = true, value_parser = again)]
    again: Option<RestartRequest>,
    /// The agent's command line
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn task_name(name: &str) -> Result<String> {
    ensure!(!name.trim().is_empty() && name != "last", "a task needs a name, and `last` is taken");
    ensure!(name.chars().count() <= LONGEST_TASK_NAME, "a task's name has {LONGEST_TASK_NAME} characters at most");
    ensure!(!name.contains(char::is_control), "a task's name is one line of text");
    Ok(name.to_owned())
}

fn run_id(id: &str) -> Result<RunId> {
    RunId::parse(id).context("not a run's id")
}

fn again(file: &str) -> Result<RestartRequest> {
    Ok(serde_json::from_slice(&std::fs::read(file)?)?)
}

impl Options {
    pub fn watching(naming: Naming, policy: PolicyOptions, command: Vec<OsString>) -> Self {
        Self { naming, policy, command, watch_only: true, ..Self::default() }
    }

    fn policy(&self, match_context: MatchContext<'_>, session: Option<&Session>) -> Result<Loaded> {
        let choice = self.policy.clone().with("run.label", self.naming.label.clone());
        if let Some(again) = &self.again {
            let launch = Launch::read(&Home::locate()?, &again.run)?;
            return Ok(Loaded::from_json(&launch.policy_name, &launch.policy)?.with_sets(&again.sets)?);
        } else if self.is_part_of_a_run() {
            return choice.load_sets_alone();
        }
        let project = session.and_then(|session| session.project.as_deref());
        let label = project.map(|project| format!("run.label={}", serde_json::Value::from(project)));
        let implied: Vec<_> = session.iter().flat_map(|_| ORCHESTRATED).map(str::to_owned).chain(label).collect();
        let loop_name = self.naming.task.as_deref().filter(|_| self.firing.is_some());
        let match_context = Some(match_context);
        self.common.add_to(choice.load_reviewed(&Request {
            implied: &implied,
            match_context,
            loop_name,
            ..Request::default()
        })?)
    }

    fn mode(&self, has_parent: bool) -> Mode {
        if self.watch_only {
            Mode::WatchOnly
        } else if has_parent && !self.detach && (self.shim || !self.policy.is_explicit() && self.common.is_empty()) {
            Mode::Child
        } else {
            Mode::Enforce
        }
    }

    /// The command line, with the arguments that keep Codex inside the run's process tree.
    fn arguments(&self, mode: Mode, policy: &Policy) -> Vec<OsString> {
        let is_own = mode != Mode::WatchOnly && !policy.codex.shared_daemon;
        let changed = if is_own { agents::without_shared_daemon(&self.command) } else { None };
        let mut arguments = changed.unwrap_or_else(|| self.command.clone());
        if mode == Mode::Enforce && policy.quota.park {
            agents::fit_for_parking(&mut arguments);
        }
        arguments
    }

    /// Gives the run its firing's payload, or that of the run which it follows.
    fn link_payload(&self, home: &Home, id: &RunId) {
        let source = self.again.as_ref().map(|again| home.payload(&again.run));
        let source = source.or(self.firing.as_ref().map(|id| home.payloads().join(id.as_str())));
        if let Some(source) = source {
            let _ = std::fs::hard_link(source, home.payload(id));
        }
    }

    /// Whether this run is a job or a helper run, which do a piece of another run's work.
    fn is_part_of_a_run(&self) -> bool {
        self.job.is_some() || self.helper
    }
}

pub fn run(options: Options) -> Result<Ending> {
    if !options.shim {
        return keeper::launch(prepare(options, None)?);
    }
    let real = options.command.clone();
    if shim::passes_through(&real) {
        return Ok(shim::exec_real(&real));
    }
    ensure!(!shim::is_nested_too_deep(), "{} leads back to its shim, 16 runs deep", real[0].display());
    match prepare(options, None) {
        Ok(run) => keeper::launch(run),
        Err(error) => {
            print_message(format_args!("{error:#}; {} runs unsupervised", real[0].display()));
            Ok(shim::exec_real(&real))
        }
    }
}
