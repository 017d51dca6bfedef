//! `job`: lets an agent start a long command without waiting for it or leaking it. A job is a child run with a deadline.

use super::selection::Selection;
use super::{JsonFlag, RunArgs, SUCCESS, control, logs, print, ps, run};
use crate::os::stderr::print_message;
use crate::store::home::{Folder, Home};
use crate::store::journal;
use crate::store::ledger::Ledger;
use crate::store::output_log::Reader;
use crate::store::recorder::Recorder;
use crate::views::plain;
use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use loopwarden_model::text::rounded;
use loopwarden_model::{Ending, RunId};
use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const FOLLOW_EVERY: Duration = Duration::from_millis(20);
/// The parent run already does these for its whole process tree.
const JOB_OVERRIDES: [&str; 3] = ["checkpoint.enabled=false", "trace.mode=off", "stall.quiet=off"];

const DETAILS: &str = "\
If the command ends within job.foreground, its status is passed on. Otherwise the job's id is printed as the last \
line, and the job goes on until job.limit or the run's end. A job is a child run, so `wait` and `show` work on it.

It has no standard input. Its output and errors come as one redacted stream, of which the newest 16 MiB are kept. A \
sandbox around the agent's tools must let them write to the state folder.";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// The job's command line
    #[arg(required = true, last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Subcommand)]
enum Action {
    /// List this run's jobs and other children
    List(JsonFlag),
    /// Say whether a job is running, or how it ended
    Status(RunArgs),
    /// Print a job's output
    Logs(logs::Options),
    /// End a job
    Stop(RunArgs),
}

pub fn execute(options: &Options) -> Result<Ending> {
    let enclosing_run = || {
        let home = Home::locate()?;
        let parent =
            run::live_parent(&home, &crate::store::secrets::variable).context("`job` works only inside a run")?;
        anyhow::Ok((home, parent))
    };
    match &options.action {
        None => return enclosing_run().and_then(|(home, parent)| start(&home, &parent, &options.command)),
        Some(Action::List(JsonFlag { json })) => {
            let (parent, mut runs) = (enclosing_run()?.1, Ledger::open()?.runs(true)?);
            runs.retain(|run| run.parent.as_ref() == Some(&parent));
            ps::print(&runs, *json, "no jobs")?;
        }
        Some(Action::Status(options)) => {
            let job = Ledger::open()?.find(&options.target.run)?;
            let running = format!("has been running for {}", plain::span(job.started_at, None));
            let state = job.cause.as_ref().map_or(running, |cause| format!("has ended: {}", cause.summary));
            print::json_or_line(options.json, &job, format!("job {} {state}", job.id))?;
        }
        Some(Action::Logs(options)) => logs::print(options)?,
        Some(Action::Stop(job)) => return control::stop(&Selection::one(&job.target.run), job.json),
    }
    Ok(SUCCESS)
}

fn start(home: &Home, parent: &RunId, command: &[OsString]) -> Result<Ending> {
    let policy = Recorder::policy_of(home, parent)?;
    let id = RunId::from_random(fastrand::u64(..));
    let times = [("deadline", policy.job.limit.0.max(FOLLOW_EVERY)), ("grace", policy.run.grace.0)];
    let times = times.map(|(key, time)| format!("run.{key}={}ms", time.as_millis()));
    let sets = times.iter().map(String::as_str).chain(JOB_OVERRIDES);
    let mut job = Command::new(std::env::current_exe()?);
    job.args(["run", "--job", id.as_str()]).args(sets.map(|set| format!("--set={set}"))).arg("--").args(command);
    let mut job = job.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let began = Instant::now();
    let mut log = Reader::new(&home.path(Folder::Runs, &id));
    loop {
        let has_ended = job.try_wait()?.is_some();
        print::raw(log.read()?)?;
        if has_ended {
            let job = control::ended(&id)
                .context("the job could not be recorded; check that the state folder is writable")?;
            if let Some(cause) = job.cause.filter(|cause| cause.kind != loopwarden_model::CauseKind::Exited) {
                print_message(&cause.summary);
            }
            return job.exit.context("the job's end could not be recorded");
        }
        if began.elapsed() >= policy.job.foreground.0
            && journal::is_held(&home.journal(&id))
            && home.path(Folder::Live, &id).exists()
        {
            let limit = rounded(policy.job.limit.0);
            print_message(format_args!(
                "still running, for {limit} at most; use `loopwarden job status {id}`, `job logs` or `job stop`"
            ));
            print::line(id.as_str())?;
            return Ok(SUCCESS);
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}
