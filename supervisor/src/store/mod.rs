//! What is kept on disk: the state folder, each run's journal and log, and the ledger that indexes them.

pub mod home;
pub mod journal;
pub mod launch;
pub mod ledger;
pub mod output_log;
pub mod recorder;
pub mod secrets;
pub mod task_lock;
mod thinning;
