//! Holds a run to its budgets, and warns when spending is not measured.

use super::Engine;
use super::incidents::Topic;
use crate::settings::budget::BudgetLimits;
use crate::settings::price_table::CAUTIOUS;
use loopwarden_model::{Action, Cause, CauseKind, IncidentKind, ModelCall, Spend};
use std::collections::VecDeque;
use std::time::Duration;

/// A command that has worked this long with no call counted, and no adapter that would count one, is unmetered.
const METERED_WITHIN: Duration = Duration::from_mins(2);

#[derive(Default)]
pub struct Spending {
    spent: Spend,
    /// The tokens of the calls within the burn rate's period.
    recent: VecDeque<(Duration, u64)>,
    /// An adapter follows a conversation, or a call was counted.
    pub has_meter: bool,
    is_unmetered: bool,
    is_stopped: bool,
}

impl Engine {
    fn has_budget(&self) -> bool {
        self.policy.budget.all().iter().any(BudgetLimits::is_set)
    }

    pub(super) fn count_call(&mut self, call: &ModelCall) {
        let (now, budget, spending) = (self.clock.now(), &self.policy.budget, &mut self.spending);
        (spending.spent, spending.has_meter) = (spending.spent + call.into(), true);
        let (allowance, currency) = (budget.of_run(), &self.policy.cost.currency.0);
        if let Some(burn) = allowance.burn {
            spending.recent.push_back((now, call.tokens.spent()));
            spending.recent.retain(|(at, _)| now < *at + burn.period);
        }
        let burned = allowance.burned(spending.recent.iter().map(|(_, tokens)| tokens).sum(), budget.warn_at.0);
        // Even with the daemon gone, a run that alone has spent a shared budget is stopped.
        let shared = [(budget.of_task(), &budget.task), (budget.of_fleet(), &budget.fleet)]
            .into_iter()
            .filter(|(_, shared)| now < shared.window.0);
        let alone = shared
            .filter_map(|(allowance, _)| allowance.used(spending.spent, 1.0, currency))
            .map(|level| (level, true));
        // The gateway refuses the next call itself, so that a last answer within reach is not thrown away.
        let own = allowance
            .used(spending.spent, budget.warn_at.0, currency)
            .map(|(share, summary)| (if call.is_relayed { 0.0 } else { share }, summary));
        let levels: Vec<_> = own.into_iter().chain(burned).map(|level| (level, false)).chain(alone).collect();
        let lacks_price = call.cost.as_ref().is_none_or(|cost| cost.assumed)
            && call.tokens.spent() > 0
            && budget.all().iter().any(BudgetLimits::counts_money);
        for ((share, summary), is_shared) in levels {
            self.reach_budget(summary, share >= 1.0, is_shared);
        }
        if lacks_price {
            let model = call.model.as_deref().unwrap_or("an unnamed model");
            let [input, .., output] = CAUTIOUS;
            let effect = if call.cost.is_some() {
                format!("charges it {input} USD for a million tokens in and {output} USD for a million out")
            } else {
                "is not enforced".to_owned()
            };
            let summary = format!("{model} has no known price, so your cost limit {effect}. Add a `[[price]]` block.");
            self.open_lasting(Topic::Unpriced, IncidentKind::Unmetered, summary);
        }
        self.resolve(&Topic::Unmetered);
    }

    pub(super) fn count_unmetered_call(&mut self, reason: &str) {
        (self.spending.spent.calls, self.spending.has_meter) = (self.spending.spent.calls + 1, true);
        if self.policy.budget.all().iter().any(BudgetLimits::counts_tokens) {
            self.open_lasting(
                Topic::Unpriced,
                IncidentKind::Unmetered,
                format!("the tokens of some calls cannot be read, so your token limit does not count them: {reason}"),
            );
        }
    }

    /// The fleet opens the incident for a shared budget, so that all runs have the same one.
    pub(super) fn reach_budget(&mut self, summary: String, is_spent: bool, is_shared: bool) {
        if !is_spent && !is_shared && !self.spending.is_stopped {
            self.open_lasting(Topic::BudgetWarning, IncidentKind::BudgetWarning, summary);
        } else if is_spent && !std::mem::replace(&mut self.spending.is_stopped, true) {
            self.resolve(&Topic::BudgetWarning);
            if !is_shared {
                self.open_incident(IncidentKind::Budget, summary.clone());
            }
            self.enforce(Action::StopRun { cause: Cause::new(CauseKind::Budget, summary) });
        }
    }

    /// The watched time at which to warn that nothing measures the run's spending.
    pub(super) fn unmetered_at(&self) -> Option<Duration> {
        (!self.spending.has_meter && !self.spending.is_unmetered && self.has_budget()).then_some(METERED_WITHIN)
    }

    pub(super) fn judge_metering(&mut self) {
        // An interface that waits for its first prompt has spent nothing.
        let is_idle = |agent: &super::AgentState| agent.activity == loopwarden_model::Activity::Idle;
        if self.unmetered_at().is_some() {
            self.spending.is_unmetered = true;
            if !self.agents.values().any(is_idle) {
                let hint = if self.policy.gateway.enabled {
                    "no call has come through the gateway"
                } else {
                    "turn on the gateway, or report `usage` in LOOPWARDEN_STEPS"
                };
                self.open_lasting(
                    Topic::Unmetered,
                    IncidentKind::Unmetered,
                    format!("a budget is set, but nothing measures what this run spends: {hint}"),
                );
            }
        }
    }
}
