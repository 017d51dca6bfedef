//! Finds the agents in a process tree and follows what each one does. One agent's quirks live in its adapter.

mod accounts;
mod adapter;
mod agent;
mod claude;
pub mod codex;
mod gemini;
mod opencode;
mod running;
mod steps_file;
mod transcript;

pub use accounts::Billing;
pub use adapter::PROFILES;

use crate::evidence::work::Ownership;
use crate::history::Harvest;
use crate::processes::{Entry, Tree, is_running};
use crate::screen::Screens;
use adapter::Profile;
use agent::{Agent, Roster};
use jiff::Timestamp;
use loopwarden_model::{AgentKind, BranchRole, Observation, ProcessId};
use running::Running;
use std::path::PathBuf;
use steps_file::StepsFile;

/// What a command is, by its name alone.
pub fn kind_of(program: &std::path::Path) -> AgentKind {
    PROFILES.into_iter().find(|profile| (profile.is_program)(program)).map_or(AgentKind::Custom, |profile| profile.kind)
}

/// Every agent of one run.
pub(crate) struct Agents {
    since: Timestamp,
    running: Vec<Running>,
    has_had_adapter: bool,
    steps_file: Option<StepsFile>,
    roster: Roster,
}

impl Agents {
    pub fn new(command: ProcessId, since: Timestamp, steps_file: Option<PathBuf>, parents: Option<PathBuf>) -> Self {
        Self {
            since,
            running: Vec::new(),
            has_had_adapter: false,
            steps_file: steps_file.map(|file| StepsFile::new(file, parents.map(|parents| (parents, command.pid)))),
            roster: Roster::new(command),
        }
    }

    pub fn read(&mut self, tree: &Tree, screens: &mut Screens) -> Vec<Observation> {
        let groups = launch_groups(tree);
        self.has_had_adapter |= !groups.is_empty();
        for (profile, processes) in &groups {
            // Known by any of its processes, since its launcher may die before it.
            let known = self.running.iter().position(|running| running.processes.contains(&processes[0].id));
            let index = known.unwrap_or_else(|| {
                self.running.push(Running::new(profile, processes[0], tree, self.since));
                self.running.len() - 1
            });
            self.running[index].processes = processes.iter().map(|process| process.id).collect();
        }
        self.running.retain_mut(|running| {
            let own: Vec<&Entry> = tree.entries.iter().filter(|entry| running.processes.contains(&entry.id)).collect();
            if own.is_empty() && running.processes.iter().any(|id| is_running(*id)) {
                return true;
            }
            running.read(&own, tree, screens, &mut self.roster);
            let stays = !own.is_empty() || running.is_behind();
            let left = running.agent.as_ref().filter(|_| !stays).map(Agent::left);
            self.roster.observations.extend(left);
            stays
        });
        if let Some(file) = &mut self.steps_file {
            file.read(tree, &mut self.roster);
        }
        std::mem::take(&mut self.roster.observations)
    }

    pub fn end_last_line(&self) {
        self.steps_file.as_ref().inspect(|file| file.end_last_line());
    }

    pub fn is_behind(&self) -> bool {
        self.running.iter().any(Running::is_behind) || self.steps_file.as_ref().is_some_and(StepsFile::is_behind)
    }

    pub fn is_expecting(&self) -> bool {
        self.running.iter().any(Running::is_expecting)
    }

    pub fn has_adapter(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn has_found_any(&self) -> bool {
        !self.roster.is_empty()
    }

    /// The digests of every step and note.
    pub fn take_harvest(&mut self) -> Harvest {
        std::mem::take(&mut self.roster.harvest)
    }

    pub fn includes(&self, process: &Entry) -> bool {
        self.running.iter().any(|running| running.processes.contains(&process.id))
    }

    /// With no adapter to say otherwise, whatever a command starts is a tool of its.
    pub fn role_of_child(&self, child: &Entry, parent: &Entry) -> BranchRole {
        let running = self.running.iter().find(|running| running.processes.contains(&parent.id));
        // Beside an agent CLI, a script's other children, such as `tee`, are no tool calls.
        let otherwise = if self.has_had_adapter { BranchRole::Helper } else { BranchRole::Tool };
        running.map_or(otherwise, |running| running.role_of_child(child, parent))
    }

    /// A process belongs to the nearest agent among its ancestors.
    pub fn owner(&self, process: &Entry, tree: &Tree) -> Ownership {
        let mut ancestry = tree.ancestry(process);
        let running =
            ancestry.find_map(|entry| self.running.iter().find(|running| running.processes.contains(&entry.id)));
        let is_agent = running.is_some_and(|running| running.processes.contains(&process.id));
        Ownership { agent: running.and_then(|running| Some(running.agent.as_ref()?.name.clone())), is_agent }
    }
}

/// Each agent's processes, launcher first. A tool gets a session of its own, so an agent run as a tool stands apart.
fn launch_groups(tree: &Tree) -> Vec<(&'static Profile, Vec<&Entry>)> {
    let mut groups: Vec<(&Profile, Vec<&Entry>)> = Vec::new();
    for entry in tree.entries.iter().filter(|entry| !entry.is_fork) {
        let program = entry.program();
        let Some(profile) = PROFILES.into_iter().find(|profile| (profile.is_program)(&program)) else { continue };
        let launched = |launcher: &&Entry| launcher.id.pid == entry.parent && launcher.session == entry.session;
        match groups.iter_mut().find(|(other, processes)| other.kind == profile.kind && processes.iter().any(launched))
        {
            Some((_, processes)) => processes.push(entry),
            None => groups.push((profile, vec![entry])),
        }
    }
    groups
}
