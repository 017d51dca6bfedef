//! Starts, reaps, signals, traces and sweeps the run's processes.

pub mod guard;
pub mod guard_channel;
pub mod job_control;
pub mod pause;
pub mod reaper;
pub mod sparing;
pub mod spawn;
pub mod sweep;
#[cfg_attr(not(target_os = "linux"), path = "trace/absent.rs")]
pub mod trace;
