//! Runs all the probes of one run, each at its own interval, and says when to look next.

pub use crate::evidence::output::{LastOutput, Sample, Source};
pub use crate::evidence::own_writes::OwnWrites;

use crate::agents::dialogs::RequestIds;
use crate::agents::{Agents, CommandRules, HookNews, SendError, acp};
use crate::evidence::files::Files;
use crate::evidence::output::Output;
use crate::evidence::work::WorkMeter;
use crate::history::{History, ResultDigests};
use crate::isolation::{Panics, Probe};
use crate::look_schedule::{FASTEST_LOOK, LookSchedule, SLOWEST_LOOK};
use crate::processes::{Entry, Tree};
use crate::resources::{ReadingSettings, ResourceMeter};
use crate::screen::{OwnTerminal, Screens};
use crate::wire::{Exchange, GatewayCounts};
use crate::{redact, waiting};
use jiff::Timestamp;
use loopwarden_model::{Activity, AgentId, Answer, Ending, Evidence, Observation, ProcessId, RequestId};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// No agent CLI gets from its start to the end of a model call in less time.
const FASTEST_FIRST_CALL: Duration = Duration::from_millis(20);
/// Generic evidence is sampled over a quarter of the shortest patience, within these bounds.
const SHORTEST_WINDOW: Duration = Duration::from_millis(250);
const LONGEST_WINDOW: Duration = Duration::from_secs(10);

/// Where a run works, and how its task is remembered.
pub struct Workspace {
    files: Files,
    history: Option<History>,
    /// A digest of the command line, which differs from run to run in a batch.
    command_digest: u64,
}

impl Workspace {
    pub fn new(directory: &Path, excluded: Vec<PathBuf>, history: Option<History>, command_digest: u64) -> Self {
        Self { files: Files::new(directory, excluded), history, command_digest }
    }

    fn state(files: &mut Files) -> Option<u64> {
        files.look().ok().and(files.last.as_ref()).map(|fingerprint| fingerprint.digest)
    }

    /// Reports a loop if at least `min_runs` runs in a row found nothing new, and nothing has changed since.
    pub fn recall(&mut self, min_runs: u32) -> Option<Observation> {
        let history = self.history.as_ref()?;
        let present = || Some(vec![Self::state(&mut self.files)?, self.command_digest]);
        let panics = Panics::default();
        let recalled = panics.catch(Probe::HISTORY, || history.recall(min_runs, present));
        recalled.unwrap_or_else(|| panics.report(false, &[]).pop())
    }

    /// Counts a refused run as one with nothing new, since the loop around it goes on.
    pub fn record_refusal(&self) {
        if let Some(history) = &self.history {
            Panics::default().catch(Probe::HISTORY, || history.record(Some(ResultDigests::default()), &[]));
        }
    }
}

pub struct Setup {
    pub command: ProcessId,
    pub started: Timestamp,
    pub workspace: Workspace,
    pub steps_file: Option<PathBuf>,
    /// A parent judges its child's steps, so they are passed up.
    pub parents_steps_file: Option<PathBuf>,
    pub output: Vec<Source>,
    pub acp: acp::Tap,
    /// False when some output goes straight to a terminal, where we cannot read it.
    pub is_output_whole: bool,
    pub terminal: Option<OwnTerminal>,
    pub shortest_patience: Option<Duration>,
    /// Remember this run even if it held no agent.
    pub is_remembered: bool,
    pub reading_settings: ReadingSettings,
    pub relayed: Option<Arc<GatewayCounts>>,
    pub command_rules: CommandRules,
    pub request_ids: RequestIds,
}

#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct Watch {
    command: ProcessId,
    workspace: Workspace,
    is_remembered: bool,
    agents: Agents,
    screens: Screens,
    output: Output,
    is_output_whole: bool,
    printed: ResultDigests,
    work: WorkMeter,
    meter: ResourceMeter,
    last_screen: Vec<String>,
    window: Duration,
    schedule: LookSchedule,
    command_seen_at: Option<Instant>,
    caller_sought_at: Option<Instant>,
    activity: (Activity, bool),
    has_unreported_output: bool,
    output_reported_at: Option<Instant>,
    files_unreadable: bool,
    is_outside: bool,
    panics: Panics,
}

impl Watch {
    pub fn new(setup: Setup) -> Self {
        let mut agents = Agents::new(setup.command, setup.started, setup.steps_file, setup.parents_steps_file);
        agents.configure(setup.relayed, setup.command_rules, setup.request_ids, setup.acp);
        let panics = agents.panics();
        Self {
            command: setup.command,
            work: WorkMeter::new(setup.command, setup.workspace.files.excluded.clone()),
            workspace: setup.workspace,
            is_remembered: setup.is_remembered,
            agents,
            screens: Screens::new(setup.terminal, panics.clone()),
            output: Output::new(setup.output),
            is_output_whole: setup.is_output_whole,
            printed: ResultDigests::default(),
            meter: ResourceMeter::new(setup.command, setup.reading_settings),
            last_screen: Vec::new(),
            window: (setup.shortest_patience.unwrap_or(Duration::MAX) / 4).clamp(SHORTEST_WINDOW, LONGEST_WINDOW),
            schedule: LookSchedule::new(Instant::now()),
            command_seen_at: None,
            caller_sought_at: None,
            activity: Default::default(),
            has_unreported_output: false,
            output_reported_at: None,
            files_unreadable: false,
            is_outside: false,
            panics,
        }
    }

    /// Watches a command that is not our child.
    #[must_use]
    pub fn from_outside(self) -> Self {
        Self { is_outside: true, ..self }
    }

    fn tree(&self) -> Tree {
        let read = || {
            if !self.is_outside {
                return Some(Tree::supervised());
            }
            let mut tree = Tree::below(self.command.pid);
            tree.entries.insert(0, Entry::find(self.command)?);
            Some(tree)
        };
        self.panics.catch(Probe::PROCESSES, read).flatten().unwrap_or_default()
    }

    /// The reports that are due for probes that have panicked.
    fn missed(&self, is_thorough: bool) -> Vec<Observation> {
        self.panics.report(is_thorough, &self.agents.running_names())
    }

    /// Switches to the command of a new attempt.
    pub fn follow(&mut self, command: ProcessId, started: Timestamp) {
        (self.command, self.meter.command) = (command, command);
        self.work = WorkMeter::new(command, self.workspace.files.excluded.clone());
        self.schedule = LookSchedule::new(Instant::now());
        self.activity = Default::default();
        self.agents.follow(command, started);
    }

    pub fn take_exchange(&mut self, exchange: Exchange) -> Vec<Observation> {
        // The caller may be an agent that has not been found yet.
        let mut observations = Vec::new();
        if !self.agents.has_found_any() && self.caller_sought_at.is_none_or(|at| at.elapsed() >= FASTEST_FIRST_CALL) {
            self.caller_sought_at = Some(Instant::now());
            observations = self.agents.read(&self.tree(), &mut self.screens);
        }
        observations.extend(self.agents.take_exchange(exchange));
        observations.extend(self.missed(false));
        self.schedule.expect_activity(Instant::now());
        observations
    }

    /// The terminal that we gave the run, or else the tmux pane that its command draws on.
    pub fn screen_text(&mut self) -> Option<String> {
        let command = Entry::read(self.command.pid).filter(|command| command.id == self.command);
        let screen = self.screens.read_own_terminal().or_else(|| self.screens.read(&[command.as_ref()?]))?;
        Some(crate::redact::text(screen.lines.join("\n").trim_end()))
    }

    pub fn send(&mut self, agent: Option<&AgentId>, text: &str) -> Result<(), SendError> {
        self.schedule.expect_activity(Instant::now());
        let tree = self.tree();
        let sent = self.panics.catch(Probe::TYPING, || self.agents.send(agent, text, &tree, &mut self.screens));
        sent.ok_or("a bug in loopwarden stopped the typing; type at the agent's terminal instead")?
    }

    pub fn take_hook_news(&mut self, news: HookNews, callers: &[i32]) -> Vec<Observation> {
        // The caller may be an agent that has not been found yet.
        let observations = if callers.is_empty() { Vec::new() } else { self.read_agents() };
        self.agents.take_hook_news(news, callers);
        self.schedule.expect_activity(Instant::now());
        observations
    }

    /// Like [`Self::read_agents`], with a new look at each screen.
    pub fn read_dialogs(&mut self) -> Vec<Observation> {
        self.screens.must_be_fresh = true;
        self.read_agents()
    }

    /// The agent that showed this request at the last look.
    pub fn asker(&self, request: RequestId) -> Option<AgentId> {
        self.agents.asker(request)
    }

    /// Gives the answer to the agent's dialog. Returns any words that must be typed at the prompt afterwards.
    pub fn answer<'a>(&mut self, agent: &AgentId, answer: &'a Answer) -> Result<Option<&'a str>, String> {
        self.schedule.expect_activity(Instant::now());
        let tree = self.tree();
        let given = self.panics.catch(Probe::TYPING, || self.agents.answer(agent, answer, &tree, &mut self.screens));
        given.ok_or("a bug in loopwarden stopped the answer; give it at the agent's terminal instead")?
    }

    /// The time until the next look: short while agents are active, and long while they are idle.
    pub fn next_look_in(&self) -> Duration {
        let slowest = if self.agents.expects_rows() { FASTEST_LOOK * 2 } else { SLOWEST_LOOK };
        self.schedule.pause(Instant::now()).min(slowest).min(self.window)
    }

    /// Runs the probes that are due. A thorough look runs every probe that could show work, whatever it costs.
    pub fn look(&mut self, is_thorough: bool) -> Vec<Observation> {
        let tree = self.tree();
        let panics = self.panics.clone();
        self.screens.must_be_fresh = is_thorough;
        let mut observations = self.agents.read(&tree, &mut self.screens);
        if !observations.is_empty() {
            self.schedule.note_activity(Instant::now());
        }
        let is_window_over = self.work.since_last_look() >= self.window;
        if is_thorough || self.command_seen_at.is_none_or(|at| at.elapsed() >= self.window.min(SLOWEST_LOOK)) {
            self.command_seen_at = Some(Instant::now());
            panics.catch(Probe::ACTIVITY, || self.look_at_command(&tree, &mut observations));
        }
        if self.has_unreported_output
            && (is_thorough || self.output_reported_at.is_none_or(|at| at.elapsed() >= self.window))
        {
            self.has_unreported_output = false;
            self.output_reported_at = Some(Instant::now());
            let evidence = Evidence::Output;
            observations.push(Observation::EvidenceSeen { evidence, commit: None, age: Duration::ZERO });
        }
        observations.extend(self.screens.take_new_pane().map(Observation::PaneFound));
        if is_window_over || is_thorough && self.work.since_last_look() >= self.window / 2 {
            let owner = |process: &Entry| self.agents.owner(process, &tree);
            panics.catch(Probe::WORK, || observations.extend(self.work.look(&tree, owner)));
        }
        let resources = panics.catch(Probe::RESOURCES, || self.meter.look(&tree, &self.agents));
        observations.extend(resources.flatten().map(Observation::ResourcesMeasured));
        // Follow only an agent CLI into another worktree, since a script may just be visiting.
        let agent = tree.get(self.command.pid).filter(|command| self.agents.includes(command));
        let entered =
            panics.catch(Probe::FILES, || self.workspace.files.follow(agent.and_then(Entry::directory).as_deref()));
        if let Some(repository) = entered.flatten() {
            self.agents.move_to_worktree(&repository.worktree);
            observations.push(Observation::WorktreeEntered(repository));
        }
        if is_thorough || self.workspace.files.is_due(is_window_over, self.window) {
            observations.extend(self.look_at_files(is_thorough));
        }
        observations.extend(self.missed(is_thorough));
        observations
    }

    fn look_at_command(&mut self, tree: &Tree, observations: &mut Vec<Observation>) {
        let mut processes: Vec<&Entry> = tree.entries.iter().collect();
        processes.sort_by_key(|process| process.id != self.command);
        let screen = self.screens.read(&processes);
        let changed = screen.as_ref().filter(|screen| screen.lines != self.last_screen);
        self.read_output(changed.map_or(&[], |screen| &screen.lines), Some(tree));
        if let Some(screen) = changed {
            self.last_screen.clone_from(&screen.lines);
        }
        let Some(command) = tree.get(self.command.pid) else { return };
        let tools = tree.entries.iter().filter(|process| process.id != self.command);
        let question = || {
            let asker = waiting::find_prompting(&processes, screen.as_ref())?;
            let shown = screen.as_ref().and_then(|screen| Some(screen.bottom_lines(1).pop()?.to_owned()));
            let text = shown.unwrap_or_else(|| format!("`{}` reads the terminal", asker.command()));
            Some(Activity::Dialog { text: redact::quote(&text, 300) })
        };
        let activity = if self.agents.has_adapter() {
            None
        } else {
            waiting::find_blocked(tools, tree, waiting::is_pager_or_editor).or_else(question)
        };
        let now = (activity.unwrap_or_default(), screen.is_none() && command.screen_device().is_some());
        if std::mem::replace(&mut self.activity, now.clone()) != now {
            observations.push(Observation::ActivityChanged { agent: None, activity: now.0, is_unseen: now.1 });
        }
    }

    fn read_output(&mut self, screen: &[String], tree: Option<&Tree>) {
        // Agent CLIs are not counted: they do not reopen their output, and they write elsewhere even when idle.
        let is_no_agent = |process: &&Entry| !self.agents.includes(process);
        let bytes_written = || tree?.entries.iter().filter(is_no_agent).map(|process| process.io()?.written).sum();
        let lines = self.panics.catch(Probe::OUTPUT, || self.output.new_lines(screen, bytes_written));
        for line in lines.unwrap_or_default() {
            self.printed.add(line);
            self.has_unreported_output = true;
        }
    }

    fn look_at_files(&mut self, is_thorough: bool) -> Option<Observation> {
        let looked = self.panics.catch(Probe::FILES, || self.workspace.files.look())?;
        let was_unreadable = std::mem::replace(&mut self.files_unreadable, looked.is_err());
        match looked {
            Ok(before) => {
                let (before, after) = before.zip(self.workspace.files.last.as_ref())?;
                let commit = after.head.clone().filter(|head| Some(head) != before.head.as_ref());
                let evidence = if commit.is_some() { Evidence::Commit } else { Evidence::Files };
                Some(Observation::EvidenceSeen { evidence, commit, age: after.age })
            }
            Err(_) if was_unreadable && !is_thorough => None,
            Err(error) => {
                Some(Observation::ReadingMissed { agent: None, reason: format!("changes to the worktree: {error:#}") })
            }
        }
    }

    /// Reads only transcripts and the steps file. Call it again while [`Self::is_behind`].
    pub fn read_agents(&mut self) -> Vec<Observation> {
        let mut observations = self.agents.read(&self.tree(), &mut self.screens);
        observations.extend(self.missed(false));
        observations
    }

    /// Like [`Self::read_agents`] after the agents have ended, when a last line needs no line end.
    pub fn read_agents_finally(&mut self) -> Vec<Observation> {
        self.agents.end_last_line();
        self.read_agents()
    }

    pub fn is_behind(&self) -> bool {
        self.agents.is_behind()
    }

    /// What the wrapped command told of its failure only by its exit status and output.
    pub fn read_ending(&mut self, ending: &Ending, output: &str) -> Vec<Observation> {
        self.agents.read_ending(ending, output)
    }

    /// See [`Agents::unfinished_turn`].
    pub fn unfinished_turn(&mut self) -> Option<Observation> {
        self.agents.unfinished_turn()
    }

    /// The first prompt that the wrapped command got, unredacted.
    pub fn task(&self) -> Option<String> {
        self.agents.task()
    }

    /// The last of the output, and the screen as it was last seen.
    pub fn last_output(&mut self) -> (LastOutput, Vec<String>) {
        let current =
            self.screens.read_own_terminal().or_else(|| self.screens.read_own_pane().filter(|_| !self.is_outside));
        let screen = current.map_or_else(|| std::mem::take(&mut self.last_screen), |screen| screen.lines);
        let output = self.panics.catch(Probe::OUTPUT, || self.output.last_output()).unwrap_or_default();
        (output, redact::text(screen.join("\n").trim_end()).lines().map(str::to_owned).collect())
    }

    /// Keeps the output of an attempt that ended well from being taken for the next attempt's.
    pub fn forget_last_output(&mut self) {
        self.panics.clone().catch(Probe::OUTPUT, || {
            self.read_output(&[], None);
            self.output.forget_last_output();
        });
    }

    /// Looks at the files when an attempt ends. Skipped for a short run that nothing will be compared with.
    pub fn look_at_files_finally(&mut self, is_needed: bool) -> Option<Observation> {
        if is_needed || self.workspace.files.last.is_some() || self.is_remembered || self.agents.has_found_any() {
            self.look_at_files(false).or_else(|| self.panics.report(false, &[]).pop())
        } else {
            None
        }
    }

    /// Adds the run to its task's history.
    pub fn finish(&mut self) {
        if !self.is_remembered && !self.agents.has_found_any() {
            return;
        }
        // A model rewords its output each time, so output counts only if there were no steps.
        let mut digests = Some(self.agents.take_digests()).filter(|steps| !steps.is_empty());
        if digests.is_none() && self.is_output_whole {
            self.read_output(&[], None);
            digests = Some(std::mem::take(&mut self.printed));
        }
        let Some(history) = &self.workspace.history else { return };
        let files =
            self.workspace.files.last.as_ref().filter(|_| !self.files_unreadable).map(|fingerprint| fingerprint.digest);
        // A missed reading may have held something new.
        let digests = digests.filter(|_| files.is_some() && self.panics.is_empty());
        let state = [files.unwrap_or_default(), self.workspace.command_digest];
        self.panics.catch(Probe::HISTORY, || history.record(digests, &state));
    }
}
