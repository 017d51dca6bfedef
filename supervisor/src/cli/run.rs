//! `run`: settles the policy and the run's identity, opens its record and hands it to the guard.

use super::policy::Choice;
use super::shim;
use crate::answers::Again;
use crate::keeper::{self, Run, relay};
use crate::ledger::lost;
use crate::link::home::Home;
use crate::link::journal;
use crate::link::recorder::Recorder;
use crate::link::secrets;
use crate::link::task_lock::TaskLock;
use crate::voice::say;
use crate::{export, os};
use anyhow::{Context, Result, ensure};
use clap::Args;
use loopwarden_model::{Ending, Export, JOURNAL_FORMAT, Mode, Opening, RunId, Session, StoredPath, default_label};
use loopwarden_policies::{Loaded, Policy, Request, Surroundings};
use loopwarden_probes::{
    agents, orchestrator,
    processes::{self, Entry},
    redact, worktree,
};
use loopwarden_telemetry::otlp::{self, Target};
use loopwarden_telemetry::trace_context;
use opentelemetry::trace::SpanContext;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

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

#[derive(Args, Default)]
#[expect(clippy::struct_excessive_bools, reason = "flags")]
pub struct Options {
    #[command(flatten)]
    naming: Naming,
    #[command(flatten)]
    policy: Choice,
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
    /// A shim was called, so the command runs whatever goes wrong with us
    #[arg(long, hide = true)]
    shim: bool,
    /// A verification or a mediator, which leaves no record of its own
    #[arg(long, hide = true)]
    errand: bool,
    /// The file in which `retry` or `reply` names the run to go on from
    #[arg(long, hide = true, value_parser = again)]
    again: Option<Again>,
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

fn again(file: &str) -> Result<Again> {
    Ok(serde_json::from_slice(&std::fs::read(file)?)?)
}

impl Options {
    pub fn watching(naming: Naming, policy: Choice, command: Vec<OsString>) -> Self {
        Self { naming, policy, command, watch_only: true, ..Self::default() }
    }

    fn policy(&self, surroundings: Surroundings<'_>, session: Option<&Session>) -> Result<Loaded> {
        let choice = self.policy.clone().with("run.label", self.naming.label.clone());
        if let Some(again) = &self.again {
            let opening = journal::opening(&Home::locate()?.journal(&again.run))?;
            return Ok(Loaded::thaw(&opening.policy_name, &opening.policy)?);
        } else if self.is_ours() {
            return choice.load_sets_alone();
        }
        let project = session.and_then(|session| session.project.as_deref());
        let label = project.map(|project| format!("run.label={}", serde_json::Value::from(project)));
        let implied: Vec<_> = session.iter().flat_map(|_| ORCHESTRATED).map(str::to_owned).chain(label).collect();
        let loop_name = self.naming.task.as_deref().filter(|_| self.firing.is_some());
        choice.load_reviewed(&Request {
            implied: &implied,
            surroundings: Some(surroundings),
            loop_name,
            ..Request::default()
        })
    }

    fn mode(&self, has_parent: bool) -> Mode {
        match () {
            () if self.watch_only => Mode::WatchOnly,
            () if has_parent && !self.detach && (self.shim || !self.policy.is_explicit()) => Mode::Child,
            () => Mode::Enforce,
        }
    }

    /// The command line, with what keeps Codex within reach.
    fn arguments(&self, mode: Mode, policy: &Policy) -> Vec<OsString> {
        let is_own = mode != Mode::WatchOnly && !policy.codex.shared_daemon;
        let mut arguments = is_own
            .then(|| agents::without_shared_daemon(&self.command))
            .flatten()
            .unwrap_or_else(|| self.command.clone());
        if mode == Mode::Enforce && policy.quota.park {
            agents::fit_for_parking(&mut arguments);
        }
        arguments
    }

    /// Gives the run its firing's payload, or that of the run which it follows.
    fn bring_payload(&self, home: &Home, id: &RunId) {
        let source = self.again.as_ref().map(|again| home.payload(&again.run));
        let source = source.or(self.firing.as_ref().map(|id| home.payloads().join(id.as_str())));
        source.map(|source| std::fs::hard_link(source, home.payload(id)));
    }

    /// It does a piece of another run's work.
    fn is_ours(&self) -> bool {
        self.job.is_some() || self.errand
    }
}

pub fn run(mut options: Options) -> Result<Ending> {
    let real = options.shim.then(|| options.command.clone());
    if let Some(real) = real.as_ref().filter(|real| shim::passes_through(real)) {
        return Ok(shim::become_real(real));
    }
    ensure!(
        real.is_none() || !shim::is_circling(),
        "{} leads back to its shim, 16 runs deep",
        options.command[0].display()
    );
    if let Some(claimed) = options.claim.as_deref().map(super::restore::claim).transpose()? {
        options.naming.task.get_or_insert(claimed);
    }
    match (prepare(options, None), real) {
        (Err(error), Some(real)) => {
            say(format_args!("{error:#}; {} runs unsupervised", real[0].display()));
            Ok(shim::become_real(&real))
        }
        (run, _) => keeper::launch(run?),
    }
}

/// `watched` is a process that is running already, whose variables count in place of ours.
pub fn prepare(options: Options, watched: Option<&Entry>) -> Result<Run> {
    let variable = |name: &str| {
        watched.map_or_else(|| secrets::variable(name), |process| process.variable(name)?.into_string().ok())
    };
    let home = if options.errand { Err(anyhow::anyhow!("an errand has no record")) } else { Home::locate() };
    let parent = home.as_ref().ok().and_then(|home| live_parent(home, &variable));
    let (directory, is_ours) = (std::env::current_dir().unwrap_or_default(), options.is_ours());
    let session = orchestrator::session(&variable).filter(|_| parent.is_none() && !is_ours && options.firing.is_none());
    let loaded = options.policy(Surroundings { directory: &directory, variable: &variable }, session.as_ref())?;
    if options.errand {
        // The keeper that started us had every signal blocked.
        nix::sys::signal::SigSet::empty().thread_set_mask()?;
    }
    if options.job.is_some() {
        // An agent may end a tool call's whole session, and the job must outlive the call.
        nix::unistd::setsid()?;
    }
    let artifacts = options.artifacts.as_deref().map(artifacts_folder).transpose()?;
    ensure!(
        processes::proc_is_ours(),
        "/proc is missing or shows another pid namespace, so no process can be proven ours"
    );
    let id = options.job.clone().or(options.firing.clone()).unwrap_or_else(|| RunId::from_random(fastrand::u64(..)));
    let (mode, repository) = (options.mode(parent.is_some()), worktree::discover(&directory));
    let (arguments, wants_pty) = (options.arguments(mode, &loaded.policy), options.pty || options.detach);
    let of_session = || Some(orchestrator::task(session.as_ref()?, &directory, repository.as_ref()));
    let task =
        options.naming.task.clone().or_else(of_session).unwrap_or_else(|| automatic_task(&arguments, &directory));
    let around =
        home.as_ref().ok().zip(parent.as_ref()).and_then(|(home, parent)| journal::opening(&home.journal(parent)).ok());
    let delivers_itself = loaded.policy.run.deliver_before_exit
        || std::process::id() == 1
        || around.as_ref().is_some_and(|around| around.delivers_itself);
    let (otlp, export) =
        (!is_ours).then(|| choose_export(&loaded.policy, home.as_ref().ok(), delivers_itself)).flatten().unzip();
    let (traceparent, starts_trace) = trace();
    let own_label = Some(loaded.policy.run.label.0.clone()).filter(|label| *label != default_label());
    let opening = Opening {
        format: JOURNAL_FORMAT,
        follows_failure: home.as_ref().is_ok_and(|home| home.failure_mark(&task).exists()),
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
        mode,
        detached: options.detach,
        direct_output: watched.map_or_else(
            || relay::direct_output().filter(|_| !wants_pty),
            |process| Some(process.descriptor(1).unwrap_or_default().display().to_string()),
        ),
        follows: options.again.as_ref().map(|again| again.run.clone()),
        variants: loaded.variants.clone(),
        policy: redact::json(loaded.freeze()),
        policy_name: loaded.name,
    };
    home.iter().for_each(lost::close_all);
    // Before anything is written, so that no signal leaves a run that is lost without ever having started.
    let inherited = os::take_over_signals()?;
    let is_named = options.naming.task.is_some();
    let claim = home.as_ref().ok().filter(|_| is_named).map(|home| TaskLock::acquire(home, &opening.task, &opening.id));
    let task_lock = claim.transpose()?.flatten();
    let private_tmux = (mode != Mode::WatchOnly && loaded.policy.run.private_tmux)
        .then(|| private_tmux_folder(home.as_ref().ok()))
        .flatten();
    let recorder = if options.errand {
        Recorder::unrecorded(&opening, &loaded.policy)
    } else {
        Recorder::open(home, &opening, &loaded.policy)
    };
    recorder.home().inspect(|home| options.bring_payload(home, &opening.id));
    let (conversation, briefing) =
        options.again.map(|again| (again.conversation, Some(again.message))).unwrap_or_default();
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
        is_errand: options.errand,
        conversation,
        briefing,
        otlp,
        links: keeper::Links::default(),
    })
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

/// A mistake here costs the telemetry, and never the run.
fn choose_export(policy: &Policy, home: Option<&Home>, delivers_itself: bool) -> Option<(Target, Export)> {
    let target = secrets::otlp_target(&policy.otlp)
        .inspect_err(|error| say(format_args!("nothing is exported: {error:#}")))
        .ok()??;
    if delivers_itself {
        return Some((target, Export::ByItself));
    }
    home.map(|home| export::targets::keep(home, &target));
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
    let digest = xxhash_rust::xxh3::xxh3_64(whole.as_bytes()) >> 40;
    format!("{}@{}-{digest:06x}", last_part(arguments[0].as_ref()), last_part(directory))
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
        say("no folder can be written for a private tmux; the run goes on");
        None
    })
}
