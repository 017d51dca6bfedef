//! What connects a run to the commands around it: its folder, its journal and its socket.

pub mod control;
pub mod daemon;
pub mod home;
pub mod journal;
pub mod liaison;
pub mod output_log;
pub mod recorder;
pub mod secrets;
mod tally;
pub mod task_lock;
