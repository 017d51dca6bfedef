//! Supervises one run, as two nested subreapers: the guard, which only waits, and the keeper, which does the work.
//!
//! Whichever of the two is killed, the other ends the run by the same closing routine.

mod checks;
mod commands;
mod conductor;
mod crew;
mod detach;
mod errand;
mod guard;
mod job;
mod lifecycle;
mod mediator;
mod membership;
mod objectives;
pub mod onlooker;
mod outlook;
mod pause;
mod queue;
mod reaper;
pub mod relay;
mod requests;
mod restart;
mod scope;
mod sparing;
mod start;
mod sweep;
mod terminal;
mod tie;
#[cfg_attr(not(target_os = "linux"), path = "trace/absent.rs")]
mod trace;
mod workers;

pub use errand::{ends_of, shortened};
pub use job::SCREEN_RESET;
pub use trace::Tracer;

use crate::bundle::Bundle;
use crate::export::courier::Courier;
use crate::export::own_post::OwnPost;
use crate::gateway;
use crate::link::control;
use crate::link::home::Shelf;
use crate::link::liaison::Liaison;
use crate::link::recorder::Recorder;
use crate::link::task_lock::TaskLock;
use crate::{os, platform, signals};
use anyhow::{Context, Result};
use conductor::Conductor;
use loopwarden_model::{Ending, Export, Mode, Observation, Opening, ProcessId, Slowdown};
use loopwarden_policies::Policy;
use loopwarden_probes::commits;
use loopwarden_probes::processes::{self, BACKGROUND_NAME, Entry, Tree, own_pid};
use loopwarden_telemetry::otlp::Target;
use outlook::Outlook;
use std::ffi::OsString;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use terminal::Pty;
use tie::Tie;

/// A run whose record is open and whose agent has yet to start.
pub struct Run {
    pub opening: Opening,
    pub policy: Policy,
    pub recorder: Recorder,
    pub arguments: Vec<OsString>,
    pub inherited: os::InheritedSignals,
    pub task_lock: Option<TaskLock>,
    /// The folder for the sockets of the run's own tmux.
    pub private_tmux: Option<PathBuf>,
    pub wants_pty: bool,
    pub artifacts: Option<PathBuf>,
    /// The user named the task.
    pub is_named: bool,
    /// It is another run's verification or mediator.
    pub is_errand: bool,
    /// The conversation that the next attempt goes on with.
    pub conversation: Option<String>,
    /// What the first attempt is told, if this run follows another.
    pub briefing: Option<String>,
    pub otlp: Option<Target>,
    pub links: Links,
}

/// What a run gains on its way to the start.
#[derive(Default)]
pub struct Links {
    /// Where `--detach` waits to hear whether the agent started.
    launcher: Option<UnixStream>,
    listener: Option<UnixListener>,
    liaison: Option<Arc<Liaison>>,
    gateway: Option<gateway::Plan>,
    /// The variables that lead to the gateway.
    routing: Vec<(String, String)>,
    slowdowns: Vec<Slowdown>,
    /// How far the worktree's reflog has been read.
    reflog: u64,
    courier: Option<Courier>,
    post: Option<OwnPost>,
}

fn own_process() -> ProcessId {
    Entry::read(own_pid()).map_or(ProcessId { pid: own_pid(), start: 0 }, |own| own.id)
}

impl Run {
    fn start_courier(&mut self) {
        if let Some(home) = self.recorder.home().filter(|_| self.opening.export == Some(Export::ByItself))
            && let Some(target) = self.otlp.take()
        {
            self.links.courier =
                Some(Courier::start(home.clone(), self.opening.id.clone(), target, self.policy.slo.0.clone()));
        }
        let pages =
            self.opening.delivers_itself && self.opening.mode != Mode::Child && !self.policy.notify.0.is_empty();
        if let Some(home) = self.recorder.home().filter(|_| pages && self.links.post.is_none()) {
            self.links.post = Some(OwnPost::start(home.clone(), self.opening.id.clone(), &self.policy));
        }
    }

    /// Commits from here on are the run's.
    fn mark_reflog(&mut self) {
        self.links.reflog = self.opening.repository.as_ref().map_or(0, commits::mark);
        self.read_branch();
    }

    fn read_branch(&mut self) {
        let Some(repository) = &self.opening.repository else { return };
        let (branch, commits) = (commits::branch(repository), commits::made_since(repository, &mut self.links.reflog));
        if !commits.is_empty() || branch.is_some() && branch != self.recorder.report.branch {
            self.recorder.observe(Observation::BranchRead { branch, commits });
        }
    }

    /// A gateway that cannot be opened costs the metering, and not the run.
    fn route(&mut self) {
        let folder = self.recorder.home().map(|home| home.path(Shelf::Runs, &self.opening.id));
        match gateway::Plan::new(&self.arguments, &self.policy, self.opening.detached, folder) {
            Ok(plan) => {
                for gap in &plan.gaps {
                    self.recorder.voice.say(gap.clone());
                    self.recorder.observe(Observation::ReadingMissed { agent: None, reason: gap.clone() });
                }
                (self.arguments, self.links.routing) = (plan.arguments.clone(), plan.variables.clone());
                self.links.gateway = Some(plan);
            }
            Err(error) => self.recorder.voice.say(format!("{error:#}; the run goes on without the gateway")),
        }
    }

    /// Tells whoever waits why the agent was never started, and closes the run.
    fn close_unstarted(&mut self) -> Ending {
        let verdict = self.recorder.verdict();
        let refusal = detach::Start::Err((verdict.cause.summary, verdict.exit));
        let ending = self.close();
        self.links.launcher.take().map(|launcher| control::send(&launcher, &refusal));
        ending
    }

    /// Frees the task, writes the last record, leaves the artifacts and delivers the telemetry.
    fn close(&mut self) -> Ending {
        self.task_lock.as_ref().inspect(|lock| lock.release());
        // Still there only if nothing used it.
        self.private_tmux.as_ref().map(std::fs::remove_dir);
        self.recorder.close();
        if let Some(folder) = &self.artifacts {
            let home = self.recorder.home().context("the run has no record");
            if let Err(error) = home.and_then(|home| Bundle::gather(home, &self.opening.id)?.leave_artifacts(folder)) {
                self.recorder.voice.say(format!("the artifacts are not complete: {error:#}"));
            }
        }
        self.start_courier();
        let post = self.links.post.take().map(|post| (post.hurry(), post));
        let problems =
            [self.links.courier.take().and_then(Courier::finish), post.and_then(|(since, post)| post.finish(since))];
        problems.into_iter().flatten().for_each(|problem| self.recorder.voice.say(problem));
        self.recorder.verdict().exit
    }
}

/// Returns, in the guard, how the launcher should see the run end.
pub fn launch(mut run: Run) -> Result<Ending> {
    let mut outlook = Outlook::new(&run);
    if let Some(ending) = outlook.refuse_a_stalled_task(&mut run).or_else(|| objectives::heed(&mut run)) {
        return Ok(ending);
    }
    if run.opening.detached { detach::detach(run, outlook) } else { supervise(run, outlook) }
}

fn supervise(mut run: Run, outlook: Outlook) -> Result<Ending> {
    run.links.listener =
        run.recorder.home().and_then(|home| control::listen(&home.path(Shelf::Runs, &run.opening.id)).ok());
    run.policy.gateway.enabled.then(|| run.route());
    let mut line = membership::join(&mut run);
    if let Some(ending) = queue::wait_for_turn(&mut run, &mut line)? {
        return Ok(ending);
    }
    let scope = match scope::begin(&mut run, outlook.excluded.clone()) {
        Ok(scope) => scope,
        Err(error) => {
            run.recorder.voice.say(format!("{error:#}"));
            run.recorder.observe(Observation::StartFailed { reason: format!("{error:#}"), exit: Ending::REFUSED });
            return Ok(run.close_unstarted());
        }
    };
    run.mark_reflog();
    platform::take_in_orphans().context("cannot become a subreaper")?;
    let pty = run.wants_pty.then(Pty::open).transpose().context("cannot open a terminal")?;
    let origin = job::Origin::note();
    // A shell that execs us leaves us its own children.
    let strangers = Tree::supervised().entries.into_iter().map(|entry| entry.id).collect();
    processes::claim(run.opening.id.as_str());
    let (guards_end, keepers_end) = Tie::pair()?;
    if let Some(keeper) = os::fork().context("cannot start the keeper")? {
        let links = Links { reflog: run.links.reflog, ..Links::default() };
        drop((keepers_end, std::mem::replace(&mut run.links, links), line, scope));
        return guard::Guard { keeper, tie: guards_end, strangers, origin }.watch(run, pty);
    }
    drop(guards_end);
    platform::take_in_orphans()?;
    let (signals, (events, inbox), (orders, desk)) =
        (signals::Receiver::new()?, conductor::channel(), reaper::orders()?);
    let mut tracer = trace::Tracer::default();
    let started = start::agent(&run, &origin, pty, &mut tracer);
    let mut conductor = Conductor::new(run, origin, (events.clone(), inbox), Some(keepers_end.clone()));
    let agent = started.as_ref().ok().map(|started| started.job.agent.pid);
    let ending = reaper::reap_during(&signals, Some(&keepers_end), (agent, tracer, Some(desk)), &events, move || {
        conductor.crew.orders = Some(orders);
        conductor.keep_in_touch(line);
        conductor.begin(started, outlook, scope);
        conductor.conduct()
    })?;
    keepers_end.send(&tie::Word::Finished(ending));
    Ok(Ending::Code(0))
}
