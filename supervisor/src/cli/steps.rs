//! `steps`: the tool calls of a run, oldest first, from its journal.

use super::{Target, print};
use crate::os::stderr::print_message;
use crate::store::journal;
use crate::store::ledger::Ledger;
use crate::views::plain;
use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use loopwarden_model::text::{counted, rounded};
use loopwarden_model::{Activity, AgentId, Entry, Observation, Record, Reply};
use serde::Serialize;
use std::collections::BTreeMap;

const DETAILS: &str = "\
A step's time is when its result was seen. A call with no result is `running`, or `cut off` once its attempt is \
over. Inputs and outputs are redacted excerpts of 100 and 120 characters. Past run.journal_size, steps are only \
counted.

--json gives the finished steps as [{at, attempt, agent, tool, input, output, failed, duration_ms}].";

#[derive(Args)]
#[command(after_long_help = DETAILS)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Keep printing until the run ends
    #[arg(short, long)]
    follow: bool,
    /// Print JSON; with --follow, one line a step
    #[arg(long)]
    json: bool,
}

/// Field names here are public interface.
#[derive(Serialize)]
struct Row {
    /// When the step's result was seen.
    at: Timestamp,
    attempt: u32,
    agent: AgentId,
    tool: String,
    input: String,
    output: String,
    failed: bool,
    duration_ms: u128,
}

#[derive(Default)]
struct Listing {
    attempt: u32,
    has_steps: bool,
    /// Each agent's call that has no result yet, and when it was seen to begin.
    open_calls: BTreeMap<AgentId, (Timestamp, String)>,
    rows: Vec<Row>,
    lines: Vec<String>,
}

fn line(at: Timestamp, took: &str, result: &str, agent: &AgentId, call: &str) -> String {
    format!("{}  {took:>7}  {result:<7}  {agent}  {call}", plain::local_time(at))
}

impl Listing {
    fn take(&mut self, Record { at, entry, .. }: Record) {
        let Entry::Observed(observation) = entry else { return };
        if let Observation::AttemptStarted { .. } = observation {
            self.list_open_calls("cut off");
            self.attempt += 1;
            if self.attempt > 1 {
                self.lines.push(format!("{}  attempt {}", plain::local_time(at), self.attempt));
            }
        } else if let Observation::ActivityChanged { agent: Some(agent), activity, .. } = observation {
            if let Activity::RunningTool { call } = activity {
                self.open_calls.insert(agent, (at, call));
            } else if activity == Activity::Thinking
                || activity.is_at_rest()
                || matches!(activity, Activity::Finished { .. })
            {
                self.open_calls.remove(&agent);
            }
        } else if let Observation::StepsTallied { agent, steps, failed, .. } = observation {
            self.has_steps = true;
            self.open_calls.remove(&agent);
            let count =
                format!("{}, {failed} failed: past run.journal_size they are only counted", counted(steps, "step"));
            self.lines.push(line(at, "", "", &agent, &count));
        } else if let Observation::StepTaken { agent, step } = observation {
            self.has_steps = true;
            self.open_calls.remove(&agent);
            let has_error = step.failed || step.novelty.reply == Reply::HiddenError;
            let took = if step.duration.is_zero() { "-".to_owned() } else { rounded(step.duration) };
            let error =
                if has_error && !step.output.is_empty() { format!(" → {}", step.output) } else { String::new() };
            let call = format!("{} {}{error}", step.tool, step.input);
            self.lines.push(line(at, &took, if step.failed { "failed" } else { "ok" }, &agent, &call));
            self.rows.push(Row {
                at,
                attempt: self.attempt,
                agent,
                tool: step.tool,
                input: step.input,
                output: step.output,
                failed: step.failed,
                duration_ms: step.duration.as_millis(),
            });
        }
    }

    fn list_open_calls(&mut self, state: &str) {
        for (agent, (at, call)) in std::mem::take(&mut self.open_calls) {
            self.has_steps = true;
            self.lines.push(line(at, "", state, &agent, &call));
        }
    }
}

pub fn print(options: &Options) -> Result<()> {
    let ledger = Ledger::open()?;
    let run = ledger.find(&options.target.run)?;
    let path = ledger.home.journal(&run.id);
    let (mut listing, mut cursor) = (Listing::default(), 0);
    loop {
        let is_live = journal::is_held(&path);
        let is_last = !options.follow || !is_live;
        cursor = journal::read(&path, cursor, |record| listing.take(record))?;
        if is_last {
            listing.list_open_calls(if is_live { "running" } else { "cut off" });
        }
        let (rows, lines) = (std::mem::take(&mut listing.rows), std::mem::take(&mut listing.lines));
        match (options.json, options.follow) {
            (true, false) => print::json(&rows)?,
            (true, true) => rows.iter().try_for_each(|row| print::raw(serde_json::to_string(row)? + "\n"))?,
            (false, _) => lines.iter().try_for_each(print::line)?,
        }
        if is_last {
            break;
        }
        std::thread::sleep(super::logs::FOLLOW_EVERY);
    }
    if !listing.has_steps && !options.json {
        print_message(format_args!("no step of run {0} was seen; `loopwarden logs {0}` has its output", run.id));
    }
    Ok(())
}
