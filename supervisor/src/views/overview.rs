//! The fleet at a glance. Field names here are public interface.

use super::decisions::{self, Decision};
use super::doubted::DoubtedRuns;
use super::failures::{FailureGroup, Failures};
use super::row::Row;
use super::signals::Totals;
use crate::store::ledger::Ledger;
use anyhow::Result;
use jiff::Timestamp;
use loopwarden_model::State;
use serde::Serialize;
use std::time::Duration;

const WINDOW: Duration = Duration::from_hours(12);
const MAX_ENDED: usize = 200;

#[derive(Serialize)]
pub struct Overview {
    pub at: Timestamp,
    pub since: Timestamp,
    pub incidents: Vec<Decision>,
    /// Those that can still be answered.
    pub acknowledged: Vec<Decision>,
    pub failures: Vec<FailureGroup>,
    /// Live runs first, the most urgent at the top.
    pub runs: Vec<Row>,
    #[serde(rename = "signals")]
    pub totals: Totals,
}

/// All the busy states rank the same, so that rows do not jump about as runs switch between them.
fn urgency(state: State) -> u8 {
    match state {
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
    }
}

impl Overview {
    pub fn read(ledger: &Ledger) -> Result<Self> {
        let at = Timestamp::now();
        let since = at - WINDOW;
        let acknowledged = ledger.acknowledged_incidents()?;
        let mut runs = Vec::new();
        let mut totals = Totals::between(since, at);
        let mut doubted = DoubtedRuns::default();
        let mut failures = Failures::new(ledger, &acknowledged)?;
        ledger.visit_since(since, |run| {
            doubted.note(&run);
            failures.note(&run);
            totals.count(&run);
            // An inner run gets a row once it has a result of its own.
            if (!run.is_inner() || run.delivery().is_some()) && runs.len() < totals.live + MAX_ENDED {
                runs.push(Row::from(&run));
            }
        })?;
        totals.finish(ledger.tokens_since(since)?);
        runs.sort_by_key(|row| (urgency(row.state), std::cmp::Reverse(row.ended_at), row.started_at));
        for incident in ledger.incidents_since(since)? {
            if let Some(row) = runs.iter_mut().find(|row| incident.run.as_ref() == Some(&row.id)) {
                row.incidents_at.push(incident.opened_at);
            }
        }
        Ok(Self {
            at,
            since,
            incidents: doubted.add_to(decisions::open(ledger)?),
            acknowledged: decisions::acknowledged(ledger, acknowledged, since)?,
            failures: failures.into_groups(),
            runs,
            totals,
        })
    }
}
