//! Syncs a journal to disk on a thread of its own, so that a slow disk never holds up the event loop.

use loopwarden_model::{Action, Entry, Observation};
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

/// One sync covers a burst of records, and the whole of a very short run.
const GATHER_FOR: Duration = Duration::from_millis(100);
const LAST_SYNC_TIMEOUT: Duration = Duration::from_secs(1);

pub struct JournalSync {
    requests: SyncSender<()>,
    /// Closes when the thread ends.
    done: mpsc::Receiver<()>,
}

/// Whether losing this record in a power cut would lose a message, an answer or the way to saved work.
pub fn is_worth_syncing(entry: &Entry) -> bool {
    match entry {
        Entry::Opened(_) | Entry::Closed(_) => true,
        Entry::Observed(observation) => matches!(
            observation,
            Observation::AttemptStarted { .. }
                | Observation::CheckpointSaved(_)
                | Observation::WorktreeEntered(_)
                | Observation::Answered { .. }
                | Observation::RequestAnswered { .. }
        ),
        Entry::Decided(action) => matches!(action, Action::OpenIncident(_) | Action::MoveIncident { .. }),
    }
}

/// Takes requests for `GATHER_FOR`. Returns false as soon as the run closes.
fn gather(requests: &mpsc::Receiver<()>) -> bool {
    let until = Instant::now() + GATHER_FOR;
    loop {
        if let Err(error) = requests.recv_timeout(until.saturating_duration_since(Instant::now())) {
            return error == RecvTimeoutError::Timeout;
        }
    }
}

impl JournalSync {
    /// Syncs what has been written so far, and once also the `folders` through which the run is found.
    pub fn start(journal: PathBuf, mut folders: Vec<PathBuf>) -> io::Result<Self> {
        let (requests, received) = mpsc::sync_channel(1);
        let (done_sender, done) = mpsc::channel();
        std::thread::Builder::new().name("journal-sync".to_owned()).spawn(move || {
            // Opened anew, because a copy of the writer's descriptor would share its lock.
            let Ok(file) = File::open(journal) else { return };
            while gather(&received) {
                let _ = file.sync_data();
                for folder in folders.drain(..) {
                    let _ = File::open(folder).and_then(|folder| folder.sync_all());
                }
                if received.recv().is_err() {
                    break;
                }
            }
            let _ = file.sync_data();
            drop(done_sender);
        })?;
        Ok(Self { requests, done })
    }

    pub fn request(&self) {
        let _ = self.requests.try_send(());
    }

    /// Syncs once more, and waits for that within a bound.
    pub fn finish(self) {
        drop(self.requests);
        let _ = self.done.recv_timeout(LAST_SYNC_TIMEOUT);
    }
}
