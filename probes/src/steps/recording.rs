//! Reads a file of recorded steps: one step a line as in `LOOPWARDEN_STEPS`, or one whole run a line.

use super::Memory;
use super::format::{StepLine, parse_line};
use anyhow::{Result, anyhow};
use loopwarden_model::{AgentId, Step};
use serde::Deserialize;
use serde_json::Value;
use std::collections::HashMap;
use std::io::{BufRead, Read};

const LONGEST_LINE: u64 = 256 << 20;

#[derive(Default)]
pub struct Recording {
    /// `None` for the recording made of the file's single-step lines.
    pub id: Option<Value>,
    pub steps: Vec<(AgentId, Step)>,
}

#[derive(Deserialize)]
struct RunLine {
    id: Option<Value>,
    steps: Option<Vec<StepLine>>,
}

#[derive(Default)]
struct Recorder {
    memories: HashMap<String, Memory>,
    steps: Vec<(AgentId, Step)>,
}

impl Recorder {
    fn take(&mut self, mut line: StepLine) -> Result<(), String> {
        let agent = line.agent.take().unwrap_or_else(|| "agent".to_owned());
        if let Some(call) = line.call()? {
            let (step, _) = self.memories.entry(agent.clone()).or_default().measure(&call);
            self.steps.push((AgentId(agent), step));
        }
        Ok(())
    }
}

fn read_line(line: &[u8], number: u64, loose: &mut Recorder) -> Result<Option<Recording>, String> {
    let RunLine { id, steps } = parse_line(line)?;
    let Some(steps) = steps else { return loose.take(parse_line(line)?).map(|()| None) };
    let mut run = Recorder::default();
    (1..).zip(steps).try_for_each(|(index, step)| run.take(step).map_err(|why| format!("step {index}: {why}")))?;
    Ok(Some(Recording { id: Some(id.unwrap_or(number.into())), steps: run.steps }))
}

pub fn recordings(mut file: impl BufRead) -> impl Iterator<Item = Result<Recording>> {
    let (mut loose, mut number, mut line) = (Recorder::default(), 0, Vec::new());
    let mut next = move || loop {
        line.clear();
        number += 1;
        match (&mut file).take(LONGEST_LINE).read_until(b'\n', &mut line)? as u64 {
            0 => {
                return Ok(Some(std::mem::take(&mut loose.steps))
                    .filter(|steps| !steps.is_empty())
                    .map(|steps| Recording { id: None, steps }));
            }
            LONGEST_LINE => return Err(anyhow!("line {number}: it is over 256 MiB")),
            _ => {}
        }
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        if !text.is_empty()
            && let Some(run) = read_line(text, number, &mut loose).map_err(|why| anyhow!("line {number}: {why}"))?
        {
            return Ok(Some(run));
        }
    };
    std::iter::from_fn(move || next().transpose())
}
