//! Keeps a panic in one probe from ending the others, and reports that probe's reading as missed.

use loopwarden_model::{AgentId, Observation};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Probe {
    /// Whether its reading could show that an agent is at work.
    is_evidence: bool,
    subject: &'static str,
}

impl Probe {
    pub const PROCESSES: Self = Self { subject: "the process tree", is_evidence: true };
    pub const AGENTS: Self = Self { subject: "the list of agents", is_evidence: true };
    pub const ADAPTER: Self = Self { subject: "the agent's transcript", is_evidence: true };
    pub const ACTIVITY: Self = Self { subject: "what the agent is doing", is_evidence: true };
    pub const STEPS: Self = Self { subject: "a step or model call", is_evidence: true };
    pub const STEPS_FILE: Self = Self { subject: "LOOPWARDEN_STEPS", is_evidence: true };
    pub const ACP: Self = Self { subject: "the ACP messages in the output", is_evidence: true };
    pub const RISKY_COMMANDS: Self = Self { subject: "commands for risk.commands", is_evidence: false };
    pub const EXCHANGES: Self = Self { subject: "a call through the gateway", is_evidence: true };
    pub const SCREEN: Self = Self { subject: "the screen", is_evidence: true };
    pub const TYPING: Self = Self { subject: "the agent's prompt", is_evidence: false };
    pub const OUTPUT: Self = Self { subject: "the output", is_evidence: true };
    pub const WORK: Self = Self { subject: "processor, disk and network use", is_evidence: true };
    pub const RESOURCES: Self = Self { subject: "memory use and process counts", is_evidence: false };
    pub const FILES: Self = Self { subject: "changes to the worktree", is_evidence: true };
    pub const HISTORY: Self = Self { subject: "the task's history", is_evidence: false };
    pub const FORENSICS: Self = Self { subject: "the causes of a failure", is_evidence: false };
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
                let Probe { subject, is_evidence } = *probe;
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
