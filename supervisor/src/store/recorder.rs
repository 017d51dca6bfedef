//! Joins the engine to the journal: all that the engine is told or decides is written down, in that order.
//!
//! A journal that cannot be written costs one warning. The engine goes on.

use super::home::Home;
use super::journal::Writer;
use super::thinning::Thinning;
use crate::os::stderr::DeferredStderr;
use anyhow::Result;
use loopwarden_model::{
    Action, Checkpoint, Entry, Observation, Opening, Outcome, ProcessId, Record, RunId, RunReport, Verdict,
};
use loopwarden_policies::{Engine, Loaded, Policy};
use std::time::{Duration, Instant};

pub struct Recorder {
    /// `None` when the run has no record.
    home: Option<Home>,
    journal: Option<Writer>,
    /// Once the journal is full.
    thinning: Option<Thinning>,
    warned: bool,
    pub engine: Engine,
    /// All that has been recorded so far.
    pub report: RunReport,
    began: Instant,
    pub stderr: DeferredStderr,
}

impl Recorder {
    /// `home` is the reason for having none, if there is none.
    pub fn open(home: Result<Home>, opening: &Opening, policy: &Policy) -> Self {
        let mut recorder = Self::unrecorded(opening, policy);
        let created = home.and_then(|home| {
            let in_home = |error| anyhow::anyhow!("{}: {error}", home.state.display());
            home.create_run(&opening.id).map_err(in_home)?;
            let mut journal = Writer::create(&home.journal(&opening.id)).map_err(in_home)?;
            journal.append(Duration::ZERO, Entry::Opened(Box::new(opening.clone()))).map_err(in_home)?;
            home.mark_live(&opening.id).map_err(in_home)?;
            Ok((home, journal))
        });
        match created {
            Ok((home, journal)) => (recorder.home, recorder.journal) = (Some(home), Some(journal)),
            Err(error) => recorder.warn_unrecorded(&error),
        }
        recorder
    }

    pub fn unrecorded(opening: &Opening, policy: &Policy) -> Self {
        let engine = Engine::for_run(opening, policy.clone());
        let mut report = RunReport::default();
        report.open(opening.clone(), jiff::Timestamp::now());
        let (began, stderr) = (Instant::now(), DeferredStderr::default());
        Self { home: None, journal: None, thinning: None, warned: false, engine, report, began, stderr }
    }

    /// Takes up a journal whose writer died, with the engine as that writer left it.
    pub fn resume(home: &Home, id: &RunId) -> Result<Resumed> {
        let (journal, records) = Writer::resume(&home.journal(id))?;
        let Some(Entry::Opened(mut opening)) = records.first().map(|first| first.entry.clone()) else {
            anyhow::bail!("the journal of run {id} has no first record");
        };
        let policy = Loaded::from_json(&opening.policy_name, &opening.policy)?.policy;
        let mut recorder =
            Self { home: Some(home.clone()), journal: Some(journal), ..Self::unrecorded(&opening, &policy) };
        let elapsed = records.last().map(|last| last.elapsed).unwrap_or_default();
        recorder.began = recorder.began.checked_sub(elapsed).unwrap_or(recorder.began);
        let (mut verdict, mut last_checkpoint, mut agent_process) = (None, None, None);
        for record in &records {
            match &record.entry {
                Entry::Observed(Observation::WorktreeEntered(repository)) => {
                    opening.repository = Some(repository.clone());
                }
                Entry::Observed(Observation::CheckpointSaved(saved)) => last_checkpoint = Some(saved.clone()),
                Entry::Observed(Observation::AttemptStarted { process, .. }) => agent_process = Some(*process),
                Entry::Closed(written) => verdict = Some(written.clone()),
                _ => {}
            }
            recorder.report.absorb(record.clone());
        }
        loopwarden_policies::replay::exactly(&mut recorder.engine, records);
        Ok(Resumed { recorder, opening: *opening, policy, verdict, last_checkpoint, agent_process })
    }

    /// The policy that another run was started with.
    pub fn policy_of(home: &Home, id: &RunId) -> Result<Policy> {
        let opening = super::journal::opening(&home.journal(id))?;
        Ok(Loaded::from_json(&opening.policy_name, &opening.policy)?.policy)
    }

    /// Goes on with the clock of `earlier`, which belongs to the same run and boot.
    pub fn keep_time_of(&mut self, earlier: &Self) {
        self.began = earlier.began;
    }

    pub fn home(&self) -> Option<&Home> {
        self.home.as_ref()
    }

    /// In whole milliseconds, as the journal has it, so that a replay sees the same times.
    fn now(&self) -> Duration {
        let elapsed = self.began.elapsed();
        Duration::new(elapsed.as_secs(), elapsed.subsec_millis() * 1_000_000)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.engine.next_deadline().map(|deadline| self.began + deadline)
    }

    pub fn advance(&mut self) -> Vec<Action> {
        let now = self.now();
        let actions = self.engine.advance(now);
        self.write_decisions(now, actions)
    }

    pub fn observe(&mut self, mut observation: Observation) -> Vec<Action> {
        if let Observation::TokensUsed { call, .. } = &mut observation {
            call.cost = self.engine.policy().cost_of(call);
        }
        let now = self.now();
        let actions = self.engine.observe(now, &observation);
        self.write(now, Entry::Observed(observation));
        self.write_decisions(now, actions)
    }

    pub fn best_finding(&self) -> Option<&loopwarden_model::Finding> {
        self.engine.best_finding()
    }

    pub fn verdict(&self) -> Verdict {
        self.engine.verdict()
    }

    pub fn close(&mut self) {
        // Left among the live, a run whose end was not written is closed by the next command instead.
        if self.write(self.now(), Entry::Closed(self.verdict()))
            && let Some(home) = &self.home
        {
            let _ = home.mark_ended(&self.report.id);
            let _ = match self.verdict().outcome {
                Outcome::Done | Outcome::Verified => std::fs::remove_file(home.failure_mark(&self.report.task)),
                Outcome::Stopped if !self.engine.has_raised_an_incident() => Ok(()),
                _ => std::fs::write(home.failure_mark(&self.report.task), ""),
            };
        }
    }

    fn write_decisions(&mut self, now: Duration, actions: Vec<Action>) -> Vec<Action> {
        for action in &actions {
            self.write(now, Entry::Decided(action.clone()));
        }
        actions
    }

    fn write(&mut self, now: Duration, entry: Entry) -> bool {
        self.report.absorb(Record { seq: 0, at: jiff::Timestamp::now(), elapsed: now, entry: entry.clone() });
        let Some(journal) = &mut self.journal else { return false };
        let written = if journal.length < self.engine.policy().run.journal_size.0 {
            journal.append(now, entry)
        } else {
            self.thinning
                .get_or_insert_with(|| Thinning::new(now))
                .thin(now, entry)
                .into_iter()
                .try_for_each(|entry| journal.append(now, entry))
        };
        written.inspect_err(|error| self.warn_unrecorded(error)).is_ok()
    }

    fn warn_unrecorded(&mut self, why: &dyn std::fmt::Display) {
        if !std::mem::replace(&mut self.warned, true) {
            self.stderr.print(format!("the record of this run cannot be written ({why}); the run goes on"));
        }
    }
}

pub struct Resumed {
    pub recorder: Recorder,
    pub opening: Opening,
    pub policy: Policy,
    /// Set if the journal was closed.
    pub verdict: Option<Verdict>,
    pub last_checkpoint: Option<Checkpoint>,
    pub agent_process: Option<ProcessId>,
}
