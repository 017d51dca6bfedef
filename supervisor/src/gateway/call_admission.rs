//! Asks the daemon whether a call may go. Without the daemon, a local fleet engine answers for this run alone.

use super::meter::ObservedCall;
use crate::ipc::daemon_client::DaemonClient;
use crate::lock;
use jiff::Timestamp;
use loopwarden_model::{Directive, Member, ProviderError, RunId, RunMessage, Spend};
use loopwarden_policies::Policy;
use loopwarden_policies::fleet::{Effect, Fleet};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// The daemon answers at once, if only to say that the call must wait.
const TIMEOUT: Duration = Duration::from_secs(1);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(25);

pub struct CallAdmission {
    run: RunId,
    daemon_client: Option<Arc<DaemonClient>>,
    /// The local engine, and its unread answer for each call: why the call is held, or `None` to go.
    local_fleet: Mutex<(Fleet, BTreeMap<u64, Option<String>>)>,
}

impl CallAdmission {
    pub fn new(member: Member, policy: Policy, daemon_client: Option<Arc<DaemonClient>>) -> Self {
        // A child's calls also pass its parent's gateway, where they would wait for the slot that they hold here.
        let run = member.run.clone();
        let daemon_client = daemon_client.filter(|_| !member.is_child);
        let mut fleet = Fleet::default();
        fleet.add_run(member, policy, true);
        Self { run, daemon_client, local_fleet: Mutex::new((fleet, BTreeMap::new())) }
    }

    /// Returns when the call may go. Until then `held` is given each reason for the wait.
    pub async fn ask(&self, call: u64, account: &str, estimate: Spend, mut held: impl FnMut(String)) {
        let message = || RunMessage::WantsCall { call, account: account.to_owned(), estimate };
        if let Some(daemon_client) = &self.daemon_client
            && let Some(mut answers) = daemon_client.ask_about_call(call, message())
        {
            let mut answer = timeout(TIMEOUT, answers.recv()).await.unwrap_or_else(|_| {
                daemon_client.disconnect();
                None
            });
            while let Some(hold_reason) = answer {
                let Some(reason) = hold_reason else { return };
                held(reason);
                answer = answers.recv().await;
            }
        }
        self.tell_local_fleet(Some(message()));
        loop {
            match lock(&self.local_fleet).1.remove(&call) {
                Some(None) => return,
                Some(Some(reason)) => held(reason),
                None => {}
            }
            sleep(ASK_AGAIN_AFTER).await;
            self.tell_local_fleet(None);
        }
    }

    pub fn report_answer(&self, ended: &ObservedCall, trouble: Option<(ProviderError, String)>) {
        if let Some((daemon_client, account)) = self.daemon_client.as_ref().zip(ended.account.as_deref()) {
            daemon_client.remember_provider_answer(Some(account), trouble.clone());
        }
        self.tell(RunMessage::CallAnswered { call: ended.call, trouble });
    }

    /// Tells both the daemon and the local engine, since either may have admitted the call.
    pub fn tell(&self, message: RunMessage) {
        if let Some(daemon_client) = &self.daemon_client {
            daemon_client.send(message.clone());
        }
        self.tell_local_fleet(Some(message));
    }

    fn tell_local_fleet(&self, message: Option<RunMessage>) {
        let (fleet, answers) = &mut *lock(&self.local_fleet);
        let now = Timestamp::now();
        let effects = match message {
            Some(message) => {
                if let RunMessage::CallEnded { call, .. } = &message {
                    answers.remove(call);
                }
                fleet.handle_message(now, &self.run, message)
            }
            None => fleet.advance(now),
        };
        for effect in effects {
            if let Effect::Tell(_, Directive::Call { call, held }) = effect {
                answers.insert(call, held);
            }
        }
    }
}
