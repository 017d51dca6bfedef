//! The limits in force, against which the metrics measure saturation.

use super::{Fleet, SpendQuery};
use crate::Ceiling;
use loopwarden_model::RunId;
use std::collections::BTreeMap;

pub struct Capacity {
    pub places_used: u32,
    pub places: Option<u32>,
    pub shared_budgets: Vec<(SpendQuery, Ceiling)>,
    pub run_budgets: BTreeMap<RunId, Ceiling>,
}

impl Fleet {
    pub fn capacity(&self) -> Capacity {
        let policies = || self.runs.values().map(|entry| &entry.policy).chain(&self.own_policy);
        let of_fleet = policies().map(|policy| ((None, policy.budget.fleet.window.0), policy.budget.of_fleet()));
        let of_tasks = self.runs.values().flat_map(|entry| {
            let task = Some(entry.member.task.clone());
            self.policies(entry)
                .map(move |policy| ((task.clone(), policy.budget.task.window.0), policy.budget.of_task()))
        });
        let shared = of_fleet.chain(of_tasks).filter(|(_, limits)| limits.is_set());
        Capacity {
            places_used: self.runs.values().map(|entry| u32::from(entry.is_admitted && !entry.member.is_child)).sum(),
            places: policies().filter_map(|policy| policy.admission.runs.0).min().map(|limit| self.share_of(limit)),
            shared_budgets: shared.map(|(query, limits)| (query, limits.ceiling())).collect(),
            run_budgets: self
                .runs
                .iter()
                .map(|(run, entry)| (run.clone(), entry.policy.budget.of_run().ceiling()))
                .collect(),
        }
    }
}
