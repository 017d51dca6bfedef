//! The fleet at a glance. Field names here are public interface.

use crate::store::ledger::Ledger;
use crate::store::ledger::incidents::IncidentReport;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::{AgentKind, Cost, Outcome, RunId, RunReport, State};
use serde::Serialize;
use std::time::Duration;

const WINDOW: Duration = Duration::from_hours(12);
const MAX_ENDED: usize = 200;

#[derive(Serialize)]
pub struct Overview {
    pub at: Timestamp,
    pub since: Timestamp,
    pub incidents: Vec<IncidentReport>,
    /// Live runs first, the most urgent at the top.
    pub runs: Vec<Row>,
    #[serde(rename = "signals")]
    pub totals: Totals,
}

#[derive(Serialize)]
pub struct Row {
    pub id: RunId,
    pub task: String,
    pub label: String,
    pub agent: AgentKind,
    pub state: State,
    /// The reason for the run's state or, where more useful, its last step or commit.
    #[serde(rename = "news")]
    pub detail: String,
    pub state_since: Timestamp,
    pub outcome: Option<Outcome>,
    pub started_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub steps: u64,
    pub cost: Option<Cost>,
    /// When each of its incidents opened.
    pub incidents_at: Vec<Timestamp>,
}

/// Totals over the live runs and the runs that ended after `Overview::since`.
#[derive(Default, Serialize)]
pub struct Totals {
    pub median_delivery_seconds: Option<u64>,
    pub longest_delivery_seconds: Option<u64>,
    pub live: usize,
    pub queued: usize,
    pub steps: u64,
    pub model_calls: u64,
    pub delivered: usize,
    pub failed: usize,
    pub failed_steps: u64,
    pub tokens: Option<u64>,
    pub costs: Vec<Cost>,
    pub memory_bytes: u64,
    pub quota_used: Option<f64>,
}

fn steps(run: &RunReport) -> u64 {
    run.agents.iter().map(|agent| agent.steps).sum()
}

fn detail(run: &RunReport) -> Option<&String> {
    match run.outcome {
        Some(outcome) => run.committed.last().map(|commit| &commit.subject).filter(|_| outcome.is_success()),
        None => run.agents.last()?.last_step.as_ref().filter(|_| run.status.state == State::Working),
    }
}

impl Totals {
    fn count(&mut self, run: &RunReport) {
        self.steps += steps(run);
        self.model_calls += run.model_calls;
        self.failed_steps += run.agents.iter().map(|agent| agent.failed_steps).sum::<u64>();
        self.tokens = self.tokens.into_iter().chain(super::tokens([run])).reduce(u64::saturating_add);
        super::add_cost(&mut self.costs, run);
        if run.is_live() {
            self.live += 1;
            self.queued += usize::from(run.status.state == State::Queued);
            self.memory_bytes += run.resources.as_ref().map_or(0, |resources| resources.memory);
            self.quota_used = run.quotas.iter().map(|quota| quota.used).chain(self.quota_used).reduce(f64::max);
        }
    }
}

impl Overview {
    pub fn read(ledger: &Ledger) -> Result<Self> {
        let at = Timestamp::now();
        let since = Timestamp::now() - WINDOW;
        let mut runs = Vec::new();
        let mut totals = Totals::default();
        let mut took = Vec::new();
        ledger.visit_since(since, |run| {
            if run.is_inner() {
                return;
            }
            totals.count(&run);
            match run.delivery() {
                Some(result) if result.has_succeeded => took.push(result.took.as_secs()),
                result => totals.failed += usize::from(result.is_some()),
            }
            if runs.len() < totals.live + MAX_ENDED {
                runs.push(run);
            }
        })?;
        took.sort_unstable();
        totals.delivered = took.len();
        totals.median_delivery_seconds = took.get(took.len() / 2).copied();
        totals.longest_delivery_seconds = took.last().copied();
        let opened = ledger.incidents_since(since)?;
        // All the busy states rank the same, so that rows do not jump about as runs switch between them.
        let urgency = |run: &RunReport| match run.status.state {
            State::NeedsHuman => 0,
            State::Stalled => 1,
            State::Throttled | State::Parked | State::Paused => 2,
            State::Verifying
            | State::Working
            | State::WaitingOnTool
            | State::WaitingOnModel
            | State::Idle
            | State::Unknown => 3,
            State::Queued => 4,
            State::Ended => 5,
        };
        runs.sort_by_key(|run| (urgency(run), std::cmp::Reverse(run.ended_at), run.started_at));
        let incidents_at =
            |run: &RunId| opened.iter().filter(|own| own.run.as_ref() == Some(run)).map(|own| own.opened_at).collect();
        let row = |run: RunReport| Row {
            incidents_at: incidents_at(&run.id),
            steps: steps(&run),
            detail: detail(&run).unwrap_or(&run.status.state_reason).clone(),
            id: run.id,
            task: run.task,
            label: run.label,
            agent: run.agent,
            state: run.status.state,
            state_since: run.status.state_since,
            outcome: run.outcome,
            started_at: run.started_at,
            ended_at: run.ended_at,
            cost: run.usage.and_then(|usage| usage.cost),
        };
        let incidents = ledger.awaiting_a_person()?;
        Ok(Self { at, since, incidents, runs: runs.into_iter().map(row).collect(), totals })
    }
}
