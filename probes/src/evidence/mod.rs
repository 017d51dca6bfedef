//! Evidence that needs no adapter: a command's output, its files and the resources that it uses.

pub mod files;
mod logs;
#[cfg(target_os = "linux")]
mod network;
pub mod output;
pub mod own_writes;
mod waits;
pub mod work;
