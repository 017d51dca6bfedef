//! The agents that report their own steps through `LOOPWARDEN_STEPS`.

use super::{Agent, Names, Reading};
use crate::processes::Tree;
use crate::redact;
use crate::steps::Seen;
use crate::steps::format::StepLine;
use crate::tail::Tail;
use loopwarden_model::{AgentKind, Observation, ProcessId};
use std::collections::BTreeMap;
use std::path::PathBuf;

const MOST_AGENTS: usize = 256;
const NAME_WIDTH: usize = 40;

pub struct StepsFile {
    tail: Tail,
    agents: BTreeMap<String, Agent>,
}

impl StepsFile {
    pub fn new(path: PathBuf) -> Self {
        Self { tail: Tail::new(path), agents: BTreeMap::new() }
    }

    pub fn read(
        &mut self,
        tree: &Tree,
        command: ProcessId,
        names: &mut Names,
        counted: &mut Seen,
        observations: &mut Vec<Observation>,
    ) {
        let mut take = |bytes: Option<&[u8]>, observations: &mut Vec<Observation>| -> Result<(), String> {
            let line: StepLine =
                serde_json::from_slice(bytes.ok_or("it is over 4 MiB")?).map_err(|error| error.to_string())?;
            let name = redact::quote(line.agent.as_deref().unwrap_or("agent"), NAME_WIDTH);
            // A pid is believed only if it is a process of this run.
            let process = line.pid.and_then(|pid| tree.get(pid)).map(|entry| entry.id);
            let usage = line.usage.map(|tokens| Reading::Usage { id: None, tokens });
            let step = line.into_call()?.map(|call| Reading::Step { id: None, thread: String::new(), call });
            if self.agents.len() == MOST_AGENTS && !self.agents.contains_key(&name) {
                return Err(format!("a run may name {MOST_AGENTS} agents"));
            }
            let agent = self.agents.entry(name).or_insert_with_key(|name| {
                Agent::found(names.issue(name), AgentKind::Custom, process, command, observations)
            });
            observations.extend(usage.into_iter().chain(step).filter_map(|reading| agent.observe(reading, counted)));
            Ok(())
        };
        let mut reported = false;
        // The file appears when someone first appends to it.
        let _ = self.tail.read(|line| {
            if let Err(why) = take(line.bytes, observations)
                && !std::mem::replace(&mut reported, true)
            {
                let reason =
                    format!("line {} of LOOPWARDEN_STEPS was skipped: {}", line.number, redact::quote(&why, 200));
                observations.push(Observation::ReadingMissed { agent: None, reason });
            }
        });
    }
}
