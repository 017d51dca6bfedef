//! Finds the agents in a process tree and follows what each one does. One agent's quirks live in its adapter.

mod accounts;
pub mod acp;
mod adapter;
mod agent;
mod arguments;
mod claude;
mod codex;
mod continuation;
mod copilot;
mod counted_calls;
pub mod dialogs;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gemini;
pub mod hooks;
mod memory_search;
mod opencode;
pub mod past;
mod pi;
mod routing;
mod running;
mod steps_file;
mod transcript;
mod turn;
mod typing;

pub use accounts::Billing;
pub use adapter::PROFILES;
pub use codex::launch::{fit_for_parking, without_shared_daemon};
pub use routing::{Route, Router, account_of};
pub use typing::SendError;

use crate::evidence::work::Ownership;
use crate::history::ResultDigests;
use crate::isolation::{Panics, Probe};
use crate::processes::{Entry, Tree, is_running};
use crate::screen::Screens;
use crate::shell::CommandMatcher;
use crate::wire::{Exchange, GatewayCounts};
use adapter::{Profile, Reading, profile_of};
use agent::{Agent, AgentFlags, AgentRegistry};
use dialogs::{Announcement, RequestIds};
use jiff::Timestamp;
use loopwarden_model::{AgentId, AgentKind, Answer, BranchRole, Ending, Observation, ProcessId, RequestId};
use running::RunningAgent;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use steps_file::StepsFile;

/// What a command is, by its name alone.
pub fn kind_of(program: &std::path::Path) -> AgentKind {
    profile_of(program).map_or(AgentKind::Custom, |profile| profile.kind)
}

/// The secret variables without which this CLI would bill another account.
pub fn login_variables(kind: AgentKind) -> &'static [&'static str] {
    PROFILES.into_iter().find(|profile| profile.kind == kind).map_or(&[], |profile| profile.login_variables)
}

/// The command line that gives a message to a conversation, or with no id to a new one, if the CLI can do that.
pub fn resumed(arguments: &[OsString], conversation: Option<&str>, message: &str) -> Option<Vec<OsString>> {
    let mut arguments = arguments.to_vec();
    (profile_of(arguments[0].as_ref())?.resume)(&mut arguments, conversation, &message.replace('\0', ""))
        .map(|()| arguments)
}

/// A prompt as a run's record has it.
pub fn prompt_excerpt(prompt: &str) -> String {
    crate::redact::quote(prompt, agent::QUOTE_WIDTH)
}

/// The commands that policy forbids, and those that need a person's approval.
#[derive(Default)]
pub struct CommandRules {
    pub forbidden: Option<CommandMatcher>,
    pub to_ask: Option<CommandMatcher>,
}

/// What a hook has told of its agent.
pub enum HookNews {
    Attached,
    Conversation { id: String, transcript: PathBuf },
    DialogOpened(Announcement),
    DialogClosed { key: String },
}

/// Every agent of one run.
pub(crate) struct Agents {
    since: Timestamp,
    running: Vec<RunningAgent>,
    has_had_adapter: bool,
    /// Set only by a read that went through, so that reading again is sure to make progress.
    is_behind: bool,
    steps_file: Option<StepsFile>,
    acp: acp::Acp,
    /// The agent credited with gateway calls when no CLI is running: the last CLI, or else an agent named `gateway`.
    caller: Option<Agent>,
    /// The wrapped command once it has ended, if it is a headless agent CLI.
    ended_command: Option<(&'static Profile, Agent)>,
    /// The headless agent that ended last, if an API error ended its turn, with that error.
    cut_off: Option<(AgentId, String)>,
    registry: AgentRegistry,
}

impl Agents {
    pub fn new(
        command: ProcessId,
        since: Timestamp,
        steps_file: Option<PathBuf>,
        parent_file: Option<PathBuf>,
    ) -> Self {
        Self {
            since,
            running: Vec::new(),
            has_had_adapter: false,
            is_behind: false,
            steps_file: steps_file
                .map(|file| StepsFile::new(file, parent_file.map(|parent_file| (parent_file, command.pid)))),
            caller: None,
            acp: acp::Acp::new(acp::Tap::default()),
            cut_off: None,
            ended_command: None,
            registry: AgentRegistry::new(command),
        }
    }

    pub fn configure(
        &mut self,
        relayed: Option<Arc<GatewayCounts>>,
        rules: CommandRules,
        request_ids: RequestIds,
        tap: acp::Tap,
    ) {
        self.acp = acp::Acp::new(tap);
        (self.registry.relayed, self.registry.request_ids) = (relayed, request_ids);
        (self.registry.command_matcher, self.registry.ask_matcher) = (rules.forbidden, rules.to_ask);
    }

    pub fn move_to_worktree(&mut self, worktree: &std::path::Path) {
        for matcher in self.registry.command_matcher.iter_mut().chain(&mut self.registry.ask_matcher) {
            matcher.move_to(worktree);
        }
    }

    pub fn panics(&self) -> Panics {
        self.registry.panics.clone()
    }

    pub fn running_names(&self) -> Vec<AgentId> {
        self.running.iter().filter_map(RunningAgent::name).collect()
    }

    pub fn follow(&mut self, command: ProcessId, since: Timestamp) {
        (self.registry.command, self.since, self.caller) = (command, since, None);
        (self.ended_command, self.cut_off, self.registry.is_hooked) = (None, None, false);
        self.acp.forget_sessions();
        // A look may have found the new command already, and would take the last attempt's rows for its own.
        self.running.retain(|running| running.agent.is_some() || !running.processes.contains(&command));
        self.registry.free_names(&self.running_names());
        if let Some(file) = &mut self.steps_file {
            file.forget_agents();
        }
    }

    pub fn take_exchange(&mut self, exchange: Exchange) -> Vec<Observation> {
        self.panics().catch(Probe::EXCHANGES, || self.record_exchange(exchange));
        std::mem::take(&mut self.registry.observations)
    }

    fn record_exchange(&mut self, exchange: Exchange) {
        let is_caller =
            |running: &RunningAgent| exchange.conversation.is_some() && running.conversation == exchange.conversation;
        let has_steps = self.has_had_adapter
            || self.acp.has_agents()
            || self.steps_file.as_ref().is_some_and(StepsFile::has_agents);
        if let Some(place) = self.running.iter().position(is_caller).or((!self.running.is_empty()).then_some(0)) {
            self.caller = Some(self.running[place].register(&mut self.registry).copy_without_memory());
        }
        let caller = self.caller.get_or_insert_with(|| {
            self.registry.register(AgentId::BEHIND_GATEWAY, AgentKind::Custom, None, AgentFlags::default())
        });
        let step = |call| Reading::Step { id: None, thread: exchange.thread.clone(), call };
        let steps = exchange.steps.into_iter().filter(|_| !has_steps).map(step);
        let mut readings: Vec<_> = steps.chain(exchange.quotas.into_iter().map(Reading::Quota)).collect();
        match exchange.usage {
            Some(Ok(call)) => readings.push(Reading::Usage { id: None, call }),
            Some(Err(reason)) => self.registry.observations.push(Observation::CallUnmetered { reason }),
            None => {}
        }
        readings.extend(exchange.failure.map(|(provider_error, error)| Reading::ApiError(error, provider_error)));
        for reading in readings {
            self.registry.record(caller, reading);
        }
    }

    /// Types `text` at an agent's prompt. Without `name`, the run must have exactly one interactive agent.
    pub fn send(
        &mut self,
        name: Option<&AgentId>,
        text: &str,
        tree: &Tree,
        screens: &mut Screens,
    ) -> Result<(), SendError> {
        let is_named = |running: &RunningAgent| name.is_none() || running.name().as_ref() == name;
        let is_target = |running: &&RunningAgent| running.is_interactive() && is_named(running);
        let running = match self.running.iter().filter(is_target).collect::<Vec<_>>()[..] {
            [running] => running,
            [] => return Err("the run has no prompt to type at; that needs the interface of an agent CLI that has an adapter, in tmux or with --pty or --detach".into()),
            _ => return Err("the run has several agents; name one with --agent".into()),
        };
        running.is_at_rest()?;
        typing::send(running.profile, &tree.only(&running.processes), screens, text)
    }

    /// `callers` are the hook's ancestors, nearest first. An agent that another agent starts inherits its hooks.
    pub fn take_hook_news(&mut self, news: HookNews, callers: &[i32]) {
        let place =
            |pid: &i32| self.running.iter().position(|running| running.processes.iter().any(|id| id.pid == *pid));
        match (news, callers.iter().find_map(place).map(|place| &mut self.running[place])) {
            (HookNews::Attached, _) => self.registry.is_hooked = true,
            (HookNews::Conversation { id, transcript }, Some(caller)) => {
                caller.adapter.take_conversation(id, transcript);
            }
            (HookNews::DialogOpened(dialog), Some(caller)) => {
                caller.dialogs.announce(dialog, &self.registry.request_ids);
            }
            (HookNews::DialogClosed { key }, _) => self.running.iter_mut().for_each(|agent| agent.dialogs.close(&key)),
            (HookNews::Conversation { .. } | HookNews::DialogOpened(_), None) => {}
        }
    }

    /// The agent that shows this request.
    pub fn asker(&self, request: RequestId) -> Option<AgentId> {
        let shows_it =
            |running: &&RunningAgent| running.dialogs.open.as_ref().is_some_and(|open| open.request.id == request);
        self.running.iter().find(shows_it)?.name()
    }

    pub fn answer<'a>(
        &mut self,
        agent: &AgentId,
        answer: &'a Answer,
        tree: &Tree,
        screens: &mut Screens,
    ) -> Result<Option<&'a str>, String> {
        let running = self.running.iter_mut().find(|running| running.name().as_ref() == Some(agent));
        running.ok_or("the agent has ended")?.answer(answer, tree, screens)
    }

    pub fn read(&mut self, tree: &Tree, screens: &mut Screens) -> Vec<Observation> {
        let panics = self.panics();
        self.is_behind = false;
        panics.catch(Probe::AGENTS, || self.find_running(tree));
        self.running.iter_mut().for_each(|running| running.asked_of_client = None);
        panics.catch(Probe::ACP, || self.acp.read(&mut self.running, &mut self.registry));
        panics.catch(Probe::AGENTS, || self.read_running(tree, screens));
        // An adapter reports every command. Without one, commands are seen only while they run.
        if self.registry.checks_commands() && !self.has_had_adapter {
            let command = self.registry.command;
            for tool in tree.entries.iter().filter(|entry| entry.id != command && !entry.is_fork) {
                panics.catch(Probe::RISKY_COMMANDS, || self.registry.check_process(&tool.arguments()));
            }
        }
        if let Some(file) = &mut self.steps_file {
            let was_read = panics.catch(Probe::STEPS_FILE, || file.read(tree, &mut self.registry)).is_some();
            self.is_behind |= was_read && file.is_behind();
        }
        std::mem::take(&mut self.registry.observations)
    }

    fn find_running(&mut self, tree: &Tree) {
        let groups = launch_groups(tree);
        self.has_had_adapter |= !groups.is_empty();
        for (profile, processes) in groups {
            // Match on any of the agent's processes, since the launcher may die first.
            let known = self.running.iter().position(|running| running.processes.contains(&processes[0].id));
            // Skip a process during `exec`: its arguments and variables are not there yet, and we read both only once.
            if known.is_none() && processes[0].arguments().is_empty() {
                continue;
            }
            let open = || {
                self.running.push(RunningAgent::new(profile, processes[0], tree, self.since));
                self.running.len() - 1
            };
            if let Some(index) = known.or_else(|| self.registry.panics.catch(Probe::ADAPTER, open)) {
                self.running[index].processes = processes.iter().map(|process| process.id).collect();
            }
        }
    }

    fn read_running(&mut self, tree: &Tree, screens: &mut Screens) {
        self.running.retain_mut(|running| {
            let processes = tree.only(&running.processes);
            if processes.is_empty() && running.processes.iter().any(|id| is_running(*id)) {
                return true;
            }
            running.read(&processes, tree, screens, &mut self.registry);
            self.is_behind |= running.is_behind();
            let stays = !processes.is_empty() || running.is_behind();
            let left = running.agent.as_ref().filter(|_| !stays).map(Agent::left);
            if left.is_some() {
                self.registry.last_left = running.name().zip(running.conversation.clone());
                self.cut_off = running.name().zip(running.final_error());
            }
            self.registry.observations.extend(left);
            if !stays && running.agent.as_ref().is_some_and(|agent| agent.is_command) && !running.is_interactive() {
                self.ended_command = running.agent.take().map(|agent| (running.profile, agent));
            }
            stays
        });
    }

    /// Reads what the wrapped command told of its failure only by its exit status and output.
    pub fn read_ending(&mut self, ending: &Ending, output: &str) -> Vec<Observation> {
        if let Some((profile, mut agent)) = self.ended_command.take() {
            let mut readings = Vec::new();
            self.registry.panics.catch(Probe::ADAPTER, || (profile.read_ending)(ending, output, &mut readings));
            for reading in readings {
                self.registry.take(&mut agent, reading);
            }
        }
        std::mem::take(&mut self.registry.observations)
    }

    /// For a command that has exited with status 0, as pi does in its JSON mode and as a script may, after an API error.
    pub fn unfinished_turn(&mut self) -> Option<Observation> {
        let (agent, error) = self.cut_off.take()?;
        let work = crate::redact::quote(&format!("its turn, which failed with: {error}"), agent::QUOTE_WIDTH);
        Some(Observation::WorkLeftUnfinished { agent, work })
    }

    pub fn task(&self) -> Option<String> {
        self.registry.task.clone()
    }

    pub fn end_last_line(&self) {
        if let Some(file) = &self.steps_file {
            file.end_last_line();
        }
    }

    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    pub fn expects_rows(&self) -> bool {
        self.running.iter().any(RunningAgent::expects_rows)
    }

    pub fn has_adapter(&self) -> bool {
        !self.running.is_empty() || self.acp.has_agents()
    }

    pub fn has_found_any(&self) -> bool {
        !self.registry.is_empty()
    }

    /// The digests of every step and note.
    pub fn take_digests(&mut self) -> ResultDigests {
        std::mem::take(&mut self.registry.digests)
    }

    pub fn includes(&self, process: &Entry) -> bool {
        self.running_as(process).is_some()
    }

    fn running_as(&self, process: &Entry) -> Option<&RunningAgent> {
        self.running.iter().find(|running| running.processes.contains(&process.id))
    }

    /// Without an adapter, every child of the command counts as a tool call.
    pub fn role_of_child(&self, child: &Entry, parent: &Entry) -> BranchRole {
        // When a script runs an agent CLI, its other children, such as `tee`, are not tool calls.
        let otherwise = if self.has_had_adapter { BranchRole::Helper } else { BranchRole::Tool };
        self.running_as(parent).map_or(otherwise, |running| running.role_of_child(child, parent))
    }

    /// A process belongs to the nearest agent among its ancestors.
    pub fn owner(&self, process: &Entry, tree: &Tree) -> Ownership {
        let running = tree.ancestry(process).find_map(|entry| self.running_as(entry));
        Ownership { agent: running.and_then(RunningAgent::name), is_agent: self.includes(process) }
    }
}

/// Each agent's processes, launcher first. A tool gets its own session, so an agent run as a tool is a separate group.
fn launch_groups(tree: &Tree) -> Vec<(&'static Profile, Vec<&Entry>)> {
    let mut groups: Vec<(&Profile, Vec<&Entry>)> = Vec::new();
    for entry in tree.entries.iter().filter(|entry| !entry.is_fork) {
        let Some(profile) = profile_of(&entry.program()) else { continue };
        let launched = |launcher: &&Entry| launcher.id.pid == entry.parent && launcher.session == entry.session;
        match groups.iter_mut().find(|(other, processes)| other.kind == profile.kind && processes.iter().any(launched))
        {
            Some((_, processes)) => processes.push(entry),
            None => groups.push((profile, vec![entry])),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::watch_tests::{Script, missed};
    use loopwarden_model::{Activity, ModelCall};

    /// Always has more to read, and panics after one model call.
    struct BrokenAdapter;

    impl adapter::Adapter for BrokenAdapter {
        fn read(&mut self, _: &[&Entry], readings: &mut Vec<Reading>) {
            readings.push(Reading::Usage { id: None, call: ModelCall::default() });
            panic!("hunter22");
        }

        fn activities(&self) -> Vec<Activity> {
            vec![Activity::Thinking]
        }

        fn is_behind(&self) -> bool {
            true
        }
    }

    #[test]
    fn a_process_with_an_agents_name_is_followed_only_once_it_has_arguments() {
        let script = Script::start("codex");
        let (ready, mut starting) = (script.tree(), script.tree());
        starting.entries.truncate(1);
        // No process has this pid, so its arguments read as empty.
        (starting.entries[0].name, starting.entries[0].id.pid) = ("codex".to_owned(), i32::MAX);
        let mut agents = Agents::new(ready.entries[0].id, Timestamp::now(), None, None);
        let counts = [starting, ready].map(|tree| {
            agents.find_running(&tree);
            agents.running.len()
        });
        assert_eq!(counts, [0, 1]);
    }

    #[test]
    fn an_adapter_that_panics_does_not_spin_and_turns_only_its_own_agent_unknown() {
        const BROKEN: Profile = Profile { open: |_, _| Box::new(BrokenAdapter), ..claude::PROFILE };
        let scripts = [Script::start("broken"), Script::start("codex")];
        let tree = Tree { entries: scripts.iter().flat_map(|script| script.tree().entries).collect(), in_flux: false };
        let mut agents = Agents::new(tree.entries[0].id, Timestamp::now(), None, None);
        agents.running.push(RunningAgent::new(&BROKEN, &tree.entries[0], &tree, Timestamp::now()));
        agents.find_running(&tree);
        for running in &mut agents.running {
            running.register(&mut agents.registry);
        }
        let mut screens = Screens::new(None, agents.panics());
        let activity = |observation: Observation| {
            let Observation::ActivityChanged { activity, .. } = observation else { return None };
            Some(activity)
        };
        let activities: Vec<_> = agents.read(&tree, &mut screens).into_iter().filter_map(activity).collect();
        assert_eq!(activities, [Activity::Unknown, Activity::Idle]);
        for _ in 0..3 {
            assert!(matches!(agents.read(&tree, &mut screens)[..], [Observation::TokensUsed { .. }]));
            assert!(!agents.is_behind());
            assert_eq!(missed(&agents.panics().report(true, &agents.running_names()), "transcript"), ["claude"]);
        }
    }
}
