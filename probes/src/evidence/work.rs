//! Finds sustained use of the processor, the disk or the network. The thresholds sit above what polling costs.

#[cfg(target_os = "linux")]
use super::network::net_bytes;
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
}

impl Counters {
    fn read(process: &Entry) -> Self {
        let waited = |thread: std::path::PathBuf| {
            fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').nth(1)?.parse::<u64>().ok()
        };
        let disk = process.io().map_or(0, |io| io.written.unwrap_or(0).max(io.loaded + io.stored));
        let starved = Duration::from_nanos(process.threads().filter_map(waited).sum());
        Self { cpu: process.cpu, children_cpu: process.children_cpu, starved, disk }
    }
}

pub struct WorkMeter {
    command: ProcessId,
    read_at: Instant,
    counters: HashMap<ProcessId, Counters>,
    net_bytes: HashMap<u64, i64>,
    was_busy: Vec<Option<AgentId>>,
}

impl WorkMeter {
    pub fn new(command: ProcessId) -> Self {
        Self {
            command,
            read_at: Instant::now(),
            counters: HashMap::new(),
            net_bytes: HashMap::new(),
            was_busy: Vec::new(),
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
            let resource = if moved >= if is_agent { MODEL_STREAM } else { TRANSFER } {
                Resource::Network
            } else if is_agent {
                continue;
            } else if share(cpu) >= OWN_CPU || is_starved || share(*churn) >= CHILDREN_CPU {
                Resource::Cpu
            } else if rate(now.disk.saturating_sub(before.disk)) >= DISK {
                Resource::Disk
            } else {
                continue;
            };
            let age = tool_age(process, tree, self.command, &owner);
            busy.entry(agent).and_modify(|(_, oldest)| *oldest = age.max(*oldest)).or_insert((resource, age));
        }
        let was_busy = std::mem::replace(&mut self.was_busy, busy.keys().cloned().collect());
        let sustained = busy.into_iter().filter(|(agent, _)| was_busy.contains(agent));
        sustained.map(|(agent, (resource, age))| Observation::WorkSeen { agent, resource, age }).collect()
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
