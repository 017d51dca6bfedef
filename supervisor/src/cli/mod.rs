//! The command line: defines the commands, runs them, and turns their errors into exit statuses.

mod answer;
mod attach;
mod audit;
mod breakers;
mod bundle;
mod control;
mod demo;
mod diff;
mod doctor;
mod doctor_daemon;
mod doctor_formats;
mod doctor_storage;
mod health;
mod help;
mod hook;
mod incidents;
mod job;
mod logs;
mod loops;
mod manual;
mod note;
mod notify;
mod other_hosts;
mod policy;
mod policy_options;
mod policy_publishing;
mod policy_tuning;
mod print;
mod prune;
mod ps;
mod recover;
mod replay;
mod report;
mod restore;
mod retry;
mod run;
mod scan;
mod selection;
mod serve;
mod sessions;
mod setup;
mod shim;
mod show;
mod slo;
mod steps;
mod token;
mod top;
mod watch;

use crate::os::stderr::print_message;
use crate::store::home::Home;
use crate::store::ledger::repair;
use anyhow::{Context, Result};
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use loopwarden_model::Ending;
use std::os::unix::process::CommandExt;

const SUCCESS: Ending = Ending::Code(0);
const FAILURE: Ending = Ending::Code(1);

/// Supervises coding agents that run unattended. Start with `loopwarden demo`.
#[derive(Parser)]
#[command(version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// Deferred, so that a run or a hook does not pay for building the other commands' options.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a command under supervision
    Run(Box<run::Options>),
    /// List live runs
    Ps(ps::Options),
    /// Watch all runs in the terminal: which need you, which are stuck, and what they cost
    Top,
    /// Summarize recent runs: what was delivered, what failed, and what needs a decision
    Report(report::Options),
    /// Show what happened in a run
    Show(RunArgs),
    /// Print all that a run changed, committed or not
    Diff(diff::Options),
    /// List a run's tool calls, with their times and failures
    Steps(steps::Options),
    /// Print a run's output
    Logs(logs::Options),
    /// Wait for a run to end, and exit with its status
    Wait(RunArgs),
    /// Save the work of runs, and end them
    Stop(control::StopOptions),
    /// Freeze runs and their timers; with --all, new runs wait too
    Pause(selection::Selection),
    /// Resume paused runs; with --all, new runs may start again
    Resume(selection::Selection),
    /// Start again what a reboot or a crash lost
    Recover(recover::Options),
    /// Answer a few questions, and get a short policy
    Setup(setup::Options),
    /// Connect to the terminal of a detached run; Ctrl-] detaches
    Attach(Target),
    /// Restore the work in a run's checkpoint, without overwriting newer work
    Restore(restore::Options),
    /// Write everything known about a run to one file, for a bug report
    Bundle(bundle::Options),
    /// Exit 0 if a run is healthy, 1 if it is not, and 3 if that is unknown
    Health(health::Options),
    /// Start a command from inside a run, and return a job id if it takes long
    Job(job::Options),
    /// Check this host, the agents' logins and what earlier runs left; changes nothing
    Doctor(policy::PolicyArgs),
    /// Record a round of work, from inside a run
    Note(note::Options),
    /// Show what a policy would have done in a past run, or with a file of steps
    Replay(replay::Options),
    /// Read the agents' past conversations: what they cost, where they looped or waited; changes nothing
    Scan(scan::Options),
    /// List the incidents that wait for a person
    Incidents(incidents::Options),
    /// List who answered, stopped or overrode what
    Audit(audit::Options),
    /// Acknowledge an incident
    Ack(incidents::IncidentArgs),
    /// Answer an incident in your own words; an ended run is started again
    Reply(answer::ReplyOptions),
    /// Allow a dialog or a held command once, or accept a draft or a change that was out of scope
    Approve(incidents::IncidentArgs),
    /// Deny a dialog or a held command, or reject a run's work
    Reject(answer::RejectOptions),
    /// Start ended runs again, each in its directory and conversation
    Retry(retry::Options),
    /// Report an outside failure to a run, such as the log of its pull request's CI
    Fail(answer::FailOptions),
    /// Type a message at an agent's idle prompt
    Send(answer::SendOptions),
    /// Test the notifiers, or list undelivered messages
    Notify(notify::Options),
    /// List the circuit breakers, or trip or reset one
    Breakers(breakers::Options),
    /// Show what is left of each error budget
    Slo(slo::Options),
    /// Run the daemon, with metrics and the API on a port
    Serve(serve::Options),
    /// Write a systemd user unit or a launchd agent that runs `serve`
    Service(serve::ServiceOptions),
    /// Print the token for the API and the page, or manage named tokens
    Token(token::Options),
    /// Remove old runs and their checkpoints, as retention allows
    Prune(prune::Options),
    /// Install wrappers on PATH, so that a program is supervised whatever starts it
    Shim(shim::Options),
    /// Observe a process or tmux pane that is running already
    Watch(watch::Options),
    /// List Agent Orchestrator's sessions, and flag any with no agent or an unsupervised agent
    Sessions(JsonFlag),
    /// List a policy's loops, or start one
    Loop(loops::Options),
    /// Print the advice in force, as Markdown
    Advice(policy::PolicyArgs),
    /// Check, show or create a policy, or tune it from past runs
    #[command(subcommand)]
    Policy(policy::Command),
    /// Watch a looping agent get stopped, swept and saved; needs no account or network
    Demo,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: std::path::PathBuf },
    /// Discard standard input, for a spared process that still writes to a run's pipe
    #[command(hide = true)]
    Drain,
    /// Pass an agent CLI's event to the keeper of the run in this folder
    #[command(hide = true)]
    Hook { run_folder: std::path::PathBuf },
    /// Start a command without the keeper's signal mask
    #[command(hide = true)]
    Unblocked { command: Vec<std::ffi::OsString> },
}

#[derive(Args)]
struct Target {
    /// `last`, a task name, or a run id or its prefix
    run: String,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct JsonFlag {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The person for whom the daemon runs this command.
fn remote_user() -> Option<String> {
    crate::store::secrets::variable(crate::daemon::ACTOR_VARIABLE)
}

/// The name of the user who runs this command, for the record.
fn user() -> String {
    let user = nix::unistd::getuid();
    let local =
        || nix::unistd::User::from_uid(user).ok().flatten().map_or_else(|| format!("uid {user}"), |user| user.name);
    remote_user().unwrap_or_else(local)
}

/// Adds what this command has done to the audit log.
fn record(home: &Home, action: &str, subject: &str, detail: Option<&str>) {
    crate::store::audit::record(home, &user(), action, subject, detail);
}

pub fn main() -> Ending {
    // These commands pass on the agent's status, so loopwarden's own errors need a distinct one. `policy` matches `run`.
    let first_word = std::env::args_os().nth(1).unwrap_or_default();
    let passes_status = matches!(first_word.to_str(), Some("run" | "wait" | "job" | "policy"));
    let command =
        match help::grouped(Cli::command()).try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches)) {
            Ok(cli) => cli.command,
            Err(error) => {
                let _ = error.print();
                return match (error.use_stderr(), passes_status) {
                    (false, _) => SUCCESS,
                    (true, true) => Ending::REFUSED,
                    (true, false) => Ending::Code(2),
                };
            }
        };
    execute(command).unwrap_or_else(|error| {
        // End by SIGPIPE, as other programs do under `| head`.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
            return Ending::Signal(crate::os::signals::name(nix::libc::SIGPIPE));
        }
        print_message(other_hosts::explain(&error).unwrap_or_else(|| format!("{error:#}")));
        if repair::suggests_corruption(&error)
            && Home::locate().and_then(|home| repair::rebuild_if_corrupt(&home)).unwrap_or_default()
        {
            print_message("run the command again");
        }
        if passes_status { Ending::REFUSED } else { FAILURE }
    })
}

/// `run` and `serve` choose their own moment to close lost runs, and the others here read no run.
fn skips_recovery(command: &Command) -> bool {
    use Command as C;
    matches!(
        command,
        C::Run(_) | C::Watch(_) | C::Serve(_) | C::Unblocked { .. } | C::Drain | C::Note(_) | C::Doctor(_) | C::Scan(_)
    ) || matches!(command, C::Shim(_) | C::Service(_) | C::Token(_) | C::Completions { .. } | C::Man { .. } | C::Demo)
        || matches!(command, C::Hook { .. } | C::Setup(_))
}

fn execute(command: Command) -> Result<Ending> {
    if !skips_recovery(&command) {
        crate::recovery::close_lost_runs();
    }
    match command {
        Command::Run(options) => return run::run(*options),
        Command::Wait(options) => return control::wait(&options),
        Command::Stop(options) => return control::stop(&options.selection, options.json),
        Command::Pause(selection) => return control::pause(&selection),
        Command::Resume(selection) => return control::resume(&selection),
        Command::Retry(options) => return retry::retry(options),
        Command::Recover(options) => return recover::recover(&options),
        Command::Restore(options) => return restore::restore(&options),
        Command::Health(options) => return health::report(&options),
        Command::Job(options) => return job::execute(&options),
        Command::Doctor(options) => return doctor::execute(&options),
        Command::Notify(options) => return notify::execute(&options),
        Command::Unblocked { command } => {
            nix::sys::signal::SigSet::empty().thread_set_mask()?;
            let (program, arguments) = command.split_first().context("no command")?;
            print_message(std::process::Command::new(program).args(arguments).exec());
            return Ok(Ending::NOT_FOUND);
        }
        Command::Watch(options) => return watch::watch(options),
        Command::Advice(args) => policy_tuning::advice(&args)?,
        Command::Top => top::show()?,
        Command::Report(options) => report::print(&options)?,
        Command::Shim(options) => shim::execute(&options)?,
        Command::Sessions(options) => sessions::list(&options)?,
        Command::Loop(options) => loops::execute(&options)?,
        Command::Bundle(options) => bundle::write(&options)?,
        Command::Ps(options) => ps::list(&options)?,
        Command::Show(options) => show::show(&options)?,
        Command::Diff(options) => diff::print(&options)?,
        Command::Steps(options) => steps::print(&options)?,
        Command::Logs(options) => logs::print(&options)?,
        Command::Setup(options) => setup::setup(&options)?,
        Command::Attach(target) => attach::attach(&target)?,
        Command::Policy(command) => policy::execute(&command)?,
        Command::Note(options) => note::record(options)?,
        Command::Replay(options) => replay::replay(&options)?,
        Command::Scan(options) => scan::execute(&options)?,
        Command::Incidents(options) => incidents::list(&options)?,
        Command::Audit(options) => audit::list(&options)?,
        Command::Ack(subject) => incidents::acknowledge(&subject)?,
        Command::Reply(options) => answer::reply(options)?,
        Command::Approve(subject) => answer::approve(&subject)?,
        Command::Reject(options) => answer::reject(&options)?,
        Command::Fail(options) => answer::fail(&options)?,
        Command::Send(options) => answer::send(options)?,
        Command::Breakers(options) => breakers::execute(options)?,
        Command::Slo(options) => slo::execute(&options)?,
        Command::Serve(options) => serve::serve(options)?,
        Command::Service(options) => serve::write_service(&options)?,
        Command::Token(options) => token::execute(&options)?,
        Command::Prune(options) => prune::prune(&options)?,
        Command::Completions { shell } => manual::print_completions(shell)?,
        Command::Man { folder } => manual::write_pages(&folder)?,
        Command::Demo => demo::demo()?,
        Command::Hook { run_folder } => hook::pass_on(&run_folder),
        Command::Drain => crate::keeper::io::relay::drain(),
    }
    Ok(SUCCESS)
}
