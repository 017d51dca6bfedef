//! The run's own budget. A call reserves its estimate and settles what it used, so at most one call passes the limit.

use crate::lock;
use loopwarden_model::Spend;
use loopwarden_policies::Policy;
use std::collections::BTreeMap;
use std::sync::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub struct BudgetReservations {
    /// What is spent, and what each call in flight has reserved.
    state: Mutex<(Spend, BTreeMap<u64, Spend>)>,
    settled: Notify,
}

impl BudgetReservations {
    /// The error says which budget is spent.
    pub async fn reserve(&self, call: u64, estimate: Spend, policy: &Policy) -> Result<(), String> {
        let allowance = policy.budget.of_run();
        loop {
            let settled = self.settled.notified();
            {
                let (spent, reserved) = &mut *lock(&self.state);
                if let Some((_, summary)) = allowance.used(*spent, 1.0, &policy.cost.currency.0) {
                    return Err(summary);
                } else if !allowance.must_wait(*spent, reserved.values().copied().sum(), estimate) {
                    reserved.insert(call, estimate);
                    return Ok(());
                }
            }
            settled.await;
        }
    }

    pub fn add_spent(&self, used: Spend) {
        let (spent, _) = &mut *lock(&self.state);
        *spent = *spent + used;
        self.settled.notify_waiters();
    }

    pub fn settle(&self, call: u64, used: Spend) {
        let (spent, reserved) = &mut *lock(&self.state);
        reserved.remove(&call);
        *spent = *spent + used;
        self.settled.notify_waiters();
    }
}
