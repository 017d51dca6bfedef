//! `doctor`: checks what this host supports, and what would break an unattended run. It changes nothing.

use super::policy::PolicyArgs;
use super::{FAILURE, SUCCESS, print};
use crate::os;
use crate::store::home::{Folder, Home};
use crate::store::journal;
use anyhow::Result;
use loopwarden_model::text::{counted, excerpt};
use loopwarden_model::{Basis, Ending, RunId};
use loopwarden_probes::agents::{Billing, PROFILES};
use loopwarden_probes::forensics::{self, Need, access};
use loopwarden_probes::{command, processes};
use nix::sys::signal::{Signal, kill};
use serde::Serialize;
use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub(super) enum Status {
    Ok,
    /// A feature is missing or weaker.
    Warning,
    Problem,
}

#[derive(Serialize)]
pub(super) struct Check {
    name: String,
    status: Status,
    summary: String,
    fix: Option<String>,
}

pub(super) fn passed(name: &str, summary: impl Into<String>) -> Check {
    Check { name: name.to_owned(), status: Status::Ok, summary: summary.into(), fix: None }
}

pub(super) fn failed(status: Status, name: &str, summary: impl Into<String>, fix: impl Into<String>) -> Check {
    Check { status, fix: Some(fix.into()), ..passed(name, summary) }
}

pub fn execute(options: &PolicyArgs) -> Result<Ending> {
    let mut checks = vec![sweep(), trace()?];
    checks.push(program("git", "--version", "no work can be checkpointed"));
    checks.push(program("tmux", "-V", "a screen is seen only with --pty or --detach"));
    if processes::is_portable() {
        checks.push(program("lsof", "-v", "no screen is seen, nor the steps of Codex and OpenCode"));
    }
    let policy_fix = "correct it; `loopwarden policy check` tells when it is valid";
    checks.push(match options.policy.load() {
        Ok(loaded) => passed("policy", format!("{} is valid", loaded.name)),
        Err(error) => failed(Status::Problem, "policy", error.to_string(), policy_fix),
    });
    let home = Home::locate()?;
    checks.push(state(&home));
    checks.extend(super::doctor_storage::checks(&home));
    checks.extend(super::doctor_daemon::checks(&home, &options.policy));
    checks.extend(agents());
    checks.extend(super::doctor_formats::checks());
    checks.extend(leftovers(&home));
    if options.json {
        print::json(&checks)?;
    } else {
        print::table(checks.iter().flat_map(|check| {
            let fix = check.fix.as_ref().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
            [[check.status.to_string(), check.name.clone(), check.summary.clone()]].into_iter().chain(fix)
        }))?;
    }
    Ok(if checks.iter().any(|check| check.status == Status::Problem) { FAILURE } else { SUCCESS })
}

fn sweep() -> Check {
    if processes::is_portable() && processes::proc_is_ours() {
        let summary = "the portable back end has not been run on a Mac, and promises 2, 3, 4 and 8 weaken: it misses an \
            orphan that drops its environment, takes one that carries the run's mark for the run's, and sees no network use";
        return failed(Status::Warning, "sweep", summary, "read about macOS in docs/promises.md");
    }
    if processes::proc_is_ours() && crate::os::platform::become_subreaper().is_ok() {
        return passed("sweep", "subreapers work, and /proc matches this pid namespace");
    }
    let summary = "a run's processes cannot be identified, so no run will start";
    failed(Status::Problem, "sweep", summary, "mount /proc for this pid namespace")
}

/// Traces a child as a test, since Yama, seccomp and another tracer can each forbid tracing.
fn trace() -> Result<Check> {
    let Some(child) = os::fork()? else {
        nix::unistd::pause();
        os::abandon_child();
    };
    let attached = crate::keeper::Tracer::attach(child, loopwarden_policies::TraceMode::Startup);
    kill(child, Signal::SIGKILL)?;
    while nix::sys::wait::waitpid(child, None).is_ok() {}
    Ok(match attached {
        Ok(_) => passed("trace", "an agent's start can be traced"),
        Err(_) if processes::is_portable() => {
            Check { status: Status::Warning, ..passed("trace", "nothing is traced, so findings are only inferred") }
        }
        Err(error) => {
            let summary = format!("tracing is forbidden ({error}), so findings are only inferred");
            let fix = "allow ptrace in the container, or `sudo sysctl kernel.yama.ptrace_scope=1`";
            failed(Status::Warning, "trace", summary, fix)
        }
    })
}

fn program(name: &str, option: &str, without_it: &str) -> Check {
    match command::output(Command::new(name).arg(option), b"", Instant::now() + Duration::from_secs(5)) {
        Ok(version) if version.is_empty() => passed(name, "it is installed"),
        Ok(version) => passed(name, excerpt(&String::from_utf8_lossy(&version), 60)),
        Err(_) => failed(Status::Warning, name, format!("it is missing, so {without_it}"), format!("install {name}")),
    }
}

fn state(home: &Home) -> Check {
    let first_to_write = home.state.ancestors().find(|path| path.parent().is_some_and(std::path::Path::exists));
    let probe =
        if home.state.exists() { home.state.join("new") } else { first_to_write.unwrap_or(&home.state).to_owned() };
    let Some(barrier) = access::find_denial(&probe, Need::Rename) else {
        return passed("state", format!("{} can be written", home.state.display()));
    };
    let finding =
        barrier.finding(Basis::Inferred, &format!("no run can be recorded in {}", home.state.display()), false);
    failed(Status::Problem, "state", finding.summary, finding.fix.unwrap_or_default())
}

fn agents() -> Vec<Check> {
    let variables = |name: &str| std::env::var_os(name);
    let mut checks = Vec::new();
    for profile in PROFILES {
        let name = profile.kind.to_string();
        for finding in forensics::preflight(profile.kind, &variables) {
            checks.push(failed(Status::Problem, &name, finding.summary, finding.fix.unwrap_or_default()));
        }
        checks.extend((profile.billing)(&variables).map(|billing| match billing {
            Billing::Plain(account) | Billing::Subscription(account) => passed(&name, format!("would bill {account}")),
            Billing::Overridden { variable } => {
                let summary = format!("would bill the account behind {variable} by use, and not your subscription");
                failed(Status::Warning, &name, summary, format!("`unset {variable}` before you start it"))
            }
        }));
    }
    checks
}

/// Finds processes of ended runs by their `LOOPWARDEN_RUN`. That does not prove descent, so they are only listed.
fn leftovers(home: &Home) -> Vec<Check> {
    let has_ended = |id: &RunId| home.journal(id).exists() && !journal::is_held(&home.journal(id));
    let mut by_run: BTreeMap<String, Vec<processes::Entry>> = BTreeMap::new();
    for process in processes::all().filter(|process| !process.name.starts_with("loopwarden")) {
        let run = process.variable("LOOPWARDEN_RUN").and_then(|id| RunId::parse(id.to_str()?));
        if let Some(id) = run.filter(has_ended) {
            by_run.entry(id.to_string()).or_default().push(process);
        }
    }
    let left = by_run.iter().map(|(id, processes)| {
        let describe = |entry: &processes::Entry| format!("pid {} ({})", entry.id.pid, excerpt(&entry.command(), 60));
        let commands: Vec<_> = processes.iter().map(describe).collect();
        let pids: Vec<_> = processes.iter().map(|process| process.id.pid.to_string()).collect();
        let summary =
            format!("run {id} has ended, and left {}: {}", counted(processes.len(), "process"), commands.join(", "));
        failed(Status::Warning, "leftovers", summary, format!("if nobody uses them, `kill {}`", pids.join(" ")))
    });
    let lost = home.list(Folder::Live).into_iter().filter(has_ended).map(|id| {
        let summary = format!("run {id} was lost and is not closed");
        failed(Status::Warning, "leftovers", summary, format!("`loopwarden show {id}` closes and checkpoints it"))
    });
    let checks: Vec<_> = left.chain(lost).collect();
    if checks.is_empty() { vec![passed("leftovers", "no earlier run has left anything")] } else { checks }
}
