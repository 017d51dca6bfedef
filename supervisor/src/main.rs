//! `loopwarden`: supervises coding agents that run unattended. `docs/architecture.md` is the map.

mod answers;
mod bundle;
mod checkpoint;
mod cli;
mod console;
mod daemon;
mod evolution;
mod export;
mod gateway;
mod keeper;
mod ledger;
mod link;
mod loops;
mod notify;
mod os;
mod platform;
mod retention;
mod siblings;
mod signals;
mod views;
mod voice;

/// What these mutexes guard stays whole if a holder panics, and a supervisor must go on.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn main() {
    os::end_as(&cli::main());
}
