//! What is kept on disk: the state folder, each run's journal and log, and the ledger that indexes them.

pub mod audit;
pub mod disk;
pub mod home;
pub mod journal;
mod journal_sync;
pub mod launch;
pub mod ledger;
pub mod output_log;
pub mod policy_secrets;
pub mod recorder;
pub mod secrets;
pub mod serve_policy;
pub mod spool;
mod start_order;
pub mod task_lock;
mod thinning;
pub mod tokens;
