//! Budgets that runs share. The spend is the ledger's, so it outlives every process.

use super::{Effect, Fleet, Guest};
use crate::settings::budget::Allowance;
use jiff::Timestamp;
use loopwarden_model::{Directive, IncidentKind, RunId, Spend};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// A budget's incident stays open this long after the last reading that called for it.
const LINGERS: Duration = Duration::from_mins(10);

/// Asks the ledger what a task (with `None`, the whole fleet) has spent within a period.
pub type Question = (Option<String>, Duration);

#[derive(Default)]
pub struct Standing {
    pub is_read: bool,
    /// The last notice: its summary, and whether the budget is spent or only nearly spent.
    told: Option<(String, bool)>,
}

impl Standing {
    pub fn spent(&self) -> Option<&str> {
        self.told.as_ref().filter(|(_, is_spent)| *is_spent).map(|(summary, _)| summary.as_str())
    }
}

impl Fleet {
    /// The task and fleet budgets that bind this run, each with the query for its spend.
    fn shared_budgets(&self, guest: &Guest) -> impl Iterator<Item = (Allowance, Question)> {
        let task = guest.member.task.clone();
        let of_task = self
            .policies(guest)
            .map(move |policy| (policy.budget.of_task(), (Some(task.clone()), policy.budget.task.window.0)));
        let of_fleet = self.asked(
            guest,
            |_| true,
            |policy| {
                Some((policy.budget.of_fleet(), (None, policy.budget.fleet.window.0)))
                    .filter(|(allowance, _)| allowance.is_set())
            },
        );
        of_task.filter(|(allowance, _)| allowance.is_set()).chain(of_fleet).collect::<Vec<_>>().into_iter()
    }

    pub(super) fn has_shared_budget(&self, guest: &Guest) -> bool {
        self.shared_budgets(guest).next().is_some()
    }

    pub(super) fn must_settle(&self, guest: &Guest, estimate: Spend) -> bool {
        self.shared_budgets(guest).any(|(allowance, question)| {
            let unsettled = self.unsettled(question.0.as_ref());
            let spent = self.spent.get(&question).copied().unwrap_or_default();
            guest.budget.spent().is_some() || allowance.must_wait(spent, unsettled, estimate)
        })
    }

    /// The spend to read from the ledger, and the runs that the results are for.
    pub fn questions(&self) -> (BTreeSet<Question>, Vec<RunId>) {
        let of_budget = |(allowance, (task, window)): (Allowance, Question)| {
            allowance.burn.map(|burn| (task.clone(), burn.period)).into_iter().chain([(task, window)])
        };
        let all = self.guests.values().flat_map(|guest| self.shared_budgets(guest)).flat_map(of_budget);
        (all.collect(), self.guests.keys().cloned().collect())
    }

    pub fn take_answers(&mut self, now: Timestamp, spent: BTreeMap<Question, Spend>, runs: &[RunId]) -> Vec<Effect> {
        (self.now, self.spent) = (now, spent);
        for run in runs {
            let Some(guest) = self.guests.get(run) else { continue };
            let (from, currency) = (guest.policy.budget.warn_at.0, &guest.policy.cost.currency.0);
            let read = |question: &Question| self.spent.get(question).copied().unwrap_or_default();
            let levels = self.shared_budgets(guest).flat_map(|(allowance, question)| {
                let burned = allowance
                    .burn
                    .and_then(|burn| allowance.burned(read(&(question.0.clone(), burn.period)).tokens, from));
                allowance
                    .used(read(&question), from, currency)
                    .into_iter()
                    .chain(burned)
                    .map(move |(share, summary)| (share, summary, question.0.clone()))
            });
            let fullest = levels.max_by(|one, other| one.0.total_cmp(&other.0));
            let told = fullest.map(|(share, summary, task)| {
                let (is_spent, owner) =
                    (share >= 1.0, task.map(|task| format!("for task {task}, ")).unwrap_or_default());
                let kind = if is_spent { IncidentKind::Budget } else { IncidentKind::BudgetWarning };
                // Rounded to minutes, so that the stored state does not change at every reading.
                let until = Timestamp::from_second(now.as_second() / 60 * 60).unwrap_or(now) + LINGERS;
                self.raise(run, &format!("{owner}{kind}"), kind, &format!("{owner}{summary}"), until);
                (summary, is_spent)
            });
            let Some(guest) = self.guests.get_mut(run) else { continue };
            let before = std::mem::replace(&mut guest.budget, Standing { is_read: true, told: told.clone() }).told;
            if let Some((summary, is_spent)) =
                told.filter(|(_, is_spent)| guest.is_admitted && before.is_none_or(|(_, was)| was != *is_spent))
            {
                self.effects.push(Effect::Tell(run.clone(), Directive::Budget { summary, is_spent }));
            } else if !guest.is_admitted {
                // Forget the warning, so that it is sent once the run has started.
                guest.budget.told.take_if(|(_, is_spent)| !*is_spent);
            }
        }
        self.advance(now)
    }
}
