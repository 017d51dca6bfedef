//! Budgets that runs share. The spend is the ledger's, so it outlives every process.

use super::{ConnectedRun, Effect, Fleet};
use crate::{BudgetLimits, Policy};
use jiff::Timestamp;
use loopwarden_model::{Directive, IncidentKind, RunId, Spend};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A budget's incident stays open this long after the last reading that called for it.
const INCIDENT_TTL: Duration = Duration::from_mins(10);

/// Asks the ledger what a task (with `None`, the whole fleet) has spent within a period.
pub type SpendQuery = (Option<String>, Duration);

#[derive(Default)]
pub struct BudgetStatus {
    pub is_read: bool,
    /// The last notice: its summary, and whether the budget is spent or only nearly spent.
    notice: Option<(String, bool)>,
}

impl BudgetStatus {
    pub fn spent(&self) -> Option<&str> {
        self.notice.as_ref().filter(|(_, is_spent)| *is_spent).map(|(summary, _)| summary.as_str())
    }
}

impl Fleet {
    /// The task and fleet budgets that bind this run, each with the query for its spend.
    fn shared_budgets(&self, entry: &ConnectedRun) -> impl Iterator<Item = (BudgetLimits, SpendQuery)> {
        let task = Some(entry.member.task.clone());
        let of_task = |policy: &Policy| (policy.budget.of_task(), (task.clone(), policy.budget.task.window.0));
        let of_fleet = |policy: &Policy| {
            Some((policy.budget.of_fleet(), (None, policy.budget.fleet.window.0))).filter(|(limits, _)| limits.is_set())
        };
        let task_budgets = self.policies(entry).map(of_task).filter(|(limits, _)| limits.is_set());
        task_budgets.chain(self.group_limits(entry, |_| true, of_fleet)).collect::<Vec<_>>().into_iter()
    }

    pub(super) fn has_shared_budget(&self, entry: &ConnectedRun) -> bool {
        self.shared_budgets(entry).next().is_some()
    }

    pub(super) fn must_wait_for_budget(&self, entry: &ConnectedRun, estimate: Spend) -> bool {
        self.shared_budgets(entry).any(|(limits, query)| {
            let unsettled = self.unsettled(query.0.as_ref());
            let spent = self.spent.get(&query).copied().unwrap_or_default();
            entry.budget.spent().is_some() || limits.must_wait(spent, unsettled, estimate)
        })
    }

    /// The spend to read from the ledger, and the runs that the results are for.
    pub fn spend_queries(&self) -> (BTreeSet<SpendQuery>, Vec<RunId>) {
        let of_budget = |(limits, (task, window)): (BudgetLimits, SpendQuery)| {
            limits.burn.map(|burn| (task.clone(), burn.period)).into_iter().chain([(task, window)])
        };
        let all = self.runs.values().flat_map(|entry| self.shared_budgets(entry)).flat_map(of_budget);
        (all.collect(), self.runs.keys().cloned().collect())
    }

    pub fn record_spend(&mut self, now: Timestamp, spent: BTreeMap<SpendQuery, Spend>, runs: &[RunId]) -> Vec<Effect> {
        self.now = now;
        self.spent = spent;
        for run in runs {
            let Some(entry) = self.runs.get(run) else { continue };
            let from = entry.policy.budget.warn_at.0;
            let currency = &entry.policy.cost.currency.0;
            let read = |query: &SpendQuery| self.spent.get(query).copied().unwrap_or_default();
            let levels = self.shared_budgets(entry).flat_map(|(limits, query)| {
                let burned =
                    limits.burn.and_then(|burn| limits.burned(read(&(query.0.clone(), burn.period)).tokens, from));
                let used = limits.used(read(&query), from, currency);
                used.into_iter().chain(burned).map(move |(share, summary)| (share, summary, query.0.clone()))
            });
            let fullest = levels.max_by(|one, other| one.0.total_cmp(&other.0));
            let mut notice = None;
            if let Some((share, summary, task)) = fullest {
                let is_spent = share >= 1.0;
                let owner = task.map(|task| format!("for task {task}, ")).unwrap_or_default();
                let kind = if is_spent { IncidentKind::Budget } else { IncidentKind::BudgetWarning };
                // Rounded to minutes, so that the stored state does not change at every reading.
                let until = Timestamp::from_second(now.as_second() / 60 * 60).unwrap_or(now) + INCIDENT_TTL;
                self.raise(run, &format!("{owner}{kind}"), kind, &format!("{owner}{summary}"), until);
                notice = Some((summary, is_spent));
            }
            let Some(entry) = self.runs.get_mut(run) else { continue };
            let before =
                std::mem::replace(&mut entry.budget, BudgetStatus { is_read: true, notice: notice.clone() }).notice;
            if let Some((summary, is_spent)) =
                notice.filter(|(_, is_spent)| entry.is_admitted && before.is_none_or(|(_, was)| was != *is_spent))
            {
                self.effects.push(Effect::Tell(run.clone(), Directive::Budget { summary, is_spent }));
            } else if !entry.is_admitted {
                // Forget the warning, so that it is sent once the run has started.
                entry.budget.notice.take_if(|(_, is_spent)| !*is_spent);
            }
        }
        self.advance(now)
    }
}
