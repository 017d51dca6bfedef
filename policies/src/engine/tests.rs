use super::*;
use crate::{Request, load};
use loopwarden_model::{AttemptReview, Ending, Entry, Outcome, Process, Record, Role, Signal, State};

/// An engine with a journal beside it, driven in seconds.
pub struct Trial {
    pub engine: Engine,
    /// Looks are asked for and never come.
    pub is_blind: bool,
    fresh: Engine,
    records: Vec<Record>,
    pub decided: Vec<(Duration, Action)>,
}

impl Trial {
    /// With its first attempt started, as pid 1.
    pub fn new(mode: Mode, sets: &[&str]) -> Self {
        let mut trial = Self::queued(mode, sets);
        trial.at(0, escalation_tests::started());
        trial
    }

    /// The verdict, once any attempt that has ended is settled.
    pub fn verdict(&mut self) -> Verdict {
        self.at(self.engine.clock.now().as_secs(), Observation::AttemptSettled(AttemptReview::default()))
            .engine
            .verdict()
    }

    pub fn queued(mode: Mode, sets: &[&str]) -> Self {
        let sets: Vec<_> = sets.iter().map(ToString::to_string).collect();
        let engine = || {
            Engine::new(
                RunId::from_random(7),
                load(&Request { sets: &sets, ..Request::default() }).unwrap().policy,
                mode,
            )
        };
        Self { engine: engine(), is_blind: false, fresh: engine(), records: Vec::new(), decided: Vec::new() }
    }

    fn write(&mut self, elapsed: Duration, observation: Option<Observation>, actions: Vec<Action>) {
        let entries = observation.map(Entry::Observed).into_iter().chain(actions.iter().cloned().map(Entry::Decided));
        self.records.extend(entries.map(|entry| Record {
            seq: 0,
            at: "2026-01-01T00:00:00Z".parse().unwrap(),
            elapsed,
            entry,
        }));
        let must_look = actions.contains(&Action::Look) && !self.is_blind;
        self.decided.extend(actions.into_iter().map(|action| (elapsed, action)));
        if must_look {
            let actions = self.engine.observe(elapsed, &Observation::LookTaken);
            self.write(elapsed, Some(Observation::LookTaken), actions);
        }
    }

    pub fn wait_until(&mut self, second: u64) -> &mut Self {
        while let Some(due) = self.engine.next_deadline().filter(|due| *due <= Duration::from_secs(second)) {
            let actions = self.engine.advance(due);
            self.write(due, None, actions);
            assert!(self.engine.next_deadline().is_none_or(|next| next > due), "a deadline does not pass");
        }
        self
    }

    pub fn at(&mut self, second: u64, observation: Observation) -> &mut Self {
        let now = Duration::from_secs(second);
        let actions = self.wait_until(second).engine.observe(now, &observation);
        self.write(now, Some(observation), actions);
        self
    }

    pub fn state(&self) -> State {
        self.engine.status.state
    }

    pub fn incidents(&self) -> Vec<(IncidentKind, &str)> {
        let incidents = self
            .decided
            .iter()
            .filter_map(|(_, action)| if let Action::OpenIncident(incident) = action { Some(incident) } else { None });
        incidents.map(|incident| (incident.kind, incident.summary.as_str())).collect()
    }

    /// Each stop with its second. Also checks that the journal replays to the same actions.
    pub fn stops(mut self) -> Vec<(u64, Action)> {
        let stored = |record: &Record| serde_json::from_str(&serde_json::to_string(record).unwrap()).unwrap();
        assert_eq!(replay::exactly(&mut self.fresh, self.records.iter().map(stored)), self.decided);
        let is_stop = |action: &Action| action.cause().is_some() || matches!(action, Action::Withhold { .. });
        self.decided
            .into_iter()
            .filter(|(_, action)| is_stop(action))
            .map(|(at, action)| (at.as_secs(), action))
            .collect()
    }
}

fn term_from(pid: i32) -> Observation {
    Observation::SignalReceived {
        signal: Signal::TERM,
        sender: Some(Process { pid, command: Some("timeout 600".into()) }),
    }
}

#[test]
fn the_deadline_does_not_count_time_paused() {
    let mut trial = Trial::new(Mode::Enforce, &["run.deadline=1h"]);
    trial
        .at(600, Observation::RunPaused { reason: String::new() })
        .at(90_000, Observation::RunResumed)
        .wait_until(200_000);
    assert!(matches!(trial.stops()[..], [(93_000, Action::StopRun { .. })]));
}

#[test]
fn only_an_enforcing_run_acts() {
    for mode in [Mode::Child, Mode::WatchOnly] {
        let mut trial = Trial::new(mode, &["run.deadline=1m"]);
        trial.at(100, Observation::AttemptEnded { ending: Ending::Code(0) });
        assert_eq!(trial.verdict().outcome, Outcome::Done);
        assert!(matches!(trial.stops()[..], [(60, Action::Withhold { .. })]));
    }
}

#[test]
fn the_first_thing_that_ends_a_run_is_its_cause() {
    let mut trial = Trial::new(Mode::Enforce, &["run.deadline=1m"]);
    trial.at(61, term_from(9)).at(62, Observation::AttemptEnded { ending: Ending::Signal(Signal::TERM) });
    let verdict = trial.verdict();
    assert_eq!((verdict.cause.kind, verdict.exit), (CauseKind::Deadline, Ending::STOPPED));
}

#[test]
fn a_signal_that_was_survived_long_ago_is_not_the_cause() {
    for (ended_at, kind) in [(15, CauseKind::Signalled), (500, CauseKind::Exited)] {
        let mut trial = Trial::new(Mode::Enforce, &[]);
        trial.at(10, term_from(9)).at(ended_at, Observation::AttemptEnded { ending: Ending::Code(0) });
        assert_eq!(trial.verdict().cause.kind, kind);
    }
}

#[test]
fn a_kill_is_traced_to_the_term_before_it() {
    let mut trial = Trial::new(Mode::Enforce, &[]);
    trial
        .at(600, term_from(9))
        .at(605, Observation::SupervisorDied { role: Role::Guard, ending: None, launcher: None });
    let summary = "the guard died by SIGKILL after 10m 5s, following SIGTERM from pid 9 (timeout 600) after 10m";
    assert_eq!(trial.verdict().cause.summary, summary);
}

#[test]
fn the_death_of_both_supervisors_is_one_incident() {
    let mut trial = Trial::new(Mode::Enforce, &[]);
    trial
        .at(5, Observation::SupervisorDied { role: Role::Guard, ending: None, launcher: None })
        .at(5, Observation::RunLost);
    assert_eq!(trial.incidents().len(), 1);
}
