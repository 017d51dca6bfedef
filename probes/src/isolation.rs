//! Keeps a panic in one probe from ending the others, and reports that probe's reading as missed.

use loopwarden_model::{AgentId, Observation};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    Processes,
    Agents,
    Adapter,
    Activity,
    Steps,
    StepsFile,
    RiskyCommands,
    Exchanges,
    Screen,
    Typing,
    Output,
    Work,
    Resources,
    Files,
    History,
    Forensics,
}

impl Probe {
    /// What it reads, and whether that could show that an agent is at work.
    fn describe(self) -> (&'static str, bool) {
        match self {
            Self::Processes => ("the process tree", true),
            Self::Agents => ("the list of agents", true),
            Self::Adapter => ("the agent's transcript", true),
            Self::Activity => ("what the agent is doing", true),
            Self::Steps => ("a step or model call", true),
            Self::StepsFile => ("LOOPWARDEN_STEPS", true),
            Self::RiskyCommands => ("commands for risk.commands", false),
            Self::Exchanges => ("a call through the gateway", true),
            Self::Screen => ("the screen", true),
            Self::Typing => ("the agent's prompt", false),
            Self::Output => ("the output", true),
            Self::Work => ("processor, disk and network use", true),
            Self::Resources => ("memory use and process counts", false),
            Self::Files => ("changes to the worktree", true),
            Self::History => ("the task's history", false),
            Self::Forensics => ("the causes of a failure", false),
        }
    }
}

struct Caught {
    /// A place in our source. The panic's message is left out, since it may quote a prompt or a secret.
    location: String,
    is_reported: bool,
    is_since_thorough_look: bool,
}

/// By probe, and by the one agent that the probe was reading.
type CaughtByProbe = BTreeMap<(Probe, Option<AgentId>), Caught>;

/// The panics caught in one run's probes. Clones share them.
#[derive(Clone, Default)]
pub struct Panics(Arc<Mutex<CaughtByProbe>>);

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
    static LOCATION: Cell<String> = const { Cell::new(String::new()) };
}

/// The default hook would print each caught panic into the agent's own stderr, many times a second.
fn silence_caught_panics() {
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if IS_CATCHING.get() {
            LOCATION.set(panic.location().map(ToString::to_string).unwrap_or_default());
        } else {
            default_hook(panic);
        }
    }));
}

impl Panics {
    fn caught(&self) -> MutexGuard<'_, CaughtByProbe> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if `read` panicked.
    pub fn catch<T>(&self, probe: Probe, read: impl FnOnce() -> T) -> Option<T> {
        self.catch_for(probe, None, read)
    }

    /// The same for a reading that concerns only `agent`.
    pub fn catch_for<T>(&self, probe: Probe, agent: Option<&AgentId>, read: impl FnOnce() -> T) -> Option<T> {
        static HOOK: Once = Once::new();
        HOOK.call_once(silence_caught_panics);
        let was_catching = IS_CATCHING.replace(true);
        let result = panic::catch_unwind(AssertUnwindSafe(read));
        IS_CATCHING.set(was_catching);
        if result.is_err() {
            let first = Caught { location: LOCATION.take(), is_reported: false, is_since_thorough_look: true };
            self.caught().entry((probe, agent.cloned())).or_insert(first).is_since_thorough_look = true;
        }
        result.ok()
    }

    pub fn is_empty(&self) -> bool {
        self.caught().is_empty()
    }

    /// Reports a probe's first panic at once. Later panics wait for a thorough look, which comes before every verdict
    /// on silence, so they neither flood the journal nor let that silence count as a stall.
    pub fn report(&self, is_thorough: bool, agents: &[AgentId]) -> Vec<Observation> {
        let mut observations = Vec::new();
        for ((probe, agent), caught) in self.caught().iter_mut() {
            let is_first = !std::mem::replace(&mut caught.is_reported, true);
            let is_repeat = is_thorough && std::mem::take(&mut caught.is_since_thorough_look);
            if is_first || is_repeat {
                let (subject, is_evidence) = probe.describe();
                let reason =
                    format!("cannot read {subject}: loopwarden has a bug at {}; please report it", caught.location);
                // The engine keeps a timer for each agent, and a missed reading restarts only the timer that it names.
                let others = agents.iter().filter(|_| is_evidence && agent.is_none()).cloned().map(Some);
                let missed = |agent| Observation::ReadingMissed { agent, reason: reason.clone() };
                observations.extend([agent.clone()].into_iter().chain(others).map(missed));
            }
        }
        observations
    }
}
