//! The operating system: signals, terminals and system calls. Only `sys`, `catch`, `glibc` and `trace` may use `unsafe`.

mod catch;
pub mod console;
#[cfg(target_env = "gnu")]
pub mod glibc;
pub mod platform;
pub mod signals;
pub mod stderr;
mod sys;
#[cfg(target_os = "linux")]
pub mod trace;

pub use sys::{
    InheritedSignals, Placement, abandon_child, close_inherited_descriptors, fork, redirect_inherited,
    start_as_inherited, take_over_signals,
};
