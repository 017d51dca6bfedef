//! A model of the keeper: it carries out the engine's actions, each after a random delay.

use super::promises::Truth;
use crate::engine::escalation_tests::{agent, changed, checked, started};
use crate::engine::phase::{FollowUp, Phase};
use crate::engine::{Engine, replay};
use crate::{Policy, Request, load};
use loopwarden_model::{
    Action, AgentKind, AttemptReview, Cancellable, Cause, CauseKind, ChangedFile, Ending, Entry, HostReading,
    Mediation, Mode, Observation, Record, RunId, Signal, StoredPath, Verification, Weakening, WeakeningKind,
};
use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::Duration;

const KEYS: [&str; 13] = [
    "verify=[{command='check'}]",
    "doubts.action=escalate",
    "restart.retries=2",
    "quota.park=true",
    "quota.park_at=90%",
    "mediator.command=ask",
    "scope.allow=['src']",
    "scope.autonomy=draft",
    "stall.action=stop",
    "run.deadline=1h",
    "budget.tokens=5000",
    "host.load=2",
    "health=[{command='check',failure_threshold=1}]",
];

/// Loading a policy costs more than a whole simulated run, so runs share 256 of them.
static POLICIES: LazyLock<Vec<Policy>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(0);
    let policy = |_| {
        let at_start = (random.u8(..8) == 0).then_some("verify=[{command='check',at_start=true}]");
        let keys = KEYS.into_iter().filter(|_| random.u8(..5) < 3).chain(["stall.steps=3"]).chain(at_start);
        let sets: Vec<_> = keys.map(str::to_owned).collect();
        load(&Request { sets: &sets, ..Request::default() }).unwrap().policy
    };
    (0..256).map(policy).collect()
});

/// Something that the keeper has begun, and that ends later.
#[derive(Clone, Debug, PartialEq)]
pub enum Pending {
    HostReading,
    Admission,
    Start,
    Exit(Ending),
    Settle,
    /// With the version of the files at its start.
    Verification(u32),
    StartCheck,
    Review,
    Mediation,
    Look,
    ScopeReading,
    Typing,
    Continue,
    Close,
}

#[expect(clippy::struct_excessive_bools, reason = "unrelated facts")]
pub struct World {
    pub seed: u64,
    pub random: fastrand::Rng,
    pub engine: Engine,
    pub truth: Truth,
    pub now: Duration,
    pub pending: Vec<(Duration, Pending)>,
    pub journal: Vec<Record>,
    actions: VecDeque<Action>,
    pub mode: Mode,
    pub is_detached: bool,
    pub is_interactive: bool,
    pub is_agent_live: bool,
    pub is_in_turn: bool,
    pub is_frozen: bool,
    pub has_lost_a_supervisor: bool,
    pub has_exited: bool,
    /// The version of the files that the last look saw.
    seen_version: u32,
    has_reported_stray_file: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mode = if random.u8(..20) == 0 { Mode::WatchOnly } else { Mode::Enforce };
        let is_detached = random.bool();
        let engine = Engine::new(RunId::default(), random.choice(&*POLICIES).unwrap().clone(), mode);
        Self {
            seed,
            engine: Engine { is_detached, ..engine },
            truth: Truth::default(),
            now: Duration::ZERO,
            pending: vec![(Duration::ZERO, Pending::HostReading)],
            journal: Vec::new(),
            actions: VecDeque::new(),
            mode,
            is_detached,
            is_interactive: random.bool(),
            is_agent_live: false,
            is_in_turn: false,
            is_frozen: false,
            has_lost_a_supervisor: false,
            has_exited: false,
            seen_version: 0,
            has_reported_stray_file: false,
            random,
        }
    }

    /// A new engine that has replayed the journal as it would be stored, and what that engine decided.
    pub fn replayed(&self) -> (Engine, Vec<(Duration, Action)>) {
        let engine = Engine::new(RunId::default(), self.engine.policy.clone(), self.mode);
        let mut engine = Engine { is_detached: self.is_detached, ..engine };
        let stored = |record| serde_json::from_str(&serde_json::to_string(record).unwrap()).unwrap();
        let decided = replay::exactly(&mut engine, self.journal.iter().map(stored));
        (engine, decided)
    }

    /// The guard goes on from the journal, and all that the keeper had begun is gone.
    pub fn take_over(&mut self) {
        self.engine = self.replayed().0;
        self.pending.clear();
    }

    /// From no time to several minutes, so that a slow action outlasts any timer that might hide a signal.
    fn delay(&mut self) -> Duration {
        let longest = self.random.choice([10, 3000, 3000, 20_000, 200_000]).unwrap();
        Duration::from_millis(self.random.u64(..longest))
    }

    pub fn after_delay(&mut self, pending: Pending) {
        let due = self.now + self.delay();
        self.pending.push((due, pending));
    }

    pub fn pass_some_time(&mut self) {
        let until = self.now + self.delay() * if self.random.u8(..60) == 0 { 100 } else { 1 };
        while self.take_next_event(until) {
            // Short phases get their share of inputs too, and so does the mediator's, which few runs reach.
            if self.random.u8(..3) == 0 || matches!(self.engine.phase, Phase::FollowUp(_, FollowUp::Mediating)) {
                return;
            }
        }
        self.now = until;
    }

    /// Takes the next timer or pending event, and returns false if none is due by then.
    pub fn take_next_event(&mut self, until: Duration) -> bool {
        let next = (0..self.pending.len()).min_by_key(|index| self.pending[*index].0);
        let due = next.map_or(Duration::MAX, |index| self.pending[index].0);
        let timer = self.engine.next_deadline().unwrap_or(Duration::MAX);
        if self.has_exited || due.min(timer) > until {
            return false;
        }
        self.now = self.now.max(due.min(timer));
        if let Some(index) = next.filter(|_| due < timer) {
            let (_, pending) = self.pending.remove(index);
            self.complete(pending);
        } else {
            let actions = self.engine.advance(self.now);
            self.carry_out(actions);
            self.require(self.engine.next_deadline().is_none_or(|next| next > timer), "a deadline does not pass");
        }
        true
    }

    fn record(&mut self, entry: Entry) {
        self.journal.push(Record { seq: 0, at: jiff::Timestamp::UNIX_EPOCH, elapsed: self.now, entry });
    }

    pub fn observe(&mut self, observation: Observation) {
        self.note_observation(&observation);
        let actions = self.engine.observe(self.now, &observation);
        self.record(Entry::Observed(observation));
        self.carry_out(actions);
    }

    fn carry_out(&mut self, actions: Vec<Action>) {
        for action in actions {
            self.record(Entry::Decided(action.clone()));
            self.actions.push_back(action);
        }
        while let Some(action) = self.actions.pop_front() {
            self.check_action(&action);
            match action {
                Action::AwaitHost { .. } => self.after_delay(Pending::HostReading),
                Action::AwaitAdmission { .. } => self.after_delay(Pending::Admission),
                Action::StartFirstAttempt | Action::StartAttempt { .. } => self.after_delay(Pending::Start),
                Action::Send { .. } => self.after_delay(Pending::Typing),
                Action::Settle { .. } => self.begin_settling(),
                Action::Verify => self.after_delay(Pending::Verification(self.truth.version)),
                Action::VerifyStart => self.after_delay(Pending::StartCheck),
                Action::ReviewWork => self.after_delay(Pending::Review),
                Action::AskMediator { .. } => self.after_delay(Pending::Mediation),
                Action::Cancel { work } => self.pending.retain(|(_, pending)| match work {
                    Cancellable::Admission => *pending != Pending::Admission,
                    Cancellable::Verification => !matches!(pending, Pending::Verification(_) | Pending::StartCheck),
                    Cancellable::Mediation => *pending != Pending::Mediation,
                }),
                Action::Close => self.after_delay(Pending::Close),
                Action::Freeze { reason } => {
                    if !std::mem::replace(&mut self.is_frozen, true) {
                        self.observe(Observation::RunPaused { reason });
                    }
                }
                Action::Thaw => self.thaw(),
                Action::Look => self.after_delay(Pending::Look),
                Action::SetDoubts { doubts } => self.truth.has_doubts = !doubts.is_empty(),
                Action::SetStatus { .. }
                | Action::OpenIncident(_)
                | Action::ResolveIncident { .. }
                | Action::MoveIncident { .. }
                | Action::SlowDown(_)
                | Action::StopRun { .. }
                | Action::StopProcess { .. }
                | Action::StopTool { .. }
                | Action::SetHealth { .. }
                | Action::AllowCall { .. }
                | Action::RefuseCall { .. }
                | Action::HoldCall { .. }
                | Action::GiveHint { .. }
                | Action::CreditHint
                | Action::Withhold { .. } => {}
            }
        }
    }

    /// A start that is under way goes through, and settling waits for it.
    fn begin_settling(&mut self) {
        let is_under_way = self.random.bool();
        self.pending.retain(|(_, pending)| *pending != Pending::Start || is_under_way);
        let busy_until =
            self.pending.iter().filter(|(_, pending)| *pending == Pending::Start).map(|(due, _)| *due).max();
        let due = busy_until.unwrap_or(self.now) + self.delay();
        self.pending.push((due, Pending::Settle));
        self.thaw();
    }

    pub fn thaw(&mut self) {
        if std::mem::take(&mut self.is_frozen) {
            self.pending.retain(|(_, pending)| *pending != Pending::Continue);
            self.observe(Observation::RunResumed);
        }
    }

    pub fn exit(&mut self, ending: Ending) {
        if std::mem::take(&mut self.is_agent_live) {
            self.pending.retain(|(_, pending)| !matches!(pending, Pending::Exit(_) | Pending::Typing));
            self.observe(Observation::AttemptEnded { ending });
        }
    }

    fn complete(&mut self, pending: Pending) {
        let goes_well = self.random.u8(..10) > 0;
        match pending {
            Pending::HostReading => {
                let load_per_core = Some(self.random.f64() * 4.0);
                self.observe(Observation::HostMeasured(HostReading { memory: None, load_per_core }));
            }
            Pending::Admission if goes_well || self.random.bool() => self.observe(Observation::Admitted),
            Pending::Admission => self.observe(Observation::LaunchRefused(Cause::new(CauseKind::NotAdmitted, ""))),
            Pending::Start if goes_well || self.random.bool() => self.start_agent(),
            Pending::Start => self.observe(Observation::StartFailed { reason: String::new(), exit: Ending::NOT_FOUND }),
            Pending::Exit(ending) => self.exit(ending),
            Pending::Settle => {
                self.exit(Ending::Signal(Signal::TERM));
                self.read_files();
                self.read_scope();
                self.review_work();
                self.observe(Observation::AttemptSettled(AttemptReview {
                    is_resumable: goes_well,
                    ..AttemptReview::default()
                }));
            }
            Pending::Verification(version) => {
                let has_passed = self.random.bool();
                self.truth.verified_version = has_passed.then_some(version);
                self.observe(checked(has_passed));
            }
            Pending::StartCheck => {
                let results = vec![Verification { passed: self.random.bool(), ..Verification::default() }];
                self.observe(Observation::StartVerified { results });
            }
            Pending::Review => self.review_work(),
            Pending::Mediation => {
                let retry = Mediation::Retry { advice: "try".into() };
                let answers =
                    [retry, Mediation::Stop { reason: String::new() }, Mediation::Escalate { reason: String::new() }];
                let answer = self.random.choice(answers).unwrap();
                self.observe(Observation::MediatorAnswered(answer));
            }
            Pending::Look => {
                self.read_files();
                self.observe(Observation::LookTaken);
            }
            Pending::ScopeReading => self.read_scope(),
            Pending::Typing if goes_well && !self.is_frozen => self.start_turn(),
            Pending::Typing => {
                self.observe(Observation::MessageSent { text: String::new(), problem: Some(String::new()) });
            }
            Pending::Continue => self.thaw(),
            Pending::Close => self.has_exited = true,
        }
    }

    fn start_agent(&mut self) {
        (self.is_agent_live, self.is_in_turn) = (true, false);
        self.observe(started());
        let is_interactive = self.is_interactive;
        let kind = AgentKind::Claude;
        self.observe(Observation::AgentFound {
            agent: agent(),
            kind,
            process: None,
            is_command: true,
            is_detached: false,
            is_interactive,
        });
    }

    fn review_work(&mut self) {
        let weakening = Weakening { kind: WeakeningKind::Deleted, path: StoredPath::default(), test: None };
        let weakened = Vec::from_iter((self.random.u8(..4) == 0).then_some(weakening));
        self.observe(Observation::WorkReviewed { has_changes: Some(self.truth.version > 0), weakened });
    }

    fn read_files(&mut self) {
        if std::mem::replace(&mut self.seen_version, self.truth.version) != self.truth.version {
            self.observe(changed());
        }
    }

    fn read_scope(&mut self) {
        if self.truth.has_stray_file && !std::mem::replace(&mut self.has_reported_stray_file, true) {
            let changed = vec![ChangedFile { path: StoredPath("stray".into()), is_deleted: false }];
            self.observe(Observation::FilesChanged { changed, restored: Vec::new() });
        }
    }
}
