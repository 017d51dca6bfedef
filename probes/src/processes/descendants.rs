//! Tracks a run's descendants on the portable back end, where orphans are not reparented to us.
//!
//! A process belongs to the run if it was seen below a member, if a member started its session, or if it is an
//! orphan that started after the run and inherited [`MARK`].

use super::{Entry, Tree, own_pid};
use loopwarden_model::ProcessId;
use std::collections::HashSet;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

/// The variable that lists the runs that a process is inside of.
pub const MARK: &str = "LOOPWARDEN_TREE";

#[derive(Default)]
struct Known {
    processes: HashSet<ProcessId>,
    /// The kernel does not reuse a pid while a session has that id.
    sessions: HashSet<i32>,
}

static RUN: OnceLock<String> = OnceLock::new();
static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);

/// Names the run that this process supervises.
pub fn claim(run: &str) {
    let _ = RUN.set(run.to_owned());
}

pub fn adopt(agent: ProcessId) {
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner).processes.insert(agent);
}

/// The run's processes, parents before children.
pub fn members(everyone: &[Entry]) -> Vec<Entry> {
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let find = |pid: i32| everyone.iter().find(|entry| entry.id.pid == pid);
    let ancestors: Vec<_> =
        std::iter::successors(find(own_pid()), |entry| find(entry.parent)).take(everyone.len()).collect();
    // A service that copies its client's environment stays the parent of what it starts.
    let is_orphan =
        |entry: &Entry| entry.parent == 1 || ancestors.iter().skip(1).any(|above| above.id.pid == entry.parent);
    let run_start = ancestors.iter().take(2).filter(|own| own.name == ancestors[0].name).map(|own| own.id.start).min();
    let is_marked = |entry: &Entry| {
        let names_us = |mark: String| mark.split(' ').any(|run| RUN.get().is_some_and(|own| own == run));
        Some(entry.id.start) >= run_start
            && is_orphan(entry)
            && entry.variable(MARK).and_then(|mark| mark.into_string().ok()).is_some_and(names_us)
    };
    let is_proven = |entry: &&Entry| {
        !entry.is_zombie
            && (known.processes.contains(&entry.id) || known.sessions.contains(&entry.session) || is_marked(entry))
    };
    let proven: Vec<_> = everyone.iter().filter(is_proven).collect();
    let is_below_another = |entry: &Entry| {
        let above = std::iter::successors(find(entry.parent), |entry| find(entry.parent));
        above.take(everyone.len()).any(|above| proven.iter().any(|other| other.id == above.id))
    };
    let roots = proven.iter().filter(|entry| !is_below_another(entry));
    let members: Vec<_> = roots
        .flat_map(|root| std::iter::once((*root).clone()).chain(Tree::among(everyone, root.id.pid).entries))
        .collect();
    // A process may have started after the listing was taken.
    known.processes.retain(|id| find(id.pid).is_some() || Entry::find(*id).is_some());
    known.sessions.retain(|session| everyone.iter().any(|entry| entry.session == *session));
    known.processes.extend(members.iter().map(|member| member.id));
    known.sessions.extend(members.iter().filter(|member| member.session == member.id.pid).map(|member| member.session));
    members
}
