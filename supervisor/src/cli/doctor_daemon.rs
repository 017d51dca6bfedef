//! The checks of `doctor` on the running daemon and on Valkey.

use super::doctor::{Check, Status, failed, passed};
use super::policy_options::PolicyOptions;
use crate::ipc::daemon::{self, LOG};
use crate::store::home::Home;
use crate::store::serve_policy;

pub fn checks(home: &Home, policy: &PolicyOptions) -> Vec<Check> {
    let status = daemon::status(home);
    let seen_by_daemon = status.as_ref().ok().and_then(|status| status.as_ref()?.cluster_problem.clone());
    let owner = home.other_owner().map(|warning| {
        failed(Status::Problem, "state", warning, "run as that user, or set a LOOPWARDEN_HOME of your own")
    });
    owner.into_iter().chain([of_daemon(home, status)]).chain(of_valkey(policy, seen_by_daemon)).collect()
}

fn of_daemon(home: &Home, status: anyhow::Result<Option<daemon::Status>>) -> Check {
    let restart = "restart it; the runs go on meanwhile";
    let Ok(status) = status else {
        return failed(Status::Problem, "daemon", "it does not answer: it hangs, or is of an older release", restart);
    };
    let has_serve_died = serve_policy::read(home).is_ok_and(|published| published.is_some());
    if has_serve_died && status.as_ref().is_none_or(|status| status.is_on_demand) {
        let summary = "`serve` has died or cannot start, and its [require] and SLOs still bind every run";
        return failed(
            Status::Warning,
            "daemon",
            summary,
            "start `loopwarden serve`; stopping it with TERM lifts them",
        );
    }
    let Some(status) = status else { return passed("daemon", "none is running; a run that needs one starts it") };
    let name = if status.is_on_demand { "a daemon that a run started" } else { "`serve`" };
    let place = status.address.map(|address| format!(" on http://{address}")).unwrap_or_default();
    let summary = format!("{name} is running{place}, as pid {}", status.pid);
    if !status.problems.is_empty() {
        let log = if status.is_on_demand { home.state.join(LOG).display().to_string() } else { "its log".to_owned() };
        failed(
            Status::Problem,
            "daemon",
            format!("{summary}, but {}", status.problems.join(", and ")),
            format!("read {log}"),
        )
    } else if status.version != env!("CARGO_PKG_VERSION") {
        failed(Status::Warning, "daemon", format!("{summary}, and is of release {}", status.version), restart)
    } else {
        passed("daemon", summary)
    }
}

fn of_valkey(policy: &PolicyOptions, seen_by_daemon: Option<String>) -> Option<Check> {
    // A policy that cannot be loaded has a check of its own.
    policy.load().ok()?;
    let answered = super::other_hosts::cluster(policy)
        .transpose()?
        .and_then(|cluster| crate::hosts::read(&cluster).map(|_| cluster.name));
    let fix = "check cluster.url and the server; meanwhile each host keeps to its own share of the limits";
    Some(match (answered, seen_by_daemon) {
        (Ok(name), None) => passed("valkey", format!("it answers, for the cluster `{name}`")),
        (Ok(_), Some(problem)) => {
            failed(Status::Problem, "valkey", format!("the daemon cannot use it: {problem}"), fix)
        }
        (Err(error), _) => failed(Status::Problem, "valkey", format!("it cannot be used: {error}"), fix),
    })
}
