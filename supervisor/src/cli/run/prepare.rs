//! Settles a run's policy and identity, and opens its record.

use super::Options;
use super::requirements;
use crate::keeper::io::relay;
use crate::keeper::{self, Run};
use crate::os::stderr::print_message;
use crate::store::home::Home;
use crate::store::launch::Launch;
use crate::store::ledger::Ledger;
use crate::store::recorder::Recorder;
use crate::store::task_lock::TaskLock;
use crate::store::{journal, policy_secrets, secrets};
use crate::{export, os, recovery};
use anyhow::{Context, Result, ensure};
use loopwarden_model::{Export, JOURNAL_FORMAT, Mode, Opening, RunId, RunReport, StoredPath, default_label};
use loopwarden_policies::{Loaded, MatchContext, Policy};
use loopwarden_probes::processes::{self, Entry};
use loopwarden_probes::{agents, orchestrator, redact, worktree};
use loopwarden_telemetry::otlp::{self, Target};
use loopwarden_telemetry::trace_context;
use opentelemetry::trace::SpanContext;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const NO_PROC: &str = "/proc is missing or shows another pid namespace, so no process can be proven ours";

/// `watched` is a process that is running already, whose variables count in place of ours.
pub fn prepare(mut options: Options, watched: Option<&Entry>) -> Result<Run> {
    let claimed = options.claim.as_deref().map(abandoned).transpose()?;
    options.naming.task = options.naming.task.or(claimed.as_ref().map(|run| run.task.clone()));
    let variable = |name: &str| {
        watched.map_or_else(|| secrets::variable(name), |process| process.variable(name)?.into_string().ok())
    };
    let home = if options.helper { Err(anyhow::anyhow!("a helper run has no record")) } else { Home::locate() };
    let parent = home.as_ref().ok().and_then(|home| live_parent(home, &variable));
    let (directory, is_part_of_a_run) = (std::env::current_dir().unwrap_or_default(), options.is_part_of_a_run());
    let session =
        orchestrator::session(&variable).filter(|_| parent.is_none() && !is_part_of_a_run && options.firing.is_none());
    let loaded = options.policy(MatchContext { directory: &directory, variable: &variable }, session.as_ref())?;
    // A restart begins from the policy as it was asked for, and meets the requirements of its own day.
    let asked_for = loaded.to_json();
    let loaded = if is_part_of_a_run || watched.is_some() {
        loaded
    } else {
        requirements::bind_and_tell(&loaded, home.as_ref().ok(), options.watch_only)?
    };
    register_secrets(&loaded, &directory, home.as_ref().ok(), parent.as_ref(), &variable);
    separate_from_caller(&options)?;
    let artifacts = options.artifacts.as_deref().map(artifacts_folder).transpose()?;
    ensure!(processes::proc_is_ours(), NO_PROC);
    let id = options.job.clone().or(options.firing.clone()).unwrap_or_else(|| RunId::from_random(fastrand::u64(..)));
    let (mode, repository) = (options.mode(parent.is_some()), worktree::discover(&directory));
    let (arguments, wants_pty) = (options.arguments(mode, &loaded.policy), options.pty || options.detach);
    let of_session = || Some(orchestrator::task(session.as_ref()?, &directory, repository.as_ref()));
    let task =
        options.naming.task.clone().or_else(of_session).unwrap_or_else(|| automatic_task(&arguments, &directory));
    let around =
        home.as_ref().ok().zip(parent.as_ref()).and_then(|(home, parent)| journal::opening(&home.journal(parent)).ok());
    let delivers_itself = host_ends_with_run(&loaded.policy, around.as_ref());
    let chosen =
        if is_part_of_a_run { None } else { choose_export(&loaded.policy, home.as_ref().ok(), delivers_itself) };
    let (otlp, export) = chosen.unzip();
    let (traceparent, starts_trace) = trace();
    let own_label = Some(loaded.policy.run.label.0.clone()).filter(|label| *label != default_label());
    let launch = Launch { command: arguments.clone(), policy_name: loaded.name.clone(), policy: asked_for };
    let opening = Opening {
        format: JOURNAL_FORMAT,
        follows_failure: options.again.as_ref().is_some_and(|again| again.follows_failure)
            || home.as_ref().is_ok_and(|home| home.failure_mark(&task).exists()),
        task,
        label: own_label.or(around.map(|around| around.label)).unwrap_or_else(default_label),
        agent: agents::kind_of(arguments[0].as_ref()),
        is_job: options.job.is_some(),
        id,
        parent,
        command: redact::arguments(&arguments),
        repository,
        session,
        directory: StoredPath(directory),
        launcher: Some(nix::unistd::getppid().as_raw()).filter(|pid| *pid != 0).map(processes::describe),
        pid_space: processes::pid_space(),
        traceparent,
        starts_trace,
        export,
        delivers_itself,
        start_order: None,
        mode,
        detached: options.detach,
        direct_output: direct_output(watched, wants_pty),
        follows: options.again.as_ref().map(|again| again.run.clone()),
        variants: loaded.variants.clone(),
        policy: policy_secrets::redacted(&loaded.to_json()),
        policy_name: loaded.name,
    };
    home.iter().for_each(recovery::close_and_notify);
    // Signals are blocked before anything is written, so that none leaves a lost run that never started.
    let inherited = os::take_over_signals()?;
    let is_named = options.naming.task.is_some();
    let lock_task = |home| TaskLock::acquire(home, &opening.task, &opening.id);
    let task_lock = home.as_ref().ok().filter(|_| is_named).map_or(Ok(None), lock_task)?;
    // The checkpoint is restored only once neither the policy nor the task lock can refuse the run.
    claimed.as_ref().map(crate::cli::restore::claim).transpose()?;
    let wants_private_tmux = mode != Mode::WatchOnly && loaded.policy.run.private_tmux;
    let private_tmux = if wants_private_tmux { private_tmux_folder(home.as_ref().ok()) } else { None };
    let recorder = if options.helper {
        Recorder::unrecorded(&opening, &loaded.policy)
    } else {
        Recorder::open(home, &opening, &loaded.policy)
    };
    if let Some(home) = recorder.home() {
        options.link_payload(home, &opening.id);
        store_for_restart(home, &launch, &opening);
    }
    Ok(Run {
        opening,
        policy: loaded.policy,
        recorder,
        arguments,
        inherited,
        task_lock,
        private_tmux,
        wants_pty,
        artifacts,
        is_named,
        is_watched: watched.is_some(),
        is_helper: options.helper,
        conversation: keeper::Conversation::new(options.again.as_ref().and_then(|again| again.conversation.clone())),
        briefing: options.again.map(|again| again.message),
        otlp,
        connections: keeper::Connections::default(),
    })
}

fn direct_output(watched: Option<&Entry>, wants_pty: bool) -> Option<String> {
    match watched {
        Some(process) => Some(process.descriptor(1).unwrap_or_default().display().to_string()),
        None => relay::direct_output().filter(|_| !wants_pty),
    }
}

/// Without these files the run still works, and a later `retry` says what is missing.
fn store_for_restart(home: &Home, launch: &Launch, opening: &Opening) {
    let _ = launch.store(home, opening);
    let _ = crate::restart::environment::store(home, &opening.id);
}

fn register_secrets(
    loaded: &Loaded,
    directory: &Path,
    home: Option<&Home>,
    parent: Option<&RunId>,
    variable: &dyn Fn(&str) -> Option<String>,
) {
    policy_secrets::register(&loaded.to_json(), directory, variable);
    if let Some(home) = home {
        policy_secrets::register_stored(home, parent, variable);
    }
}

/// `around` is the run that this run was started in.
fn host_ends_with_run(policy: &Policy, around: Option<&Opening>) -> bool {
    policy.run.deliver_before_exit || std::process::id() == 1 || around.is_some_and(|around| around.delivers_itself)
}
fn separate_from_caller(options: &Options) -> Result<()> {
    if options.helper {
        // The keeper that started us had every signal blocked.
        nix::sys::signal::SigSet::empty().thread_set_mask()?;
    }
    if options.job.is_some() {
        // An agent may end a tool call's whole session, and the job must outlive the call.
        nix::unistd::setsid()?;
    }
    Ok(())
}

fn abandoned(name: &str) -> Result<RunReport> {
    recovery::close_lost_runs();
    let run = Ledger::open()?.find(name)?;
    crate::restart::ensure_abandoned(&run).map(|()| run)
}

/// The trace that the run belongs to, and whether the run starts it.
fn trace() -> (String, bool) {
    let given = secrets::variable("TRACEPARENT").and_then(|header| trace_context::parse(&header));
    let is_sampled = otlp::is_sampled(given.as_ref().map(SpanContext::is_sampled), fastrand::f64(), &secrets::variable);
    let ids = |given: &SpanContext| {
        (u128::from_be_bytes(given.trace_id().to_bytes()), u64::from_be_bytes(given.span_id().to_bytes()))
    };
    let (trace, span) = given.as_ref().map_or_else(|| (fastrand::u128(1..), fastrand::u64(1..)), ids);
    (trace_context::header(trace, span, is_sampled), given.is_none())
}

/// A mistake in the settings turns the export off, and the run goes on.
fn choose_export(policy: &Policy, home: Option<&Home>, delivers_itself: bool) -> Option<(Target, Export)> {
    let target = secrets::otlp_target(&policy.otlp)
        .inspect_err(|error| print_message(format_args!("nothing is exported: {error:#}")))
        .ok()??;
    if delivers_itself {
        // The scrape of `serve` counts this run already.
        let target = if home.is_some_and(Home::is_scraped) { target.without_metrics() } else { target };
        return Some((target, Export::ByItself));
    }
    if let Some(home) = home {
        let _ = export::targets::keep(home, &target);
    }
    let export = Export::ByDaemon { target: target.digest() };
    Some((target, export))
}

/// A tmux server that was started inside a run hands its variables to panes long after, so the run must still be live.
pub fn live_parent(home: &Home, variable: &dyn Fn(&str) -> Option<String>) -> Option<RunId> {
    RunId::parse(&variable("LOOPWARDEN_RUN")?).filter(|id| journal::is_held(&home.journal(id)))
}

/// Such as `claude@shop-3f2a1c`: equal for equal commands in one directory.
fn automatic_task(arguments: &[OsString], directory: &Path) -> String {
    let last_part = |path: &Path| redact::quote(&path.file_name().unwrap_or(path.as_os_str()).to_string_lossy(), 40);
    let whole = [directory.as_os_str(), &arguments.join("\0".as_ref())].join("\0".as_ref());
    let digest = loopwarden_probes::steps::short_digest(whole.as_bytes());
    format!("{}@{}-{digest}", last_part(arguments[0].as_ref()), last_part(directory))
}

fn artifacts_folder(folder: &Path) -> Result<PathBuf> {
    let created = std::fs::create_dir_all(folder).and_then(|()| folder.canonicalize());
    created.with_context(|| format!("cannot create {} for --artifacts", folder.display()))
}

fn private_tmux_folder(home: Option<&Home>) -> Option<PathBuf> {
    // A socket's path must be short, and TMPDIR often is not.
    let mut parents = ["/tmp".into(), std::env::temp_dir()].into_iter().chain(home.map(|home| home.state.clone()));
    let folder = parents.find_map(|parent| tempfile::Builder::new().prefix("loopwarden-").tempdir_in(parent).ok());
    folder.and_then(|folder| folder.keep().canonicalize().ok()).or_else(|| {
        print_message("no folder can be written for a private tmux; the run goes on");
        None
    })
}
