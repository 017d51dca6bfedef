//! Sends a run's messages from a thread in its keeper, for when the host ends with the run.

use super::{Backlog, Channel, ChannelRegistry, DiskPage, OutboxSender};
use crate::export::otlp_sender::LONGEST_WAIT;
use crate::lock;
use crate::store::home::Home;
use crate::store::ledger::Ledger;
use crate::store::ledger::outbox::ChannelOwner;
use loopwarden_model::RunId;
use loopwarden_policies::Policy;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

pub struct RunNotifier {
    is_closed: Arc<AtomicBool>,
    /// Closes when the thread ends.
    done: mpsc::Receiver<()>,
    problem: Arc<Mutex<Option<String>>>,
}

/// For a run whose record cannot be written, and which no daemon speaks for.
pub fn page_if_disk_is_full(policy: &Policy) -> Option<RunNotifier> {
    let home = Home::locate().ok().filter(|home| !home.full_disk_marker().exists())?;
    let problem = crate::store::disk::problem(&home, false)?;
    let channels = Channel::all(policy, ChannelOwner::Run, None);
    Some(RunNotifier::spawn(async move |is_closed, _| {
        let mut page = DiskPage::open(&home, &problem)?;
        loop {
            page.sender.is_draining = is_closed.load(SeqCst);
            if page.send(channels.clone()).await? < Backlog::Undelivered {
                return Ok(page.sender.failure_summary());
            }
        }
    }))
}

impl RunNotifier {
    pub fn start(home: Home, id: RunId, policy: &Policy) -> Self {
        let registry = ChannelRegistry::default();
        registry.register(&home, &id, policy, Vec::new());
        Self::spawn(async move |is_closed, problem| {
            let mut sender = OutboxSender::new(Ledger::open_on_disk(&home)?, Arc::new(registry), Some(id));
            loop {
                sender.is_draining = is_closed.load(SeqCst);
                if sender.send_due()? < Backlog::Undelivered && sender.is_draining {
                    return Ok(sender.failure_summary());
                }
                sender.wait_for_delivery().await?;
                if let Some(summary) = sender.failure_summary() {
                    *lock(problem) = Some(summary);
                }
            }
        })
    }

    /// `deliver` gets whether the run has closed and a place for its latest failure, and returns what did not arrive.
    fn spawn(
        deliver: impl AsyncFnOnce(&AtomicBool, &Mutex<Option<String>>) -> anyhow::Result<Option<String>> + Send + 'static,
    ) -> Self {
        let (done_sender, done) = mpsc::channel();
        let problem = Arc::new(Mutex::new(Some("no answer in time".to_owned())));
        let notifier = Self { is_closed: Arc::default(), done, problem };
        let (is_closed, problem) = (notifier.is_closed.clone(), notifier.problem.clone());
        let _ = std::thread::Builder::new().name("run-notifier".to_owned()).spawn(move || {
            let deliver = deliver(&is_closed, &problem);
            let delivered = crate::runtime().map_err(Into::into).and_then(|runtime| runtime.block_on(deliver));
            *lock(&problem) = delivered.unwrap_or_else(|error| Some(format!("{error:#}")));
            drop(done_sender);
        });
        notifier
    }

    /// Call this after the journal is closed.
    pub fn hurry(&self) -> Instant {
        self.is_closed.store(true, SeqCst);
        Instant::now()
    }

    /// Returns what could not be delivered, if anything.
    pub fn finish(self, hurried_at: Instant) -> Option<String> {
        let _ = self.done.recv_timeout(LONGEST_WAIT.saturating_sub(hurried_at.elapsed()));
        lock(&self.problem).as_ref().map(|problem| format!("a message about this run was not delivered ({problem})"))
    }
}
