//! Joins a run to the fleet: works out the groups that it belongs to, and tells the daemon.

use crate::gateway;
use crate::ipc::daemon::{Connection, Hello};
use crate::ipc::daemon_client::DaemonClient;
use crate::keeper::Run;
use crate::store::secrets::{self, Credentials};
use jiff::Timestamp;
use loopwarden_model::{CauseKind, Export, Member, Mode, Observation, RunResult, Verdict};
use loopwarden_probes::steps::short_digest;
use std::path::Path;
use std::sync::Arc;

/// The names of these programs do not say what is being run.
const INTERPRETERS: [&str; 12] =
    ["sh", "bash", "dash", "zsh", "env", "python", "node", "npx", "uv", "uvx", "timeout", "docker"];

const STARTUP_TIME: std::time::Duration = std::time::Duration::from_secs(10);

pub fn member(run: &Run) -> Member {
    let opening = &run.opening;
    let program = Path::new(&opening.command[0]).file_name().unwrap_or_default().to_string_lossy().into_owned();
    let command = if INTERPRETERS.contains(&program.trim_end_matches(|last: char| last.is_ascii_digit() || last == '.'))
    {
        format!("{program}-{}", short_digest(opening.command.join("\0").as_bytes()))
    } else {
        program
    };
    let named = run.policy.provider.account.0.as_ref().map(|name| name.0.clone());
    let routed = || run.connections.gateway.as_ref().and_then(gateway::Plan::account);
    let of_cli = || gateway::account(&run.arguments, opening.detached);
    Member {
        run: opening.id.clone(),
        launched_at: run.recorder.report.started_at,
        is_child: opening.parent.is_some() && !opening.detached,
        task: opening.task.clone(),
        is_named: run.is_named,
        agent: opening.agent,
        account: named.or_else(routed).or_else(of_cli).unwrap_or_else(|| command.clone()),
        command,
        label: opening.label.clone(),
        slowdowns: run.connections.slowdowns.clone(),
    }
}

/// How the run counts toward its breakers. `None` if it was ended from outside, or by its provider.
pub fn result(run: &Run, has_progressed: bool) -> Option<RunResult> {
    let (Verdict { outcome, cause, .. }, report) = (run.recorder.engine.verdict(), &run.recorder.report);
    let why = match cause.kind {
        _ if outcome.is_success() || cause.kind == CauseKind::Approval => return Some(RunResult::Succeeded),
        _ if run.opening.mode != Mode::Enforce || run.recorder.engine.has_provider_error() => return None,
        CauseKind::Exited | CauseKind::Crashed | CauseKind::StartFailed => cause.summary,
        // These summaries may quote the agent, and a breaker's reason may be sent off the host.
        CauseKind::Stall | CauseKind::Health | CauseKind::Limit | CauseKind::Verification => {
            format!("the cause was {}", cause.kind)
        }
        CauseKind::Signalled
        | CauseKind::Deadline
        | CauseKind::Requested
        | CauseKind::Frozen
        | CauseKind::NotAdmitted
        | CauseKind::Budget
        | CauseKind::Scope
        | CauseKind::Approval
        | CauseKind::Doubt
        | CauseKind::Rejected
        | CauseKind::Unobserved
        | CauseKind::Lost => return None,
    };
    let is_brief = Timestamp::now() < report.started_at + STARTUP_TIME * report.attempts.max(1);
    Some(RunResult::Failed { why, at_start: !has_progressed && is_brief && cause.kind != CauseKind::Verification })
}

/// A run that needs no daemon starts none. It still joins a running daemon, whose limits hold for all runs.
pub fn join(run: &mut Run) -> Option<Connection> {
    let (policy, opening) = (&run.policy, &run.opening);
    let is_exported = matches!(opening.export, Some(Export::ByDaemon { .. }));
    let is_shared = opening.mode == Mode::Enforce && (policy.needs_admission() || policy.gateway.enabled);
    let notifies = opening.mode != Mode::Child && !opening.delivers_itself && !policy.notify.0.is_empty();
    let is_hosted =
        policy.serve.listen.0.is_some() || policy.retention.is_set() || policy.escalate.heartbeat.0.is_some();
    let is_needed = is_exported || is_shared || notifies || is_hosted;
    let home =
        run.recorder.home().filter(|home| !opening.is_job && (is_needed || home.daemon_lock().exists()))?.clone();
    let mut problems = Vec::new();
    let mut note_problem = |error: anyhow::Error| problems.push(format!("{error:#}"));
    let hello = Hello {
        member: member(run),
        is_needed,
        is_admitted: opening.mode != Mode::Enforce,
        policy: opening.policy.clone(),
        otlp: run.otlp.clone().filter(|_| is_exported),
        token: policy
            .serve
            .token
            .0
            .as_ref()
            .and_then(|secret| secrets::reveal("serve.token", secret).map_err(&mut note_problem).ok()),
        heartbeat: policy
            .escalate
            .heartbeat
            .0
            .as_ref()
            .and_then(|url| secrets::address("escalate.heartbeat", url).map_err(&mut note_problem).ok()),
        cluster: secrets::cluster(&policy.cluster).map_err(&mut note_problem).ok().flatten(),
        notifiers: policy
            .notify
            .0
            .iter()
            .map(|notifier| Credentials::reveal(notifier).map_err(&mut note_problem).ok())
            .collect(),
    };
    let daemon_client = Arc::new(DaemonClient::new(home, hello));
    let connection = match daemon_client.connect(&mut None) {
        Ok((connection, welcome)) => {
            problems.extend(welcome.problem);
            if welcome.has_notifier {
                run.recorder.observe(Observation::NotifierFound);
            }
            Some(connection)
        }
        Err(error) => {
            if is_needed {
                note_problem(error);
            }
            None
        }
    };
    for problem in problems {
        run.recorder.stderr.print(format!("{problem}; the run goes on"));
    }
    run.connections.daemon_client = (is_needed || connection.is_some()).then_some(daemon_client);
    connection
}
