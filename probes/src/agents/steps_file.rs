//! Reads `LOOPWARDEN_STEPS`, the file to which any program may append its steps, usage and notes.

use super::adapter::Reading;
use super::agent::{Agent, AgentFlags, AgentRegistry};
use crate::processes::{Tree, is_running};
use crate::redact;
use crate::steps::format::{StepLine, parse_line};
use crate::tail::Tail;
use loopwarden_model::{AgentKind, Note, Observation, ProcessId};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const MAX_AGENTS: usize = 256;
const NAME_WIDTH: usize = 40;
const NOTE_WIDTH: usize = 1000;
const MAX_NOTE_ITEMS: usize = 50;
/// Keeps a flood of bad lines from filling the journal.
const MAX_BAD_LINES_REPORTED: usize = 100;

pub struct StepsFile {
    tail: Tail,
    agents: BTreeMap<(String, Option<i32>), (Agent, Option<ProcessId>)>,
    bad_lines: usize,
    /// The parent run's steps file, and the pid to write there for a line that has none.
    parent_file: Option<(PathBuf, i32)>,
}

impl StepsFile {
    pub fn new(path: PathBuf, parent_file: Option<(PathBuf, i32)>) -> Self {
        Self { tail: Tail::new(path), agents: BTreeMap::new(), bad_lines: 0, parent_file }
    }

    pub fn has_agents(&self) -> bool {
        !self.agents.is_empty()
    }

    pub fn forget_agents(&mut self) {
        self.agents.clear();
    }

    pub fn is_behind(&self) -> bool {
        self.tail.is_behind()
    }

    pub fn end_last_line(&self) {
        let _ = File::options().append(true).open(&self.tail.path).and_then(|mut file| file.write_all(b"\n"));
    }

    pub fn read(&mut self, tree: &Tree, registry: &mut AgentRegistry) {
        // Check for ended agents before reading, so that an agent's last step is reported before its end.
        let has_ended = |process: &ProcessId| !is_running(*process);
        let ended: Vec<_> = self.agents.values().filter_map(|(_, process)| process.filter(has_ended)).collect();
        let mut take = |bytes: Option<&[u8]>, registry: &mut AgentRegistry| -> Result<(), String> {
            let line: StepLine = parse_line(bytes.ok_or("it is over 4 MiB")?)?;
            if let (Some((file, pid)), Some(bytes)) = (&self.parent_file, bytes) {
                copy_to_parent(bytes, file, *pid);
            }
            if let Some(note) = &line.note {
                take_note(note, registry);
            }
            let key = (redact::quote(line.agent.as_deref().unwrap_or("agent"), NAME_WIDTH), line.pid);
            let usage = line.model_call()?.map(|call| Reading::Usage { id: None, call });
            let step = line.call()?.map(|call| Reading::Step { id: None, thread: String::new(), call });
            if usage.is_none() && step.is_none() {
                return Ok(());
            }
            // Trust a pid only if it belongs to this run. Short-lived writers with the same name count as one agent.
            let id_in = |tree: &Tree, pid| tree.get(pid).map(|entry| entry.id);
            let process = key.1.and_then(|pid| id_in(tree, pid).or_else(|| id_in(&Tree::supervised(), pid)));
            let key = if process.is_none() && !self.agents.contains_key(&key) { (key.0, None) } else { key };
            if self.agents.len() == MAX_AGENTS && !self.agents.contains_key(&key) {
                return Err(format!("a run may have at most {MAX_AGENTS} agents at once"));
            }
            let (agent, _) = self.agents.entry(key).or_insert_with_key(|(name, _)| {
                (registry.register(name, AgentKind::Custom, process, AgentFlags::default()), process)
            });
            for reading in usage.into_iter().chain(step) {
                registry.take(agent, reading);
            }
            Ok(())
        };
        // The file appears when someone first appends to it.
        let _ = self.tail.read(|line| {
            if let Err(why) = take(line.bytes, registry)
                && self.bad_lines < MAX_BAD_LINES_REPORTED
            {
                self.bad_lines += 1;
                let reason =
                    format!("line {} of LOOPWARDEN_STEPS was skipped: {}", line.number, redact::quote(&why, 200));
                registry.observations.push(Observation::ReadingMissed { agent: None, reason });
            }
        });
        self.tail.release();
        let left =
            self.agents.extract_if(.., |_, (_, process)| process.is_some_and(|process| ended.contains(&process)));
        registry.observations.extend(left.map(|(_, (agent, _))| agent.left()));
    }
}

fn copy_to_parent(line: &[u8], file: &Path, pid: i32) -> Option<()> {
    let mut fields: serde_json::Map<_, _> = parse_line(line).ok()?;
    fields.entry("pid").or_insert(pid.into());
    let line = format!("{}\n", serde_json::Value::from(fields));
    File::options().append(true).create(true).mode(0o600).open(file).ok()?.write_all(line.as_bytes()).ok()
}

fn take_note(note: &Note, registry: &mut AgentRegistry) {
    let quote = |text: &String| redact::quote(text, NOTE_WIDTH);
    let quote_all = |items: &[String]| items.iter().take(MAX_NOTE_ITEMS).map(quote).collect();
    let note = Note {
        input: note.input.as_ref().map(quote),
        action: note.action.as_ref().map(quote),
        evidence: quote_all(&note.evidence),
        unconfirmed: quote_all(&note.unconfirmed),
        should_continue: note.should_continue,
    };
    let line_digest = crate::steps::mask::line_digest(format!("{note:?}").as_bytes()).unwrap_or_default();
    registry.digests.add(line_digest);
    let is_new = registry.is_first(Some(&line_digest.to_string()));
    registry.observations.push(Observation::NoteTaken { note, is_new });
}
