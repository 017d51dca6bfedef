//! Holds a run's tree to its limits, by ending the tool that broke a limit rather than an agent.

use super::Engine;
use crate::settings::schema::LimitSettings;
use loopwarden_model::text::{bytes, excerpt, rounded};
use loopwarden_model::{Action, Branch, BranchRole, Cause, CauseKind, IncidentKind, ProcessId, Resources};
use std::collections::VecDeque;
use std::time::Duration;

/// Growth is measured over this long.
const MINUTE: Duration = Duration::from_mins(1);
/// After the grace period, a stop takes this long to show in a reading.
const SHOWS_WITHIN: Duration = Duration::from_secs(2);
const ENDED_REMEMBERED: usize = 1000;

type Measure = fn(&Branch) -> u64;

#[derive(Default)]
pub struct Readings {
    /// The readings of the last minute, and the one before them.
    recent: VecDeque<(Duration, Resources)>,
    /// The processes that we have stopped. Any that is still there was spared, or cannot be ended.
    ended: VecDeque<ProcessId>,
    /// After a stop, no other is made until the readings can show its effect.
    cooldown_until: Duration,
    /// The command that last broke a limit.
    last_culprit: Option<String>,
    /// The active time at which each process became a tool or a leftover.
    since: Vec<(ProcessId, BranchRole, Duration)>,
}

/// A limit on the whole tree that is broken.
struct Breach<'a> {
    excess: u64,
    summary: String,
    share: Box<dyn Fn(&Branch) -> u64 + 'a>,
}

impl Readings {
    /// How much a branch's measure has risen within the last minute.
    fn rise(&self, branch: &Branch, measure: Measure) -> u64 {
        let earlier = self
            .recent
            .iter()
            .filter_map(|(_, reading)| reading.branches.iter().find(|other| other.process == branch.process));
        let lowest = if branch.age < MINUTE { 0 } else { earlier.map(measure).min().unwrap_or(u64::MAX) };
        measure(branch).saturating_sub(lowest)
    }

    fn breach<'a>(&'a self, now: &Resources, limits: &LimitSettings) -> Option<Breach<'a>> {
        let over =
            |used: u64, limit: Option<u64>| limit.filter(|limit| used > *limit).map(|limit| (used - limit, limit));
        let is_live = |branch: &&Branch| !self.ended.contains(&branch.process);
        let growth =
            |measure| now.branches.iter().filter(is_live).map(|branch| self.rise(branch, measure)).sum::<u64>();
        let (memory, written): (Measure, Measure) = (|branch| branch.memory, |branch| branch.written);
        let room =
            now.branches.iter().max_by_key(|branch| self.rise(branch, written)).and_then(|branch| branch.file.as_ref());
        if let Some((excess, limit)) = over(now.memory, limits.memory.bytes(now.memory_capacity)) {
            let summary = format!("the run holds {}, over limits.memory of {}", bytes(now.memory), bytes(limit));
            return Some(Breach { excess, summary, share: Box::new(memory) });
        }
        if let Some((excess, limit)) = over(now.processes.into(), limits.processes.0.map(u64::from)) {
            let summary = format!("the run has {} processes, over limits.processes of {limit}", now.processes);
            return Some(Breach { excess, summary, share: Box::new(|branch| branch.processes.into()) });
        }
        if let Some((excess, limit)) = over(growth(memory), limits.memory_growth.bytes(now.memory_capacity)) {
            let summary = format!(
                "memory grew by {} within a minute, over limits.memory_growth of {}",
                bytes(limit + excess),
                bytes(limit)
            );
            return Some(Breach { excess, summary, share: Box::new(move |branch| self.rise(branch, memory)) });
        }
        let (excess, limit) = over(growth(written), limits.disk_growth.bytes(room.map(|(_, free)| *free)))?;
        let forecast = room.map(|(file, free)| {
            format!(
                "; at that rate {file} fills its disk within {}",
                rounded(Duration::from_secs(free.saturating_mul(60) / (limit + excess) + 1))
            )
        });
        let summary = format!(
            "{} were written within a minute, over limits.disk_growth of {}",
            bytes(limit + excess),
            bytes(limit)
        );
        Some(Breach {
            excess,
            summary: summary + &forecast.unwrap_or_default(),
            share: Box::new(move |branch| self.rise(branch, written)),
        })
    }
}

/// How this branch breaks an age limit, if it does.
fn age_breach(branch: &Branch, age: Duration, limits: &LimitSettings) -> Option<String> {
    let (key, limit) = match branch.role {
        BranchRole::Tool => ("tool_age", limits.tool_age.0?),
        BranchRole::Leftover => ("leftover_age", limits.leftover_age.0?),
        BranchRole::Agent | BranchRole::Helper => return None,
    };
    (age >= limit).then(|| format!("it has lasted {}, over limits.{key} of {}", rounded(age), rounded(limit)))
}

impl Engine {
    pub(super) fn judge_resources(&mut self, reading: &Resources) {
        let (now, limits) = (self.clock.active(), self.policy.limits.clone());
        self.readings.recent.push_back((now, reading.clone()));
        while self.readings.recent.len() > 1 && self.readings.recent[0].0 + MINUTE < now {
            self.readings.recent.pop_front();
        }
        let earlier = std::mem::take(&mut self.readings.since);
        let since = |branch: &Branch| {
            let known = earlier.iter().find(|(process, role, _)| (*process, *role) == (branch.process, branch.role));
            let began =
                if branch.role == BranchRole::Tool { now.saturating_sub(branch.age).max(self.resumed_at) } else { now };
            (branch.process, branch.role, known.map_or(began, |(.., since)| *since))
        };
        self.readings.since = reading.branches.iter().map(since).collect();
        if self.clock.halt.is_some() || !self.phase.is_agent_live() {
            return;
        }
        let mut tools: Vec<&Branch> =
            reading.branches.iter().filter(|branch| branch.role != BranchRole::Agent).collect();
        tools.sort_by_key(|tool| (tool.process.start, tool.process.pid));
        for (position, tool) in tools.iter().enumerate() {
            let since = self
                .readings
                .since
                .iter()
                .find(|(process, ..)| *process == tool.process)
                .map_or(now, |(.., since)| *since);
            // The newest copies are the ones in use.
            let older = tools[..position].iter().filter(|other| other.command == tool.command).count();
            let surplus = limits.copies.0.filter(|most| tool.copies.saturating_sub(*most) as usize > older);
            let too_many = surplus
                .map(|most| format!("it is one of the oldest of {} copies, over limits.copies of {most}", tool.copies));
            if let Some(why) = age_breach(tool, now.saturating_sub(since), &limits)
                .or(too_many)
                .filter(|_| !self.readings.ended.contains(&tool.process))
            {
                self.end_branch(tool, &why);
            }
        }
        let Some(Breach { excess, summary, share }) =
            self.readings.breach(reading, &limits).filter(|_| now >= self.readings.cooldown_until)
        else {
            return;
        };
        let live = || reading.branches.iter().filter(|branch| !self.readings.ended.contains(&branch.process));
        let of_role = |is_agent| live().filter(move |branch| (branch.role == BranchRole::Agent) == is_agent);
        let (tool, agent) =
            (of_role(false).max_by_key(|tool| share(tool)), of_role(true).max_by_key(|agent| share(agent)));
        let total = |branches: &mut dyn Iterator<Item = &Branch>| branches.map(&share).sum::<u64>();
        let culprit = match (tool, agent) {
            (Some(tool), _) if total(&mut of_role(false)) >= excess => Some(tool),
            (Some(tool), Some(agent)) if share(tool) > share(agent) => Some(tool),
            // The excess belongs to a tool that was spared, and ending anything else would not help.
            _ if total(&mut tools.iter().copied()) >= excess => None,
            (_, agent) => agent,
        }
        .cloned();
        drop(share);
        if let Some(culprit) = culprit {
            self.readings.cooldown_until = now + self.policy.run.grace.0 + SHOWS_WITHIN;
            self.end_branch(&culprit, &summary);
        }
    }

    fn end_branch(&mut self, branch: &Branch, why: &str) {
        if self.readings.ended.len() == ENDED_REMEMBERED {
            self.readings.ended.pop_front();
        }
        self.readings.ended.push_back(branch.process);
        let summary = format!("`{}` (pid {}) broke a limit: {why}", excerpt(&branch.command, 80), branch.process.pid);
        // A hundred copies of one command are one incident.
        if self.readings.last_culprit.replace(branch.command.clone()).is_none_or(|last| last != branch.command) {
            self.open_incident(IncidentKind::Limit, summary.clone());
        }
        let (process, cause) = (branch.process, Cause::new(CauseKind::Limit, summary));
        self.enforce(match branch.role {
            BranchRole::Agent if Some(process) == self.command.process => Action::StopRun { cause },
            BranchRole::Agent => Action::StopProcess { process, cause },
            BranchRole::Helper | BranchRole::Tool | BranchRole::Leftover => Action::StopTool { process, cause },
        });
    }
}
