//! `loopwarden`: supervises coding agents that run unattended. `docs/architecture.md` is the map.

mod bundle;
mod checkpoint;
mod cli;
mod console;
mod daemon;
mod export;
mod keeper;
mod ledger;
mod link;
mod os;
mod retention;
mod signals;
mod voice;

fn main() {
    os::end_as(&cli::main());
}
