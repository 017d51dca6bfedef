//! Finds signs of work: sustained use of the processor, the disk or the network, new lines in a log, or an explained wait.
//! The thresholds sit above what polling costs.

use super::logs::Logs;
#[cfg(target_os = "linux")]
use super::network::net_bytes;
use super::waits;
use crate::processes::{Entry, Tree};
use crate::sockets;
use loopwarden_model::{AgentId, Observation, ProcessId, Resource};
use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::time::{Duration, Instant};

/// Shares of one core.
const OWN_CPU: f64 = 0.1;
const STARVED_CPU: f64 = 0.5;
/// Starting programs without pause costs a fifth of a core or so; a build made of short ones keeps a core busy.
const CHILDREN_CPU: f64 = 0.5;
/// Bytes a second.
const DISK: f64 = 65_536.0;
const TRANSFER: f64 = 2048.0;
/// Above keep-alive pings, and below the slowest stream of tokens.
const MODEL_STREAM: f64 = 200.0;

#[cfg(not(target_os = "linux"))]
fn net_bytes() -> anyhow::Result<HashMap<u64, i64>> {
    anyhow::bail!("only Linux counts a connection's bytes")
}

/// The agent that a process belongs to.
#[derive(Clone)]
pub struct Ownership {
    pub agent: Option<AgentId>,
    /// The process is the agent program itself, whose spinner and logs do not count as work.
    pub is_agent: bool,
}

#[derive(Clone, Copy, Default)]
struct Counters {
    cpu: Duration,
    children_cpu: Duration,
    /// Time spent waiting for a processor.
    starved: Duration,
    disk: u64,
    /// Bytes written to any descriptor.
    written: u64,
    /// How often the process has got a processor, which it needs for each message.
    wake_ups: u64,
}

impl Counters {
    fn read(process: &Entry) -> Self {
        let scheduling = |thread: std::path::PathBuf| {
            let figures = fs::read_to_string(thread.join("schedstat")).ok()?;
            let mut figures = figures.split_whitespace().skip(1).filter_map(|figure| figure.parse::<u64>().ok());
            figures.next().zip(figures.next())
        };
        let (written, moved) = process.io().map_or((0, 0), |io| (io.written.unwrap_or(0), io.loaded + io.stored));
        let disk = written.max(moved);
        let (waited, wake_ups) =
            process.threads().filter_map(scheduling).fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        Self {
            cpu: process.cpu,
            children_cpu: process.children_cpu,
            starved: Duration::from_nanos(waited),
            disk,
            written,
            wake_ups,
        }
    }
}

pub struct WorkMeter {
    command: ProcessId,
    read_at: Instant,
    counters: HashMap<ProcessId, Counters>,
    net_bytes: HashMap<u64, i64>,
    was_busy: Vec<Option<AgentId>>,
    logs: Logs,
}

impl WorkMeter {
    /// `excluded` are the files and folders that change without being the run's work.
    pub fn new(command: ProcessId, excluded: Vec<std::path::PathBuf>) -> Self {
        Self {
            command,
            read_at: Instant::now(),
            counters: HashMap::new(),
            net_bytes: HashMap::new(),
            was_busy: Vec::new(),
            logs: Logs::new(excluded),
        }
    }

    pub fn since_last_look(&self) -> Duration {
        self.read_at.elapsed()
    }

    /// Reports the agents that were busy in both this interval and the previous one.
    pub fn look(&mut self, tree: &Tree, owner: impl Fn(&Entry) -> Ownership) -> Vec<Observation> {
        let seconds = std::mem::replace(&mut self.read_at, Instant::now()).elapsed().as_secs_f64();
        let sockets: Vec<_> = tree.entries.iter().map(sockets::inodes).collect();
        let has_sockets = sockets.iter().any(|inodes| !inodes.is_empty());
        let net_bytes = has_sockets.then(|| net_bytes().ok()).flatten().unwrap_or_default();
        let counters = std::mem::take(&mut self.counters);
        let earlier_net_bytes = std::mem::replace(&mut self.net_bytes, net_bytes);
        let mut busy = BTreeMap::new();
        let mut writers = Vec::new();
        let lock_waiters = waits::waiting_for_outside_lock(tree);
        let mut churn: BTreeMap<Option<AgentId>, Duration> = BTreeMap::new();
        for (process, inodes) in tree.entries.iter().zip(sockets) {
            let now = Counters::read(process);
            let before = counters.get(&process.id).copied().unwrap_or_default();
            self.counters.insert(process.id, now);
            let moved = inodes.iter().filter_map(|inode| {
                Some(self.net_bytes.get(inode)?.abs_diff(*earlier_net_bytes.get(inode).unwrap_or(&0)))
            });
            let rate = |amount: u64| f64::from(u32::try_from(amount).unwrap_or(u32::MAX)) / seconds;
            let share = |time: Duration| time.as_secs_f64() / seconds;
            let (Ownership { agent, is_agent }, moved) = (owner(process), rate(moved.sum()));
            let cpu = now.cpu.saturating_sub(before.cpu);
            let is_starved = !cpu.is_zero() && share(now.starved.saturating_sub(before.starved)) >= STARVED_CPU;
            let churn = churn.entry(agent.clone()).or_default();
            *churn += if is_agent { Duration::ZERO } else { now.children_cpu.saturating_sub(before.children_cpu) };
            writers.extend((now.written > before.written && !is_agent).then_some(process));
            let has_other_sockets = inodes.iter().any(|inode| !self.net_bytes.contains_key(inode));
            let resource = if moved >= if is_agent { MODEL_STREAM } else { TRANSFER } {
                Resource::Network
            } else if is_agent {
                continue;
            } else if share(cpu) >= OWN_CPU || is_starved || share(*churn) >= CHILDREN_CPU {
                Resource::Cpu
            } else if rate(now.disk.saturating_sub(before.disk)) >= DISK {
                Resource::Disk
            } else if lock_waiters.contains(&process.id.pid) {
                Resource::Lock
            } else if has_other_sockets && now.wake_ups > before.wake_ups && waits::has_uncounted_socket(process, tree)
            {
                Resource::Socket
            } else {
                continue;
            };
            // A socket only might be in use, so its age must not excuse an agent that polls.
            let age = if resource == Resource::Socket {
                Duration::ZERO
            } else {
                tool_age(process, tree, self.command, &owner)
            };
            busy.entry(agent).and_modify(|(_, oldest)| *oldest = age.max(*oldest)).or_insert((resource, age));
        }
        let was_busy = std::mem::replace(&mut self.was_busy, busy.keys().cloned().collect());
        busy.retain(|agent, _| was_busy.contains(agent));
        // A new line is progress by itself, however seldom it comes.
        for writer in self.logs.with_new_lines(writers) {
            busy.entry(owner(writer).agent).or_insert((Resource::Log, tool_age(writer, tree, self.command, &owner)));
        }
        busy.into_iter().map(|(agent, (resource, age))| Observation::WorkSeen { agent, resource, age }).collect()
    }
}

/// The age of the tool call that a process belongs to: its oldest ancestor below the agent or the wrapped command.
fn tool_age(process: &Entry, tree: &Tree, command: ProcessId, owner: impl Fn(&Entry) -> Ownership) -> Duration {
    tree.ancestry(process)
        .take_while(|entry| !owner(entry).is_agent && entry.id != command)
        .last()
        .map(Entry::age)
        .unwrap_or_default()
}
