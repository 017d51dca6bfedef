//! The run's own proxy for model calls. It forwards bytes unchanged, and meters copies of them off the calls' path.
//!
//! It lives in the keeper, so that no credential reaches the daemon and no daemon's death cuts a stream.

mod budget_reservation;
mod call_admission;
mod meter;
mod relay;
mod routes;

pub use routes::{Plan, account, note_replaced, own_variable, restored_variables, undo_replaced};

use crate::ipc::daemon_client::DaemonClient;
use anyhow::Result;
use loopwarden_model::{Member, Observation, Spend};
use loopwarden_policies::Policy;
use loopwarden_probes::wire::{Exchange, GatewayCounts};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Where the gateway reports.
pub struct Callbacks {
    /// Called before the agent learns of a hold or a refusal.
    pub observe: Box<dyn Fn(Observation) + Send + Sync>,
    pub metered: Box<dyn Fn(Exchange) + Send + Sync>,
}

pub struct Gateway {
    token: String,
    routes: Vec<routes::Upstream>,
    policy: Policy,
    /// False for a run that only records: its gateway holds and refuses no call.
    is_enforcing: bool,
    reservations: budget_reservation::BudgetReservations,
    admission: call_admission::CallAdmission,
    callbacks: Callbacks,
    pub relayed: Arc<GatewayCounts>,
    /// Calls that have begun and have not been metered.
    unsettled: AtomicUsize,
    held: AtomicUsize,
    meter: std::sync::mpsc::Sender<meter::ObservedCall>,
}

impl Gateway {
    pub fn start(
        plan: Plan,
        policy: Policy,
        member: Member,
        is_enforcing: bool,
        daemon_client: Option<Arc<DaemonClient>>,
        callbacks: Callbacks,
    ) -> Result<Arc<Self>> {
        let (meter, ended) = std::sync::mpsc::channel();
        let gateway = Arc::new(Self {
            token: plan.token,
            routes: plan.routes.into_iter().map(routes::Upstream::new).collect(),
            reservations: budget_reservation::BudgetReservations::default(),
            admission: call_admission::CallAdmission::new(member, policy.clone(), daemon_client),
            policy,
            is_enforcing,
            callbacks,
            meter,
            relayed: Arc::default(),
            held: AtomicUsize::new(0),
            unsettled: AtomicUsize::new(0),
        });
        let (metering, serving) = (gateway.clone(), gateway.clone());
        std::thread::Builder::new()
            .name("gateway-meter".to_owned())
            .spawn(move || ended.into_iter().for_each(|call| metering.settle(&call)))?;
        let runtime = crate::runtime()?;
        plan.listener.set_nonblocking(true)?;
        std::thread::Builder::new().name("gateway-relay".to_owned()).spawn(move || {
            runtime.block_on(async {
                let listener = tokio::net::TcpListener::from_std(plan.listener)?;
                let listener = axum::serve::ListenerExt::tap_io(listener, |stream| drop(stream.set_nodelay(true)));
                axum::serve(listener, axum::handler::Handler::with_state(relay::handle, serving)).await
            })
        })?;
        Ok(gateway)
    }

    /// Counts a call that did not come through the gateway against the run's budget.
    pub fn count_unrelayed(&self, used: Spend) {
        self.reservations.add_spent(used);
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.load(Relaxed) == 0
    }
}
