//! Joins the engine to the journal: all that the engine is told or decides is written down, in that order.
//!
//! A journal that cannot be written costs one warning. The engine goes on.

use super::home::{Folder, Home};
use super::journal::Writer;
use super::journal_sync::{JournalSync, is_worth_syncing};
use super::thinning::Thinning;
use crate::os::stderr::DeferredStderr;
use anyhow::Result;
use loopwarden_model::{
    Action, Checkpoint, Entry, Observation, Opening, Outcome, ProcessId, Record, RunId, RunReport, Verdict,
};
use loopwarden_policies::{Engine, Loaded, Policy, replay};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub struct Recorder {
    /// `None` when the run has no record.
    home: Option<Home>,
    journal: Option<Writer>,
    sync: Option<JournalSync>,
    /// Set once the journal has reached `run.journal_size`.
    thinning: Option<Thinning>,
    warned: bool,
    pub engine: Engine,
    /// What the engine has decided, and the keeper has yet to carry out.
    pub actions: VecDeque<Action>,
    /// All that has been recorded so far.
    pub report: RunReport,
    began: Instant,
    pub stderr: DeferredStderr,
}

impl Recorder {
    /// An error in `home` is printed as the reason why the run has no record.
    pub fn open(home: Result<Home>, opening: &Opening, policy: &Policy) -> Self {
        let mut recorder = Self::unrecorded(opening, policy);
        let created = home.and_then(|home| {
            let in_home = |error| anyhow::anyhow!("{}: {error}", home.state.display());
            let now = jiff::Timestamp::now();
            let opening = Opening { start_order: super::start_order::next(&home, now).ok(), ..opening.clone() };
            home.create_run(&opening.id).map_err(in_home)?;
            let begin = || {
                let mut journal = Writer::create(&home.journal(&opening.id))?;
                journal.append(Duration::ZERO, [(now, Entry::Opened(Box::new(opening.clone())))])?;
                home.mark_live(&opening.id).map(|()| journal)
            };
            // The ledger would never list a folder with no record, so retention would never remove it.
            let remove_folder = |_: &_| drop(std::fs::remove_dir_all(home.path(Folder::Runs, &opening.id)));
            let journal = begin().inspect_err(remove_folder).map_err(in_home)?;
            if home.full_disk_marker().exists() && super::disk::problem(&home, true).is_none() {
                let _ = std::fs::remove_file(home.full_disk_marker());
            }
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
        Self {
            home: None,
            journal: None,
            sync: None,
            thinning: None,
            warned: false,
            actions: VecDeque::new(),
            engine,
            report,
            began,
            stderr,
        }
    }

    /// Takes over a journal whose writer died, and replays it to bring the engine to the same state.
    pub fn resume(home: &Home, id: &RunId) -> Result<Resumed> {
        let (journal, mut records) = Writer::resume(&home.journal(id))?;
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
            if let Entry::Observed(Observation::WorktreeEntered(repository)) = &record.entry {
                opening.repository = Some(repository.clone());
            } else if let Entry::Observed(Observation::CheckpointSaved(saved)) = &record.entry {
                last_checkpoint = Some(saved.clone());
            } else if let Entry::Observed(Observation::AttemptStarted { process, .. }) = &record.entry {
                agent_process = Some(*process);
            } else if let Entry::Closed(written) = &record.entry {
                verdict = Some(written.clone());
            }
            recorder.report.absorb(record.clone());
        }
        let last_observed = records.iter().rposition(|record| matches!(record.entry, Entry::Observed(_)));
        let tail = records.split_off(last_observed.unwrap_or(records.len()));
        let written = tail.iter().filter(|record| matches!(record.entry, Entry::Decided(_))).count();
        replay::exactly(&mut recorder.engine, records);
        let decided = replay::exactly(&mut recorder.engine, tail);
        let unwritten = decided.into_iter().skip(written).map(|(_, action)| action).collect();
        Ok(Resumed { recorder, opening: *opening, policy, verdict, last_checkpoint, agent_process, unwritten })
    }

    /// From now on, the records that matter are synced to disk. This starts a thread, so call it after the last fork.
    pub fn start_syncing(&mut self) {
        let Some(home) = &self.home else { return };
        let id = &self.report.id;
        let folders = vec![home.path(Folder::Runs, id), home.folder(Folder::Runs), home.folder(Folder::Live)];
        self.sync = JournalSync::start(home.journal(id), folders).ok();
    }

    /// Whether some or all of the record could not be written.
    pub fn has_failed(&self) -> bool {
        self.warned
    }

    /// The policy that another run was started with.
    pub fn policy_of(home: &Home, id: &RunId) -> Result<Policy> {
        let original = super::launch::Launch::read(home, id).map(|launch| launch.policy);
        let policy = original.or_else(|_| super::journal::opening(&home.journal(id)).map(|opening| opening.policy))?;
        Ok(Loaded::from_json("", &policy)?.policy)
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

    pub fn advance(&mut self) {
        let now = self.now();
        let actions = self.engine.advance(now);
        self.record(now, None, actions);
    }

    pub fn observe(&mut self, mut observation: Observation) {
        self.engine.policy().add_model_facts(&mut observation);
        let now = self.now();
        let actions = self.engine.observe(now, &observation);
        self.record(now, Some(observation), actions);
    }

    pub fn close(&mut self) {
        let verdict = self.engine.verdict();
        // A run whose last record cannot be written stays marked as live, and the next command closes it.
        if self.write(self.now(), vec![Entry::Closed(verdict.clone())])
            && let Some(home) = &self.home
        {
            let _ = home.mark_ended(&self.report.id);
            let marker = home.failure_mark(&self.report.task);
            if verdict.outcome.is_success() {
                let _ = std::fs::remove_file(marker);
            } else if verdict.outcome != Outcome::Stopped || self.engine.has_raised_an_incident() {
                let _ = super::home::open_private(&marker);
            }
        }
        if let Some(sync) = self.sync.take() {
            sync.finish();
        }
    }

    /// Writes decisions that the engine made before the journal was cut short.
    pub fn write_unwritten(&mut self, actions: Vec<Action>) {
        self.record(self.now(), None, actions);
    }

    /// Records the decisions and their cause in one write, so that a reader sees an incident together with its state.
    fn record(&mut self, now: Duration, cause: Option<Observation>, actions: Vec<Action>) {
        let decisions = actions.iter().cloned().map(Entry::Decided);
        self.write(now, cause.map(Entry::Observed).into_iter().chain(decisions).collect());
        self.actions.extend(actions);
    }

    fn write(&mut self, now: Duration, mut entries: Vec<Entry>) -> bool {
        for entry in &entries {
            self.report.absorb(Record { seq: 0, at: jiff::Timestamp::now(), elapsed: now, entry: entry.clone() });
        }
        let Some(journal) = &mut self.journal else { return false };
        let sync = self.sync.as_ref().filter(|_| entries.iter().any(is_worth_syncing));
        if journal.length >= self.engine.policy().run.journal_size.0 {
            let thinning = self.thinning.get_or_insert_with(|| Thinning::new(now));
            entries = entries.into_iter().flat_map(|entry| thinning.thin(now, entry)).collect();
        }
        let written = journal.append(now, entries.into_iter().map(|entry| (jiff::Timestamp::now(), entry)));
        if let Some(sync) = sync {
            sync.request();
        }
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
    /// What the last observation led to, and the journal lacks.
    pub unwritten: Vec<Action>,
}
