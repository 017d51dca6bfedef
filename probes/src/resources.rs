//! Splits a run's tree into branches, and measures what each holds and writes.

use crate::agents::Agents;
use crate::host;
use crate::processes::{Entry, Tree, is_terminal};
use loopwarden_model::{Branch, BranchRole, ProcessId, Resources};
use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

/// How many branches are reported for each measure.
const TOP_PER_MEASURE: usize = 4;
/// How many leftover or duplicate branches are reported. Limits end these one by one, oldest first.
const MAX_OLDEST: usize = 16;
/// Workers that a program starts this close together are one pool, and count as one copy.
const POOL_START_GAP: Duration = Duration::from_secs(5);
const SHELLS: [&str; 4] = ["sh", "bash", "dash", "zsh"];
const READ_AT_REST_EVERY: Duration = Duration::from_secs(5);

/// How often and how exactly the policy's limits need resources measured.
#[derive(Clone, Copy, Default)]
pub struct ReadingSettings {
    /// A reading at least this often, changed or not; `None` when no limit is set.
    pub every: Option<Duration>,
    /// Above this many bytes, shared pages are counted once, which is slower.
    pub exact_memory_above: Option<u64>,
}

pub struct ResourceMeter {
    pub command: ProcessId,
    reading_settings: ReadingSettings,
    /// The size of each file that is open for writing, when it was first seen.
    first_sizes: HashMap<(u64, u64), u64>,
    read_at: Instant,
    reported: Option<(Instant, Resources)>,
}

impl ResourceMeter {
    pub fn new(command: ProcessId, reading_settings: ReadingSettings) -> Self {
        Self { command, reading_settings, first_sizes: HashMap::new(), read_at: Instant::now(), reported: None }
    }

    /// A reading, if one is due and differs enough from the last.
    pub(crate) fn look(&mut self, tree: &Tree, agents: &Agents) -> Option<Resources> {
        let every = self.reading_settings.every;
        if self.read_at.elapsed() < every.map_or(READ_AT_REST_EVERY, |every| every.min(Duration::from_millis(500))) {
            return None;
        }
        self.read_at = Instant::now();
        let mut now = self.measure(tree, agents, false);
        if self.reading_settings.exact_memory_above.is_some_and(|limit| now.memory > limit) {
            now = self.measure(tree, agents, true);
        }
        let differs = |one: u64, other: u64, least: u64| one.abs_diff(other) > least.max(one.min(other) / 10);
        let written = |reading: &Resources| reading.branches.iter().map(|branch| branch.written).sum();
        let leftovers = |reading: &Resources| {
            let leftovers = reading.branches.iter().filter(|branch| branch.role == BranchRole::Leftover);
            leftovers.map(|branch| branch.process).collect::<Vec<_>>()
        };
        let is_news = self.reported.as_ref().is_none_or(|(at, last)| {
            differs(now.memory, last.memory, 16 << 20)
                || leftovers(&now) != leftovers(last)
                || every.is_some_and(|every| {
                    at.elapsed() >= every
                        || differs(now.processes.into(), last.processes.into(), 4)
                        || differs(written(&now), written(last), 4 << 20)
                })
        });
        if !is_news {
            return None;
        }
        now.memory_capacity = host::memory().map(|memory| memory.total);
        self.reported = Some((Instant::now(), now.clone()));
        Some(now)
    }

    /// The role of a process that begins a branch.
    fn role(&self, process: &Entry, parent: Option<&Entry>, agent_pids: &[i32], agents: &Agents) -> Option<BranchRole> {
        match parent {
            _ if agent_pids.contains(&process.id.pid) => Some(BranchRole::Agent),
            // A job or an inner run has limits of its own.
            None if process.name.starts_with("loopwarden") => Some(BranchRole::Helper),
            None => Some(BranchRole::Leftover),
            Some(parent) if parent.id == self.command || agent_pids.contains(&parent.id.pid) => {
                Some(agents.role_of_child(process, parent))
            }
            Some(_) => None,
        }
    }

    fn measure(&mut self, tree: &Tree, agents: &Agents, is_exact: bool) -> Resources {
        let agent_processes =
            tree.entries.iter().filter(|process| process.id == self.command || agents.includes(process));
        let agent_pids: Vec<i32> =
            agent_processes.flat_map(|head| tree.ancestry(head)).map(|entry| entry.id.pid).collect();
        let own_terminal = tree.get(self.command.pid).and_then(|command| command.descriptor(0));
        let mut branches = Vec::new();
        let mut branch_of = HashMap::new();
        let mut command_lines = Vec::<Vec<OsString>>::new();
        let earlier_sizes = std::mem::take(&mut self.first_sizes);
        for process in &tree.entries {
            if let Some(role) = self.role(process, tree.get(process.parent), &agent_pids, agents) {
                let terminal =
                    process.descriptor(0).filter(|device| is_terminal(device) && Some(device) != own_terminal.as_ref());
                branch_of.insert(process.id.pid, branches.len());
                command_lines.push(process.arguments());
                branches.push(Branch {
                    process: process.id,
                    command: process.command(),
                    role,
                    age: process.age(),
                    memory: 0,
                    processes: 0,
                    copies: 1,
                    written: 0,
                    file: None,
                    terminal: terminal.map(|device| device.display().to_string()),
                });
            }
            let Some(index) = branch_of.get(&process.id.pid).or(branch_of.get(&process.parent)).copied() else {
                continue;
            };
            branch_of.insert(process.id.pid, index);
            let branch = &mut branches[index];
            branch.memory += process.memory(is_exact).unwrap_or(0);
            branch.processes += 1;
            if self.reading_settings.every.is_some() {
                // An agent's I/O counters include those of every tool that it has reaped.
                let stored = process.io().filter(|_| branch.role != BranchRole::Agent).map_or(0, |io| io.stored);
                let grown = self.most_grown(process, &earlier_sizes);
                branch.written += stored.max(grown.as_ref().map_or(0, |(growth, _)| *growth));
                if let Some((_, file)) = grown {
                    let free = rustix::fs::statvfs(&file).map_or(0, |disk| disk.f_bavail * disk.f_frsize);
                    branch.file = Some((file.display().to_string(), free));
                }
            }
        }
        count_copies(&mut branches, &command_lines, tree, agents);
        let memory = branches.iter().map(|branch| branch.memory).sum();
        let processes = branches.iter().map(|branch| branch.processes).sum();
        Resources { memory, processes, memory_capacity: None, branches: top_branches(branches) }
    }

    /// The open file that has grown most. Growth is capped at what the process wrote, since it may only hold the file.
    fn most_grown(&mut self, process: &Entry, earlier_sizes: &HashMap<(u64, u64), u64>) -> Option<(u64, PathBuf)> {
        let wrote = process.io()?.written?;
        let growth = |(number, file): (i32, PathBuf)| {
            let link = process.detail(&format!("fd/{number}"))?;
            let is_writable = link.symlink_metadata().ok()?.mode() & 0o200 != 0;
            let found = link.metadata().ok().filter(|found| is_writable && found.is_file())?;
            let key = (found.dev(), found.ino());
            let first = *self.first_sizes.entry(key).or_insert(*earlier_sizes.get(&key).unwrap_or(&found.len()));
            Some((found.len().saturating_sub(first).min(wrote), file)).filter(|(growth, _)| *growth > 0)
        };
        process.descriptors().filter_map(growth).max()
    }
}

/// Copies pile up when a tool or server is started again and again. A program's pool of workers is not that.
fn count_copies(branches: &mut [Branch], command_lines: &[Vec<OsString>], tree: &Tree, agents: &Agents) {
    let mut ages: HashMap<_, Vec<_>> = HashMap::new();
    for (branch, line) in branches.iter().zip(command_lines) {
        ages.entry(line).or_default().push(branch.age);
    }
    for (branch, line) in branches.iter_mut().zip(command_lines) {
        let Some((process, ages)) = tree.get(branch.process.pid).zip(ages.get_mut(line)) else { continue };
        let may_have_pool = |parent: &Entry| !agents.includes(parent) && !SHELLS.contains(&parent.name.as_str());
        let copies = match tree.get(process.parent) {
            // A fork that has started no program of its own only inherits its parent's command line.
            Some(_) if process.is_fork => 1,
            Some(parent) if may_have_pool(parent) => {
                ages.sort_unstable();
                ages.chunk_by(|younger, older| *older < *younger + POOL_START_GAP).count()
            }
            _ => ages.len(),
        };
        branch.copies = u32::try_from(copies).unwrap_or(u32::MAX);
    }
}

/// The branches that rank highest by any measure, oldest first.
fn top_branches(mut branches: Vec<Branch>) -> Vec<Branch> {
    let mut chosen = Vec::new();
    let mut take = |count: usize, measure: &dyn Fn(&Branch) -> Option<u128>| {
        branches.sort_by_key(|branch| std::cmp::Reverse(measure(branch)));
        let count = branches.iter().take(count).filter_map(measure).count();
        chosen.extend(branches.drain(..count));
    };
    take(TOP_PER_MEASURE, &|branch| Some(branch.memory.into()));
    take(TOP_PER_MEASURE, &|branch| Some(branch.processes.into()));
    take(TOP_PER_MEASURE, &|branch| (branch.written > 0).then_some(branch.written.into()));
    take(TOP_PER_MEASURE, &|branch| (branch.role == BranchRole::Tool).then_some(branch.age.as_millis()));
    take(MAX_OLDEST, &|branch| (branch.role == BranchRole::Leftover).then_some(branch.age.as_millis()));
    take(MAX_OLDEST, &|branch| (branch.copies > 1).then_some(branch.age.as_millis()));
    chosen.sort_by_key(|branch| (branch.process.start, branch.process.pid));
    chosen
}
