//! Budgets that runs share. The spend is the ledger's, so it outlives every process.

use super::{ConnectedRun, Effect, Fleet};
use crate::settings::budget::Ceiling;
use crate::{BudgetLimits, Policy};
use jiff::Timestamp;
use loopwarden_model::{Directive, IncidentKind, RunId, Spend};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A budget's incident stays open this long after the last reading that called for it.
const INCIDENT_TTL: Duration = Duration::from_mins(10);

/// Asks the ledger what a task (with `None`, the whole fleet) has spent within a period.
pub type SpendQuery = (Option<String>, Duration);

/// A shared budget that was spent at its last reading. It is kept since the runs whose policy had it have ended.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SpentBudget {
    pub summary: String,
    pub query: SpendQuery,
    pub ceiling: Ceiling,
    read_at: Timestamp,
}

/// The runs that a reading of spend is for, as they stood before the ledger was read.
pub struct RunsToJudge {
    connected: Vec<RunId>,
    /// The departed runs whose whole spend is in this reading. Any other departed run is kept for the next reading.
    pub departed: Vec<RunId>,
}

/// How full one budget is.
struct Level {
    share: f64,
    summary: String,
    query: SpendQuery,
    ceiling: Ceiling,
}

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

fn owner_in_words(task: Option<&String>) -> String {
    task.map(|task| format!("for task {task}, ")).unwrap_or_default()
}

/// A budget's limits, and the spend that counts against them.
type LimitedSpend = (BudgetLimits, SpendQuery);

fn fleet_budget(policy: &Policy) -> Option<LimitedSpend> {
    Some((policy.budget.of_fleet(), (None, policy.budget.fleet.window.0))).filter(|(limits, _)| limits.is_set())
}

impl Fleet {
    /// Each different fleet budget that a connected run or the daemon sets. Reading it takes a pass over all the runs.
    fn fleet_budgets(&self) -> Vec<LimitedSpend> {
        let mut budgets = Vec::new();
        for budget in self.runs.values().map(|entry| &entry.policy).chain(&self.own_policy).filter_map(fleet_budget) {
            if !budgets.contains(&budget) {
                budgets.push(budget);
            }
        }
        budgets
    }

    /// The task and fleet budgets that bind this run. If the run or the daemon sets any fleet budget, every budget in
    /// `of_fleet` binds the run.
    fn shared_budgets(&self, entry: &ConnectedRun, of_fleet: &[LimitedSpend]) -> std::vec::IntoIter<LimitedSpend> {
        let task = Some(entry.member.task.clone());
        let of_task = |policy: &Policy| (policy.budget.of_task(), (task.clone(), policy.budget.task.window.0));
        let mut budgets: Vec<_> = self.policies(entry).map(of_task).filter(|(limits, _)| limits.is_set()).collect();
        if self.policies(entry).any(|policy| fleet_budget(policy).is_some()) {
            // A run that has departed is not among those that `of_fleet` was read from.
            budgets.extend(fleet_budget(&entry.policy).filter(|own| !of_fleet.contains(own)));
            budgets.extend_from_slice(of_fleet);
        }
        budgets.into_iter()
    }

    pub(super) fn has_shared_budget(&self, entry: &ConnectedRun) -> bool {
        self.policies(entry).any(|policy| policy.budget.of_task().is_set() || fleet_budget(policy).is_some())
    }

    pub(super) fn must_wait_for_budget(&self, entry: &ConnectedRun, estimate: Spend) -> bool {
        self.has_shared_budget(entry)
            && self.shared_budgets(entry, &self.fleet_budgets()).any(|(limits, query)| {
                let unsettled = self.unsettled(query.0.as_ref());
                let spent = self.spent.get(&query).copied().unwrap_or_default();
                entry.budget.spent().is_some() || limits.must_wait(spent, unsettled, estimate)
            })
    }

    /// The spend to read from the ledger, and the runs that the results are for.
    pub fn spend_queries(&self) -> (BTreeSet<SpendQuery>, RunsToJudge) {
        let of_budget = |(limits, (task, window)): LimitedSpend| {
            limits.burn.map(|burn| (task.clone(), burn.period)).into_iter().chain([(task, window)])
        };
        let (entries, of_fleet) = (self.runs.values().chain(&self.departed), self.fleet_budgets());
        let all = entries.flat_map(|entry| self.shared_budgets(entry, &of_fleet)).flat_map(of_budget);
        let departed = self.departed.iter().map(|entry| entry.member.run.clone()).collect();
        (all.collect(), RunsToJudge { connected: self.runs.keys().cloned().collect(), departed })
    }

    /// The fullest of the run's shared budgets, if it has reached `budget.warn_at`.
    fn fullest_budget(&self, entry: &ConnectedRun, of_fleet: &[LimitedSpend]) -> Option<Level> {
        let from = entry.policy.budget.warn_at.0;
        let read = |query: &SpendQuery| self.spent.get(query).copied().unwrap_or_default();
        let levels = self.shared_budgets(entry, of_fleet).flat_map(|(limits, query)| {
            let burned = limits.burn.and_then(|burn| {
                let query = (query.0.clone(), burn.period);
                let (share, summary) = limits.burned(read(&query).tokens, from)?;
                Some(Level {
                    share,
                    summary,
                    query,
                    ceiling: Ceiling { tokens: Some(burn.count.get().into()), ..Ceiling::default() },
                })
            });
            let used = limits.used(read(&query), from, &entry.policy.cost.currency.0);
            used.map(|(share, summary)| Level { share, summary, query, ceiling: limits.ceiling() })
                .into_iter()
                .chain(burned)
        });
        levels.max_by(|one, other| one.share.total_cmp(&other.share))
    }

    fn remember_if_spent(&mut self, Level { share, summary, query, ceiling }: &Level, read_at: Timestamp) {
        if *share >= 1.0 && self.memory.spent_budgets.iter().all(|known| known.query != *query) {
            let summary = owner_in_words(query.0.as_ref()) + summary;
            self.memory.spent_budgets.push(SpentBudget { summary, query: query.clone(), ceiling: *ceiling, read_at });
        }
    }

    /// Ends the incidents of a task's or the fleet's budget, whose count has started afresh.
    pub fn clear_budget_incidents(&mut self, task: Option<&String>) {
        for kind in [IncidentKind::Budget, IncidentKind::BudgetWarning] {
            self.memory.raised.entry(format!("{}{kind}", owner_in_words(task))).and_modify(|until| *until = self.now);
        }
    }

    pub fn record_spend(
        &mut self,
        now: Timestamp,
        spent: BTreeMap<SpendQuery, Spend>,
        runs: &RunsToJudge,
    ) -> Vec<Effect> {
        self.now = now;
        self.memory.spent_budgets.retain(|budget| {
            !spent.contains_key(&budget.query) && now < budget.read_at + budget.query.1 + INCIDENT_TTL
        });
        self.spent = spent;
        // Rounded to minutes, so that the stored state does not change at every reading.
        let read_at = Timestamp::from_second(now.as_second() / 60 * 60).unwrap_or(now);
        let of_fleet = self.fleet_budgets();
        for entry in std::mem::take(&mut self.departed) {
            if let Some(level) = self.fullest_budget(&entry, &of_fleet) {
                self.remember_if_spent(&level, read_at);
            }
            if !runs.departed.contains(&entry.member.run) {
                self.departed.push(entry);
            }
        }
        for run in &runs.connected {
            let Some(entry) = self.runs.get(run) else { continue };
            let mut notice = None;
            if let Some(level) = self.fullest_budget(entry, &of_fleet) {
                self.remember_if_spent(&level, read_at);
                let Level { share, summary, query, .. } = level;
                let (is_spent, owner) = (share >= 1.0, owner_in_words(query.0.as_ref()));
                let kind = if is_spent { IncidentKind::Budget } else { IncidentKind::BudgetWarning };
                self.raise(run, &format!("{owner}{kind}"), kind, &format!("{owner}{summary}"), read_at + INCIDENT_TTL);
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
