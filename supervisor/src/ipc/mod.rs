//! The two socket protocols: commands to a run's keeper, and runs to the daemon.

pub mod control;
pub mod daemon;
pub mod daemon_client;
pub mod framing;
