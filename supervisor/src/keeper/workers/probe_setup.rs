//! Tells the probes where to look.

use crate::keeper::Run;
use loopwarden_model::{Mode, ProcessId};
use loopwarden_policies::{Globs, StallAction};
use loopwarden_probes::agents::CommandRules;
use loopwarden_probes::forensics::FailureAnalyzer;
use loopwarden_probes::history::History;
use loopwarden_probes::host;
use loopwarden_probes::resources::ReadingSettings;
use loopwarden_probes::screen::OwnTerminal;
use loopwarden_probes::shell::{CommandMatcher, Places};
use loopwarden_probes::watch::{OwnWrites, Setup, Source, Watch, Workspace};
use loopwarden_probes::wire::GatewayCounts;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{IsTerminal, stdout};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;

pub struct ProbeSetup {
    pub workspace: Workspace,
    /// Files that change without being the agent's work.
    pub excluded: Vec<PathBuf>,
    /// The files that the agent's output goes straight to.
    redirected: Vec<Source>,
    is_output_whole: bool,
    is_remembered: bool,
}

pub fn analyzer(run: &Run) -> FailureAnalyzer {
    let baseline = run.recorder.home().map(|home| home.task_file(&run.opening.task, "good.json"));
    FailureAnalyzer::new(run.opening.directory.0.clone(), run.arguments[0].clone(), baseline, run.good_start())
}

/// A matcher for `patterns`, and for the shipped list if `finds_destructive`.
pub fn command_matcher(places: Places, patterns: &Globs, finds_destructive: bool) -> CommandMatcher {
    let patterns = patterns.clone();
    CommandMatcher::new(Box::new(move |command| patterns.matches_text(command)), finds_destructive, Some(places))
}

/// The regular files that our stdout and stderr go to, each with its present length and our descriptors for it.
fn output_files() -> BTreeMap<PathBuf, (u64, Vec<File>)> {
    let mut files = BTreeMap::new();
    for descriptor in [stdout().as_fd(), std::io::stderr().as_fd()] {
        if let Some(path) = crate::os::platform::path_of(descriptor)
            && let Some(found) = path.metadata().ok().filter(std::fs::Metadata::is_file)
            && let Ok(copy) = descriptor.try_clone_to_owned()
        {
            files.entry(path).or_insert((found.len(), Vec::new())).1.push(File::from(copy));
        }
    }
    files
}

impl ProbeSetup {
    pub fn new(run: &Run) -> Self {
        let output_files = output_files();
        let home = run.recorder.home();
        let state = home.and_then(|home| home.state.canonicalize().ok());
        let excluded: Vec<_> = output_files.keys().cloned().chain(state).chain(run.artifacts.clone()).collect();
        let history =
            home.map(|home| History::new(home.task_file(&run.opening.task, "json"), run.policy.stall.slow_poll.0));
        // Without a name to say that two runs are one task, a variable may be what tells them apart.
        let values = std::env::vars_os().filter(|_| !run.is_named).map(|(_, value)| value);
        let words: Vec<_> = run.arguments.iter().cloned().chain(values).collect();
        let command_digest = xxhash_rust::xxh3::xxh3_64(words.join("\0".as_ref()).as_bytes());
        let workspace = Workspace::new(&run.opening.directory, excluded.clone(), history, command_digest);
        let is_output_whole =
            run.opening.direct_output.is_none() || !output_files.is_empty() && !stdout().is_terminal();
        // Repeats of an unnamed command count as one task only if policy stops stalls, and the runs get no input.
        let has_input = std::io::stdin()
            .as_fd()
            .try_clone_to_owned()
            .and_then(|input| File::from(input).metadata())
            .is_ok_and(|input| input.is_file() || input.file_type().is_fifo());
        let is_remembered = run.is_named || run.policy.stall.action == StallAction::Stop && !has_input;
        let source = |(path, (length, descriptors))| Source::Redirected(path, length, OwnWrites::new(descriptors));
        let redirected = output_files.into_iter().filter(|_| !run.wants_pty).map(source).collect();
        Self { workspace, excluded, redirected, is_output_whole, is_remembered }
    }

    pub fn watch(
        self,
        run: &Run,
        command: ProcessId,
        started: jiff::Timestamp,
        mut output: Vec<Source>,
        terminal: Option<OwnTerminal>,
        relayed: Option<Arc<GatewayCounts>>,
    ) -> Watch {
        output.extend(self.redirected);
        let risk = &run.policy.risk;
        let matcher = |patterns: &Globs, finds_destructive| {
            let is_needed = (finds_destructive || !patterns.is_empty()) && run.opening.mode != Mode::Child;
            is_needed.then(|| command_matcher(Places::around(&run.opening.directory), patterns, finds_destructive))
        };
        Watch::new(Setup {
            relayed,
            command_rules: CommandRules {
                forbidden: matcher(&risk.commands, risk.destructive_commands),
                to_ask: matcher(&risk.ask, false),
            },
            request_ids: run.connections.request_ids.clone(),
            command,
            started,
            workspace: self.workspace,
            steps_file: run.recorder.home().map(|home| home.steps_file(&run.opening.id)),
            parents_steps_file: run
                .recorder
                .home()
                .zip(run.opening.parent.as_ref())
                .filter(|_| !run.opening.detached)
                .map(|(home, parent)| home.steps_file(parent)),
            output,
            acp: run.connections.acp.clone(),
            is_output_whole: self.is_output_whole,
            terminal,
            reading_settings: ReadingSettings {
                every: run.policy.limits.reading_interval(),
                exact_memory_above: run
                    .policy
                    .limits
                    .reading_interval()
                    .and_then(|_| run.policy.limits.memory.bytes(host::memory().map(|memory| memory.total))),
            },
            shortest_patience: run.policy.stall.shortest_patience(),
            is_remembered: self.is_remembered,
        })
    }
}
