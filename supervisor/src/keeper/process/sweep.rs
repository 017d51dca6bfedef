//! Ends processes: TERM, the grace period, then KILL until none is left but the spared. It never waits itself.

use super::sparing::{Classifier, Disposition, Sparing};
use crate::os::signals;
use loopwarden_model::{Observation, ProcessId, Receipt, Spared};
use loopwarden_probes::processes::{Entry, Tree};
use nix::errno::Errno;
use nix::sys::signal::Signal;
use std::collections::HashSet;
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_millis(10);
/// After its agent is killed, an inner run gets this long to close its own record.
const INNER_RUN_CLOSES_WITHIN: Duration = Duration::from_secs(2);
/// A process stuck in the kernel outlasts any signal.
const KILL_WORKS_WITHIN: Duration = Duration::from_secs(5);

pub struct Sweep {
    classifier: Classifier,
    /// The processes to end and their descendants; `None` for the whole run.
    scope: Option<HashSet<ProcessId>>,
    begin_at: Instant,
    grace: Duration,
    kill_at: Option<Instant>,
    /// Every process that was alive at the start has been sent TERM.
    has_asked_all: bool,
    signalled: HashSet<(ProcessId, Signal)>,
    /// When to call `step` next; `None` once the sweep is over.
    pub due: Option<Instant>,
}

impl Sweep {
    /// Processes get the time `settle` to exit by themselves.
    pub fn new(sparing: Sparing, root: Option<ProcessId>, settle: Duration, grace: Duration) -> Self {
        let (now, scope) = (Instant::now(), root.map(|root| HashSet::from([root])));
        let (has_asked_all, signalled) = Default::default();
        Self {
            classifier: Classifier::new(sparing),
            scope,
            begin_at: now + settle,
            grace,
            kill_at: None,
            has_asked_all,
            signalled,
            due: Some(now),
        }
    }

    /// Lists the run's processes without signalling any.
    pub fn spare_all(sparing: Sparing, reason: &str) -> Vec<Observation> {
        let (mut classifier, tree) = (Classifier::new(sparing), Tree::supervised());
        let own = tree.entries.iter().filter(|entry| classifier.disposition(entry, &tree) != Disposition::Foreign);
        own.map(|entry| spared(entry, reason.to_owned())).collect()
    }

    pub fn step(&mut self) -> Vec<Observation> {
        let (now, mut tree) = (Instant::now(), Tree::supervised());
        // A process that forks and exits without pause is only caught by looking again at once.
        self.due = Some(now + if tree.in_flux { LOOK_EVERY / 20 } else { LOOK_EVERY });
        if now < self.begin_at && !tree.entries.is_empty() {
            return Vec::new();
        }
        if let Some(scope) = &mut self.scope {
            let family = tree.family(|entry| scope.contains(&entry.id));
            scope.extend(family.iter().map(|entry| entry.id));
            tree = Tree { entries: family.into_iter().cloned().collect(), in_flux: false };
        }
        let dispositions: Vec<_> =
            tree.entries.iter().map(|entry| (entry, self.classifier.disposition(entry, &tree))).collect();
        let targets: Vec<&Entry> = dispositions
            .iter()
            .filter(|(_, disposition)| *disposition == Disposition::Ours)
            .map(|(entry, _)| *entry)
            .collect();
        let kill_at = *self.kill_at.get_or_insert(now + self.grace);
        let is_hopeless = now > kill_at + KILL_WORKS_WITHIN;
        if !is_hopeless && (tree.in_flux || !targets.is_empty()) {
            return self.signal(&targets, &tree, now.checked_duration_since(kill_at));
        }
        if dispositions.iter().any(|(_, disposition)| *disposition == Disposition::Server) {
            self.classifier.classify_servers(&tree);
            (self.kill_at, self.has_asked_all) = (None, false);
            return Vec::new();
        }
        self.due = None;
        let survivors = dispositions.into_iter().filter(|_| self.scope.is_none());
        let listed = survivors.filter_map(|(entry, disposition)| match disposition {
            Disposition::Spared(reason) => Some(spared(entry, reason)),
            Disposition::Ours => Some(spared(entry, "it outlived SIGKILL, stuck in the kernel".to_owned())),
            Disposition::Server | Disposition::Foreign => None,
        });
        listed.collect()
    }

    fn signal(&mut self, targets: &[&Entry], tree: &Tree, past_grace: Option<Duration>) -> Vec<Observation> {
        let is_first_round = !std::mem::replace(&mut self.has_asked_all, true);
        let is_supervisor = |entry: &Entry| entry.name == env!("CARGO_BIN_NAME");
        let mut receipts = Vec::new();
        for entry in targets {
            let parent = tree.get(entry.parent);
            let was_asked = self.signalled.contains(&(entry.id, Signal::SIGTERM));
            let closes_inner_run = is_supervisor(entry) || !was_asked && parent.is_some_and(is_supervisor);
            let signal = match past_grace {
                // A child that starts after its parent's TERM is doing clean-up, so it gets TERM only once orphaned.
                _ if !was_asked && (is_first_round || parent.is_none() && past_grace.is_none()) => Signal::SIGTERM,
                Some(past) if !closes_inner_run || past > INNER_RUN_CLOSES_WITHIN => Signal::SIGKILL,
                _ => continue,
            };
            if self.signalled.insert((entry.id, signal)) {
                receipts.push((*entry, entry.command(), signal));
            }
        }
        // Commands are read before any signal is sent, because one death often brings others.
        let send = |(entry, command, signal): (&Entry, String, Signal)| match signals::send(entry.id, signal) {
            Ok(()) => {
                let _ = signals::send(entry.id, Signal::SIGCONT);
                Some(Observation::ProcessSwept(Receipt {
                    pid: entry.id.pid,
                    command,
                    signal: signals::name(signal as i32),
                }))
            }
            Err(Errno::ESRCH) => None,
            Err(_) => {
                self.classifier.spare(entry.id, "it belongs to another user");
                None
            }
        };
        receipts.into_iter().filter_map(send).collect()
    }
}

fn spared(entry: &Entry, reason: String) -> Observation {
    Observation::ProcessSpared(Spared { pid: entry.id.pid, command: entry.command(), reason })
}
