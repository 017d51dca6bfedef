//! `loopwarden`: supervises coding agents that run unattended. `docs/architecture.md` is the map.

mod answers;
mod bundle;
mod checkpoint;
mod cli;
mod daemon;
mod evolution;
mod export;
mod gateway;
mod hosts;
mod http;
mod ipc;
mod keeper;
mod loops;
mod notify;
mod os;
mod recovery;
mod restart;
mod retention;
mod scan;
mod siblings;
mod store;
mod views;

/// Ignores poisoning: the guarded data stays consistent if a holder panics, and supervision must go on.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// An async runtime for the calling thread alone.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().max_blocking_threads(8).enable_all().build()
}

fn main() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    os::glibc::use_built_in_name_services();
    os::signals::end_as(&cli::main());
}
